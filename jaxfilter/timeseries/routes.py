"""How a model of a series is computed: the interface, and the route through the core."""

import abc
import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxfilter.core.status import reported
from jaxfilter.inference.data import Data
from jaxfilter.inference.filtering import forecast
from jaxfilter.inference.online import initial_belief
from jaxfilter.inference.outcome import load, solve
from jaxfilter.inference.sampling import simulate
from jaxfilter.kalman.methods import read_rule
from jaxfilter.kernel import modes
from jaxfilter.learning.objective import Objective
from jaxfilter.models.priors import Gaussian
from jaxfilter.models.state_space import StateSpaceModel

if TYPE_CHECKING:
    from jaxfilter.timeseries.specification import Specification

MOST_STATES = 128


class Estimates(NamedTuple):
    """Each [series, steps]. The variance is infinite where the data do not determine the mean."""

    mean: Any
    variance: Any


class Route(eqx.Module):
    """Each array has the series on its first axis. Only a fit has regressors left in `y`."""

    @abc.abstractmethod
    def objective(self, marked: PyTree, y: np.ndarray, regressors: np.ndarray) -> Objective: ...

    @abc.abstractmethod
    def log_likelihood(self, params: dict, y: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def predict(self, params: dict, y: np.ndarray) -> Estimates:
        """Each step, from those before it."""

    @abc.abstractmethod
    def smooth(self, params: dict, y: np.ndarray) -> Estimates:
        """Each gap, from all the data."""

    @abc.abstractmethod
    def draw(self, params: dict, y: np.ndarray, steps: int, keys: PRNGKeyArray) -> np.ndarray:
        """For one series and each key, the errors of a forecast of its last `steps`, all gaps."""


class General(Route):
    spec: "Specification"

    def objective(self, marked: PyTree, y: np.ndarray, regressors: np.ndarray) -> Objective:
        inputs = np.where(np.isnan(y)[..., None], 0, regressors) if regressors.size else None
        data = Data(*jax.device_put((y[..., None], inputs)))
        return Objective(marked, data, read_rule(None), self.spec.build, None)

    def log_likelihood(self, params: dict, y: np.ndarray) -> np.ndarray:
        (likelihoods, _), status = jax.device_get(_filter(self.spec, params, y))
        return reported(likelihoods, status, separately=True)

    def predict(self, params: dict, y: np.ndarray) -> Estimates:
        return jax.device_get(_filter(self.spec, params, y))[0][1]

    def smooth(self, params: dict, y: np.ndarray, loadings: np.ndarray | None = None) -> Estimates:
        """With `loadings`, those combinations of the states in place of the observation."""
        return jax.device_get(_smooth(self.spec, params, y, loadings))

    def draw(self, params: dict, y: np.ndarray, steps: int, keys: PRNGKeyArray) -> np.ndarray:
        params = {name: x[0] for name, x in params.items()}
        return np.asarray(_draw(self.spec, params, y[0, :-steps], steps, keys))


def draw_from_rest(
    spec: "Specification", params: dict, key: PRNGKeyArray, steps: int
) -> np.ndarray:
    """The errors of a new series, whose diffuse states start at zero."""
    params = {name: x for name, x in params.items() if name not in ("trend", "exog")}
    return np.asarray(_draw(spec, params, None, steps, key[None]))[0]


@modes.filter_jit
@eqx.filter_vmap(in_axes=(None, 0, 0))
def _filter(spec: "Specification", params: dict, y: Array) -> tuple[tuple, Array]:
    found = _solve(spec.build(params), y, "expected", "innovation_cov")
    predicted = Estimates(found["expected"][:, 0], found["innovation_cov"][:, 0, 0])
    return (found["log_likelihood"], predicted), found["status"]


@modes.filter_jit
@eqx.filter_vmap(in_axes=(None, 0, 0, None))
def _smooth(spec: "Specification", params: dict, y: Array, loadings: Array | None) -> Estimates:
    found = _solve(spec.build(params), y, "smoothed_mean", "smoothed_cov")

    def combine(row: Array, noise: Any = 0) -> Estimates:
        weights = row[:, None] * row
        variance = jnp.where(weights == 0, 0, weights * found["smoothed_cov"]).sum((1, 2)) + noise
        variance = jnp.where(variance < jnp.inf, variance, jnp.inf)  # infinities of either sign
        return Estimates((found["smoothed_mean"] * row).sum(1), variance)

    if loadings is None:
        return combine(*spec.errors(params)[2:])
    return jax.vmap(combine, out_axes=1)(loadings)


@modes.filter_jit
def _draw(spec: "Specification", params: dict, past: Any, steps: int, keys: PRNGKeyArray) -> Array:
    model = spec.build(params)
    if past is None:
        start: Any = initial_belief(dataclasses.replace(model, prior=spec.errors(params)[0]))
        cov = getattr(start, "finite", start).cov
    else:
        cov = forecast(model, past, 1).state.cov[0]  # type: ignore[index]
    model = dataclasses.replace(model, prior=Gaussian(jnp.zeros(len(cov)), cov))
    return jax.vmap(lambda key: simulate(model, key, steps).observations[:, 0])(keys)


def _solve(model: StateSpaceModel, y: Array, *names: str) -> dict[str, Array]:
    return solve(load(model, Data(y), read_rule(None)), names)
