"""The moments of a function of a Gaussian, on their own."""

from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from jaxfilter.core.arrays import check_count
from jaxfilter.core.matrices import widen
from jaxfilter.core.memory import check_room
from jaxfilter.core.status import first_of, reported
from jaxfilter.factors.factor import covariance, differentiate_densely, finite_covariance
from jaxfilter.factors.triangle import triangle_of
from jaxfilter.inference.assembly import assemble, blank_data, prepare
from jaxfilter.inference.outcome import explain
from jaxfilter.inference.results import Transformed
from jaxfilter.kalman.halves import push
from jaxfilter.kalman.linearisation import linearise
from jaxfilter.kalman.methods import Method, Rule, read_rule
from jaxfilter.kalman.system import Curve, Stage, Start
from jaxfilter.kernel import modes
from jaxfilter.models.linear import Linear
from jaxfilter.models.nonlinear import Nonlinear
from jaxfilter.models.priors import Gaussian
from jaxfilter.models.state_space import StateSpaceModel
from jaxfilter.montecarlo.drawing import drawn, moments, move


class MonteCarlo(eqx.Module):
    """For `transform`: the moments of this many random draws."""

    key: PRNGKeyArray
    samples: int = eqx.field(static=True, default=10_000)

    def __check_init__(self) -> None:
        check_count("samples", self.samples)


def transform(
    function: Callable | Nonlinear | Linear,
    gaussian: Gaussian,
    method: Method | MonteCarlo | None = None,
    *,
    angles: Sequence[int] = (),
) -> Transformed:
    """The mean and covariance of function(x), for x ~ gaussian.

    Args:
        function: Of one vector. A `Nonlinear` or `Linear` adds its noise.
        gaussian: The distribution of x.
        method: `Extended()` for the first-order Taylor series, which is the default,
            `Unscented()`, or `MonteCarlo(key)`.
        angles: The indices of the outputs that are angles, for a plain function.

    Examples:
        >>> import jaxfilter as jf
        >>> square = jf.transform(lambda x: x**2, jf.Gaussian(1, 4), jf.Unscented())
        >>> print(f"{square.mean[0]:.1f} {square.cov[0, 0]:.1f}")
        5.0 48.0
    """
    if not isinstance(gaussian, Gaussian):
        raise TypeError(f"gaussian must be a Gaussian, but is {type(gaussian).__name__}.")
    if not isinstance(method, Method | MonteCarlo | None):
        raise TypeError(
            f"method must be Extended, Unscented, MonteCarlo or a Method, but is {method!r}."
        )
    if not isinstance(function, Nonlinear | Linear):
        function = Nonlinear(function, 0, angles)
    elif len(angles):
        raise ValueError("angles go with a plain function. Give them to Nonlinear instead.")
    # It is the first predicted observation of a model that stands still.
    model = StateSpaceModel(gaussian, Nonlinear(_unchanged, 0), function)
    return reported(
        *_transform(model, method if isinstance(method, MonteCarlo) else read_rule(method))
    )


def _unchanged(state: Array) -> Array:
    return state


@modes.jit
def _transform(
    model: StateSpaceModel, method: Rule | MonteCarlo
) -> tuple[Transformed, Int[Array, ""]]:
    (model,) = prepare(model)
    system, status = assemble(model, blank_data(model, 1, None, None))
    start = jax.tree.map(lambda x: x[0], system.start)
    part = jax.tree.map(lambda x: x[0, 0], system.rows.observation)
    if isinstance(method, MonteCarlo):
        result = _sampled(method, start, part)
    else:
        result = differentiate_densely(_linearised, method, start, part)
    failed = ~jnp.isfinite(result.mean + result.std).all()
    return result, first_of(status[0], explain(False, failed))


def _linearised(rule: Rule, start: Start, part: Stage | Curve, dense: bool) -> Transformed:
    factor = start.noise.factor(dense)
    local = linearise(rule.method, part, start.mean, triangle_of(factor))
    image = push(local, factor, dense)
    cross = finite_covariance(image, widen(factor.basis, image.basis.shape[1]))
    return Transformed(local.value, covariance(image), cross.T)


def _sampled(method: MonteCarlo, start: Start, part: Stage | Curve) -> Transformed:
    (state_key, noise_key), count = jax.random.split(method.key), method.samples
    check_room("samples", count, 4 * len(start.mean))  # the draws, their images, and both joined
    states = start.mean + drawn(start.noise, state_key, count)
    images, _ = move(part, states, drawn(part.noise, noise_key, count), noise_key)
    size = images.shape[1]
    angles = tuple(index % size for index in part.angles)
    mean, cov = moments(
        jnp.hstack([images, states]), jnp.full(count, 1 / count, states.dtype), angles
    )
    return Transformed(mean[:size], cov[:size, :size], cov[size:, :size])
