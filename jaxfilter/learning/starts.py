"""Where the searches of a fit start."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxfilter.core.arrays import check_count, check_shape
from jaxfilter.inference.assembly import common_type
from jaxfilter.kernel import modes
from jaxfilter.learning.coordinates import Coordinates, Position, marks_in, names_in
from jaxfilter.learning.marks import Mark


def read_starts(
    marked: PyTree, ys: Array, starts: int | Sequence[PyTree], key: PRNGKeyArray | None
) -> tuple[list[Mark], Float[Array, "starts count"]]:
    """The marks in the fit's floating-point type, and the positions, of which theirs is first."""
    marks, names = marks_in(marked), names_in(marked)
    if not isinstance(starts, Sequence):
        count = check_count("starts", starts, 4 * sum(mark.value.size for mark in marks))
        return _locate(marks, ys, [], count - 1, key)
    for start in starts:
        if names_in(start) != names:
            raise ValueError(
                f"Each of starts must have marks at {names}, but one has {names_in(start)}."
            )
        for name, mark, other in zip(names, marks, marks_in(start), strict=True):
            check_shape(f"{name} in starts", other.value.shape, mark.value.shape)
    return _locate(marks, ys, [[mark.value for mark in marks_in(x)] for x in starts], 0, None)


def key_or_default(key: PRNGKeyArray | None) -> PRNGKeyArray:
    return jax.random.key(0) if key is None else key


@modes.filter_jit
def _locate(
    marks: list[Mark], ys: Array, listed: list[list[Array]], random: int, key: PRNGKeyArray | None
) -> tuple[list[Mark], Float[Array, "starts count"]]:
    if not sum(len(mark.strides()) for mark in marks):
        raise ValueError(
            "Nothing is marked to be learned. Wrap values in a mark, such as Free, Positive or "
            "Covariance."
        )
    dtype = common_type((marks, ys))
    marks, listed = jax.tree.map(lambda x: jnp.asarray(x, dtype), (marks, listed))
    coordinates = Coordinates(marks)
    positions = jnp.stack([coordinates.locate(x) for x in [[m.value for m in marks], *listed]])
    if not random:
        return marks, positions
    noise = jax.random.normal(key_or_default(key), (random, positions.shape[1]), dtype)
    return marks, jnp.vstack([positions, positions + noise * _spreads(coordinates, positions[0])])


def _spreads(coordinates: Coordinates, centre: Position) -> Position:
    """Half a stride, or for a coordinate with units, the typical size of its array's entries."""
    spreads = []
    for mark, share in zip(coordinates.marks, coordinates.split(centre), strict=True):
        size, strides = jnp.sqrt(jnp.square(share).sum() / max(len(share), 1)), mark.strides()
        spreads.append(jnp.where(np.isinf(strides), jnp.where(size > 0, size, 1), strides / 2))
    return coordinates.join(spreads).astype(centre.dtype)
