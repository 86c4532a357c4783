"""The gradient of the log-likelihood in every array of a system, from one backward pass.

Unlike automatic differentiation, this pass settles as the filter does, and shares its
covariance half between series. It also needs no derivative of a factorisation, so it is
exact in directions that would raise the rank of a singular covariance.
"""

from collections.abc import Collection
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxfilter.core import xla
from jaxfilter.core.arrays import product
from jaxfilter.core.matrices import Matrix, Vector, diagonal
from jaxfilter.core.rounding import root
from jaxfilter.factors.factor import Factor, finite_covariance, is_close, transform
from jaxfilter.kalman import adjoint
from jaxfilter.kalman.forward import Record
from jaxfilter.kalman.recursion import Recursion, reused
from jaxfilter.kalman.round_trip import Backward, round_trip
from jaxfilter.kalman.system import Plan, System

# Each gradient is named by the path of its array in a `System`.
START_MEAN, START_COV, Y = "start.mean", "start.noise.cov", "rows.y"
F, B, Q = (f"rows.transition.{field}" for field in ("matrix", "offset", "noise.cov"))
H, D, R = (f"rows.observation.{field}" for field in ("matrix", "offset", "noise.cov"))


def is_gradient(name: str) -> bool:
    """A covariance has its gradient in its `cov`, and not in its factors."""
    factors = ("noise.basis", "noise.weights", "start.diffuse", "start.excess")
    return name.startswith(("start.", "rows.")) and not name.endswith(factors)


def zero_sums(system: System, names: Collection[str]) -> dict[str, Array]:
    """For the gradients in the arrays that are the same at all steps."""
    return {
        name: jnp.zeros(array.shape[1:], array.dtype)
        for name, array in system.by_path().items()
        if name in names and name.startswith("rows.") and array.shape[0] == 1
    }


class _Carry(NamedTuple):
    costate: Vector
    sources: Vector | None
    sums: dict[str, Array]


def run_score(system: System, plan: Plan, names: Collection[str]) -> dict[str, Array]:
    """The gradients and the forward outputs in `names`."""
    looks_back = F in names or H in names

    def turn(predicted: Factor) -> tuple[adjoint.Information, _Carry]:
        dtype = predicted.basis.dtype
        costate, sources = (jnp.zeros(size, dtype) for size in predicted.basis.shape[:2])
        sums = zero_sums(system, names)
        information = adjoint.no_information(predicted, looks_back)
        return information, _Carry(costate, sources if looks_back else None, sums)

    unread = ["gain.certain", "gain.log_normaliser", "lookback.reversal.residual", "around"]
    if not looks_back:
        unread.append("lookback")
    elif not plan.dense:
        unread.append("lookback.next_basis")
    backward = Backward(_recursion(frozenset(names)), turn, tuple(unread))
    (information, carry), outputs = round_trip(system, plan, names, backward)
    at_start = {
        START_MEAN: carry.costate,
        START_COV: in_covariance(carry.costate, finite_covariance(information.factor)),
    }
    return outputs | at_start | {name: total[None] for name, total in carry.sums.items()}


@reused
def _recursion(names: Collection[str]) -> Recursion:
    def covariance_step(later: adjoint.Information, inputs: tuple, record: Record) -> tuple:
        """The part of each gradient that is the same whatever the data."""
        record = adjoint.without_overflow(record, inputs[0])
        information, found = adjoint.step_information(later, record, inputs[0])
        recorrelate = record.gain.decorrelate.T
        fixed = {
            Q: finite_covariance(later.factor),
            R: finite_covariance(transform(recorrelate, found.decorrelated)),
        }
        if found.times_cov is not None:
            after_transition, after_observation = found.times_cov
            to_state = record.lookback.basis.T
            fixed[F] = product(after_transition, to_state)
            fixed[H] = product(recorrelate, after_observation, to_state)
        return information, (record, fixed), None

    def mean_step(later: _Carry, gains: tuple, inputs: tuple) -> tuple[_Carry, dict[str, Array]]:
        (record, fixed), (row, taped) = gains, inputs
        taped = adjoint.without_overflow(taped, row)
        costate, on_y = adjoint.step_costate(later.costate, record, taped["decorrelated"], row)
        terms = {
            Y: -on_y,
            B: later.costate,
            D: on_y,
            Q: in_covariance(later.costate, fixed[Q]),
            R: in_covariance(on_y, fixed[R]),
        }
        if (sources := later.sources) is not None:
            sources = adjoint.step_sources(
                sources, record.lookback, taped["decorrelated"], later.costate
            )
            smoothed = taped["predicted_mean"] + product(record.lookback.basis, sources)
            terms[F] = jnp.outer(later.costate, smoothed) - fixed[F]
            terms[H] = jnp.outer(on_y, smoothed) - fixed[H]
        terms = {name: term for name, term in terms.items() if name in names}
        sums = {name: total + terms.pop(name) for name, total in later.sums.items()}
        return _Carry(costate, sources, sums), terms

    return Recursion(covariance_step, mean_step, _has_settled)


def _has_settled(new: adjoint.Information, old: adjoint.Information, tolerance: float) -> Array:
    if xla.is_small(len(new.factor.basis)):
        return is_close(new.factor, old.factor, tolerance)
    # The last pivots of a large N never stop moving with the rounding, but N itself does.
    now, before = finite_covariance(new.factor), finite_covariance(old.factor)
    std = root(diagonal(now))
    return ~(abs(now - before) > tolerance * jnp.outer(std, std)).any()


def in_covariance(costate: Vector, information: Matrix) -> Matrix:
    return (jnp.outer(costate, costate) - information) / 2
