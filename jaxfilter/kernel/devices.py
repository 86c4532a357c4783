"""Keep each device on its own series. Left alone, XLA would gather them all to one call."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, PartitionSpec
from jaxtyping import Array


def lower_on_each_device(
    function: Callable[..., list[Array]], context: Any, operands: Sequence, are_split: list[bool]
) -> Any:
    """The results, and the operands that `are_split`, have the series on their first axis.

    If the series cannot be shared out evenly, every device runs them all.
    """
    # Inside `shard_map` there is no count, and the series are already one device's own.
    devices = getattr(context.module_context.axis_context, "num_devices", 1)

    def run(*arrays: Array) -> list[Array]:
        if devices == 1:
            return function(*arrays)
        counts = [len(x) for x, is_split in zip(arrays, are_split, strict=True) if is_split]
        split = PartitionSpec("series") if counts and counts[0] % devices == 0 else PartitionSpec()
        specs = tuple(split if is_split else PartitionSpec() for is_split in are_split)
        with jax.sharding.use_abstract_mesh(
            AbstractMesh((devices,), ("series",), (AxisType.Auto,))
        ):
            return jax.shard_map(function, in_specs=specs, out_specs=split, check_vma=False)(
                *arrays
            )

    # Every array inside would otherwise have to declare how it is spread over devices.
    def bare(avals: Sequence[ShapedArray]) -> list[ShapedArray]:
        return [ShapedArray(x.shape, x.dtype, x.weak_type) for x in avals]

    context = context.replace(avals_in=bare(context.avals_in), avals_out=bare(context.avals_out))
    return mlir.lower_fun(run)(context, *operands)


def placement_of_results(avals: Sequence[Any], mapped: Sequence, levels: int) -> dict[str, Any]:
    """The part of a result's type that says how it is spread: as the arguments' series are."""
    spec: list = [None] * levels
    for aval, own in zip(avals, mapped, strict=True):
        for level, axis in zip(
            [i for i in range(levels) if own[i]], aval.sharding.spec, strict=False
        ):
            spec[level] = spec[level] or axis
    widest = max(avals, key=lambda x: x.sharding.mesh.size)
    varying = max(avals, key=lambda x: len(x.manual_axis_type.varying))
    return {
        "sharding": widest.sharding.update(spec=PartitionSpec(*spec)),
        "manual_axis_type": varying.manual_axis_type,
    }


def is_spread(tree: Any) -> bool:
    """Whether any array belongs to a mesh of several devices."""
    return any(jax.typeof(x).sharding.mesh.size > 1 for x in jax.tree.leaves(tree))


def varying_alike(arrays: Sequence[Array]) -> list[Array]:
    """Inside `shard_map`, mark all as varying, so that a shared one's gradient is summed."""
    own = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    every = frozenset().union(*own)
    return [
        jax.lax.pcast(x, tuple(every - axes), to="varying") if every - axes else x
        for x, axes in zip(arrays, own, strict=True)
    ]
