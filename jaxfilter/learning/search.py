"""Search for a minimum: descend until that stalls, survey, and repeat until neither gains."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxfilter.core.arrays import as_float_array, check_count, is_traced
from jaxfilter.core.rounding import epsilon
from jaxfilter.learning import balancing, scouting, survey
from jaxfilter.learning.balancing import Balance
from jaxfilter.learning.coordinates import Position
from jaxfilter.learning.descents import Descent, Terrain, longest_step
from jaxfilter.learning.loop import Report, Stop
from jaxfilter.learning.objective import Objective, Point, choose
from jaxfilter.learning.scouting import Scout
from jaxfilter.learning.survey import MOST_SURVEYED, NOTICEABLE, Survey

_STARTING, _SCOUTING, _BALANCING, _DESCENDING, _SURVEYING = map(np.int32, range(5))


class Found(NamedTuple):
    """The best point, and the directions and caveats of the last survey."""

    position: Position
    loss: Float[Array, ""]
    log_likelihood: Float[Array, ""]
    status: Int[Array, "*batch"]
    basis: Float[Array, "surveyed surveyed"]
    caveats: Int[Array, " surveyed"]


class _State(NamedTuple):
    phase: Int[Array, ""]
    trial: Position
    best: Point
    balance: Balance
    scout: Scout
    memory: Any
    survey: Survey
    basis: Float[Array, "surveyed surveyed"]
    surveyed_at: Int[Array, ""]  # the step and the loss at the end of the last survey
    surveyed_loss: Float[Array, ""]
    leeway: Float[Array, ""]  # how much more a descent may gain before that survey is void
    steps: Int[Array, ""]
    height: Float[Array, ""]
    stop: Int[Array, ""]


class Search(eqx.Module):
    """A step evaluates one trial, and the phase that asked for it then picks the next.

    Attributes:
        balances: Whether to begin by balancing the variances.
        gauges: Whether the descent needs the scale of the coordinates that have units.
    """

    descent: Descent
    tol: Float[Array, ""]
    max_steps: int = eqx.field(static=True)
    balances: bool = eqx.field(static=True, default=False)
    gauges: bool = eqx.field(static=True, default=False)

    def begin(self, objective: Objective, start: Position) -> _State:
        point, zero = objective.blank(start), jnp.int32(0)
        # In a coordinate that has no units, each value observed adds a curvature of about 1.
        size = min(len(start), MOST_SURVEYED)
        basis = jnp.eye(size, dtype=start.dtype) / objective.data.ys.size**0.5
        return _State(
            phase=jnp.int32(_STARTING),
            trial=start,
            best=point,
            balance=Balance(start, start, point.loss, zero),
            scout=Scout(jnp.zeros(len(start), bool), zero, zero),
            memory=self.descent.begin(point, None),
            survey=survey.begin(point, self._terrain(objective, basis)),
            basis=basis,
            surveyed_at=zero,
            surveyed_loss=jnp.full_like(point.loss, jnp.inf),
            leeway=jnp.full_like(point.loss, -1),
            steps=zero,
            height=point.loss,
            stop=jnp.int32(Stop.RUNNING),
        )

    def step(self, objective: Objective, state: _State) -> _State:
        trial, terrain = objective.evaluate(state.trial), self._terrain(objective, state.basis)
        phases = self._start, self._scout, self._balance, self._descend, self._survey
        state = lax.switch(state.phase, [partial(f, state, trial, terrain) for f in phases])
        out_of_steps = (state.stop == Stop.RUNNING) & (state.steps >= self.max_steps)
        stop = jnp.where(out_of_steps, np.int32(Stop.MAX_STEPS), state.stop)

        memory, position = lax.cond(
            (state.phase == _DESCENDING) & (stop == Stop.RUNNING),
            lambda: self.descent.propose(
                state.memory, state.best, terrain._replace(basis=state.basis)
            ),
            lambda: (state.memory, survey.propose(state.survey)),
        )
        if self.balances:
            # Balancing goes on from its last trial, but sets out from the best point.
            origin = choose(state.balance.trials > 0, trial.position, state.best.position)
            position = choose(state.phase == _BALANCING, origin + state.balance.move, position)
        if self._scouts(objective):
            probe = scouting.propose(state.scout, state.best)
            position = choose(state.phase == _SCOUTING, probe, position)
        return state._replace(trial=position, memory=memory, stop=stop)

    def report(self, state: _State) -> Report:
        best, last = state.best, state.survey
        found = Found(
            best.position, best.loss, best.log_likelihood, best.status, last.basis, last.caveats
        )
        return Report(state.stop, state.steps, state.height, found)

    def _terrain(self, objective: Objective, basis: Array) -> Terrain:
        eps, tol = epsilon(basis), self.tol.astype(basis.dtype)
        return Terrain(
            objective, basis, jnp.maximum(tol, eps), jnp.maximum(tol, eps ** (1 / 3) / 16)
        )

    def _start(self, state: _State, first: Point, terrain: Terrain) -> _State:
        state = state._replace(best=first, height=-first.loss)
        if not self.balances:
            return self._set_out(state, terrain)
        noises = balancing.find_noises(terrain.objective, first.position)
        state = state._replace(
            phase=jnp.int32(_SCOUTING), scout=state.scout._replace(noises=noises)
        )
        return state if self._scouts(terrain.objective) else self._begin_balancing(state, terrain)

    def _scouts(self, objective: Objective) -> bool:
        return self.balances and not objective.is_linear

    def _scout(self, state: _State, trial: Point, terrain: Terrain) -> _State:
        if not self._scouts(terrain.objective):
            return state
        scout, better = scouting.absorb(state.scout, state.best, trial)
        state = choose(better, _stepped(state, trial), state)._replace(scout=scout)
        return choose(scout.is_finished(state.best), self._begin_balancing(state, terrain), state)

    def _begin_balancing(self, state: _State, terrain: Terrain) -> _State:
        balance = balancing.begin(terrain.objective, state.best, state.scout.noises)
        return state._replace(phase=jnp.int32(_BALANCING), balance=balance)

    def _balance(self, state: _State, trial: Point, terrain: Terrain) -> _State:
        """The balanced point is one step, and is taken only if it beats the start."""
        if not self.balances:
            return state
        state = state._replace(balance=balancing.absorb(state.balance, trial))
        taken = jnp.where(state.best.is_finite, state.best.gain(trial) > 0, trial.is_finite)
        after = self._set_out(choose(taken, _stepped(state, trial), state), terrain)
        return choose(state.balance.finished, after, state)

    def _set_out(self, state: _State, terrain: Terrain) -> _State:
        stop = jnp.where(state.best.is_finite, state.stop, np.int32(Stop.FAILED))
        state = state._replace(memory=self.descent.begin(state.best, None), stop=stop)
        with_units = np.flatnonzero(np.isinf(terrain.strides))
        if not (self.gauges and len(with_units) and len(state.trial) <= MOST_SURVEYED):
            return state._replace(phase=jnp.int32(_DESCENDING))
        gauge = survey.begin_gauging(state.best, terrain, int(with_units[0]))
        return state._replace(phase=jnp.int32(_SURVEYING), survey=gauge)

    def _descend(self, state: _State, trial: Point, terrain: Terrain) -> _State:
        memory, verdict = self.descent.judge(state.memory, state.best, trial, terrain)
        state = state._replace(
            best=choose(verdict.improved, trial, state.best),
            memory=memory,
            leeway=state.leeway - jnp.where(verdict.improved, state.best.gain(trial), 0),
            steps=state.steps + verdict.stepped,
            height=jnp.where(verdict.stepped, -trial.loss, state.height),
        )
        due = self.descent.is_due(state.steps, state.steps - state.surveyed_at, len(state.basis))
        surveying = state._replace(
            phase=jnp.int32(_SURVEYING), survey=survey.begin(state.best, terrain)
        )
        after = choose(state.leeway >= 0, state._replace(stop=_ending(state)), surveying)
        return choose(verdict.stalled | due & (self.tol > 0), after, state)

    def _survey(self, state: _State, trial: Point, terrain: Terrain) -> _State:
        seen = survey.absorb(state.survey, trial, terrain)
        state = state._replace(survey=seen)
        moved = state.best.gain(seen.centre) > terrain.material
        best = choose(moved, seen.centre, state.best)
        # What a whole round gains may be mere rounding.
        least = best.rounding + jnp.where(seen.blocked, NOTICEABLE, terrain.material)
        settled = state.surveyed_loss - best.loss < least
        if not self.descent.takes_basis and len(seen.basis) == len(best.position):
            settled |= ~moved
        steps = state.steps + moved
        strides = terrain.strides[: len(seen.basis)]
        after = state._replace(
            phase=jnp.int32(_DESCENDING),
            best=best,
            leeway=jnp.where(moved | seen.gauging, -1, terrain.material),
            memory=self.descent.begin(best, state.memory),
            basis=seen.basis * jnp.minimum(longest_step(seen.basis.T, strides / 2), 1),
            surveyed_at=steps,
            surveyed_loss=jnp.where(seen.gauging, state.surveyed_loss, best.loss),
            steps=steps,
            height=jnp.where(moved, -best.loss, state.height),
            stop=jnp.where(settled, _ending(state), state.stop),
        )
        return choose(seen.finished, after, state)


def read_limits(tol: float, max_steps: int) -> tuple[Array, int]:
    if not is_traced(tol) and not 0 <= tol < np.inf:
        raise ValueError(f"tol must be zero or a small positive number, but is {tol}.")
    return as_float_array(tol, "tol"), check_count("max_steps", max_steps)


def _stepped(state: _State, to: Point) -> _State:
    return state._replace(best=to, height=-to.loss, steps=state.steps + 1)


def _ending(state: _State) -> Int[Array, ""]:
    # Data that a model fits exactly drive its variances down into their rounding.
    blocked = state.survey.blocked | state.best.is_coarse
    return jnp.where(blocked, np.int32(Stop.BLOCKED), np.int32(Stop.CONVERGED))
