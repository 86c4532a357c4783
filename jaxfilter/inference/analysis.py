"""What a design will reach, found without any data."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxfilter.core.arrays import check_count, product
from jaxfilter.core.matrices import Flag, Matrix, diagonal, identity
from jaxfilter.core.rounding import epsilon
from jaxfilter.core.status import Status, first_of, flag, reported, spoil
from jaxfilter.core.stein import solve_stein
from jaxfilter.factors.covariance import factored
from jaxfilter.factors.factor import Factor, covariance, transform
from jaxfilter.factors.operations import condition
from jaxfilter.inference.assembly import assemble, blank_data, prepare
from jaxfilter.inference.outcome import Problem, solve
from jaxfilter.inference.results import Covariances
from jaxfilter.kalman.halves import push
from jaxfilter.kalman.system import Rows
from jaxfilter.kernel import modes
from jaxfilter.models.parameters import varies_in_time
from jaxfilter.models.state_space import StateSpaceModel, uncontrolled

_FIELDS = ("cov", "predicted_cov", "innovation_cov", "gain")
_MOST_ITERATIONS = 1000


def covariance_sequence(model: StateSpaceModel, steps: int) -> Covariances:
    """The covariances and gains of the first `steps` steps, with everything observed."""
    result = _covariance_sequence(model, steps=check_count("steps", steps))
    return reported(result, result.status)


def steady_state(model: StateSpaceModel) -> Covariances:
    """The covariances and the gain that the filter tends to, whatever its prior.

    Solves the Riccati equation by Newton's method (Hewer, 1971), which allows singular
    noise, and takes few iterations even where the filter takes millions of steps.

    Examples:
        >>> import jaxfilter as jf
        >>> walk = jf.StateSpaceModel(jf.Diffuse(1), jf.Linear(1, 1), jf.Linear(1, 1))
        >>> print(f"{jf.steady_state(walk).gain[0, 0]:.4f}")
        0.6180
    """
    result = _steady_state(model)
    return reported(result, result.status)


def without_data(model: StateSpaceModel, steps: int) -> Problem:
    (model,) = prepare(model)
    if not model.is_linear:
        raise ValueError("The covariances of a nonlinear model depend on the data. Use filter.")
    model = StateSpaceModel(model.prior, *map(uncontrolled, (model.transition, model.observation)))
    return Problem(*assemble(model, blank_data(model, steps, None, None)), ())


@partial(modes.jit, static_argnames="steps")
def _covariance_sequence(model: StateSpaceModel, steps: int) -> Covariances:
    problem = without_data(model, steps)
    outputs = solve(problem, _FIELDS)
    return Covariances(**{name: outputs[name] for name in (*_FIELDS, "status")})


@modes.jit
def _steady_state(model: StateSpaceModel) -> Covariances:
    if varies_in_time(model):
        raise ValueError("A model with PerStep arrays has no steady state.")
    system, status, *_ = without_data(model, 1)
    row = jax.tree.map(lambda x: x[0, 0], system.rows)
    fixed = lax.stop_gradient(row)

    def iterate(loop: tuple) -> tuple:
        done, old, _, found = loop
        new, stable = _newton_step(old, fixed)
        moved = abs(diagonal(new - old)) > epsilon(new) ** 0.5 * diagonal(new)
        return done + 1, new, moved.any(), found | stable

    noise = fixed.stages[0].noise.cov
    start = identity(len(noise), noise.dtype) + noise
    _, predicted, _, found = lax.while_loop(
        lambda loop: (loop[0] < _MOST_ITERATIONS) & (loop[2] | ~loop[3]),
        iterate,
        (0, start, jnp.array(True), jnp.array(False)),
    )
    # At the solution, two steps of Newton's method have its first three derivatives.
    predicted = lax.fori_loop(0, 2, lambda _, cov: _newton_step(cov, row)[0], predicted)

    status = first_of(status[0], flag(Status.NO_STEADY_STATE, ~found))
    gain, image, filtered = _observe(predicted, row)
    fields = covariance(filtered), predicted, covariance(image), gain
    return Covariances(
        status=status,
        **{name: spoil(x, status) for name, x in zip(_FIELDS, fields, strict=True)},
    )


def _observe(predicted: Matrix, row: Rows) -> tuple[Matrix, Factor, Factor]:
    belief = factored(predicted).factor(dense=True)
    image = push(row.stages[1], belief, dense=True)
    gain, filtered = condition(image, belief.basis, jnp.ones(row.y.shape, bool))
    return gain.overall(), image, filtered


def _newton_step(predicted: Matrix, row: Rows) -> tuple[Matrix, Flag]:
    """The covariance that this one's gain would reach, if it is stable; else the next."""
    transition, observation = row.stages
    gain, _, filtered = _observe(predicted, row)
    through = product(transition.matrix, gain)
    closed_loop = transition.matrix - product(through, observation.matrix)
    noise = covariance(transform(through, observation.noise.factor(dense=True)))
    noise += transition.noise.cov
    trial = lax.stop_gradient(closed_loop)
    stable = jnp.isfinite(solve_stein(trial, trial, lax.stop_gradient(noise))).all()
    closed_loop = jnp.where(stable, closed_loop, 0)
    reached = solve_stein(closed_loop, closed_loop, noise)
    following = covariance(push(transition, filtered, dense=True))
    return jnp.where(stable, (reached + reached.T) / 2, following), stable
