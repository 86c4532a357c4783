"""Marks for matrices whose entries limit one another."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxfilter.core.arrays import check_shape, is_traced
from jaxfilter.core.rounding import reciprocal, root
from jaxfilter.core.stein import solve_stein
from jaxfilter.factors.covariance import factor_matrix
from jaxfilter.kernel import modes
from jaxfilter.learning.marks import ANGLE_STRIDE, LOG_STRIDE, Mark, grown, odds_shift, shift_odds


class Covariance(Mark):
    """Learn a covariance matrix, or a stack of them. A vector or a number stays a diagonal.

    The coordinates are the logarithms of the variances, and the angles whose sines are
    the partial correlations (Pinheiro and Bates, 1996). Neither depends on units, and a
    singular matrix, where maxima often lie, is at a finite distance.

    Examples:
        >>> import jaxfilter as jf
        >>> noise = jf.Covariance([[4, 1], [1, 2]], fixed=[[True, False], [False, False]])
    """

    is_matrix: bool = eqx.field(static=True, repr=False)

    def __init__(self, value: Any, *, fixed: Any = None) -> None:
        super().__init__(value, fixed=fixed)
        self.is_matrix = self.value.ndim >= 2

    def __check_init__(self) -> None:
        shape = self.value.shape
        if len(shape) == 3:
            self._matrices()  # each checks itself
            return
        check_shape("The value in Covariance", shape, shape[:1] * 2, ("size",), ())
        if (self.held != self.held.T).any():
            raise ValueError("fixed in Covariance must be symmetric.")
        if is_traced(self):
            return
        matrix, held = np.asarray(self.value), self.held
        if not self.is_matrix:
            matrix, held = np.diag(matrix.ravel()), np.broadcast_to(held, (held.size,) * 2).T
        with jax.ensure_compile_time_eval():
            defects = modes.jit(factor_matrix)(matrix)[1]
        if any(defects) or not ((np.diagonal(matrix) > 0) | held.all(1)).all():
            raise ValueError(
                "The value in Covariance must start symmetric and positive definite, or "
                "semi-definite with variances above zero. To keep a variance at zero, make its "
                "row and column fixed."
            )

    def strides(self) -> Float[np.ndarray, " count"]:
        return np.where(self._variances(), LOG_STRIDE, ANGLE_STRIDE).ravel()[self._cells()]

    def limits(self) -> tuple[Any, Any]:
        return np.where(self._variances(), 0, -math.inf), math.inf

    def _variances(self) -> Bool[np.ndarray, "..."]:
        shape = self.value.shape
        return np.broadcast_to(np.eye(shape[-1], dtype=bool) if self.is_matrix else True, shape)

    def _matrices(self) -> list["Covariance"]:
        """Of a stack."""
        return [Covariance(x, fixed=held) for x, held in zip(self.value, self.held, strict=True)]

    def _cells(self) -> Int[np.ndarray, " count"]:
        """Variances first, so that a survey has lifted a vanishing one before it turns an angle."""
        below = np.tril(~self.held, -1) if self.is_matrix else np.zeros(0)
        return np.r_[np.flatnonzero(self._variances() & ~self.held), np.flatnonzero(below)]

    def _to_grid(self, value: Array) -> Array:
        if value.ndim == 3:
            return jnp.stack(list(map(Covariance._to_grid, self._matrices(), value)))
        diagonal = self._variances()
        logs = jnp.log(jnp.where(diagonal, value, 1) / jnp.where(diagonal, self.value, 1))
        if not self.is_matrix:
            return logs
        correlations = _standardise(value, root(jnp.diagonal(value)))
        angles = _solve_angles(jnp.zeros_like(value), correlations, ~diagonal, strict=False)
        return jnp.where(diagonal, logs, angles)

    def _from_grid(self, grid: Array) -> Array:
        if not self.is_matrix:
            return grown(self.value, grid)
        if grid.ndim == 3:
            return jnp.stack(list(map(Covariance._from_grid, self._matrices(), grid)))
        diagonal = self._variances()
        variances = grown(jnp.diagonal(self.value), jnp.diagonal(grid))
        std = root(variances)
        if (given := self.held & ~diagonal).any():
            grid = _solve_angles(grid, _standardise(self.value, std), given, strict=True)
        rows = _unit_rows(grid)[0] * std[:, None]
        return jnp.where(diagonal, variances, (rows[:, None] * rows).sum(-1))


class Stable(Mark):
    """Learn a square matrix, or a number, whose eigenvalues stay inside the unit circle.

    The entries of a matrix move freely, and a step that leaves the circle is taken back.
    Smooth maps onto the stable matrices depend on the units of the states, or have kinks.
    """

    is_number: bool = eqx.field(static=True, repr=False)

    def __init__(self, value: Any, *, fixed: Any = None) -> None:
        super().__init__(value, fixed=fixed)
        self.is_number = self.value.size == 1

    def __check_init__(self) -> None:
        shape = self.value.shape
        check_shape("The value in Stable", shape, (shape[:1] or ("size",)) * 2, ())
        if is_traced(self):
            return
        matrix = np.atleast_2d(np.asarray(self.value))
        radius = abs(np.linalg.eigvals(matrix)).max() if np.isfinite(matrix).all() else np.nan
        if not radius < 1:
            raise ValueError(
                "The value in Stable must start with its eigenvalues inside the unit circle, but "
                f"the largest has size {radius:.6g}."
            )

    @property
    def stride(self) -> float:
        return LOG_STRIDE if self.is_number else math.inf

    def limits(self) -> tuple[Any, Any]:
        return (-1.0, 1.0) if self.is_number else super().limits()

    def _to_grid(self, value: Array) -> Array:
        return odds_shift(self.value, *self.limits(), value) if self.is_number else value

    def _from_grid(self, grid: Array) -> Array:
        if self.is_number:
            return shift_odds(self.value, *self.limits(), grid)
        matrix = lax.stop_gradient(jnp.where(self.held, self.value, grid))
        unstable = jnp.isnan(solve_stein(matrix, matrix, jnp.zeros_like(matrix))).any()
        return jnp.where(unstable, jnp.nan, grid)


def _standardise(cov: Float[Array, "n n"], std: Float[Array, " n"]) -> Float[Array, "n n"]:
    return cov * reciprocal(std) * reciprocal(std)[:, None]


def _unit_rows(angles: Float[Array, "n n"]) -> tuple[Float[Array, "n n"], Float[Array, "n n"]]:
    """The Cholesky factor of a correlation matrix, and each row's length from each entry on."""
    size = len(angles)
    below = np.tri(size, k=-1, dtype=bool)
    cosines = jnp.where(below, jnp.cos(angles), 1)
    left = jnp.cumprod(jnp.pad(cosines[:, :-1], [(0, 0), (1, 0)], constant_values=1), axis=1)
    return left * jnp.where(below, jnp.sin(angles), jnp.eye(size, dtype=angles.dtype)), left


def _solve_angles(angles: Array, correlations: Array, given: np.ndarray, strict: bool) -> Array:
    """Replace the `given` angles by those that yield these correlations, column by column.

    If none can, the result is NaN when `strict`, and otherwise the nearest.
    """
    index = jnp.arange(len(angles))

    def solve(j: Array, angles: Array) -> Array:
        rows, left = _unit_rows(angles)
        missing = correlations[:, j] - jnp.where(index < j, rows * rows[j], 0).sum(1)
        most = left[:, j] * left[j, j]
        chosen = jnp.asarray(given)[:, j] & (index > j)
        solvable = chosen & (most != 0)
        sines = jnp.where(solvable, missing / jnp.where(solvable, most, 1), 0)
        solved = jnp.arcsin(sines if strict else jnp.clip(sines, -1, 1))
        return jnp.where(chosen[:, None] & (index == j), solved[:, None], angles)

    return lax.fori_loop(0, len(angles) - 1, solve, angles)
