"""EM for a model in which each row has a hidden variable of its own, on the shared loop."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxfilter.core import xla
from jaxfilter.core.arrays import check_count, check_shape
from jaxfilter.core.labels import Names, check_same_order, follow_columns, names_of, with_names
from jaxfilter.core.memory import check_room
from jaxfilter.core.status import Status, first_of, flag, reported, spoil
from jaxfilter.inference.assembly import common_type
from jaxfilter.kernel import modes
from jaxfilter.learning.coordinates import marks_in, names_in, replace_marks, with_values
from jaxfilter.learning.em import SelfFitting
from jaxfilter.learning.loop import Report, Stop, iterate
from jaxfilter.learning.results import Fit
from jaxfilter.learning.search import read_limits
from jaxfilter.learning.starts import key_or_default
from jaxfilter.learning.survey import Caveat
from jaxfilter.models.parameters import is_marked, without_marks
from jaxfilter.static.rows import read_rows, read_weights, relative_weights

# Several starts are compared once a step gains less than this for each row, in nats.
_HEAT_TOL = 1e-4
_MOST_IDLE_STEPS = 10


class Improvement(NamedTuple):
    """One step of EM.

    Attributes:
        log_likelihood: Before the step.
        gain: The least by which it rises, from the size of the step. The difference of two
            log-likelihoods would have no digits left in float32.
        floored: Whether a variance had to be raised to its floor.
    """

    log_likelihood: Float[Array, ""]
    model: Any
    gain: Float[Array, ""]
    floored: Bool[Array, ""]


class Latent(SelfFitting):
    """The methods that EM needs. It calls them on a model without marks.

    Attributes:
        names: Of the columns, if the model or its data came from pandas.
    """

    names: Names = eqx.field(static=True, default=None, repr=False, kw_only=True)
    wording: ClassVar[dict[Status, str]]

    @property
    @abc.abstractmethod
    def columns(self) -> int: ...

    @abc.abstractmethod
    def all_marked(self) -> Self: ...

    @abc.abstractmethod
    def check_fit(self, rows: int) -> None:
        """Raise if EM cannot learn what is marked from this many rows."""

    @abc.abstractmethod
    def prepare(self, x: Array, weights: Array) -> tuple[Any, Int[Array, ""]]:
        """The data in the form that `improve` reads, and their faults."""

    @abc.abstractmethod
    def guess(self, x: Array, weights: Array, key: PRNGKeyArray) -> tuple[Self, Int[Array, ""]]:
        """A random start, and the faults in the data that it found."""

    @abc.abstractmethod
    def improve(self, data: Any, held: Self) -> Improvement:
        """`held` is True for each entry that keeps its value."""

    def read(self, x: Any) -> Float[Array, "rows d"]:
        return read_rows(follow_columns(x, self.names), self.columns)

    def troubles(self, data: Any) -> Int[Array, ""]:
        """The warnings about a fitted model."""
        return jnp.int32(0)

    def spare_parameters(self) -> int:
        """How many of the marked numbers make no difference to the distribution."""
        return 0

    def fit_em(
        self,
        x: Any,
        weights: Any,
        starts: Any,
        key: Any,
        max_steps: int,
        tol: float,
        progress: bool,
    ) -> Fit:
        """From this model, and the listed or random further starts."""
        if isinstance(starts, Sequence):
            return learn(self, [self, *starts], 0, x, weights, key, max_steps, tol, progress)
        guesses = check_count("starts", starts) - 1
        return learn(self, [self], guesses, x, weights, key, max_steps, tol, progress)


def learn(
    model: Latent,
    listed: list[Latent],
    guesses: int,
    x: Any,
    weights: Any,
    key: PRNGKeyArray | None,
    max_steps: int,
    tol: float,
    progress: bool,
) -> Fit:
    """Every start runs until it is nearly still, and then the best runs to the end."""
    rows, limits = model.read(x), read_limits(tol, max_steps)
    model.check_fit(len(rows))
    check_room(
        "starts", len(listed) + guesses, max_steps + sum(map(np.size, jax.tree.leaves(model)))
    )
    names, weights = model.names or names_of(x, axis=1), read_weights(weights, len(rows), x)
    listed = [_unnamed(start, names) for start in listed]
    climbs = _set_out(_unnamed(model, names), listed, guesses, rows, weights, key, *limits)
    reports, history = iterate(climbs, progress)
    heats = None
    if climbs.count > 1:
        climbs, heats = climbs.final(reports, limits[0]), history
        reports, history = iterate(climbs, progress)
    result = climbs.conclude(reports, history, heats)
    # What is not learned keeps its type and its bits.
    marked = replace_marks(model, marks_in(result.marked)) if marks_in(model) else result.marked
    result = dataclasses.replace(result, marked=with_names(marked, names))
    return reported(result, result.status, wording=model.wording)


def _unnamed(start: Any, names: Names) -> Any:
    """So that one compiled fit serves tables with any names."""
    if not isinstance(start, Latent):
        return start
    check_same_order({"the model": names, "a start": start.names})
    return with_names(start, None)


class _State(NamedTuple):
    """`model` has the log-likelihood `height`, and `following` is yet to be evaluated."""

    model: Latent
    height: Float[Array, ""]
    floored: Bool[Array, ""]
    following: Improvement
    records: tuple[Array, Array]  # the greatest height and the least gain so far
    idle: Int[Array, ""]
    steps: Int[Array, ""]
    stop: Int[Array, ""]


class _Climbs(eqx.Module):
    """The jobs: one for each start, with its own tolerance and the steps that it has taken.

    The weights in `data`, and so the gains and the tolerances, are in multiples of `unit`.
    """

    marked: Latent
    data: Any
    status: Int[Array, ""]
    observations: Array
    unit: Float[Array, ""]
    starts: Latent
    floored: Bool[Array, " count"]
    tols: Float[Array, " count"]
    taken: Int[Array, " count"]
    max_steps: int = eqx.field(static=True)

    @property
    def count(self) -> int:
        return len(self.tols)

    @property
    def width(self) -> int:
        return xla.fits_side_by_side(self.count, has_lanes=False)

    def begin(self, job: Int[Array, ""]) -> _State:
        model, floored = jax.tree.map(lambda x: x[job], (self.starts, self.floored))
        far, zero = jnp.full((), jnp.inf, self.tols.dtype), jnp.int32(0)
        following = Improvement(far, model, far, floored)
        return _State(model, far, floored, following, (-far, far), zero, self.taken[job] - 1, zero)

    def step(self, job: Int[Array, ""], state: _State) -> _State:
        _, model, gain, floored = state.following
        held = jax.tree.map(
            lambda x: x.held if is_marked(x) else True, self.marked, is_leaf=is_marked
        )
        following = model.improve(self.data, held)
        height, (highest, least), steps = following.log_likelihood, state.records, state.steps + 1
        idle = jnp.where((height > highest) | (gain < least), 0, state.idle + 1)
        settled = (gain <= self.tols[job]) | (idle >= _MOST_IDLE_STEPS)
        stop = jnp.select(
            [~jnp.isfinite(height) | (self.status != 0), settled, steps >= self.max_steps],
            [Stop.FAILED, jnp.where(floored, Stop.BLOCKED, Stop.CONVERGED), Stop.MAX_STEPS],
        )
        records = jnp.maximum(highest, height), jnp.minimum(least, gain)
        return _State(
            model, height, floored, following, records, idle, steps, stop.astype(jnp.int32)
        )

    def report(self, state: _State) -> Report:
        height = state.height * self.unit
        return Report(state.stop, state.steps, height, (state.model, state.floored))

    @modes.filter_jit
    def final(self, reports: Report, tol: Array) -> "_Climbs":
        """The same program again, in which all but the winner stop at once.

        A component that collapses has the highest likelihood, so those starts come last.
        """
        (starts, floored), sound = reports.result, reports.stop != Stop.FAILED
        eligible = sound & (~floored | ~(sound & ~floored).any())
        winner = jnp.argmax(jnp.where(eligible, reports.height, -jnp.inf))
        tols = jnp.where(jnp.arange(self.count) == winner, tol, jnp.inf).astype(self.tols.dtype)
        return dataclasses.replace(
            self, starts=starts, floored=floored, tols=tols, taken=reports.steps
        )

    @modes.filter_jit
    def conclude(self, reports: Report, history: Array, heats: Array | None) -> Fit:
        history = history if heats is None else jnp.where(jnp.isnan(history), heats, history)
        best = jax.tree.map(lambda x: x[jnp.argmin(self.tols)], (reports, history))
        (stop, steps, height, (model, _)), history = best
        failed = flag(Status.DIVERGED, stop == Stop.FAILED)
        status = first_of(self.status, failed, model.troubles(self.data))
        values = [spoil(getattr(model, name), self.status) for name in names_in(self.marked)]
        marks = marks_in(self.marked)
        return Fit(
            marked=with_values(self.marked, values),
            log_likelihood=spoil(height, self.status),
            stop=stop,
            steps=steps,
            status=status,
            observations=self.observations,
            parameter_count=sum(len(x.strides()) for x in marks) - model.spare_parameters(),
            _built=None,
            _errors=[jnp.where(x.held, jnp.zeros_like(x.value), jnp.nan) for x in marks],
            _caveats=[flag(Caveat.NOT_COMPUTED, ~x.held) for x in marks],  # type: ignore[arg-type]
            _history=history,
        )


@modes.filter_jit
def _set_out(
    model: Latent,
    listed: list[Latent],
    guesses: int,
    x: Array,
    weights: Array | None,
    key: PRNGKeyArray | None,
    tol: Array,
    max_steps: int,
) -> _Climbs:
    dtype = common_type((x, without_marks(listed)))
    observations = jnp.int32(len(x)) if weights is None else weights.sum()
    weights, largest, invalid = relative_weights(jnp.ones(len(x)) if weights is None else weights)
    typical = weights.sum() / (weights > 0).sum()
    model, listed, x, weights, unit, tol = jax.tree.map(
        lambda x: jnp.asarray(x, dtype),
        jax.lax.stop_gradient((model, listed, x, weights / typical, largest * typical, tol)),
    )
    marked, plain = model if marks_in(model) else model.all_marked(), without_marks(model)
    data, status = plain.prepare(x, weights)
    status = first_of(invalid, status)

    starts = [jax.tree.map(lambda x: x[None], _like(plain, start)) for start in listed]
    if guesses:
        keys = jax.random.split(key_or_default(key), guesses)
        random, faults = jax.lax.map(lambda key: plain.guess(x, weights, key), keys)
        starts, status = [*starts, random], first_of(status, faults[0])

    def keep_held(mark: Any, own: Array, *parts: Array) -> Array:
        return jnp.where(mark.held if is_marked(mark) else True, own, jnp.concatenate(parts))

    count = len(listed) + guesses
    if count > 1:
        tol = jnp.maximum(tol, _HEAT_TOL * weights.sum())
    return _Climbs(
        marked,
        data,
        status,
        observations,
        unit,
        jax.tree.map(keep_held, marked, plain, *starts, is_leaf=is_marked),
        jnp.zeros(count, bool),
        jnp.full(count, tol),
        jnp.zeros(count, jnp.int32),
        max_steps,
    )


def _like(model: Latent, start: Any) -> Latent:
    start = without_marks(start)
    if jax.tree.structure(start) != jax.tree.structure(model):  # type: ignore[operator]
        raise ValueError(f"Each of starts must be a {type(model).__name__} of the same kind.")
    for ours, theirs in zip(jax.tree.leaves(model), jax.tree.leaves(start), strict=True):
        check_shape("An array in starts", theirs.shape, ours.shape)
    return start


def updated(model: Any, **arrays: Any) -> Any:
    """With other arrays, past the constructor's checks."""
    return eqx.tree_at(
        lambda x: [getattr(x, name) for name in arrays],
        model,
        [*arrays.values()],
        is_leaf=is_marked,
    )


def held_rows(held: Any, count: int) -> np.ndarray:
    """For each of `count` components, whether all its entries are held."""
    return np.full(count, True) if held is True else held.reshape(count, -1).all(1)
