"""What a static estimator returns."""

from jaxtyping import Array, Int

from jaxfilter.core.arrays import central_interval
from jaxfilter.models.priors import Gaussian


class Estimate(Gaussian):
    """An estimate, `mean`, with the covariance of its error. It can serve as a prior.

    Attributes:
        status: Zero, or the bits of `Status` that say what went wrong.
    """

    status: Int[Array, ""]

    def __init__(self, mean: Array, cov: Array, status: Int[Array, ""]) -> None:
        super().__init__(mean, cov)
        self.status = status

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """The lower and upper ends of each component's central interval."""
        return central_interval(self.mean, self.std, level)
