"""Time EM and gradient fits beside the peers, from the same start."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pykalman
from dynamax.linear_gaussian_ssm import LinearGaussianSSM, inference
from kalman_py.learning import fit_noise
from statsmodels.tsa.statespace.structural import UnobservedComponents

import jaxfilter as jf
from benchmarks.races import Contenders, Race, run_races
from benchmarks.workloads import Parameters, Workload

EM_STEPS = 50


def em(dtype: str, **sizes: int) -> Contenders:
    """All six arrays, for a fixed number of plain EM steps."""
    work = Workload("em", "smooth", **sizes)
    truth, ys = work.generate(dtype)
    n, m = work.states, work.sensors
    eye = partial(np.eye, dtype=dtype)
    p = Parameters(np.zeros(n, dtype), eye(n), truth.F / 2, eye(n), truth.H, eye(m))

    def with_jaxfilter() -> float:
        model = jf.StateSpaceModel(
            jf.Gaussian(jf.Free(p.mean), jf.Covariance(p.cov)),
            jf.Linear(jf.Free(p.F), jf.Covariance(p.Q)),
            jf.Linear(jf.Free(p.H), jf.Covariance(p.R)),
        )
        return jf.fit_em(model, ys, max_steps=EM_STEPS, tol=0, progress=False).log_likelihood

    def with_pykalman() -> float:
        names = "transition_matrices", "observation_matrices", "transition_covariance"
        names += "observation_covariance", "initial_state_mean", "initial_state_covariance"
        start = dict(zip(names, (p.F, p.H, p.Q, p.R, p.mean, p.cov), strict=True))
        model = pykalman.KalmanFilter(**start, em_vars=list(names))
        return model.em(ys, n_iter=EM_STEPS).loglikelihood(ys)

    contenders = {"jaxfilter": with_jaxfilter, "dynamax": _dynamax_em(p, ys)}
    return contenders if work.series else contenders | {"pykalman": with_pykalman}


def _dynamax_em(p: Parameters, ys: np.ndarray) -> Callable[[], float]:
    """Its own steps in one compiled loop, since its `fit_em` compiles again on every call."""
    model = LinearGaussianSSM(*p.H.T.shape, has_dynamics_bias=False, has_emissions_bias=False)
    start, properties = model.initialize(
        initial_mean=p.mean,
        initial_covariance=p.cov,
        dynamics_weights=p.F,
        dynamics_covariance=p.Q,
        emission_weights=p.H,
        emission_covariance=p.R,
    )

    @jax.jit
    def run(start: tuple, ys: jax.Array) -> jax.Array:
        def step(_: int, params: tuple) -> tuple:
            statistics, _ = jax.vmap(partial(model.e_step, params))(ys)
            return model.m_step(params, properties, statistics, None)[0]

        params = jax.lax.fori_loop(0, EM_STEPS, step, start)
        return jax.vmap(partial(model.marginal_log_prob, params))(ys).sum()

    return partial(run, start, ys.reshape(-1, *ys.shape[-2:]))


def local_levels(dtype: str, series: int, steps: int) -> Contenders:
    """A separate fit of two variances for each series."""
    walk, noise = np.random.default_rng(0).normal(size=(2, series, steps))
    ys = (0.5 * walk.cumsum(1) + noise).astype(dtype)

    def with_jaxfilter() -> float:
        part = jf.Linear(1, jf.Positive(1))
        model = jf.StateSpaceModel(jf.Diffuse(1), part, part)
        return jf.fit_each(model, ys, progress=False).log_likelihood.sum()

    def with_statsmodels() -> float:
        def one(y: np.ndarray) -> float:
            model = UnobservedComponents(y.astype(float), "llevel", use_exact_diffuse=True)
            # It counts 2π for the diffuse step too.
            return model.fit([1, 1], disp=False).llf + np.log(2 * np.pi) / 2

        return sum(map(one, ys))

    return {"jaxfilter": with_jaxfilter, "statsmodels": with_statsmodels}


def adam(dtype: str, steps: int) -> Contenders:
    """200 steps of Adam on the logarithms of a local level's two variances."""
    walk, noise = np.random.default_rng(0).normal(size=(2, steps, 1))
    ys, optimizer = (0.5 * walk.cumsum(0) + noise).astype(dtype), optax.adam(0.05)

    def with_jaxfilter() -> float:
        part = jf.Linear(1, jf.Positive(1))
        model = jf.StateSpaceModel(jf.Gaussian(0, 1), part, part)
        return jf.fit(model, ys, optimizer=optimizer, max_steps=200, tol=0).log_likelihood

    @jax.jit
    def with_dynamax(ys: jax.Array) -> jax.Array:
        def loss(logs: jax.Array) -> jax.Array:
            one, (q, r) = jnp.eye(1), jnp.exp(logs)[:, None, None]
            params = inference.make_lgssm_params(jnp.zeros(1), one, one, q, one, r)
            return -inference.lgssm_filter(params, ys).marginal_loglik

        def step(_: int, loop: tuple) -> tuple:
            move, state = optimizer.update(jax.grad(loss)(loop[0]), loop[1])
            return loop[0] + move, state

        start = jnp.zeros(2)
        return -loss(jax.lax.fori_loop(0, 200, step, (start, optimizer.init(start)))[0])

    return {"jaxfilter": with_jaxfilter, "dynamax": partial(with_dynamax, ys)}


def noises(dtype: str, **sizes: int) -> Contenders:
    """Full Q and R, from identities."""
    work = Workload("noises", "gradient", **sizes)
    p, ys = work.generate(dtype)
    # kalman-py's prior is a step earlier, so a step with no readings comes first.
    padded = np.pad(ys, [(1, 0), (0, 0)], constant_values=np.nan)

    def with_jaxfilter() -> float:
        model = jf.StateSpaceModel(
            jf.Gaussian(p.mean, p.cov),
            jf.Linear(p.F, jf.Covariance(np.eye(work.states, dtype=dtype))),
            jf.Linear(p.H, jf.Covariance(np.eye(work.sensors, dtype=dtype))),
        )
        return jf.fit(model, padded, progress=False).log_likelihood

    def with_kalman_py() -> float:
        return fit_noise(p.F, p.H, ys, p.mean, p.cov, method="gradient").log_likelihood

    return {"jaxfilter": with_jaxfilter, "kalman-py": with_kalman_py}


RACES = {
    "em": Race(partial(em, steps=1000), {"dynamax": 5, "pykalman": 50}),
    "em-short": Race(partial(em, steps=100, states=2), {}),
    "em-long": Race(partial(em, steps=5000, states=8, sensors=4), {}),
    "em-batch": Race(partial(em, steps=200, series=100), {"dynamax": 5}),
    "each": Race(partial(local_levels, series=1000, steps=100), {"statsmodels": 20}),
    "each-long": Race(partial(local_levels, series=50, steps=3000), {}),
    "adam": Race(partial(adam, steps=1000), {}),
    "noises": Race(partial(noises, steps=1000), {"kalman-py": 5}),
    "noises-long": Race(partial(noises, steps=5000, states=6, sensors=3), {}),
}


if __name__ == "__main__":
    run_races(RACES, ["dynamax", "pykalman", "kalman-py", "statsmodels"])
