"""The gradient of the log-likelihood when each step is linearised around the belief.

The linear score gives the gradient in each step's matrix, value and noise. Those came from
the parameters, but also from the mean and the covariance, so part of the gradient *feeds
back* into the pass. The derivative in a covariance is (costate·costateᵀ − information)/2, and it
keeps that form if the information gains an *excess*, which need not be positive.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxfilter.core.arrays import product
from jaxfilter.core.matrices import Matrix, Vector, identity, sandwich
from jaxfilter.factors.factor import Factor, finite_covariance, transform
from jaxfilter.kalman import adjoint
from jaxfilter.kalman.forward import Record
from jaxfilter.kalman.linearisation import Relinearisation, relinearisations
from jaxfilter.kalman.recursion import undivided
from jaxfilter.kalman.round_trip import Backward, round_trip
from jaxfilter.kalman.score import START_COV, START_MEAN, Y, in_covariance, zero_sums
from jaxfilter.kalman.system import Curve, Plan, Rows, System

_UNREAD = (
    "gain.certain",
    "gain.log_normaliser",
    "lookback.reversal.residual",
    "lookback.next_basis",
    "matrices",
    "around.filtered.cov",
    "around.sources",
)


class _Adjoint(NamedTuple):
    """`sources` is Cov(z, x)·costate, and the information's `times_cov` includes the excess."""

    costate: Vector
    sources: Vector
    information: adjoint.Information
    excess: Matrix

    def total_information(self) -> Matrix:
        return finite_covariance(self.information.factor) + self.excess


class _Pulled(NamedTuple):
    """The gradients in what a linearisation was made from."""

    arrays: dict[str, Array]
    mean: Vector
    cov: Matrix | None


def run_feedback(system: System, plan: Plan, names: Collection[str]) -> dict[str, Array]:
    """As `run_score`, for a system with a rule."""

    def turn(predicted: Factor) -> tuple[tuple, None]:
        zeros = jnp.zeros_like(predicted.basis)
        later = _Adjoint(zeros[0], zeros[0], adjoint.no_information(predicted, True), zeros)
        return (later, zero_sums(system, names)), None

    def step(state: tuple, inputs: tuple, record: Record) -> tuple[tuple, dict[str, Array], None]:
        (later, sums), (row, taped) = state, inputs
        predicted, decorrelated = taped["predicted_mean"], taped["decorrelated"]
        filtered = predicted + product(record.gain.matrix, decorrelated)
        assert record.around is not None
        belief = Factor(record.lookback.basis, record.around.variances)
        moving, seeing = relinearisations(plan.method, row, belief, record.around.filtered)
        later, terms = _before_transition(later, moving, row, filtered, record, names)
        later, more = _before_observation(
            later, seeing, row, predicted, decorrelated, record, names
        )
        terms = {name: term for name, term in (terms | more).items() if name in names}
        later = adjoint.without_overflow(later, row)
        sums = {name: total + terms.pop(name) for name, total in sums.items()}
        return (later, sums), terms, None

    backward = Backward(undivided(step), turn, _UNREAD)
    ((first, sums), _), outputs = round_trip(system, plan, names, backward)
    at_start = {
        START_MEAN: first.costate,
        START_COV: in_covariance(first.costate, first.total_information()),
    }
    return outputs | at_start | {name: total[None] for name, total in sums.items()}


def _before_transition(
    later: _Adjoint,
    again: Relinearisation,
    row: Rows,
    mean: Vector,
    record: Record,
    names: Collection[str],
) -> tuple[_Adjoint, dict[str, Array]]:
    assert record.around is not None
    part, lookback = row.transition, record.lookback
    matrix, pull_back = _linearise_again(again, mean, names)
    information, times_cov = adjoint.information_before_transition(
        later.information, lookback, matrix
    )
    sources = product(lookback.reversal.matrix, later.sources)
    assert times_cov is not None
    on_noise = in_covariance(later.costate, total := later.total_information())
    pulled = pull_back(
        later.costate,
        product(jnp.outer(later.costate, sources) - times_cov, lookback.basis.T),
        on_noise,
        (later.costate != 0).any() | (total != 0).any(),  # whether any data follow
    )
    back = matrix.T
    earlier = _Adjoint(
        product(back, later.costate), sources, information, sandwich(back, later.excess)
    )
    if isinstance(part, Curve):
        earlier = _feed_back(
            earlier, pulled.mean - earlier.costate, pulled.cov, record.around.cross
        )
    return earlier, pulled.arrays


def _before_observation(
    later: _Adjoint,
    again: Relinearisation,
    row: Rows,
    mean: Vector,
    decorrelated: Vector,
    record: Record,
    names: Collection[str],
) -> tuple[_Adjoint, dict[str, Array]]:
    assert record.around is not None
    part, gain, basis = row.observation, record.gain, record.lookback.basis
    matrix, pull_back = _linearise_again(again, mean, names)
    information, on_decorrelated, times_cov = adjoint.information_before_observation(
        later.information, record, matrix
    )
    costate, on_y = adjoint.costate_before_observation(later.costate, gain, decorrelated, matrix)
    sources = later.sources + product(record.lookback.gain, decorrelated)
    recorrelate, overall = gain.decorrelate.T, gain.overall().T
    in_noise = finite_covariance(transform(recorrelate, on_decorrelated))
    assert times_cov is not None
    pulled = pull_back(
        on_y,
        product(jnp.outer(on_y, sources) - product(recorrelate, times_cov), basis.T),
        in_covariance(on_y, in_noise + sandwich(overall, later.excess)),
        row.observed.any(),
    )
    kept = identity(len(mean), mean.dtype) - product(matrix.T, overall)
    earlier = _Adjoint(costate, sources, information, sandwich(kept, later.excess))
    if isinstance(part, Curve):
        beyond = pulled.mean - product(matrix.T, on_y)
        earlier = _feed_back(earlier, beyond, pulled.cov, basis * record.around.variances)
    return earlier, pulled.arrays | {Y: pulled.arrays.get(Y, 0) - jnp.where(row.observed, on_y, 0)}


def _linearise_again(
    again: Relinearisation, mean: Vector, names: Collection[str]
) -> tuple[Matrix, Callable[..., _Pulled]]:
    """The step's matrix, and the map from the gradients in its value, matrix and noise."""
    wanted = {path: leaf for path, leaf in again.arrays.items() if path in names}
    change = None if again.belief is None else jnp.zeros_like(again.belief.basis)
    (_, matrix, _), transposed = jax.vjp(again, wanted, mean, change)

    def pull_back(value: Vector, matrix: Matrix, noise: Matrix, used: Array) -> _Pulled:
        # A function need not have a derivative at a step that does not use it.
        gradients = transposed((value, matrix, noise))
        return _Pulled(*jax.tree.map(lambda x: jnp.where(used, x, 0), gradients))

    return matrix, pull_back


def _feed_back(at: _Adjoint, on_mean: Vector, on_cov: Matrix | None, cross: Matrix) -> _Adjoint:
    """Add gradients in the mean and the covariance of a state x. `cross` is Cov(x, z)."""
    assert at.information.times_cov is not None
    costate, shift = at.costate + on_mean, product(cross.T, on_mean)
    excess = at.excess + jnp.outer(costate, on_mean) + jnp.outer(on_mean, at.costate)
    times_cov = (
        at.information.times_cov + jnp.outer(costate, shift) + jnp.outer(on_mean, at.sources)
    )
    if on_cov is not None:
        twice = on_cov + on_cov.T
        excess, times_cov = excess - twice, times_cov - product(twice, cross)
    return _Adjoint(
        costate, at.sources + shift, at.information._replace(times_cov=times_cov), excess
    )
