"""The jobs that are timed, and their seeded random models and data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import numpy as np


class Parameters(NamedTuple):
    """`mean` and `cov` describe the state one step before the first observation.

    kalman-py starts there, and the others can get from there to their own start.
    """

    mean: np.ndarray
    cov: np.ndarray
    F: np.ndarray
    Q: np.ndarray
    H: np.ndarray
    R: np.ndarray

    def first_state(self) -> tuple[np.ndarray, np.ndarray]:
        return (self.F @ self.mean[..., None])[..., 0], self.F @ self.cov @ self.F.mT + self.Q


@dataclass(frozen=True)
class Workload:
    """`target` is the speed-up to reach; before JAX 0.12, half of it."""

    name: str
    job: Literal["means", "filter", "smooth", "likelihood", "gradient"]
    steps: int
    target: float | None = None
    series: int | None = None
    own_models: bool = False
    states: int = 4
    sensors: int = 2
    missing: float = 0.0
    diagonal: bool = False  # whether R is

    def sensor_noise(self, p: Parameters) -> np.ndarray:
        return p.R.diagonal() if self.diagonal else p.R

    def compile(self, run: Callable, batches: bool = False) -> Callable:
        """`run` gives (means, covariances, log-likelihood); jit drops what the job ignores."""
        if self.series and not self.own_models and not batches:
            run = jax.vmap(run, (None, 0))

        def job(p: tuple, ys: jax.Array) -> tuple:
            if self.job == "gradient":
                return jax.value_and_grad(lambda p: run(p, ys)[2].sum())(p)
            if self.job == "likelihood":
                return run(p, ys)[2:]
            return run(p, ys)[: 1 if self.job == "means" else 2]

        return jax.jit(jax.vmap(job) if self.own_models else job)

    def generate(self, dtype: str, seed: int = 0) -> tuple[Parameters, np.ndarray]:
        random = np.random.default_rng(seed)
        batch = () if self.series is None else (self.series,)
        models = batch if self.own_models else ()
        n, m = self.states, self.sensors

        def covariance(size: int) -> np.ndarray:
            root = random.normal(size=(*models, size, size))
            return root @ root.mT / size + 0.1 * np.eye(size)

        def noise(cov: np.ndarray) -> np.ndarray:
            normals = random.normal(size=(*batch, self.steps, cov.shape[-1]))
            return normals @ np.linalg.cholesky(cov).mT

        F = random.normal(size=(*models, n, n))
        F *= 0.95 / abs(np.linalg.eigvals(F)).max(-1)[..., None, None]
        H = random.normal(size=(*models, m, n))
        p = Parameters(
            random.normal(size=(*models, n)), covariance(n), F, covariance(n), H, covariance(m)
        )
        p = p._replace(R=p.R * np.eye(m)) if self.diagonal else p
        states = noise(p.Q)
        for t in range(1, self.steps):
            states[..., t, :] += (F @ states[..., t - 1, :, None])[..., 0]
        ys = states @ H.mT + noise(p.R)
        ys[random.random(ys.shape) < self.missing] = np.nan
        return Parameters(*(x.astype(dtype) for x in p)), ys.astype(dtype)


TARGETS = [
    Workload("filter", "filter", 100_000, 30),
    Workload("filter-gaps", "filter", 100_000, 25, missing=0.1),
    Workload("smooth", "smooth", 100_000, 15),
    Workload("gradient", "gradient", 20_000, 60),
    Workload("shared-means", "means", 500, 4, series=1000),
    Workload("shared-gradient", "gradient", 500, 10, series=1000),
    Workload("vmap-filter", "filter", 200, 10, series=1000, own_models=True),
    Workload("vmap-gradient", "gradient", 200, 40, series=1000, own_models=True),
    Workload("vmap-gradient-n7", "gradient", 200, 15, 1000, True, states=7, sensors=3),
    Workload("vmap-gradient-n11", "gradient", 200, 5, 1000, True, states=11, sensors=3),
    Workload("n13-filter-gaps", "filter", 2000, 4, states=13, sensors=3, missing=0.1),
    Workload("n28-filter-gaps", "filter", 2000, 2, states=28, sensors=7, missing=0.1),
    Workload("short-filter", "filter", 60, 2, states=3),
    Workload("short-gradient", "gradient", 60, 2, states=3),
    Workload("n64-filter", "filter", 1000, 2, states=64, sensors=16),
    Workload("n64-gradient", "gradient", 1000, 2, states=64, sensors=16),
]

# Other sizes, and cases in which covariances neither settle nor can be shared.
OTHERS = [
    Workload("smooth-gaps", "smooth", 50_000, missing=0.1),
    Workload("n2-gradient", "gradient", 30_000, states=2, sensors=1),
    Workload("n6-filter-gaps", "filter", 30_000, states=6, sensors=3, missing=0.1),
    Workload("n12-gradient", "gradient", 3000, states=12, sensors=4),
    Workload("shared-n6-means", "means", 300, series=3001, states=6, sensors=3),
    Workload("shared-gaps", "filter", 300, series=300, missing=0.1),
    Workload("vmap-short", "gradient", 30, series=2000, own_models=True),
    Workload("vmap-n3-smooth", "smooth", 300, None, 333, True, states=3, sensors=1),
]
