"""How the filter's and the smoother's outputs change with the system, to first order.

An optimal gain's own change has no effect on a covariance, so these recursions need only what the
passes have recorded, and no derivative of a factorisation. They are linear, and JAX transposes
them into one backward pass for cotangents on every output.
"""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxfilter.core.arrays import product
from jaxfilter.core.matrices import Matrix, Vector, diagonal, identity, sandwich
from jaxfilter.core.rounding import reciprocal, root
from jaxfilter.factors.factor import Factor, finite_covariance
from jaxfilter.kalman import adjoint
from jaxfilter.kalman.backward import SMOOTHED
from jaxfilter.kalman.forward import Record, begin, run_forward
from jaxfilter.kalman.linearisation import Relinearisation, relinearisations
from jaxfilter.kalman.methods import read_rule
from jaxfilter.kalman.recursion import merge, split
from jaxfilter.kalman.score import START_COV, START_MEAN, Y
from jaxfilter.kalman.system import Plan, Rows, System
from jaxfilter.kernel.cotangents import forgiving
from jaxfilter.kernel.routines import Outputs

WITH_TANGENTS = {
    *("mean", "cov", "variance", "predicted_mean", "predicted_cov"),
    *("expected", "innovation", "innovation_cov", "normalised", "rejected", *SMOOTHED),
}
_TAPED = "predicted_mean", "mean", "decorrelated"


class _Change(NamedTuple):
    """Of a vector that is made of a step's sources z: in its mean, in its basis, and in the
    covariance of the rest of it.

    Kept apart from the covariance, the basis is never multiplied by a wide prior's variance.
    """

    mean: Vector
    basis: Matrix
    cov: Matrix

    def whole_cov(self, cross: Matrix) -> Matrix:
        """`cross` is the covariance of the vector with z."""
        return self.cov + _twice(product(self.basis, cross.T))

    def through(self, matrix: Matrix, own: "_Change") -> "_Change":
        """Of its image under a map, which adds a change of its `own`."""
        mean, basis = (product(matrix, x) for x in self[:2])
        return _Change(mean + own.mean, basis + own.basis, sandwich(matrix, self.cov) + own.cov)


class _Changes(NamedTuple):
    """At one step: what the observation and the transition add, and the state between them."""

    observation: _Change
    filtered: _Change
    transition: _Change


class _Smoothed(NamedTuple):
    """Of a step's sources given all the data, with the changes that it and later steps make."""

    information: adjoint.Information
    costate: Vector
    mean: Vector
    cov: Matrix
    mean_change: Vector
    cov_change: Matrix


def run_tangents(system: System, changes: Outputs, plan: Plan, names: Collection[str]) -> Outputs:
    """The tangents of the outputs in `names`, from the `changes` in arrays of the system."""
    beginning = begin(system.start, plan)
    forward = run_forward(beginning, system.rows, plan, _TAPED, unread=())
    per_row = {path: x for path, x in changes.items() if path.startswith("rows.")}
    varying, constant = split((system.rows, per_row))
    scanned = varying, forward.tape.records, forward.outputs

    def read(scanned: tuple) -> tuple[Rows, Outputs, Record, Outputs]:
        row, changed = merge(scanned[0], constant)
        return row, changed, *adjoint.without_overflow(scanned[1:], row)

    @partial(jax.checkpoint, prevent_cse=False)
    def there(predicted: _Change, scanned: tuple) -> tuple[_Change, tuple[_Changes, Outputs]]:
        return _filter_step(predicted, *read(scanned), plan, names)

    def back(later: _Smoothed, scanned: tuple) -> tuple[_Smoothed, Outputs]:
        row, _, record, taped = read(scanned[0])
        return _smoother_step(later, scanned[1], row, record, taped["decorrelated"], names)

    zeros = jnp.zeros_like(forward.state.basis)
    first = _Change(changes.get(START_MEAN, zeros[0]), zeros, zeros)
    if START_COV in changes:
        first = _in_the_prior(first.mean, changes[START_COV], beginning[0])
    steps, outputs = lax.scan(there, first, scanned)[1]
    if not any(name in SMOOTHED for name in names):
        return outputs
    sources = finite_covariance(forward.state.with_basis(identity(len(zeros), zeros.dtype)))
    information = adjoint.no_information(forward.state, looks_back=True)
    last = _Smoothed(information, zeros[0], zeros[0], sources, zeros[0], zeros)
    return outputs | lax.scan(back, last, (scanned, steps), reverse=True)[1]


def _in_the_prior(mean: Vector, cov: Matrix, prior: Factor) -> _Change:
    """A change in a variance stretches the basis, which keeps its digits however wide it is."""
    whole = finite_covariance(prior)
    precisions = reciprocal(diagonal(whole))
    stretch = diagonal(cov) * precisions / 2
    is_done = identity(len(cov), bool) & (precisions > 0)
    rest = jnp.where(is_done, 0, cov - _twice(stretch[:, None] * whole))
    return _Change(mean, stretch[:, None] * prior.basis, rest)


def _filter_step(
    predicted: _Change,
    row: Rows,
    changed: Outputs,
    record: Record,
    taped: Outputs,
    plan: Plan,
    names: Collection[str],
) -> tuple[_Change, tuple[_Changes, Outputs]]:
    assert record.around is not None
    (moves, sees), gain, lookback = adjoint.matrices_of(record, row), record.gain, record.lookback
    method, cross = (plan.rule or read_rule(None)).method, record.around.cross
    belief = Factor(lookback.basis, record.around.variances)
    moving, seeing = relinearisations(method, row, belief, record.around.filtered)

    def own_change(
        again: Relinearisation, matrix: Matrix, mean: Vector, x: _Change, cov: Matrix
    ) -> _Change:
        """What a map adds to the change in its image, beyond passing on that of `x`."""
        moved = {path: changed[path] for path in again.arrays if path in changed}
        at = {path: again.arrays[path] for path in moved}, mean, jnp.zeros_like(cov)
        if row.functions:
            moved, x, cov = forgiving((moved, x, cov), ~row.observed.any())
        _, (value, slopes, noise) = jax.jvp(again, at, (moved, x.mean * again.bends, cov))
        return _Change(
            value - product(matrix, x.mean) if again.bends else value,
            product(slopes, lookback.basis),
            noise,
        )

    weighted = belief.basis * belief.weights
    predicted_cov = predicted.whole_cov(weighted)
    sensor = own_change(seeing, sees, taped["predicted_mean"], predicted, predicted_cov)
    expected = predicted.through(sees, sensor)
    innovation = changed.get(Y, 0) - expected.mean

    # From here on, in terms of the decorrelated innovation.
    sensor = _observed(sensor._replace(mean=sensor.mean - changed.get(Y, 0)), row)
    loading, nothing = product(gain.decorrelate, sees), jax.tree.map(jnp.zeros_like, sensor)
    sensor = sensor.through(gain.decorrelate, nothing)
    image = predicted.through(loading, sensor)
    sources, costate = (
        product(lookback.gain, taped["decorrelated"]),
        gain.precision * taped["decorrelated"],
    )
    missed = image.mean + product(image.basis, sources) + product(image.cov, costate)
    mean = predicted.mean + product(predicted.basis, sources) - product(gain.matrix, missed)
    mean += product(predicted.cov, product(costate, loading)) + product(
        cross, product(costate, image.basis)
    )
    # Joseph's form, one side at a time.
    half = predicted.cov - product(gain.matrix, product(loading, predicted.cov))
    cov = half - product(product(half, loading.T) - product(gain.matrix, sensor.cov), gain.matrix.T)
    filtered = _Change(mean, predicted.basis - product(gain.matrix, image.basis), cov)

    filtered_cov = filtered.whole_cov(cross)
    motion = own_change(moving, moves, taped["mean"], filtered, filtered_cov)
    following = filtered.through(moves, motion)
    following = following._replace(basis=product(following.basis, lookback.reversal.matrix))
    makers = {
        "mean": lambda: mean,
        "cov": lambda: _symmetric(filtered_cov),
        "variance": lambda: diagonal(filtered_cov),
        "predicted_mean": lambda: predicted.mean,
        "predicted_cov": lambda: _symmetric(predicted_cov),
        "expected": lambda: expected.mean,
        "innovation": lambda: innovation,
        "innovation_cov": lambda: _symmetric(expected.whole_cov(product(sees, weighted))),
        "normalised": lambda: _normalised(image, record, taped["decorrelated"]),
    }
    outputs = {name: make() for name, make in makers.items() if name in names}
    return following, (_Changes(sensor, filtered, motion), outputs)


def _normalised(image: _Change, record: Record, decorrelated: Vector) -> Vector:
    """The change in the innovation over the Cholesky factor of its covariance."""
    scales, size = root(record.gain.precision), len(decorrelated)
    shared = scales[:, None] * product(image.basis, record.lookback.gain) * reciprocal(scales)
    whitened = scales[:, None] * image.cov * scales + _twice(shared)
    lower = (np.tri(size) - np.eye(size) / 2).astype(scales.dtype)
    return -scales * image.mean - product(lower * whitened, scales * decorrelated)


def _smoother_step(
    later: _Smoothed,
    changes: _Changes,
    row: Rows,
    record: Record,
    decorrelated: Vector,
    names: Collection[str],
) -> tuple[_Smoothed, Outputs]:
    (sensor, filtered, motion), lookback = changes, record.lookback
    (moves, _), basis, back = (
        adjoint.matrices_of(record, row),
        lookback.basis,
        lookback.reversal.matrix,
    )
    information, found = adjoint.step_information(later.information, record, row)
    assert found.times_cov is not None and later.information.times_cov is not None
    # How the estimate of z responds to a push on the next state, and to one on the innovation.
    to_push, to_innovation = (x.T for x in found.times_cov)
    costate, _ = adjoint.step_costate(later.costate, record, decorrelated, row)
    before_move = product(later.costate, moves)
    on_innovation = record.gain.precision * decorrelated - product(before_move, record.gain.matrix)
    revision = product(back, later.mean)
    sources = product(lookback.gain, decorrelated) + revision
    cov = sandwich(back, later.cov) + finite_covariance(lookback.reversal.residual)

    def effect(
        change: _Change, response: Matrix, shift: Vector, pull: Vector, cross: Matrix
    ) -> tuple:
        """On an error that has this `response` to the changed vector, and covariance with z."""
        mean = change.mean + product(change.basis, shift) + product(change.cov, pull)
        mean = product(response, mean) + product(cross, product(pull, change.basis))
        shared = product(response, change.basis, cross.T)
        return mean, sandwich(response, change.cov) + _twice(shared)

    mean_change, cov_change = effect(motion, -to_push, revision, later.costate, cov)
    mean_change += product(back, later.mean_change)
    cov_change += sandwich(back, later.cov_change)

    eye, cross = identity(len(basis), basis.dtype), product(basis, cov)
    kept = eye - product(basis, to_push, moves)
    from_the_past = effect(filtered, kept, revision, before_move, cross)
    smoothed_cov = _symmetric(from_the_past[1] + sandwich(basis, cov_change))

    def lag_one() -> Matrix:
        following = filtered.through(moves, motion)
        next_kept = eye - product(lookback.next_basis, later.information.times_cov.T)  # type: ignore[union-attr]
        pushed, next_cross = (
            product(basis, to_push),
            product(lookback.next_basis, later.cov, back.T),
        )
        shared = product(moves, filtered.cov, kept.T) - product(motion.cov, pushed.T)
        own_basis = product(kept, filtered.basis) - product(pushed, motion.basis)
        return (
            product(next_kept, shared + product(following.basis, cross.T))
            + product(next_cross, own_basis.T)
            + product(lookback.next_basis, later.cov_change, product(basis, back).T)
        )

    makers = {
        "smoothed_mean": lambda: from_the_past[0] + product(basis, mean_change),
        "smoothed_cov": lambda: smoothed_cov,
        "smoothed_finite": lambda: smoothed_cov,
        "smoothed_variance": lambda: diagonal(smoothed_cov),
        "lag_one_cov": lag_one,
    }
    seen = effect(sensor, -to_innovation, sources, on_innovation, cov)
    earlier = _Smoothed(
        information, costate, sources, cov, mean_change + seen[0], cov_change + seen[1]
    )
    return earlier, {name: make() for name, make in makers.items() if name in names}


def _observed(sensor: _Change, row: Rows) -> _Change:
    """A missing component need not have a derivative."""
    seen = row.observed
    masks = _Change(seen, seen[:, None], seen[:, None] & seen)
    return jax.tree.map(lambda mask, x: jnp.where(mask, x, 0), masks, sensor)


def _twice(half: Array) -> Matrix:
    return half + half.T


def _symmetric(matrix: Matrix) -> Matrix:
    return _twice(matrix) / 2
