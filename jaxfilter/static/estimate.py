"""What a static estimator returns."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxfilter.core.arrays import central_interval, check_level, is_traced
from jaxfilter.core.quantiles import student_quantile
from jaxfilter.kernel import modes
from jaxfilter.kernel.modes import unchecked
from jaxfilter.models.priors import Gaussian

_AS_GOOD_AS_INFINITE = 1e16


class Estimate(Gaussian):
    """An estimate, `mean`, with the covariance of its error. It can serve as a prior.

    Attributes:
        status: Zero, or the bits of `Status` that say what went wrong.
        degrees: Of freedom, in the residuals that estimated the noise. 0 or None if that
            was given.
    """

    status: Int[Array, ""]
    degrees: Int[Array, ""] | None = eqx.field(default=None, kw_only=True)

    def __init__(
        self, mean: Array, cov: Array, status: Int[Array, ""], degrees: Array | None = None
    ) -> None:
        super().__init__(mean, cov)
        self.status, self.degrees = status, degrees

    @unchecked
    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """The ends of each component's central interval, by Student's t if it has `degrees`."""
        if self.degrees is None or not (is_traced(self.degrees) or np.any(self.degrees)):
            return central_interval(self.mean, self.std, level)
        check_level("level", level)
        return _student_interval(self, jnp.asarray((1 - level) / 2, self.mean.dtype))


@modes.jit
def _student_interval(estimate: Estimate, tail: Array) -> tuple[Array, Array]:
    degrees = jnp.asarray(estimate.degrees, tail.dtype)[..., None]
    degrees = jnp.where(degrees > 0, degrees, _AS_GOOD_AS_INFINITE)
    half_width = student_quantile(degrees, tail) * estimate.std
    return estimate.mean - half_width, estimate.mean + half_width
