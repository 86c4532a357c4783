"""Structural models: sums of components, plus irregular noise (Harvey, 1989)."""

import abc
import dataclasses
import functools
import itertools
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from jaxfilter.learning.marks import Mark, Positive
from jaxfilter.models.linear import Linear
from jaxfilter.models.priors import Diffuse, Stationary
from jaxfilter.timeseries import lags
from jaxfilter.timeseries.collinearity import Pattern, polynomials
from jaxfilter.timeseries.regression import LeastSquares
from jaxfilter.timeseries.routes import MOST_STATES, General, Route
from jaxfilter.timeseries.specification import Specification


class Structural(Specification):
    """One component or a sum of them. The variance of the noise is the parameter "irregular"."""

    @property
    @abc.abstractmethod
    def parts(self) -> tuple["Component", ...]: ...

    def __add__(self, other: "Structural") -> "Sum":
        if not isinstance(other, Structural):
            return NotImplemented
        return Sum(self.parts + other.parts)

    def loadings(self) -> dict[str, Float[np.ndarray, " states"]]:
        """How each component is read from the states."""
        blocks = self._blocks
        return {
            own.name: np.concatenate([part.loading * (part is own) for part in blocks])
            for own in blocks
        }

    @property
    def differencing(self) -> Float[np.ndarray, " lags"]:
        return functools.reduce(np.convolve, (x.unit_roots for x in self._blocks), np.ones(1))

    @property
    def diffuse_count(self) -> int:
        return len(self._diffuse_states)

    def absorbed(self, steps: int) -> list[Pattern]:
        degree = sum(
            len(x.loading) for x in self._blocks if x.is_diffuse and not len(x.frequencies)
        )
        phases = [2 * np.pi * f * np.arange(steps) for x in self.parts for f in x.frequencies]
        waves = [Pattern(wave(phase)) for phase in phases for wave in (np.cos, np.sin)]
        return polynomials(steps, range(degree)) + waves

    def errors(self, params: dict) -> tuple[Any, Linear, Any, Any]:
        if not self._blocks:
            return Stationary(), Linear(0, 0), np.zeros(1), params["irregular"]
        matrices, variances = zip(*(part.motion(params) for part in self._blocks), strict=True)
        row, diffuse = sum(self.loadings().values(), np.zeros(1)), self._diffuse_states
        rest = Stationary() if len(diffuse) < len(row) else None
        transition = Linear(block_diag(*matrices), jnp.concatenate(variances))
        return (
            Diffuse(len(row), diffuse, rest) if diffuse else rest,
            transition,
            row,
            params["irregular"],
        )

    def marks(self) -> dict[str, Mark]:
        marks: dict[str, Mark] = {"irregular": Positive(np.ones(()))}
        return marks | {name: x for part in self._named for name, x in part.own_marks().items()}

    def guesses(self, rough: LeastSquares) -> list[dict[str, np.ndarray]]:
        variances = self._variances
        shared = dict.fromkeys(variances, np.log(rough.variance / len(variances) / 100)[:, None])
        options = [part.own_guesses() for part in self._named]
        # Two cycles must not start alike.
        return [
            shared
            | dict(itertools.chain(*(x[(i + j) % len(x)].items() for j, x in enumerate(options))))
            for i in range(max(map(len, options)))
        ]

    def route(self, missing: np.ndarray, passes: int) -> Route:
        if (states := sum(len(part.loading) for part in self._blocks)) > MOST_STATES:
            raise ValueError(
                f"{self!r} has {states} states, and the limit is {MOST_STATES}. Give a long Season "
                "a few harmonics."
            )
        return General(self)

    def least_observations(self, regressors: int) -> int:
        if (regressors > 0) != any(part.name == "regression" for part in self.parts):
            raise ValueError(
                "A structural model takes exog if, and only if, it has a Regression()."
            )
        return super().least_observations(regressors)

    def check_values(self, params: dict[str, np.ndarray]) -> None:
        super().check_values(params)
        for name, mark in self.marks().items():
            if isinstance(mark, lags.Lags):
                lags.check_stationary(name, params[name])

    @property
    def _variances(self) -> list[str]:
        return [name for name, mark in self.marks().items() if isinstance(mark, Positive)]

    @property
    def _named(self) -> list["Component"]:
        """Several seasons are told apart by their periods."""
        names = [part.name for part in self.parts]
        return [part.told_apart() if names.count(part.name) > 1 else part for part in self.parts]

    @property
    def _blocks(self) -> list["Component"]:
        """The components that have states. A trend holds the level too."""
        hidden = "level" if any(part.name == "trend" for part in self.parts) else None
        return [part for part in self._named if len(part.loading) and part.name != hidden]

    @property
    def _diffuse_states(self) -> list[int]:
        flags = [part.is_diffuse for part in self._blocks for _ in part.loading]
        return np.flatnonzero(flags).tolist()


class Component(Structural):
    """A block of states, of which `loading` reads the contribution to the series."""

    if TYPE_CHECKING:
        name: Any = dataclasses.field(init=False)

    @property
    def parts(self) -> tuple["Component", ...]:
        return (self,)

    @property
    @abc.abstractmethod
    def loading(self) -> Float[np.ndarray, " states"]: ...

    @property
    def is_diffuse(self) -> bool:
        return True

    @property
    def unit_roots(self) -> Float[np.ndarray, " lags"]:
        return np.ones(1)

    @property
    def frequencies(self) -> Float[np.ndarray, " waves"]:
        """Of its diffuse waves, in cycles per step."""
        return np.zeros(0)

    @abc.abstractmethod
    def motion(self, params: dict) -> tuple[Any, Float[Array, " states"]]:
        """The block of the transition, and the variance that each state gains."""

    @abc.abstractmethod
    def own_marks(self) -> dict[str, Mark]: ...

    def own_guesses(self) -> list[dict[str, np.ndarray]]:
        return [{}]

    def told_apart(self) -> "Component":
        return self

    def __repr__(self) -> str:
        changed = [x.name for x in dataclasses.fields(self) if getattr(self, x.name) != x.default]
        return f"{type(self).__name__}({', '.join(f'{x}={getattr(self, x)!r}' for x in changed)})"


class Sum(Structural):
    terms: tuple[Component, ...]

    def __check_init__(self) -> None:
        for names in (
            [part.name for part in self._named] + ["irregular"],
            [name for part in self._named for name in part.own_marks()] + ["exog", "trend"],
        ):
            if repeated := [name for name in names if names.count(name) > 1]:
                raise ValueError(
                    f"{self!r} has {repeated[0]!r} twice. Leave one out, or give a cycle, season "
                    "or autoregression another name=."
                )

        waves = np.sort(np.concatenate([part.frequencies for part in self.terms]))
        if len(shared := waves[1:][np.isclose(waves[1:], waves[:-1], rtol=1e-9, atol=0)]):
            raise ValueError(
                f"Two seasons in {self!r} have a wave of period {1 / shared[0]:g}, which no data "
                "can share out between them. Leave out the shorter, or give the longer fewer "
                "harmonics."
            )

    @property
    def parts(self) -> tuple[Component, ...]:
        return self.terms

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.terms))
