"""Sum the rows of a table and their outer products, in one pass and without copying it."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxfilter.core import xla
from jaxfilter.core.arrays import product
from jaxfilter.core.rounding import compensated_add
from jaxfilter.kernel import modes
from jaxfilter.static.rows import SAMPLED_ROWS


class Scatter(NamedTuple):
    """The sums of 1, y and y·yᵀ over the rows y = (x − origin)·basis."""

    rows: Float[Array, ""]
    total: Float[Array, " d"]
    products: Float[Array, "d d"]

    def covariance(self, centre: bool) -> Float[Array, "d d"]:
        about_mean = self.total[:, None] * (self.total / self.rows) if centre else 0
        return (self.products - about_mean) / (self.rows - 1)


def rough_mean(x: Array | np.ndarray) -> Array | np.ndarray:
    """Near enough to the mean for little to cancel, and exact for a constant column."""
    return x[0] + (x[:: -(-len(x) // SAMPLED_ROWS)] - x[0]).mean(0)


def scatter_of(x: Float[Array, "rows d"], origin: Array, basis: Array | None) -> Scatter:
    length = xla.rows_per_product(x.shape[1])
    whole, sums = len(x) // length, _no_sums(x.shape[1], x.dtype)

    def add(index: Array, sums: tuple) -> tuple:
        return _add(
            sums, lax.dynamic_slice_in_dim(x, index * length, length) - origin, length, basis
        )

    if whole:
        sums = lax.fori_loop(0, whole, add, sums)
    if rest := len(x) % length:
        sums = _add(sums, x[-rest:] - origin, rest, basis)
    return Scatter(*(total for total, _ in sums))


def scatter_of_blocks(
    blocks: Iterable[np.ndarray], origin: np.ndarray, basis: Array | None, dtype: DTypeLike
) -> Scatter:
    """Of `host_blocks`. The origin is taken off before the type can round anything."""
    sums = _no_sums(len(origin), dtype)
    for block in blocks:
        offsets = xla.host_buffer((xla.rows_per_product(len(origin)), len(origin)), dtype)
        with np.errstate(invalid="ignore", over="ignore"):
            np.subtract(block, origin, out=offsets[: len(block)])
        offsets[len(block) :] = 0
        earlier, sums = sums, _add(sums, offsets, len(block), basis)
        jax.block_until_ready(earlier)  # or the blocks would pile up in memory
    return Scatter(*(total for total, _ in sums))


def host_blocks(chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The rows again, in blocks of one length but for the last, so that one program serves."""
    held: list[np.ndarray] = []
    count = 0
    for chunk in chunks:
        length = xla.rows_per_product(chunk.shape[1])
        cuts = [0, *range(length - count, len(chunk), length), len(chunk)]
        for start, stop in itertools.pairwise(cuts):
            count += stop - start
            if count == length:
                yield np.vstack([*held, chunk[start:stop]]) if held else chunk[start:stop]
                held, count = [], 0
            else:
                held.append(chunk[start:stop].copy())  # a reader may reuse its buffer
    if held:
        yield np.vstack(held)


def _no_sums(size: int, dtype: DTypeLike) -> tuple:
    return tuple((np.zeros((size,) * axes, dtype),) * 2 for axes in range(3))


@modes.jit
def _add(sums: tuple, offsets: Array, count: int, basis: Array | None) -> tuple:
    rows = offsets if basis is None else product(offsets, basis)
    terms = jnp.asarray(count, rows.dtype), *xla.sum_and_square(rows)
    return tuple(map(compensated_add, sums, terms))
