"""How a step of the smoother changes with the system, to first order.

Each change in the model acts as a push on the estimate. Those up to a step reach it through the
filtered state, and those after it through its sources z, as the smoother's own corrections do.
"""

from collections.abc import Collection
from typing import NamedTuple

import jax.numpy as jnp

from jaxfilter.core.arrays import product
from jaxfilter.core.matrices import Matrix, Vector, diagonal, identity, sandwich, with_transpose
from jaxfilter.factors.factor import Factor, finite_covariance
from jaxfilter.kalman import adjoint
from jaxfilter.kalman.forward import Record
from jaxfilter.kalman.system import Rows
from jaxfilter.kalman.tangents import Change, Changes
from jaxfilter.kernel.routines import Outputs


class Later(NamedTuple):
    """A step's sources given all the data, with the changes that it and later steps make."""

    information: adjoint.Information
    costate: Vector
    mean: Vector
    cov: Matrix
    mean_change: Vector
    cov_change: Matrix


def after_the_last(predicted: Factor) -> Later:
    zeros, information = jnp.zeros_like(predicted.basis), adjoint.no_information(predicted, True)
    cov = identity(len(zeros), zeros.dtype) * predicted.weights
    return Later(information, zeros[0], zeros[0], cov, zeros[0], zeros)


def smoother_step(
    later: Later,
    changes: Changes,
    row: Rows,
    record: Record,
    decorrelated: Vector,
    names: Collection[str],
) -> tuple[Later, Outputs]:
    (sensor, filtered, motion, tilt), (moves, _) = changes, adjoint.matrices_of(record, row)
    basis, source_gain, (back, residual, _), next_basis = record.lookback
    information, found = adjoint.step_information(later.information, record, row)
    assert found.times_cov is not None
    # How the estimate of z responds to a push on the next state, and to one on the innovation.
    to_push, to_innovation = (x.T for x in found.times_cov)
    costate, _ = adjoint.step_costate(later.costate, record, decorrelated, row)
    on_filtered = product(later.costate, moves)
    on_innovation = record.gain.precision * decorrelated - product(on_filtered, record.gain.matrix)
    revision = product(back, later.mean)
    sources = product(source_gain, decorrelated) + revision
    cov = sandwich(back, later.cov) + finite_covariance(residual)

    mean_change, cov_change = _effect(motion, -to_push, revision, later.costate, cov)
    mean_change += product(back, later.mean_change)
    cov_change += sandwich(back, later.cov_change)

    eye, cross, pushed = identity(len(cov), cov.dtype), product(basis, cov), product(basis, to_push)
    kept = eye - product(pushed, moves)
    own_mean, own_cov = _effect(filtered, kept, revision, on_filtered, cross)
    own_mean += 0 if tilt is None else product(cross, tilt)
    smoothed_cov = with_transpose(own_cov + sandwich(basis, cov_change)) / 2

    def lag_one() -> Matrix:
        assert later.information.times_cov is not None
        next_kept = eye - product(next_basis, later.information.times_cov.T)
        shared = product(moves, filtered.cov, kept.T) - product(motion.cov, pushed.T)
        shared += product(product(moves, filtered.basis) + motion.basis, cross.T)
        own_basis = product(kept, filtered.basis) - product(pushed, motion.basis)
        sourced = product(later.cov, back.T, own_basis.T)
        sourced += product(later.cov_change, back.T, basis.T)
        return product(next_kept, shared) + product(next_basis, sourced)

    makers = {
        "smoothed_mean": lambda: own_mean + product(basis, mean_change),
        "smoothed_cov": lambda: smoothed_cov,
        "smoothed_finite": lambda: smoothed_cov,
        "smoothed_variance": lambda: diagonal(smoothed_cov),
        "lag_one_cov": lag_one,
    }
    outputs = {name: make() for name, make in makers.items() if name in names}
    seen_mean, seen_cov = _effect(sensor, -to_innovation, sources, on_innovation, cov)
    changed = mean_change + seen_mean, cov_change + seen_cov
    return Later(information, costate, sources, cov, *changed), outputs


def _effect(
    change: Change, response: Matrix, sources: Vector, costate: Vector, cross: Matrix
) -> tuple[Vector, Matrix]:
    """On the mean and covariance of an estimate that has this `response` to the changed vector.

    Args:
        sources: How far the smoothed z is from where the change in the mean holds.
        costate: The changed vector's.
        cross: The covariance of what is estimated with z, given all the data.
    """
    push = change.mean + product(change.basis, sources) + product(change.cov, costate)
    mean = product(response, push) + product(cross, product(costate, change.basis))
    shared = product(response, change.basis, cross.T)
    return mean, sandwich(response, change.cov) + with_transpose(shared)
