"""Scalar operations that stay finite, with their derivatives, at and near zero."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

# The spacing of the floating-point numbers near a value, as a share of what must be told apart.
COARSEST_SPACING = 0.02


def epsilon(array: Array) -> float:
    return float(jnp.finfo(array.dtype).eps)


@jax.custom_jvp
def drop_noise(value: Array, noise: Array) -> Array:
    """Zero the entries that are smaller than their own rounding error, `noise`.

    Left in, the residue of cancelling a variance of 1e10 would pass for real variance.
    """
    return jnp.where(abs(value) < noise, 0, value)


@drop_noise.defjvp
def _drop_noise_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # An entry that happens to be zero still moves with the parameters.
    # The value says so too, since JAX may forget this rule before a second derivative.
    value, noise = primals
    return value - jax.lax.stop_gradient(jnp.where(abs(value) < noise, value, 0)), tangents[0]


def vanishes(variance: Array) -> Array:
    """A GPU keeps subnormal numbers, whose reciprocals overflow. A CPU takes them for zero."""
    return variance < jnp.finfo(variance.dtype).tiny


@jax.custom_jvp
def reciprocal(variance: Array) -> Array:
    """1 / variance, or 0 where there is no variance."""
    return 1 / jnp.where(vanishes(variance), jnp.inf, variance)


@reciprocal.defjvp
def _reciprocal_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # The usual rule forms the square, which overflows float32 in small units.
    result = reciprocal(*primals)
    return result, -(tangents[0] * result) * result


def root(variance: Array) -> Array:
    """The square root, with a zero derivative at zero in place of an infinite one."""
    none = variance <= 0
    return jnp.where(none, 0, jnp.sqrt(jnp.where(none, 1, variance)))


def compensated_add(total: tuple[Array, Array], term: Array) -> tuple[Array, Array]:
    """Kahan's summation on (sum, excess), for float32 sums of a million terms."""
    running, excess = total
    corrected = term - excess
    updated = running + corrected
    return updated, jax.lax.stop_gradient((updated - running) - corrected)
