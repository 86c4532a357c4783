"""The forward pass: the filter and the log-likelihood."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxfilter.core import loops
from jaxfilter.core.arrays import dotted
from jaxfilter.core.covariance import Noise
from jaxfilter.core.elimination import Careful
from jaxfilter.core.factor import Factor, covariance, finite_covariance, is_close, pack, variances
from jaxfilter.core.gaussian import Gain, triangularise
from jaxfilter.core.lanes import Mask, Matrix, Scalar, Vector, diagonal, identity, matvec, spread
from jaxfilter.core.recursion import Pass, Recursion, undivided
from jaxfilter.core.rounding import compensated_add, epsilon
from jaxfilter.core.triangle import triangle_of
from jaxfilter.inference.linearisation import linearise, linearise_observation, needs_belief
from jaxfilter.inference.methods import Rule
from jaxfilter.inference.system import Curve, Local, Plan, Rows, Stage, Start
from jaxfilter.inference.update import (
    Correction,
    Lookback,
    Update,
    advance,
    apply_gate,
    coarseness,
    correct,
    finish,
    observe,
    push,
)


class Around(NamedTuple):
    """The covariances around which a step was linearised.

    Attributes:
        variances: Of the sources z of the predicted state.
        filtered: The triangle of the filtered state, if the transition needed it.
        cross: The covariance of the filtered state with z.
    """

    variances: Vector
    filtered: Noise | None
    cross: Matrix


class Record(NamedTuple):
    """What a backward pass may keep of a covariance step.

    The transition's and the observation's `matrices` are there if the rows lack them.
    """

    gain: Gain
    lookback: Lookback
    matrices: tuple[Matrix, Matrix] | None = None
    around: Around | None = None


class Means(NamedTuple):
    """The mean half's carry.

    Attributes:
        predicted: The mean of the state before this step's observation.
        total: The log-likelihood so far, as a compensated sum.
        impossible: 1 once a value has contradicted a prediction of zero variance.
        coarseness: The largest so far.
        stalled: 1 once an integration has run out of steps.
        excess: How much too large rounding has made `predicted`, if the plan compensates.
    """

    predicted: Vector
    total: tuple[Scalar, Scalar]
    impossible: Scalar
    coarseness: Scalar
    stalled: Scalar
    excess: Vector | None


def begin(start: Start, plan: Plan) -> tuple[Factor, Means]:
    factor = start.noise.factor(plan.dense, start.flat)
    if plan.dense or plan.rule is not None:
        factor = triangularise(factor)
    zero, mean = jnp.zeros(plan.lanes, start.mean.dtype), spread(start.mean, plan.lanes)
    return (
        jax.tree.map(lambda x: spread(x, plan.covariance_lanes), factor),
        Means(
            mean, (zero, zero), zero, zero, zero, jnp.zeros_like(mean) if plan.compensates else None
        ),
    )


def totals(means: Means) -> dict[str, Scalar]:
    """The outputs that are one number per series."""
    return {
        "log_likelihood": finish(means.total[0], means.impossible),
        "coarseness": means.coarseness,
        "stalled": means.stalled,
    }


def run_forward(
    beginning: tuple[Factor, Means],
    rows: Rows,
    plan: Plan,
    names: Collection[str],
    unread: tuple[str, ...] | None = None,
) -> Pass:
    """Filter, and return the outputs in `names` for each step.

    For a backward pass, give the fields of `Record` that it leaves `unread`, such as
    "gain.certain". The rest go on the tape.
    """
    if plan.rule is None:
        return loops.run(_linear(plan, names, unread), *beginning, rows, plan.schedule)
    recursion = _relinearising(plan, plan.rule, names, unread)
    found = loops.run(recursion, beginning, None, rows, plan.schedule)
    return found._replace(state=found.state[0], carry=found.state[1])


def assimilate(
    rule: Rule,
    part: Stage | Curve,
    observation: Local,
    predicted: tuple[Vector, Factor],
    y: Vector,
    dense: bool,
    careful: Careful,
    looks_back: bool = False,
) -> tuple[Update, Correction]:
    """Both halves of an update, through the gate if there is one."""
    mean, factor = predicted
    update = observe(factor, observation, ~jnp.isnan(y), dense, careful, looks_back)
    found = correct(mean, update.gain, observation, y, part.angles)
    return (update, found) if rule.gate is None else apply_gate(rule.gate, mean, update, found)


def _linear(plan: Plan, names: Collection[str], unread: tuple[str, ...] | None) -> Recursion:
    looks_back = unread is not None and "lookback" not in unread

    def observed(row: Rows) -> Mask:
        return ~jnp.isnan(row.y[:, : plan.covariance_lanes])

    def covariance_step(predicted: Factor, row: Rows, _: None) -> tuple[Factor, tuple, PyTree]:
        transition, observation = row.stages
        careful = _is_wide(predicted, observation, transition, plan)
        update = observe(predicted, observation, observed(row), plan.dense, careful, looks_back)
        following, lookback = advance(update, transition, plan.dense, careful)
        record = _keep(Record(update.gain, lookback), unread)
        return following, (update.gain, _covariance_outputs(update, names)), record

    def mean_step(means: Means, gains: tuple, row: Rows) -> tuple[Means, dict[str, Array]]:
        (gain, outputs), (transition, observation) = gains, row.stages
        found = correct(means.predicted, gain, observation.at(means.predicted), row.y)
        outputs = outputs | _mean_outputs(means, found, names)
        moved = transition.at(found.mean)
        if means.excess is not None:
            change = matvec(gain.matrix, found.surprise)
            value, excess = _move_with_care(transition, (means.predicted, means.excess), change)
            moved, means = moved._replace(value=value), means._replace(excess=excess)
        return _tally(means, gain, found, moved, row.y, names), outputs

    return Recursion(covariance_step, mean_step, is_close, observed)


def _move_with_care(
    transition: Stage, mean: tuple[Vector, Vector], change: Vector
) -> tuple[Vector, Vector]:
    """A level with little noise is a long sum of small terms, whose rounding would add up."""
    value, excess = compensated_add(mean, change)
    sums = diagonal(transition.matrix) == 1
    others = jnp.where(identity(len(sums), bool) & sums, 0, transition.matrix)
    kept = jnp.where(sums, value, 0), jnp.where(sums, excess, 0)
    return compensated_add(kept, transition._replace(matrix=others).at(value).value)


def _relinearising(
    plan: Plan, rule: Rule, names: Collection[str], unread: tuple[str, ...] | None
) -> Recursion:
    method, dense = rule.method, plan.dense

    def step(state: tuple[Factor, Means], row: Rows, _: None) -> tuple[tuple, dict, PyTree]:
        predicted, means = state
        mean, before, after = means.predicted, None, None
        if needs_belief(method, row.observation, observes=True):
            own = Noise(finite_covariance(predicted), predicted.basis, predicted.weights)
            before = triangle_of(predicted) if dense else own
        observation = linearise_observation(method, row.observation, mean, before, row.y, dense)
        careful = _is_wide(predicted, observation, row.transition, plan)
        update, found = assimilate(
            rule,
            row.observation,
            observation,
            (mean, predicted),
            row.y,
            dense,
            careful,
            bool(unread),
        )
        if needs_belief(method, row.transition, observes=False):
            after = triangle_of(update.filtered, careful)
            if unread is None and not dense:  # with nothing to look back on, fewer sources do
                filtered = Factor(after.basis, after.weights)
                update = update._replace(filtered=filtered, sources=after.basis[:0])
        transition = linearise(method, row.transition, found.mean, after)
        following, lookback = advance(update, transition, dense, careful)

        around = Around(
            predicted.weights, after, finite_covariance(update.filtered, update.sources)
        )
        record = Record(update.gain, lookback, (transition.matrix, observation.matrix), around)
        outputs = _covariance_outputs(update, names) | _mean_outputs(means, found, names)
        means = _tally(means, update.gain, found, transition, row.y, names)
        return (following, means), outputs, _keep(record, unread)

    return undivided(step)


def _covariance_outputs(update: Update, names: Collection[str]) -> dict[str, Array]:
    makers: dict[str, Callable] = {
        "cov": lambda: covariance(update.filtered),
        "predicted_cov": lambda: covariance(update.predicted),
        "innovation_cov": lambda: covariance(update.image),
        "gain": update.gain.overall,
        "variance": lambda: diagonal(covariance(update.filtered)),
        "finite": lambda: finite_covariance(update.filtered),
        "packed": lambda: pack(triangularise(update.filtered, careful=True))[0],
        "directions": lambda: pack(triangularise(update.filtered, careful=True))[1],
        "predicted_finite": lambda: finite_covariance(update.predicted),
        "predicted_directions": lambda: pack(update.predicted)[1],
    }
    return {name: make() for name, make in makers.items() if name in names}


def _mean_outputs(means: Means, found: Correction, names: Collection[str]) -> dict[str, Array]:
    fields = ("mean", "expected", "innovation", "surprise", "normalised", "rejected")
    outputs = {name: getattr(found, name) for name in fields} | {"predicted_mean": means.predicted}
    return {name: output for name, output in outputs.items() if name in names}


def _tally(
    means: Means,
    gain: Gain,
    found: Correction,
    transition: Local,
    y: Vector,
    names: Collection[str],
) -> Means:
    means = means._replace(predicted=transition.value)
    if "log_likelihood" in names:
        means = means._replace(
            total=compensated_add(means.total, found.log_likelihood),
            impossible=jnp.maximum(means.impossible, found.impossible),
        )
    if "coarseness" in names:
        means = means._replace(coarseness=jnp.maximum(means.coarseness, coarseness(gain, y)))
    if transition.stalled is not None:
        means = means._replace(stalled=jnp.maximum(means.stalled, transition.stalled))
    return means


def _is_wide(
    predicted: Factor, observation: Stage | Local, transition: Stage | Curve, plan: Plan
) -> Careful:
    """Whether the prediction is so much vaguer than one step's noise as to need care.

    Without care, the relative error of a variance is about ε² times that ratio. So only
    float32 ever needs it, as under a prior variance of 1e10.
    """
    if plan.dense or predicted.basis.dtype == jnp.float64:
        return False
    noise = observation.noise.factor(dense=False)
    if transition.adds_noise and transition.noise is not None:
        noise = push(observation, transition.noise.factor(dense=False), dense=False)
    image = push(observation, predicted, dense=False)
    return (variances(image) * epsilon(predicted.basis) > variances(noise)).any()


def _keep(record: Record, unread: tuple[str, ...] | None) -> Record | None:
    if unread is None:
        return None
    return jax.tree.map_with_path(
        lambda path, x: None if dotted(path).startswith(unread) else x, record
    )
