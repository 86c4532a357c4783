"""The forward pass: the filter and the log-likelihood."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxfilter.core.arrays import dotted
from jaxfilter.core.matrices import Flag, Matrix, Scalar, Vector, diagonal
from jaxfilter.core.rounding import compensated_add
from jaxfilter.factors import augmented
from jaxfilter.factors.augmented import Unknowns
from jaxfilter.factors.covariance import Noise
from jaxfilter.factors.factor import (
    Factor,
    covariance,
    diffuse_directions,
    finite_covariance,
    is_close,
)
from jaxfilter.factors.operations import Gain, triangularise
from jaxfilter.kalman import loops, step
from jaxfilter.kalman.halves import (
    Correction,
    Lookback,
    Update,
    advance,
    coarseness,
    correct,
    finish,
    is_wide,
    move,
    observe,
)
from jaxfilter.kalman.methods import read_rule
from jaxfilter.kalman.recursion import Pass, Recursion, reused, undivided
from jaxfilter.kalman.step import State
from jaxfilter.kalman.system import Plan, Rows, Start
from jaxfilter.kernel.cotangents import forgiving

TOTALS = ("log_likelihood", "coarseness", "stalled")


class Around(NamedTuple):
    """The covariances around which a step was linearised.

    Attributes:
        variances: Of the sources z of the predicted state.
        filtered: The triangle of the filtered state, if the transition needed it.
        cross: The covariance of the filtered state with z.
        sources: That of z, after the update.
    """

    variances: Vector
    filtered: Noise | None
    cross: Matrix
    sources: Matrix


class Record(NamedTuple):
    """What a backward pass may keep of a covariance step.

    The transition's and the observation's `matrices` are there if the rows lack them.
    """

    gain: Gain
    lookback: Lookback
    matrices: tuple[Matrix, Matrix] | None = None
    around: Around | None = None


class Totals(NamedTuple):
    """What a pass has gathered so far.

    Attributes:
        log_likelihood: As a compensated sum.
        impossible: 1 once a value has contradicted a prediction of zero variance.
        coarseness: The largest so far. It is infinite once an update was not firm.
        stalled: 1 once an integration has run out of steps.
    """

    log_likelihood: tuple[Scalar, Scalar]
    impossible: Scalar
    coarseness: Scalar
    stalled: Scalar


class Means(NamedTuple):
    """The mean half's carry: the predicted `State` without its factor, and the totals."""

    state: State
    totals: Totals


def begin(start: Start, plan: Plan) -> tuple[Factor, Means]:
    needs_triangle = plan.augmented or plan.dense or plan.rule or start.unknowns
    state = step.first_state(start, plan.dense, plan.augmented, bool(needs_triangle))
    zero = jnp.zeros((), start.mean.dtype)
    return state.factor, Means(_without_factor(state), Totals((zero, zero), zero, zero, zero))


def totals(means: Means, is_final: bool = True) -> dict[str, Scalar]:
    """The outputs that are one number per series. A chunk is not final: more data may come."""
    (total, _), impossible, coarseness, stalled = means.totals
    if is_final and means.state.unknowns is not None:
        coarseness = jnp.where(augmented.is_doubtful(means.state.unknowns), jnp.inf, coarseness)
    found = {"log_likelihood": finish(total, impossible), "coarseness": coarseness}
    return found | {"stalled": stalled}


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
    if plan.rule is None and not plan.augmented:
        return loops.run(
            _in_halves(plan.dense, frozenset(names), unread), *beginning, rows, plan.schedule
        )
    found = loops.run(_whole(plan, names, unread), beginning, None, rows, plan.schedule)
    return found._replace(state=found.state[0], carry=found.state[1])


def _whole(plan: Plan, names: Collection[str], unread: tuple[str, ...] | None) -> Recursion:
    rule, dense, is_taped = plan.rule or read_rule(None), plan.dense, unread is not None

    def take(before: tuple[Factor, Means], row: Rows, _: None) -> tuple[tuple, dict, PyTree]:
        before, row = _guarded(before, row, dense)
        (factor, (state, sums)), (motion, sensor, y) = before, row[:3]
        updated = step.update(
            rule,
            sensor,
            state._replace(factor=factor),
            y,
            dense,
            motion=None if plan.augmented else motion,  # which compiles sooner
            looks_back=is_taped,
        )
        state, mean, observation, update, found, householder = updated
        predicted = step.predict(
            rule.method, motion, state, dense, householder, update if is_taped else None
        )
        record = None
        if predicted.lookback is not None:
            matrices = predicted.transition.matrix, observation.matrix
            around = _around(factor, predicted.around, update)
            record = _keep(Record(update.gain, predicted.lookback, matrices, around), unread)
        outputs = _covariance_outputs(update, state.factor, state.unknowns, names)
        outputs |= _mean_outputs(mean, found, state, names)
        firm = None if plan.augmented else step.is_firm(sensor, row.observed, update)
        sums = _tally(sums, update.gain, found, y, names, firm, predicted.transition.stalled)
        following = predicted.state
        return (following.factor, Means(_without_factor(following), sums)), outputs, record

    return undivided(take)


@reused
def _in_halves(dense: bool, names: Collection[str], unread: tuple[str, ...] | None) -> Recursion:
    """The step of a linear model, whose covariances can be shared and can settle."""
    looks_back = unread is not None and "lookback" not in unread

    def covariance_step(predicted: Factor, row: Rows, _: None) -> tuple[Factor, tuple, PyTree]:
        predicted, row = _guarded(predicted, row, dense)
        transition, observation = row.stages
        householder = is_wide(predicted, observation, transition, dense)
        update = observe(predicted, observation, row.observed, dense, householder, looks_back)
        following, lookback = advance(update.filtered, transition, dense, householder, update)
        assert lookback is not None
        outputs = _covariance_outputs(update, update.filtered, None, names)
        gains = update.gain, step.is_firm(observation, row.observed, update), outputs
        around = None
        if looks_back and "around" not in (unread or ()):
            around = _around(predicted, None, update)
        return following, gains, _keep(Record(update.gain, lookback, None, around), unread)

    def mean_step(means: Means, gains: tuple, row: Rows) -> tuple[Means, dict[str, Array]]:
        (means, gains), row = _guarded((means, gains), row, dense)
        (gain, firm, outputs), (transition, observation), (state, sums) = gains, row.stages, means
        found = correct(state.mean, gain, observation.at(state.mean), row.y, excess=state.excess)
        filtered = state._replace(mean=found.mean, excess=found.excess)
        outputs = outputs | _mean_outputs(state.mean, found, filtered, names)
        mean, excess = move(transition, found.mean, found.excess)
        state = state._replace(mean=mean, excess=excess)
        return Means(state, _tally(sums, gain, found, row.y, names, firm)), outputs

    return Recursion(covariance_step, mean_step, is_close, lambda row: row.observed)


def _around(predicted: Factor, filtered: Noise | None, update: Update) -> Around:
    cross = finite_covariance(update.filtered, update.sources)
    sources = finite_covariance(update.filtered.with_basis(update.sources))
    return Around(predicted.weights, filtered, cross, sources)


def _guarded(arrays: PyTree, row: Rows, dense: bool) -> tuple[PyTree, Rows]:
    """The padding after a series has no weight in a loss, but its states may overflow."""
    if not (dense and all(function.suits_a_kernel for function in row.functions)):
        return arrays, row
    return forgiving((arrays, row), ~row.observed.any())


def _covariance_outputs(
    update: Update, kept: Factor, unknowns: Unknowns | None, names: Collection[str]
) -> dict[str, Array]:
    """`kept` and the `unknowns` are what the filter goes on from."""
    # Solving for unknowns adds sources, so that the prediction is no longer a triangle.
    predicted = update.predicted
    if unknowns and "predicted_directions" in names:
        predicted = triangularise(predicted, householder=True)
    makers: dict[str, Callable] = {
        "cov": lambda: covariance(update.filtered),
        "predicted_cov": lambda: covariance(update.predicted),
        "innovation_cov": lambda: covariance(update.image),
        "gain": update.gain.overall,
        "variance": lambda: diagonal(covariance(update.filtered)),
        "predicted_finite": lambda: finite_covariance(update.predicted),
        "predicted_directions": lambda: diffuse_directions(predicted),
    }
    outputs = {name: make() for name, make in makers.items() if name in names}
    if wanted := [x for x in step.COVARIANCE_PARTS if f"belief_{x}" in names]:
        parts = step.covariance_parts(triangularise(kept, householder=True), unknowns)
        outputs |= {f"belief_{x}": parts[x] for x in wanted}
    return outputs


def _mean_outputs(
    predicted: Vector, found: Correction, kept: State, names: Collection[str]
) -> dict[str, Array]:
    fields = ("mean", "expected", "innovation", "decorrelated", "normalised", "rejected")
    outputs = {name: getattr(found, name) for name in fields} | {"predicted_mean": predicted}
    outputs |= {"belief_mean": kept.mean, "belief_excess": kept.excess}
    return {name: output for name, output in outputs.items() if name in names}


def _tally(
    sums: Totals,
    gain: Gain,
    found: Correction,
    y: Vector,
    names: Collection[str],
    firm: Flag | None,
    stalled: Scalar | None = None,
) -> Totals:
    if "log_likelihood" in names:
        sums = sums._replace(
            log_likelihood=compensated_add(sums.log_likelihood, found.log_likelihood),
            impossible=jnp.maximum(sums.impossible, found.impossible),
        )
    if "coarseness" in names:
        now = coarseness(gain, y) if firm is None else jnp.where(firm, coarseness(gain, y), jnp.inf)
        sums = sums._replace(coarseness=jnp.fmax(sums.coarseness, now))
    return sums if stalled is None else sums._replace(stalled=jnp.maximum(sums.stalled, stalled))


def _without_factor(state: State) -> State:
    return state._replace(factor=None)  # type: ignore[arg-type]


def _keep(record: Record, unread: tuple[str, ...] | None) -> Record | None:
    if unread is None:
        return None
    return jax.tree.map_with_path(
        lambda path, x: None if dotted(path).startswith(unread) else x, record
    )
