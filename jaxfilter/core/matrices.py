"""The types of one series' arrays, and a few operations on them."""

from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxfilter.core.arrays import product

Scalar: TypeAlias = Float[Array, ""]
Flag: TypeAlias = Bool[Array, ""]
Vector: TypeAlias = Float[Array, " rows"]
Matrix: TypeAlias = Float[Array, "rows columns"]
Points: TypeAlias = Float[Array, "count size"]
Mask: TypeAlias = Bool[Array, " rows"]


def identity(size: int, dtype: DTypeLike, rows: int | None = None) -> Matrix:
    """The identity, with zero rows added below it up to `rows`."""
    return jnp.asarray(np.eye(rows or size, size), dtype)


def diagonal(matrix: Matrix) -> Vector:
    return jnp.where(identity(len(matrix), bool), matrix, 0).sum(0)


def widen(matrix: Matrix, columns: int) -> Matrix:
    """Add zero columns on the right, up to `columns`."""
    return jnp.pad(matrix, [(0, 0), (0, columns - matrix.shape[1])])


def sandwich(outside: Matrix, inside: Matrix) -> Matrix:
    return product(outside, inside, outside.T)


def with_transpose(matrix: Matrix) -> Matrix:
    return matrix + matrix.T
