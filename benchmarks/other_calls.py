"""Time the public functions that `calls` and the races leave out, on small and large data."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxfilter as jf
from benchmarks.timing import time_once, time_warm

KEY, SIZES = jax.random.key(0), (100, 100_000)
PRIOR, SENSOR = jf.Gaussian([1, 2, 3], np.eye(3) + 0.5), jf.Linear(np.eye(3), 1)
MODEL, CURVE = jf.StateSpaceModel(PRIOR, SENSOR, SENSOR), jf.Nonlinear(jnp.sinh, 1)
MIXTURE = jf.GaussianMixture([0.5, 0.5], [[0, 0, 0], [4, 4, 4]], [1, 1])
COINS = jf.BinomialMixture([0.5, 0.5], [0.3, 0.6], trials=10)


def average(ys: jax.Array) -> jax.Array:
    return ys.mean(0)


# Each takes a table of [rows, 3].
CALLS: dict[str, Callable[[Any], Any]] = {
    "filter_chunk": lambda x: jf.filter_chunk(MODEL, PRIOR, x)[0],
    "filter, parallel": lambda x: jf.filter(MODEL, x, parallel=True).mean,
    "nis, whiteness": lambda x: (jf.nis(out := jf.filter(MODEL, x)), jf.whiteness(out)),
    "nees": lambda x: jf.nees(jf.filter(MODEL, x), x),
    "transform": lambda x: jf.transform(jnp.sin, PRIOR, jf.MonteCarlo(KEY, len(x))),
    "autocorrelation": lambda x: jf.autocorrelation(x[:, 0], 20),
    "partial_autocorrelation": lambda x: jf.partial_autocorrelation(x[:, 0], 20),
    "cross_correlation": lambda x: jf.cross_correlation(x[:, 0], x[:, 1], 20),
    "ljung_box": lambda x: jf.ljung_box(x[:, 0], 20),
    "time_average, ensemble_average": lambda x: (jf.time_average(x.T), jf.ensemble_average(x.T)),
    "power_spectrum": lambda x: jf.power_spectrum(x[:, 0]),
    "pca, transform": lambda x: jf.pca(x, 2).transform(x),
    "probabilistic_pca": lambda x: jf.probabilistic_pca(x, 1).log_likelihood,
    "fit_gaussian_mixture": lambda x: jf.fit_gaussian_mixture(x, 2).log_likelihood,
    "a mixture's labels, sample": lambda x: (MIXTURE.labels(x), MIXTURE.sample(KEY, len(x))),
    "fit_em, binomial": lambda x: jf.fit_em(COINS, 2.0 + 5 * (x[:, 0] > 2)).log_likelihood,
    "gaussian.fit": jf.gaussian.fit,
    "gaussian.log_density": lambda x: jf.gaussian.log_density(PRIOR, x),
    "gaussian.sample": lambda x: jf.gaussian.sample(PRIOR, KEY, len(x)),
    "gaussian.condition, fuse": lambda x: (
        jf.gaussian.condition(PRIOR, [0], x[0, 0]),
        jf.gaussian.fuse(PRIOR, PRIOR),
    ),
    "least_squares": lambda x: jf.least_squares(x[:, 1:], x[:, 0]),
    "recursive_least_squares": lambda x: jf.recursive_least_squares(x[:, 1:], x[:, 0]),
    "maximum_likelihood": lambda x: jf.maximum_likelihood(CURVE, x, start=PRIOR.mean),
    "maximum_a_posteriori": lambda x: jf.maximum_a_posteriori(PRIOR, CURVE, x),
    "linear_mmse": lambda x: jf.linear_mmse(PRIOR, SENSOR, x),
    "sampled_mmse": lambda x: jf.sampled_mmse(PRIOR, CURVE, x[:5], key=KEY, samples=10 * len(x)),
    "assess": lambda x: jf.assess(average, SENSOR, x[0], key=KEY, trials=len(x), measurements=4),
}


def main() -> None:
    compilations: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda name, *_, **__: compilations.append(name)
    )
    print("Milliseconds, and (seconds) for the first call. * marks a call that compiles again.\n")
    headings = [f"{way}, {size:,} rows" for size in SIZES for way in ("eager", "jit")]
    print(f"| call | {' | '.join(headings)} |\n|---|{'--:|' * 4}")
    for name, call in CALLS.items():
        cells = []
        for size in SIZES:
            random = np.random.default_rng(0)
            x = jnp.asarray(random.normal(size=(size, 3)) + 4 * random.integers(2, size=(size, 1)))
            for run in call, jax.jit(call):
                first = time_once(run, x)[0]
                compilations.clear()
                warm = time_warm(run, x, budget=0.1)
                again = any("backend_compile" in event for event in compilations)
                cells.append(f"{warm * 1e3:,.2f} ({first:.1f}){'*' * again}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        jax.clear_caches()


if __name__ == "__main__":
    main()
