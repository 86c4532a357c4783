"""Expectation-maximisation as a descent, and the models that it can take."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from jaxfilter.core.arrays import is_traced
from jaxfilter.learning.coordinates import Position, marks_in, names_in
from jaxfilter.learning.descents import QuasiNewton, Terrain, Verdict
from jaxfilter.learning.m_step import maximise
from jaxfilter.learning.marks import Free, Mark, Positive
from jaxfilter.learning.matrix_marks import Covariance
from jaxfilter.learning.objective import Point, choose
from jaxfilter.models.linear import Linear
from jaxfilter.models.parameters import varies_in_time
from jaxfilter.models.priors import Stationary
from jaxfilter.models.state_space import StateSpaceModel

EM_STEPS = 50


class SelfFitting(eqx.Module):
    """A model from a layer above, such as a mixture, to which `fit_em` hands its arguments."""

    @abc.abstractmethod
    def fit_em(
        self,
        x: Any,
        weights: Any,
        starts: Any,
        key: Any,
        max_steps: int,
        tol: float,
        progress: bool,
    ) -> Any: ...


class _Relay(NamedTuple):
    surveyed: Bool[Array, ""]
    line: Any


class ExpectationMaximisation(eqx.Module):
    """A `Descent`: EM until the first survey, and then L-BFGS, since EM crawls near the end."""

    finish: QuasiNewton = QuasiNewton()
    takes_basis: ClassVar[bool] = True

    def is_due(self, steps: Array, since_survey: Array, count: int) -> Array:
        first = steps == since_survey
        return jnp.where(first, steps >= EM_STEPS, self.finish.is_due(steps, since_survey, count))

    def begin(self, best: Point, earlier: _Relay | None) -> _Relay:
        return _Relay(jnp.array(earlier is not None), self.finish.begin(best, None))

    def propose(self, relay: _Relay, best: Point, terrain: Terrain) -> tuple[_Relay, Position]:
        objective = terrain.objective
        line, position = lax.cond(
            relay.surveyed,
            lambda: self.finish.propose(relay.line, best, terrain),
            lambda: (relay.line, objective.coordinates.locate(maximise(objective, best))),
        )
        return relay._replace(line=line), position

    def judge(
        self, relay: _Relay, best: Point, trial: Point, terrain: Terrain
    ) -> tuple[_Relay, Verdict]:
        line, verdict = self.finish.judge(relay.line, best, trial, terrain)
        gain = best.gain(trial)
        own = Verdict(gain > 0, gain > 0, gain < terrain.tol)
        return relay._replace(line=line), choose(relay.surveyed, verdict, own)


def check_m_step(model: Any) -> None:
    if not isinstance(model, StateSpaceModel):
        raise TypeError(
            f"fit_em takes a StateSpaceModel or a mixture, but was given {type(model).__name__}."
        )
    for name in ("transition", "observation"):
        if not isinstance(part := getattr(model, name), Linear):
            raise ValueError(
                f"fit_em needs a Linear {name}, but this one is {type(part).__name__}. Use fit."
            )
    for name, mark in zip(names_in(model), marks_in(model), strict=True):
        if obstacle := _obstacle(model, name, mark):
            raise ValueError(f"fit_em has no M-step for {name}: {obstacle}. Use fit.")


def _obstacle(model: StateSpaceModel, name: str, mark: Mark) -> str | None:
    part, *_, field = name.split(".")
    kind = type(mark).__name__
    if field == "value":
        return "it is PerStep"
    if field == "driving":
        return "it is a driving matrix"
    if part == "transition" and isinstance(getattr(model.prior, "rest", model.prior), Stationary):
        return "the Stationary prior depends on the transition"
    if field == "cov":
        is_diagonal = mark.value.ndim < 2 or mark.value.size == 1
        if not isinstance(mark, Positive | Covariance if is_diagonal else Covariance):
            return f"it is marked {kind}, rather than Covariance (or Positive, for a diagonal)"
        if not (is_diagonal or _is_in_blocks(mark)):
            return "its free entries are not whole blocks, with zeros between them"
    elif not isinstance(mark, Free):
        return f"it is marked {kind}, rather than Free"
    elif part != "prior" and varies_in_time(
        [getattr(model, part).cov, getattr(model, part).driving]
    ):
        return f"the noise of the {part} is PerStep"
    return None


def _is_in_blocks(mark: Mark) -> bool:
    free = ~mark.held
    between = mark.held & (free.any(0) | free.any(1, keepdims=True))
    whole = ((free @ free) == free).all()
    return bool(whole and (is_traced(mark) or not np.asarray(mark.value)[between].any()))
