"""Each library's way of doing a workload, as a function of (parameters, ys).

A maker returns None for a workload that its library cannot do.
"""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from dynamax.linear_gaussian_ssm import inference as dynamax

# kalman-py's public class cannot be traced, so this is the kernel behind it.
from kalman_py.backends import jax_backend as kalman_py
from statsmodels.tsa.statespace import kalman_smoother

import jaxfilter as jf
from benchmarks import baseline
from benchmarks.workloads import Parameters, Workload


def with_jaxfilter(work: Workload) -> Callable:
    def run(p: Parameters, ys: jax.Array) -> tuple:
        prior = jf.Gaussian(*p.first_state())
        model = jf.StateSpaceModel(prior, jf.Linear(p.F, p.Q), jf.Linear(p.H, work.sensor_noise(p)))
        if work.job in ("likelihood", "gradient"):
            return None, None, jf.log_likelihood(model, ys)
        out = (jf.smooth if work.job == "smooth" else jf.filter)(model, ys)
        return out.mean, out.cov, None

    return work.compile(run, batches=True)


def with_dynamax(work: Workload) -> Callable | None:
    def run(p: Parameters, ys: jax.Array) -> tuple:
        params = dynamax.make_lgssm_params(*p.first_state(), p.F, p.Q, p.H, work.sensor_noise(p))
        if work.job == "smooth":
            out = dynamax.lgssm_smoother(params, ys)
            return out.smoothed_means, out.smoothed_covariances, None
        out = dynamax.lgssm_filter(params, ys)
        return out.filtered_means, out.filtered_covariances, out.marginal_loglik

    return None if work.missing else work.compile(run)


def with_kalman_py(work: Workload) -> Callable | None:
    def run(p: Parameters, ys: jax.Array) -> tuple:
        out = kalman_py._kalman_filter(p.F, p.H, p.Q, p.R, p.mean, p.cov, ys, square_root=False)
        if work.job == "smooth":
            out = kalman_py.rts_smoother(p.F, out)
            return out.means, out.covs, None
        return out.means, out.covs, out.log_likelihood

    return None if work.missing else work.compile(run)


def with_statsmodels(work: Workload) -> Callable | None:
    def one(p: Parameters, ys: np.ndarray) -> tuple:
        model = kalman_smoother.KalmanSmoother(work.sensors, work.states, dtype=ys.dtype.type)
        model.bind(ys)
        model.filter_univariate = work.diagonal and work.sensors > work.states
        model["transition"], model["state_cov"] = p.F, p.Q
        model["design"], model["obs_cov"] = p.H, p.R
        model["selection"] = np.eye(work.states, dtype=ys.dtype)
        model.initialize_known(*p.first_state())
        if work.job == "smooth":
            wanted = kalman_smoother.SMOOTHER_STATE | kalman_smoother.SMOOTHER_STATE_COV
            out = model.smooth(smoother_output=wanted)
            return out.smoothed_state.T, out.smoothed_state_cov.T
        out = model.filter()
        return (out.filtered_state.T, out.filtered_state_cov.T)[: 1 if work.job == "means" else 2]

    def each(p: Parameters, ys: np.ndarray) -> tuple:
        models = map(Parameters._make, zip(*p, strict=True)) if work.own_models else [p] * len(ys)
        return tuple(map(np.stack, zip(*map(one, models, ys), strict=True)))

    if work.job == "gradient":
        return None
    return each if work.series else one


def with_numpy(work: Workload) -> Callable:
    return partial(baseline.solve, work.job)


JAX_CONTENDERS = {"jaxfilter": with_jaxfilter, "dynamax": with_dynamax, "kalman-py": with_kalman_py}
HOST_PEERS = {"statsmodels": with_statsmodels}
