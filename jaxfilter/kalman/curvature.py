"""How a step's log-likelihood changes with the system, to every order.

The step keeps the factors and gains that it has recorded. What a change adds to them is zero in
value, so a kernel drops most terms, and nothing is divided by a variance that may vanish.
"""

from collections.abc import Collection

import jax.numpy as jnp
from jax import lax

from jaxfilter.core.arrays import product
from jaxfilter.core.matrices import Matrix, Scalar, Vector, identity, sandwich
from jaxfilter.factors.factor import Factor, finite_covariance
from jaxfilter.kalman import loops
from jaxfilter.kalman.adjoint import matrices_of, without_overflow
from jaxfilter.kalman.forward import TOTALS, Record, begin, run_forward, totals
from jaxfilter.kalman.linearisation import Relinearisation, needs_belief, relinearisations
from jaxfilter.kalman.methods import Method
from jaxfilter.kalman.recursion import Recursion, reused, undivided
from jaxfilter.kalman.score import F, H
from jaxfilter.kalman.system import Plan, Rows, System
from jaxfilter.kalman.tangents import TAPED, Change, observed_part, of_the_prior, regress
from jaxfilter.kernel.cotangents import forgiving, tangent_only
from jaxfilter.kernel.routines import Outputs


def has_curvature(system: System, plan: Plan, names: Collection[str]) -> bool:
    """Whether `changed_totals` serves for the gradients in `names`."""
    rows = system.rows
    # A change in a matrix may turn a diffuse direction.
    turns = system.start.is_diffuse and (rows.functions or F in names or H in names)
    if turns or rows.fades or rows.seen is not None or plan.segments > 1:
        return False
    moves = needs_belief(plan.method, rows.transition, observes=False)
    return not (moves or needs_belief(plan.method, rows.observation, observes=True))


def changed_totals(system: System, plan: Plan) -> Outputs:
    """The totals, of which the log-likelihood has derivatives."""
    fixed, settles = lax.stop_gradient(system), plan.rule is None and system.rows.is_constant(0)
    plain = Plan(plan.schedule._replace(constant=settles), False, plan.rule)
    prior, _ = beginning = begin(fixed.start, plain)
    forward = run_forward(beginning, fixed.rows, plain, (*TAPED, *TOTALS), unread=())
    first = of_the_prior(prior, system.start.mean, system.start.noise.cov)
    inputs = system.rows, forward.tape.records, forward.outputs
    terms = loops.run(_recursion(plan.method), first, None, inputs, plan.schedule).outputs
    found = totals(forward.carry)
    return found | {"log_likelihood": found["log_likelihood"] + tangent_only(terms.sum())}


@reused
def _recursion(method: Method) -> Recursion:
    def step(predicted: Change, inputs: tuple, _: None) -> tuple:
        row, *recorded = inputs
        return *_step(method, predicted, row, *without_overflow(recorded, row)), None

    return undivided(step)


def _step(
    method: Method, predicted: Change, row: Rows, record: Record, taped: Outputs
) -> tuple[Change, Scalar]:
    """The next state's change, and the step's log-likelihood but for a constant.

    The `row` has derivatives, and the record none.
    """
    assert record.around is not None
    basis, _, reversal, _ = record.lookback
    (moves, sees), predicted = lax.stop_gradient(matrices_of(record, row)), tangent_only(predicted)
    moving, seeing = relinearisations(method, row, Factor(basis, record.around.variances), None)

    def added(
        again: Relinearisation, matrix: Matrix, at: Vector, mean: Vector
    ) -> tuple[Change, Matrix]:
        """By a map, beyond passing on the change in the mean. Also the change in its matrix."""
        arrays, mean = forgiving((again.arrays, mean), ~row.observed.any())
        value, slopes, noise = tangent_only(again(arrays, at + mean, None))
        return Change(value - product(matrix + slopes, mean), product(slopes, basis), noise), slopes

    sensor, slopes = added(seeing, sees, taped["predicted_mean"], predicted.mean)
    sensor = observed_part(sensor._replace(mean=sensor.mean - tangent_only(row.y)), row)
    loading = product(record.gain.decorrelate, sees + jnp.where(row.observed[:, None], slopes, 0))
    filtered, log_likelihood = _update(
        predicted, sensor.through(record.gain.decorrelate), loading, record, taped["decorrelated"]
    )

    motion, slopes = added(moving, moves, taped["mean"], filtered.mean)
    following = filtered.through(moves + slopes).plus(motion)
    cov = following.cov + sandwich(following.basis, finite_covariance(reversal.residual))
    return Change(following.mean, product(following.basis, reversal.matrix), cov), log_likelihood


def _update(
    predicted: Change, sensor: Change, loading: Matrix, record: Record, decorrelated: Vector
) -> tuple[Change, Scalar]:
    """The changed innovation mixes the recorded one's components, and is blurred by the rest."""
    assert record.around is not None
    (_, gain, precision, *_), around = record.gain, record.around
    image, eye = predicted.through(loading).plus(sensor), identity(len(precision), gain.dtype)
    unmix, log_mixing = _inverse(eye + product(image.basis, record.lookback.gain))
    blur = sandwich(unmix, image.cov + sandwich(image.basis, around.sources))
    sharpen, log_blurring = _inverse(eye + precision[:, None] * blur)
    precisions = product(unmix.T, sharpen * precision, unmix)

    turn = product(predicted.basis - product(gain, image.basis), record.lookback.gain, unmix)
    left, shared = regress(predicted, sensor, image, loading, gain + turn)
    shared += product(around.cross + product(left.basis, around.sources), image.basis.T)
    mean = left.mean + product(turn, decorrelated)
    innovation = decorrelated - image.mean
    costate = product(precisions, innovation)
    filtered = Change(
        mean + product(shared, costate), left.basis, left.cov - sandwich(shared, precisions)
    )
    return filtered, -log_mixing - (log_blurring + (costate * innovation).sum()) / 2


def _inverse(matrix: Matrix) -> tuple[Matrix, Scalar]:
    """And the log-determinant, by Gauss-Jordan elimination. The identity needs no pivoting."""

    def step(both: Matrix, is_pivot: Matrix) -> tuple[Matrix, Scalar]:
        row = jnp.where(is_pivot[:, None], both, 0).sum(0)
        column = jnp.where(is_pivot, both[:, : len(both)], 0).sum(1)
        row /= (pivot := jnp.where(is_pivot, column, 0).sum())
        return jnp.where(is_pivot[:, None], row, both - jnp.outer(column, row)), jnp.log(pivot)

    size = len(matrix)
    both = jnp.hstack([matrix, identity(size, matrix.dtype)])
    both, logs = lax.scan(step, both, identity(size, bool))
    return both[:, size:], logs.sum()
