"""How a model of a series is computed: the interface, and the route through the core."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxfilter.core.status import reported
from jaxfilter.inference.data import Data
from jaxfilter.inference.methods import read_rule
from jaxfilter.inference.outcome import load, solve
from jaxfilter.learning.objective import Objective
from jaxfilter.models.linear import Linear
from jaxfilter.models.state_space import StateSpaceModel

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


class General(Route):
    build: Callable[[dict], StateSpaceModel]

    def objective(self, marked: PyTree, y: np.ndarray, regressors: np.ndarray) -> Objective:
        inputs = np.where(np.isnan(y)[..., None], 0, regressors) if regressors.size else None
        data = Data(*jax.device_put((y[..., None], inputs)))
        return Objective(marked, data, read_rule(None), self.build, None)

    def log_likelihood(self, params: dict, y: np.ndarray) -> np.ndarray:
        (likelihoods, _), status = jax.device_get(_filter(self.build, params, y))
        return reported(likelihoods, status, separately=True)

    def predict(self, params: dict, y: np.ndarray) -> Estimates:
        return jax.device_get(_filter(self.build, params, y))[0][1]

    def smooth(self, params: dict, y: np.ndarray, loadings: np.ndarray | None = None) -> Estimates:
        """With `loadings`, those combinations of the states in place of the observation."""
        return jax.device_get(_smooth(self.build, params, y, loadings))


@eqx.filter_jit
@eqx.filter_vmap(in_axes=(None, 0, 0))
def _filter(build: Callable, params: dict, y: Array) -> tuple[tuple, Array]:
    found = solve(load(build(params), Data(y), read_rule(None)), ["expected", "innovation_cov"])
    predicted = Estimates(found["expected"][:, 0], found["innovation_cov"][:, 0, 0])
    return (found["log_likelihood"], predicted), found["status"]


@eqx.filter_jit
@eqx.filter_vmap(in_axes=(None, 0, 0, None))
def _smooth(build: Callable, params: dict, y: Array, loadings: Array | None) -> Estimates:
    model = build(params)
    assert isinstance(model.observation, Linear)
    found = solve(load(model, Data(y), read_rule(None)), ["smoothed_mean", "smoothed_cov"])
    rows, noise = jax.tree.map(jnp.asarray, (model.observation.matrix, model.observation.cov))
    rows, noise = (rows, noise) if loadings is None else (loadings, 0)

    def combine(row: Array) -> Estimates:
        weights = row[:, None] * row
        variance = jnp.where(weights == 0, 0, weights * found["smoothed_cov"]).sum((1, 2)) + noise
        mean = (found["smoothed_mean"] * row).sum(1)
        return Estimates(mean, jnp.where(jnp.isfinite(variance), variance, jnp.inf))

    return combine(rows[0]) if loadings is None else jax.vmap(combine, out_axes=1)(rows)
