"""Keep each device on its own series. Left alone, XLA would gather them to run the loops."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from jaxfilter.core.arrays import is_traced


def on_each_device(
    function: Callable[..., list[Array]], devices: int, arrays: Sequence[Array]
) -> list[Array]:
    """For arrays whose first axis holds the series or has length 1, as they are being compiled.

    If the series cannot be shared out evenly, every device runs them all.
    """
    series = max(map(len, arrays))
    split = PartitionSpec("series" if series % devices == 0 else None)
    specs = tuple(split if len(x) == series else PartitionSpec() for x in arrays)
    mesh = AbstractMesh((devices,), ("series",), (AxisType.Auto,))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(function, in_specs=specs, out_specs=split, check_vma=False)(*arrays)


def placement_of_series(avals: Sequence[Any], series: int) -> dict[str, Any]:
    """The part of a result's type that says how it is spread: as its arguments' series are."""
    own = max(
        avals,
        key=lambda x: (x.shape[0] == series and any(x.sharding.spec[:1]), x.sharding.mesh.size),
    )
    varying = max(avals, key=lambda x: len(x.manual_axis_type.varying))
    spec = PartitionSpec(*own.sharding.spec[:1])
    return {
        "sharding": own.sharding.update(spec=spec),
        "manual_axis_type": varying.manual_axis_type,
    }


def split_of(array: Array, axes: int) -> tuple[Mesh, PartitionSpec] | None:
    """How the first axes of a concrete array are split between devices, if they are."""
    if is_traced(array) or not isinstance(sharding := array.sharding, NamedSharding):
        return None
    spec = PartitionSpec(*sharding.spec[:axes])
    automatic = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
    return (automatic, spec) if any(spec) else None


def on_mesh(tree: PyTree, mesh: Mesh) -> PyTree:
    """The same arrays where they are, under a mesh that leaves the compiler to place results."""

    def relabel(array: Any) -> Any:
        if is_traced(array) or not isinstance(getattr(array, "sharding", None), NamedSharding):
            return array
        return jax.device_put(array, NamedSharding(mesh, array.sharding.spec))

    return jax.tree.map(relabel, tree)


def on_every_host(array: Array) -> np.ndarray:
    """A small array, of which other processes may hold parts."""
    if getattr(array, "is_fully_addressable", True):
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)
