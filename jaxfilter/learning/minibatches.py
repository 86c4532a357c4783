"""Stochastic gradient descent on minibatches of series."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray

from jaxfilter.learning.coordinates import Position
from jaxfilter.learning.descents import MOST_RETREATS, Optimiser, Terrain
from jaxfilter.learning.loop import Report, Stop
from jaxfilter.learning.objective import Objective, Point, choose
from jaxfilter.learning.search import Found
from jaxfilter.learning.series import Series


class _State(NamedTuple):
    walk: Any
    trial: Position
    order: Int[Array, " series"]
    steps: Int[Array, ""]
    last: Point  # on all the data, once the steps are over


class Minibatches(eqx.Module):
    """Takes all `max_steps` steps, since a noisy gradient cannot tell when to stop."""

    descent: Optimiser
    key: PRNGKeyArray
    size: int = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)

    def begin(self, objective: Objective, start: Position) -> _State:
        order = jax.random.permutation(self.key, len(Series(objective.data)))
        walk = self.descent.begin(self._part(objective, order, jnp.int32(0)).blank(start), None)
        return _State(walk, start, order, jnp.int32(-1), objective.blank(start))

    def step(self, objective: Objective, state: _State) -> _State:
        steps = state.steps + 1
        part = self._part(objective, state.order, steps)
        trial, unused = part.evaluate(state.trial), jnp.zeros((), state.trial.dtype)
        terrain = Terrain(part, unused, unused, unused)
        walk, _ = self.descent.judge(state.walk, trial, trial, terrain)
        walk, position = self.descent.propose(walk, trial, terrain)
        last = lax.cond(
            self._is_over(walk, steps),
            lambda: _without_gradient(objective.evaluate(walk.at.position), state.last),
            lambda: state.last,
        )
        return _State(walk, position, state.order, steps, last)

    def report(self, state: _State) -> Report:
        last, over = state.last, self._is_over(state.walk, state.steps)
        finished = (state.steps == self.max_steps) & last.is_finite
        stop = jnp.where(over, jnp.where(finished, Stop.MAX_STEPS, Stop.FAILED), Stop.RUNNING)
        nothing = jnp.zeros((0, 0), last.loss.dtype), jnp.zeros(0, jnp.int32)
        found = Found(last.position, last.loss, last.log_likelihood, last.status, *nothing)
        height = -choose(over, last.loss, state.walk.at.loss)
        return Report(stop.astype(jnp.int32), state.steps, height, found)

    def _is_over(self, walk: Any, steps: Array) -> Array:
        return (steps == self.max_steps) | (walk.retreats >= MOST_RETREATS)

    def _part(self, objective: Objective, order: Array, steps: Array) -> Objective:
        series = Series(objective.data)
        chosen = order[(steps * self.size + jnp.arange(self.size)) % len(series)]
        return dataclasses.replace(
            objective, data=series.pick(chosen), weight=len(series) / self.size
        )


def _without_gradient(point: Point, blank: Point) -> Point:
    """What is not read is not computed, and the gradient of all the data may not fit in memory."""
    return point._replace(gradient=blank.gradient, slopes=blank.slopes)
