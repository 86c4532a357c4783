"""Time the value and gradient of a loss on a filter's outputs: `python -m benchmarks.training`."""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from dynamax import nonlinear_gaussian_ssm as dynamax

import jaxfilter as jf
from benchmarks import contenders, radar
from benchmarks.filters import disagreement
from benchmarks.radar import RadarWorkload
from benchmarks.timing import time_once, time_warm
from benchmarks.workloads import Parameters, Workload

# dynamax adds 1e-9 to a variance, which shows in the gradient in a bearing's 1e-4.
TOLERANCES = {"float64": 1e-3, "float32": 1e-2}
LINEAR = contenders.JAX_CONTENDERS


class Row(NamedTuple):
    """`make(dtype)` gives each library's function, and the arguments that they all take."""

    make: Callable[[str], tuple[dict[str, Callable], tuple]]
    target: float


def symmetric(p: Any) -> Any:
    """So that a gradient in a covariance means the same in each library."""
    return p._replace(**{k: (getattr(p, k) + getattr(p, k).mT) / 2 for k in ("cov", "Q", "R")})


def on_outputs(work: Workload, makers: dict[str, Callable], dtype: str) -> tuple:
    def loss(run: Callable, p: Any, ys: jax.Array) -> jax.Array:
        return sum((x * x).mean() for x in run(symmetric(p), ys))

    runs = {name: make(work) for name, make in makers.items()}
    return {k: jax.value_and_grad(partial(loss, run)) for k, run in runs.items()}, work.generate(
        dtype
    )


def with_an_encoder(dtype: str) -> tuple:
    p, ys = Workload("", "means", 100, series=64).generate(dtype)
    variances = np.random.default_rng(0).uniform(0.5, 2, ys.shape).astype(dtype)

    def ours(variances: jax.Array, p: Parameters, ys: jax.Array) -> jax.Array:
        sensor = jf.Linear(p.H, jf.PerStep(variances, batch_axes=1))
        model = jf.StateSpaceModel(jf.Gaussian(p.mean, p.cov), jf.Linear(p.F, p.Q), sensor)
        return (jf.filter(model, ys).mean ** 2).mean()

    def theirs(variances: jax.Array, p: Parameters, ys: jax.Array) -> jax.Array:
        def one(variances: jax.Array, ys: jax.Array) -> jax.Array:
            noise = jax.vmap(jnp.diag)(variances)
            params = contenders.dynamax.make_lgssm_params(p.mean, p.cov, p.F, p.Q, p.H, noise)
            return contenders.dynamax.lgssm_filter(params, ys).filtered_means

        return (jax.vmap(one)(variances, ys) ** 2).mean()

    losses = {"jaxfilter": ours, "dynamax": theirs}
    return {name: jax.value_and_grad(loss) for name, loss in losses.items()}, (variances, p, ys)


def with_a_network(width: int, dtype: str, steps: int = 100, series: int = 48) -> tuple:
    p, ys = Workload("", "means", steps, series=series).generate(dtype)
    random, shapes = np.random.default_rng(0), [(width, 4), (width, width), (4, width)]
    weights = [(random.normal(size=shape) / shape[1] ** 0.5).astype(dtype) for shape in shapes]

    def move(weights: list, x: jax.Array) -> jax.Array:
        return 0.5 * x + 0.3 * weights[2] @ jnp.tanh(weights[1] @ jnp.tanh(weights[0] @ x))

    def ours(weights: list, p: Parameters, ys: jax.Array) -> jax.Array:
        motion = jf.Nonlinear(partial(move, weights), p.Q)
        model = jf.StateSpaceModel(jf.Gaussian(p.mean, p.cov), motion, jf.Linear(p.H, p.R))
        return jf.log_likelihood(model, ys).sum()

    def theirs(weights: list, p: Parameters, ys: jax.Array) -> jax.Array:
        parts = partial(move, weights), p.Q, lambda x: p.H @ x, p.R
        run = partial(dynamax.extended_kalman_filter, dynamax.ParamsNLGSSM(p.mean, p.cov, *parts))
        return jax.vmap(run)(ys).marginal_loglik.sum()

    losses = {"jaxfilter": ours, "dynamax": theirs}
    return {name: jax.value_and_grad(loss) for name, loss in losses.items()}, (weights, p, ys)


def hessian(dtype: str) -> tuple:
    work = Workload("", "likelihood", 1000)

    def likelihood(run: Callable, variances: jax.Array, p: Parameters, ys: jax.Array) -> jax.Array:
        return run(p._replace(Q=jnp.diag(variances[:4]), R=jnp.diag(variances[4:])), ys)[0]

    runs = {name: jax.hessian(partial(likelihood, make(work))) for name, make in LINEAR.items()}
    return runs, (np.ones(6, dtype), *work.generate(dtype))


def linear(job: Any = "means", steps: int = 150, **sizes: Any) -> Callable:
    sizes = {"series": 300, "own_models": True} | sizes
    return partial(on_outputs, Workload("", job, steps, **sizes), LINEAR)


def tracking(unscented: bool) -> Callable:
    work = RadarWorkload("", "means", 150, series=300, unscented=unscented)
    return partial(on_outputs, work, radar.CONTENDERS)


ROWS = {
    "means": Row(linear(), 20),
    "shared-means": Row(linear(own_models=False), 5),
    "long-means": Row(linear(steps=3000, series=None, own_models=False, states=5), 15),
    "smooth": Row(linear("smooth"), 15),
    "encoder": Row(with_an_encoder, 15),
    "ekf-means": Row(tracking(unscented=False), 20),
    "ukf-means": Row(tracking(unscented=True), 20),
    "n16-means": Row(linear(series=30, states=16, sensors=4), 3),
    "n32-means": Row(linear(series=10, states=32, sensors=8), 2),
    "network-12": Row(partial(with_a_network, 12), 5),
    "network-64": Row(partial(with_a_network, 64), 2),
    "hessian": Row(hessian, 10),
}


def report(name: str, dtype: str) -> str:
    jax.config.update("jax_enable_x64", dtype == "float64")
    jax.config.update("jax_default_matmul_precision", "highest")
    jax.jit(jnp.sin)(0.0)  # the first contender should not pay for starting JAX
    functions, arguments = ROWS[name].make(dtype)
    arguments, first, warm, results = jax.device_put(arguments), {}, {}, {}
    for library, function in functions.items():
        first[library], results[library] = time_once(function := jax.jit(function), *arguments)
        warm[library] = time_warm(function, *arguments)
    if not (error := disagreement(results["jaxfilter"], results["dynamax"])) <= TOLERANCES[dtype]:
        raise SystemExit(f"jaxfilter and dynamax disagree on {name} in {dtype}, by {error:.1e}.")
    speed_up, target = (
        min(x for k, x in warm.items() if k != "jaxfilter") / warm["jaxfilter"],
        ROWS[name].target,
    )
    times = [f"{warm[x] * 1e3:,.1f}" if x in warm else "–" for x in LINEAR]
    verdict = f"{speed_up:.1f}×", f"{target}×{' missed' * (speed_up < target)}"
    firsts = f"{first['jaxfilter']:.1f} / {first['dynamax']:.1f}"
    return f"| {' | '.join([name, *times, *verdict, firsts])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--dtype", choices=TOLERANCES, default="float64")
    options = parser.parse_args()
    print(f"jax {jax.__version__}, {options.dtype}, milliseconds\n")
    headings = ["loss on", *LINEAR, "speed-up", "target", "first call, s: ours / dynamax"]
    print(f"| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}")
    for name in options.only:
        # In a new process, so that a first call finds no kernel from an earlier row.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(report, name, options.dtype).result(), flush=True)


if __name__ == "__main__":
    main()
