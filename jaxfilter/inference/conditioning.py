"""Notice diffuse states that only rounding would tell apart in the first observations."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxfilter.core.arrays import product
from jaxfilter.core.rounding import epsilon, reciprocal
from jaxfilter.inference.system import System

# Fewer states cannot be that alike, and for more the check would cost too much.
_CHECKED_SIZES = range(5, 129)
_LEAST_SINGULAR_VALUE = 1e-12


def are_alike_at_first(system: System) -> Bool[Array, " #series"]:
    """Either their singular values fade into rounding, or some vanish among states that turn.

    Other unobservable states cancel exactly, and do no harm.
    """
    flat, rows = system.start.flat, system.rows
    if flat is None or rows.functions or flat.shape[-1] not in _CHECKED_SIZES:
        return jnp.zeros(1, bool)
    matrices = lax.stop_gradient([stage.matrix for stage in rows.stages])
    series = max(len(x) for x in matrices)
    steps = min(flat.shape[-1], rows.y.shape[1])
    first = (jnp.broadcast_to(x[:, :steps], (series, steps, *x.shape[2:])) for x in matrices)
    return jax.vmap(_fade, (None, 0, 0))(flat[0], *first)


def _fade(
    flat: Float[Array, " n"], moves: Float[Array, "steps n n"], sees: Float[Array, "steps m n"]
) -> Bool[Array, ""]:
    def step(directions: Array, matrices: tuple) -> tuple[Array, Array]:
        return product(matrices[0], directions), product(matrices[1], directions)

    seen = lax.scan(step, jnp.diag(flat), (moves, sees))[1].reshape(-1, len(flat))
    for axis in 0, 1, 0:  # so that the units of neither states nor sensors matter
        seen *= reciprocal(abs(seen).max(axis, keepdims=True))
    values = jnp.linalg.svd(jnp.where(jnp.isfinite(seen), seen, 0), compute_uv=False)
    values, eps = values / values[0], epsilon(values)
    least = max(4 * eps, _LEAST_SINGULAR_VALUE)
    lost = (jnp.arange(len(values)) < seen.any(0).sum()) & (values < least)
    turning = (moves[0] * moves[0].T < 0) & seen.any(0)
    return lost.any() & (((values > 16 * eps) & (values < eps**0.5)).any() | turning.any())
