"""The fields of a result that cost too much to compute for many sensors, until they are read."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxfilter.core.batching import fused_if_small
from jaxfilter.core.matrices import Matrix, Vector, identity
from jaxfilter.core.memory import check_fits
from jaxfilter.factors.covariance import Noise, factored
from jaxfilter.factors.factor import Factor, add, covariance, diffuse_factor, transform
from jaxfilter.factors.operations import triangularise
from jaxfilter.kalman.halves import correct, observe
from jaxfilter.kalman.system import Stage
from jaxfilter.kernel import modes


class Deferred(eqx.Module):
    """The observation, and the predicted state at each step.

    `finite` and `directions` are those of a `DiffuseBelief`.
    """

    matrix: Float[Array, "*batch #steps m n"]
    variances: Float[Array, "*batch #steps m"]
    finite: Float[Array, "*batch steps n n"]
    directions: Float[Array, "*batch steps n n"] | None

    @modes.jit
    def cov(self) -> Float[Array, "*batch steps m m"]:
        size = self.variances.shape[-1]
        check_fits(
            self.finite[..., 0, 0].size * size**2 * self.finite.itemsize,
            "innovation_cov",
            "Read it from a shorter series.",
        )
        return self._at_each_step(_cov)

    @modes.jit
    def normalise(
        self, innovation: Float[Array, "*batch steps m"]
    ) -> Float[Array, "*batch steps m"]:
        return self._at_each_step(fused_if_small(normalised, self.finite.shape[-1]), innovation)

    def _at_each_step(self, function: Callable, *others: Array) -> Array:
        batch = self.finite.shape[:-2]

        def rows(array: Array) -> Array:
            own = array.shape[len(batch) :]
            return jnp.broadcast_to(array, (*batch, *own)).reshape(-1, *own)

        found = jax.vmap(function)(*jax.tree.map(rows, (self, *others)))
        return found.reshape(*batch, *found.shape[1:])


def _cov(step: Deferred) -> Matrix:
    belief = Factor(identity(len(step.finite), step.finite.dtype), step.finite)
    image = transform(step.matrix, _with_directions(belief, step))
    return covariance(image) + jnp.diag(step.variances)


def normalised(step: Deferred, innovation: Vector) -> Vector:
    """One sensor at a time."""

    def absorb(belief: tuple[Vector, Factor], row: tuple) -> tuple[tuple, Array]:
        (shift, factor), (slopes, variance, y) = belief, (x[None] for x in row)
        sensor = Stage(slopes, None, Noise(variance[None], identity(1, y.dtype), variance))
        update = observe(factor, sensor, ~jnp.isnan(y), False)
        found = correct(shift, update.gain, sensor.at(shift), y)
        return (found.mean, triangularise(update.filtered)), found.normalised[0]

    factor = triangularise(_with_directions(factored(step.finite).factor(False), step))
    rows = step.matrix, step.variances, innovation
    return lax.scan(absorb, (jnp.zeros_like(factor.weights), factor), rows)[1]


def _with_directions(finite: Factor, step: Deferred) -> Factor:
    return finite if step.directions is None else add(finite, diffuse_factor(step.directions))
