"""How a step of the filter changes with the system, to first order.

An optimal gain's own change has no effect on a covariance, so this needs only what the step has
recorded, and no derivative of a factorisation.
"""

from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfilter.core.arrays import product
from jaxfilter.core.matrices import Matrix, Vector, diagonal, identity, sandwich, with_transpose
from jaxfilter.core.rounding import reciprocal, root
from jaxfilter.factors.factor import Factor, finite_covariance
from jaxfilter.kalman.adjoint import matrices_of
from jaxfilter.kalman.forward import Record
from jaxfilter.kalman.linearisation import Relinearisation, relinearisations
from jaxfilter.kalman.methods import Method
from jaxfilter.kalman.score import Y
from jaxfilter.kalman.system import Rows
from jaxfilter.kernel.cotangents import forgiving, tangent_only
from jaxfilter.kernel.routines import Outputs

TAPED = "predicted_mean", "mean", "decorrelated"


class Change(NamedTuple):
    """Of a vector that is made of a step's sources z: in its mean, in its basis, and in the
    covariance of the rest of it.

    Kept apart from the covariance, the basis is never multiplied by a wide prior's variance.
    """

    mean: Vector
    basis: Matrix
    cov: Matrix

    def whole_cov(self, cross: Matrix) -> Matrix:
        """`cross` is the covariance of the vector with z."""
        return with_transpose(self.cov / 2 + product(self.basis, cross.T))

    def through(self, matrix: Matrix) -> "Change":
        mean, basis = product(matrix, self.mean), product(matrix, self.basis)
        return Change(mean, basis, sandwich(matrix, self.cov))

    def tilted(self, cross: Matrix, tilt: Vector | None) -> "Change":
        return self if tilt is None else self._replace(mean=self.mean + product(cross, tilt))

    def plus(self, other: "Change") -> "Change":
        return jax.tree.map(jnp.add, self, other)


class Changes(NamedTuple):
    """What a step's sensor adds to the decorrelated innovation's negative, the filtered state's
    change, and what the transition adds to that.

    Under a diffuse prior, the means leave out a `tilt` of the density of z by exp(tiltᵀz), which
    would move a diffuse state infinitely far.
    """

    sensor: Change
    filtered: Change
    motion: Change
    tilt: Vector | None


def of_the_prior(prior: Factor, mean: Vector, cov: Matrix) -> Change:
    """To every order. The basis takes what it can, which keeps its digits however wide it is."""
    (mean, cov), whole = tangent_only((mean, cov)), finite_covariance(prior)
    if prior.diffuse is not None:  # later sources mix these with the diffuse ones
        return Change(mean, jnp.zeros_like(prior.basis), cov)
    scales = reciprocal(with_transpose(diagonal(whole)[None]))
    stretch, between = cov * scales, jnp.where(identity(len(cov), bool), 0, whole)
    rest = jnp.where(scales > 0, 0, cov) - with_transpose(product(stretch, between))
    return Change(mean, product(stretch, prior.basis), rest - sandwich(stretch, whole))


def filter_step(
    method: Method,
    before: tuple[Change, Vector | None],
    row: Rows,
    changed: Outputs,
    record: Record,
    taped: Outputs,
    names: Collection[str],
) -> tuple[tuple, tuple[Changes, Outputs]]:
    """From the predicted state's change and tilt to the next one's.

    `changed` has the tangents of the row's arrays, and `taped` the step's own outputs.
    """
    predicted, earlier_tilt = before
    assert record.around is not None
    (moves, sees), basis = matrices_of(record, row), record.lookback.basis
    belief = Factor(basis, record.around.variances)
    moving, seeing = relinearisations(method, row, belief, record.around.filtered)

    def added(
        again: Relinearisation, matrix: Matrix, at: Vector, mean: Vector, cov: Matrix
    ) -> Change:
        """By a map, beyond passing on the changes in the `mean` and `cov` that it is made at."""
        moved = {path: changed[path] for path in again.arrays if path in changed}
        arrays = {path: again.arrays[path] for path in moved}
        if again.bends:
            moved, mean, cov = forgiving((moved, mean, cov), ~row.observed.any())
            _, found = jax.jvp(again, (arrays, at, jnp.zeros_like(cov)), (moved, mean, cov))
        else:
            _, found = jax.jvp(lambda x: again(x, at, None), (arrays,), (moved,))
        value, slopes, noise = found
        value = value - product(matrix, mean) if again.bends else value
        return Change(value, product(slopes, basis), noise)

    predicted_cov = predicted.whole_cov(cross := basis * belief.weights)
    sensor = added(seeing, sees, taped["predicted_mean"], predicted.mean, predicted_cov)
    expected = (tilted := predicted.tilted(cross, earlier_tilt)).through(sees).plus(sensor)
    sensor = observed_part(sensor._replace(mean=sensor.mean - changed.get(Y, 0)), row)
    sensor = sensor.through(record.gain.decorrelate)
    filtered, tilt, image = _update(*before, sensor, sees, record, taped["decorrelated"])

    filtered_cov = filtered.whole_cov(record.around.cross)
    motion = added(moving, moves, taped["mean"], filtered.mean, filtered_cov)
    following = filtered.through(moves).plus(motion)
    back = record.lookback.reversal.matrix
    following = following._replace(basis=product(following.basis, back))
    makers = {
        "mean": lambda: filtered.tilted(record.around.cross, tilt).mean,
        "cov": lambda: filtered_cov,
        "variance": lambda: diagonal(filtered_cov),
        "predicted_mean": lambda: tilted.mean,
        "predicted_cov": lambda: predicted_cov,
        "expected": lambda: expected.mean,
        "innovation": lambda: changed.get(Y, 0) - expected.mean,
        "innovation_cov": lambda: expected.whole_cov(product(sees, cross)),
        "normalised": lambda: _normalised(
            image.tilted(product(record.gain.decorrelate, sees, cross), earlier_tilt),
            record,
            taped["decorrelated"],
        ),
    }
    outputs = {name: make() for name, make in makers.items() if name in names}
    after = following, None if tilt is None else product(tilt, back)
    return after, (Changes(sensor, filtered, motion, tilt), outputs)


def _update(
    predicted: Change,
    tilt: Vector | None,
    sensor: Change,
    matrix: Matrix,
    record: Record,
    decorrelated: Vector,
) -> tuple[Change, Vector | None, Change]:
    """The filtered state's change and tilt, and the decorrelated image's change."""
    assert record.around is not None
    loading = product(record.gain.decorrelate, matrix)
    image = predicted.through(loading).plus(sensor)
    left, shared = regress(predicted, sensor, image, loading, record.gain.matrix)
    if tilt is None:
        shared += product(record.around.cross, image.basis.T)
    else:
        tilt += product(record.gain.precision * decorrelated, image.basis)
    gain = product(left.basis, record.lookback.gain) + shared * record.gain.precision
    return left._replace(mean=left.mean + product(gain, decorrelated)), tilt, image


def regress(
    predicted: Change, sensor: Change, image: Change, loading: Matrix, gain: Matrix
) -> tuple[Change, Matrix]:
    """The state less `gain` times its image, and the covariance of the rests of the two."""
    # Joseph's form, one side at a time.
    half = predicted.cov - product(gain, product(loading, predicted.cov))
    shared = product(half, loading.T) - product(gain, sensor.cov)
    mean, basis = (
        x - product(gain, seen) for x, seen in zip(predicted[:2], image[:2], strict=True)
    )
    return Change(mean, basis, half - product(shared, gain.T)), shared


def _normalised(image: Change, record: Record, decorrelated: Vector) -> Vector:
    """The change in the innovation over the Cholesky factor of its covariance."""
    scales, size = root(record.gain.precision), len(decorrelated)
    shared = scales[:, None] * product(image.basis, record.lookback.gain) * reciprocal(scales)
    whitened = scales[:, None] * image.cov * scales + with_transpose(shared)
    lower = (np.tri(size) - np.eye(size) / 2).astype(scales.dtype)
    return -scales * image.mean - product(lower * whitened, scales * decorrelated)


def observed_part(sensor: Change, row: Rows) -> Change:
    """A missing component need not have a derivative."""
    seen = row.observed
    masks = Change(seen, seen[:, None], seen[:, None] & seen)
    return jax.tree.map(lambda mask, x: jnp.where(mask, x, 0), masks, sensor)
