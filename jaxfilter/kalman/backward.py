"""The backward pass: smoothed moments, and draws from the posterior."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxfilter.core.arrays import product
from jaxfilter.core.matrices import Matrix, diagonal, identity
from jaxfilter.factors.factor import (
    Factor,
    add,
    covariance,
    draw,
    finite_covariance,
    is_close,
    transform,
)
from jaxfilter.factors.operations import compact, marginal
from jaxfilter.kalman import adjoint
from jaxfilter.kalman.forward import Record
from jaxfilter.kalman.halves import Lookback
from jaxfilter.kalman.recursion import Recursion, reused
from jaxfilter.kalman.round_trip import Backward, round_trip
from jaxfilter.kalman.system import Plan, System
from jaxfilter.kernel.cotangents import tangent_only

SMOOTHED = ("smoothed_mean", "smoothed_cov", "smoothed_variance", "smoothed_finite", "lag_one_cov")


class _State(NamedTuple):
    """Of the sources given all the data. Only derivatives need the information."""

    factor: Factor | None
    information: adjoint.Information | None


def run_smoother(system: System, plan: Plan, names: Collection[str]) -> dict[str, Array]:
    """The outputs of both passes in `names`. With draws, the mean becomes a sample."""
    covariances = any(name in names for name in SMOOTHED[1:])
    samples = system.last_draws is not None

    unread = {
        "gain": not plan.dense,
        "matrices": not plan.dense,
        "around": True,
        "lookback.next_basis": not (plan.dense or "lag_one_cov" in names),
        "lookback.reversal.residual": not (covariances or samples),
    }

    def turn(predicted: Factor) -> tuple[_State, tuple]:
        dtype = predicted.basis.dtype
        costate, mean = (jnp.zeros(size, dtype) for size in predicted.basis.shape[:2])
        sources = predicted.with_basis(identity(len(mean), dtype))
        if system.last_draws is not None:
            mean += draw(sources, system.last_draws[: len(mean)])
        state = _State(sources, None)
        if plan.dense:
            state = _State(compact(sources), adjoint.no_information(predicted, looks_back=True))
        return state if covariances else _State(None, None), (mean, costate if plan.dense else None)

    recursion = _recursion(frozenset(names), samples)
    backward = Backward(recursion, turn, tuple(field for field in unread if unread[field]))
    return round_trip(system, plan, names, backward)[1]


@reused
def _recursion(names: Collection[str], samples: bool) -> Recursion:
    def covariance_step(later: _State, inputs: tuple, record: Record) -> tuple:
        if later.factor is None:
            return later, (record, {}), None
        lookback = record.lookback
        noise, information, missed = lookback.reversal.residual, None, None
        if later.information:
            change, missed = _missed_by_frozen_gain(later.information, lookback)
            noise = add(noise, change)
            information, _ = adjoint.step_information(later.information, record, inputs[0])
        factor = compact(marginal(later.factor, lookback.reversal.matrix, noise))
        state = transform(lookback.basis, factor)
        makers: dict[str, Callable[[], Array]] = {
            "smoothed_cov": lambda: covariance(state),
            "smoothed_variance": lambda: diagonal(covariance(state)),
            "smoothed_finite": lambda: finite_covariance(state),
            "lag_one_cov": lambda: _lag_one(later.factor, lookback, missed),  # type: ignore[arg-type]
        }
        outputs = {name: make() for name, make in makers.items() if name in names}
        return _State(factor, information), (record, outputs), None

    def mean_step(later: tuple, gains: tuple, inputs: tuple) -> tuple[tuple, dict[str, Array]]:
        (sources, costate), (record, outputs), (row, taped) = later, gains, inputs
        sources = adjoint.step_sources(sources, record.lookback, taped["decorrelated"], costate)
        if samples:
            residual = record.lookback.reversal.residual
            sources += draw(residual, row.draws[: len(residual.weights)])
        if costate is not None:
            costate, _ = adjoint.step_costate(costate, record, taped["decorrelated"], row)
        mean = taped["predicted_mean"] + product(record.lookback.basis, sources)
        return (sources, costate), outputs | {"smoothed_mean": mean}

    def settled(new: _State, old: _State, tolerance: float) -> Array:
        if new.factor is None or old.factor is None:
            return jnp.array(True)
        return is_close(new.factor, old.factor, tolerance)

    return Recursion(covariance_step, mean_step, settled)


def _missed_by_frozen_gain(later: adjoint.Information, lookback: Lookback) -> tuple[Factor, Matrix]:
    """What the smoothed covariances lack while the reversal's matrix is held constant.

    Its residual η is then correlated with the next sources z', in the tangent only.
    Returns the change in Cov(z), as a factor, and Cov(η, z') given all the data.
    """
    gain, leak = lookback.reversal.matrix, adjoint.leak_to_state(lookback)
    assert leak is not None and lookback.reversal.leak is not None and later.times_cov is not None
    cross = lookback.reversal.leak - product(leak, later.times_cov)
    half = product(cross, gain.T)
    change = half + half.T - finite_covariance(transform(leak, later.factor))
    return Factor(identity(len(gain), gain.dtype), tangent_only(change)), cross


def _lag_one(later: Factor, lookback: Lookback, missed: Matrix | None) -> Matrix:
    """Cov(x', x) given all the data, from the smoothed factor of the next sources."""
    current = transform(lookback.basis, transform(lookback.reversal.matrix, later))
    cov = covariance(transform(lookback.next_basis, later), current.basis)
    if missed is None:
        return cov
    return cov + product(lookback.next_basis, product(lookback.basis, missed).T)
