"""The components of structural models. Add them with `+`.

With `stochastic=False` a component has no noise of its own, and so no variance to learn.
"""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from jaxfilter.core.arrays import check_count
from jaxfilter.learning.marks import Bounded, Mark, Positive, Probability
from jaxfilter.timeseries import lags
from jaxfilter.timeseries.routes import MOST_STATES
from jaxfilter.timeseries.structural import Component

_CYCLE_STARTS = 5


def _plain(number: Any) -> Any:
    return np.asarray(number).item()


class Level(Component):
    """A random walk, whose steps have the variance "level".

    Examples:
        >>> import jaxfilter as jf
        >>> jf.Level() + jf.Trend() + jf.Season(12, harmonics=2)
        Level() + Trend() + Season(period=12, harmonics=2)
    """

    stochastic: bool = eqx.field(static=True, default=True, converter=bool)
    name = "level"

    @property
    def loading(self) -> Float[np.ndarray, " states"]:
        return np.ones(1)

    @property
    def unit_roots(self) -> Float[np.ndarray, " lags"]:
        return lags.differences(1)

    def motion(self, params: dict) -> tuple[Any, Array]:
        return np.eye(1), jnp.array([params.get("level", 0.0)])

    def own_marks(self) -> dict[str, Mark]:
        return _variance("level", self.stochastic)


class Trend(Component):
    """A level that moves by a slope, whose steps have the variance "slope".

    Alone it is a smooth trend. With `Level()`, the level takes steps of its own too.
    """

    stochastic: bool = eqx.field(static=True, default=True, converter=bool)
    name = "trend"

    @property
    def loading(self) -> Float[np.ndarray, " states"]:
        return np.array([1.0, 0])

    @property
    def unit_roots(self) -> Float[np.ndarray, " lags"]:
        return lags.differences(2)

    def motion(self, params: dict) -> tuple[Any, Array]:
        return np.tri(2).T, jnp.array([params.get("level", 0.0), params.get("slope", 0.0)])

    def own_marks(self) -> dict[str, Mark]:
        return _variance("slope", self.stochastic)


class Season(Component):
    """A pattern that repeats, and changes with the variance "season".

    Args:
        period: In steps. It need be whole only without `harmonics`.
        harmonics: How many sine waves make the pattern. If None, each step has its own effect.
        name: Of the component and its variance. Several seasons become "season_7" and so on.
    """

    period: float = eqx.field(static=True, converter=_plain)
    harmonics: int | None = eqx.field(static=True, default=None, converter=_plain)
    stochastic: bool = eqx.field(static=True, default=True, converter=bool)
    name: str = eqx.field(static=True, kw_only=True, default="season")

    def __check_init__(self) -> None:
        if not 2 <= self.period < math.inf:
            raise ValueError(f"The period of a Season must be at least 2, but is {self.period}.")
        if (self.harmonics or self.period / 2) > MOST_STATES / 2:
            raise ValueError(
                f"{self!r} is too large: the limit is {MOST_STATES} states. Use a few harmonics."
            )
        if self.harmonics is None and self.period % 1:
            raise ValueError(f"A period of {self.period} is not whole, so Season needs harmonics=.")
        if (
            self.harmonics is not None
            and check_count("harmonics", self.harmonics) > self.period / 2
        ):
            raise ValueError(f"harmonics is {self.harmonics}, but may be at most half the period.")

    @property
    def loading(self) -> Float[np.ndarray, " states"]:
        if self.harmonics is None:
            return np.eye(1, int(self.period) - 1)[0]
        # A wave of period 2 has no second state.
        return np.resize([1.0, 0], 2 * self.harmonics - (2 * self.harmonics == self.period))

    @property
    def unit_roots(self) -> Float[np.ndarray, " lags"]:
        return np.ones(int(self.period) if self.harmonics is None else 1)

    @property
    def frequencies(self) -> Float[np.ndarray, " waves"]:
        return np.arange(1, (self.harmonics or self.period // 2) + 1) / self.period

    def motion(self, params: dict) -> tuple[Any, Array]:
        size, variance = len(self.loading), params.get(self.name, 0.0)
        if self.harmonics is None:
            matrix = np.vstack([-np.ones(size), np.eye(size - 1, size)])
            return matrix, variance * jnp.asarray(self.loading)
        turns = [_rotation(self.period / k) for k in range(1, self.harmonics + 1)]
        return block_diag(*turns)[:size, :size], jnp.full(size, variance)

    def own_marks(self) -> dict[str, Mark]:
        return _variance(self.name, self.stochastic)

    def told_apart(self) -> Component:
        return dataclasses.replace(self, name=f"{self.name}_{self.period:g}")


class Cycle(Component):
    """A damped wave, with the parameters "cycle" (a variance), "cycle_damping", "cycle_period".

    Args:
        shortest: The least period in steps.
        longest: The greatest. If None, the period is fixed at `shortest`.
    """

    shortest: float = eqx.field(static=True, converter=float)
    longest: float | None = eqx.field(static=True, default=None, converter=lambda x: x and float(x))
    name: str = eqx.field(static=True, kw_only=True, default="cycle")

    def __check_init__(self) -> None:
        longest = self.shortest + 1 if self.longest is None else self.longest
        if not 2 <= self.shortest < longest < math.inf:
            raise ValueError(f"Cycle needs 2 <= shortest < longest, both finite, not {self!r}.")

    @property
    def loading(self) -> Float[np.ndarray, " states"]:
        return np.array([1.0, 0])

    @property
    def is_diffuse(self) -> bool:
        return False

    def motion(self, params: dict) -> tuple[Any, Array]:
        turn = _rotation(params.get(f"{self.name}_period", self.shortest))
        return params[f"{self.name}_damping"] * turn, jnp.full(2, params[self.name])

    def own_marks(self) -> dict[str, Mark]:
        marks = _variance(self.name) | {f"{self.name}_damping": Probability(np.array(0.9))}
        if self.longest is not None:
            middle = np.array((self.shortest + self.longest) / 2)
            marks[f"{self.name}_period"] = Bounded(middle, self.shortest, self.longest)
        return marks

    def own_guesses(self) -> list[dict[str, np.ndarray]]:
        if self.longest is None:
            return [{}]
        periods = np.geomspace(self.shortest, self.longest, 2 * _CYCLE_STARTS + 1)[1::2]
        log_odds = np.log((periods - self.shortest) / (self.longest - periods))
        return [{f"{self.name}_period": x} for x in log_odds[:, None]]


class Autoregression(Component):
    """A stationary AR, with the coefficients "ar" and the variance of its shocks "ar_variance"."""

    order: int = eqx.field(static=True, default=1, converter=lambda x: check_count("order", x))
    name: str = eqx.field(static=True, kw_only=True, default="ar")

    @property
    def loading(self) -> Float[np.ndarray, " states"]:
        return np.eye(1, self.order)[0]

    @property
    def is_diffuse(self) -> bool:
        return False

    def motion(self, params: dict) -> tuple[Any, Array]:
        shocks = params[f"{self.name}_variance"] * jnp.asarray(self.loading)
        return lags.companion(params[self.name]), shocks

    def own_marks(self) -> dict[str, Mark]:
        return _variance(f"{self.name}_variance") | {self.name: lags.Lags(self.order)}

    def own_guesses(self) -> list[dict[str, np.ndarray]]:
        return [{self.name: angle * self.loading} for angle in (0.4, 1.2, -0.4)]


class Regression(Component):
    """The regressors in `exog`, with the constant coefficients "exog"."""

    name = "regression"

    @property
    def loading(self) -> Float[np.ndarray, " states"]:
        return np.zeros(0)

    def motion(self, params: dict) -> tuple[Any, Array]:
        return np.eye(0), jnp.zeros(0)

    def own_marks(self) -> dict[str, Mark]:
        return {}


def _variance(name: str, stochastic: bool = True) -> dict[str, Mark]:
    return {name: Positive(np.ones(()))} if stochastic else {}


def _rotation(period: Any) -> Float[Array, "2 2"]:
    cos, sin = jnp.cos(2 * math.pi / period), jnp.sin(2 * math.pi / period)
    return jnp.array([[cos, sin], [-sin, cos]])
