"""Time PCA, mixtures and the static estimators beside scikit-learn, SciPy and plain NumPy."""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from importlib.metadata import version

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special
from sklearn import decomposition, mixture

import jaxfilter as jf
from benchmarks.timing import time_once, time_warm

# Each contender returns one number, on which they should agree.
Contenders = dict[str, Callable[[], float]]
EM_STEPS = 20


def pca(
    dtype: str, rows: int, columns: int, on_device: bool = True, decay: float = 1
) -> Contenders:
    """The answer is the variance along the first eight components."""
    random = np.random.default_rng(0)
    x = (5 + random.normal(size=(rows, columns)) * (0.01 + decay ** np.arange(columns))).astype(
        dtype
    )
    ours = jnp.asarray(x) if on_device else x

    def with_numpy() -> float:
        centred = x - x.mean(0)
        products = centred.T @ centred if rows > columns else centred @ centred.T
        return np.linalg.eigh(products)[0][-8:].sum() / (rows - 1)

    return {
        "jaxfilter": lambda: np.asarray(jf.pca(ours, 8).explained_variance).sum(),
        "scikit-learn": lambda: (
            decomposition.PCA(8, random_state=0).fit(x).explained_variance_.sum()
        ),
        "NumPy": with_numpy,
    }


def blobs(dtype: str, rows: int, columns: int, count: int, spread: float) -> np.ndarray:
    random = np.random.default_rng(0)
    centres = spread * random.normal(size=(count, columns))
    return (
        centres[random.integers(count, size=rows)] + random.normal(size=(rows, columns))
    ).astype(dtype)


def numpy_em(x: np.ndarray, weights: np.ndarray, means: np.ndarray, covs: np.ndarray) -> float:
    for _ in range(EM_STEPS + 1):
        roots, offsets = np.linalg.cholesky(covs), x.T - means[..., None]
        volumes = np.log((2 * np.pi) ** 0.5 * np.diagonal(roots, 0, 1, 2)).sum(1)
        joint = (np.log(weights) - volumes)[:, None] - np.square(
            np.linalg.inv(roots) @ offsets
        ).sum(1) / 2
        densities = special.logsumexp(joint, 0)
        shares = np.exp(joint - densities)
        weights, means = shares.mean(1), shares @ x / shares.sum(1, keepdims=True)
        offsets = x.T - means[..., None]
        covs = (offsets * shares[:, None]) @ offsets.mT / shares.sum(1)[:, None, None]
    return densities.sum()


def em_steps(dtype: str, rows: int, columns: int, count: int) -> Contenders:
    """The same steps from the same start, on clusters that overlap too much to finish in them."""
    x = blobs(dtype, rows, columns, count, 2 / columns**0.5)
    start = (
        np.full(count, 1 / count, dtype),
        x[:count],
        np.array([np.eye(columns, dtype=dtype)] * count),
    )
    options = dict(zip(["weights_init", "means_init", "precisions_init"], start, strict=True))
    peer = mixture.GaussianMixture(
        count, tol=0, max_iter=EM_STEPS, reg_covar=0, init_params="random_from_data", **options
    )
    ours = jf.GaussianMixture(*start)
    return {
        "jaxfilter": lambda: jf.fit_em(ours, x, max_steps=EM_STEPS, tol=0).log_likelihood,
        "scikit-learn": lambda: peer.fit(x).score(x) * rows,
        "NumPy": lambda: numpy_em(x, *start),
    }


def whole_fit(dtype: str, rows: int, columns: int, count: int, spread: float) -> Contenders:
    """Each library at its defaults."""
    x, peer = (
        blobs(dtype, rows, columns, count, spread),
        mixture.GaussianMixture(count, random_state=0),
    )
    return {
        "jaxfilter": lambda: jf.fit_gaussian_mixture(x, count, progress=False).log_likelihood,
        "scikit-learn": lambda: peer.fit(x).score(x) * rows,
    }


def regression(dtype: str, rows: int, columns: int) -> Contenders:
    table = np.random.default_rng(0).normal(size=(columns + 1, rows)).astype(dtype)
    design, y = table[1:].T.copy(), table.sum(0)
    return {
        "jaxfilter": lambda: np.asarray(jf.least_squares(design, y).mean).sum(),
        "NumPy": lambda: np.linalg.lstsq(design, y)[0].sum(),
    }


def radar(dtype: str, trials: int) -> Contenders:
    """Separate maximum-likelihood fixes, each from five sweeps."""
    std, start = np.array([5, 0.02]), np.array([90.0, 90.0])
    ys = ([140, 0.7] + std * np.random.default_rng(0).normal(size=(trials, 5, 2))).astype(dtype)
    ours = jax.jit(jax.vmap(partial(jf.maximum_likelihood, jf.range_bearing(std**2), start=start)))

    def residuals(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return ((y - [np.hypot(*x), np.arctan2(x[1], x[0])]) / std).ravel()

    return {
        "jaxfilter": lambda: np.asarray(ours(ys).mean).mean(),
        "SciPy": lambda: np.mean(
            [optimize.least_squares(residuals, start, method="lm", args=[y]).x for y in ys]
        ),
    }


WORKLOADS = {
    "PCA 200,000 × 64": partial(pca, rows=200_000, columns=64),
    "PCA 200,000 × 64, from NumPy": partial(pca, rows=200_000, columns=64, on_device=False),
    "PCA 1,000,000 × 10": partial(pca, rows=1_000_000, columns=10),
    "PCA 20,000 × 300": partial(pca, rows=20_000, columns=300),
    "PCA 200 × 20,000": partial(pca, rows=200, columns=20_000),
    "PCA 4,000 × 2,000, falling variances": partial(pca, rows=4000, columns=2000, decay=0.8),
    "PCA 4,000 × 2,000, equal variances": partial(pca, rows=4000, columns=2000),
    "PCA 100 × 10, from NumPy": partial(pca, rows=100, columns=10, on_device=False),
    "20 EM steps, 100,000 × 6, 8 components": partial(em_steps, rows=100_000, columns=6, count=8),
    "20 EM steps, 20,000 × 50, 4 components": partial(em_steps, rows=20_000, columns=50, count=4),
    "20 EM steps, 300 × 2, 3 components": partial(em_steps, rows=300, columns=2, count=3),
    "mixture 100,000 × 6, 8 components": partial(
        whole_fit, rows=100_000, columns=6, count=8, spread=3
    ),
    "mixture 300 × 2, 3 components": partial(whole_fit, rows=300, columns=2, count=3, spread=5),
    "least squares 100,000 × 20": partial(regression, rows=100_000, columns=20),
    "least squares 50 × 3": partial(regression, rows=50, columns=3),
    "1,000 radar fixes": partial(radar, trials=1000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a part of the workloads' names")
    parser.add_argument("--dtype", choices=["float64", "float32"], default="float64")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", options.dtype == "float64")
    warnings.filterwarnings("ignore", module="sklearn")
    print(f"jax {version('jax')}, scikit-learn {version('scikit-learn')}\n")
    print("| workload | library | answer | first call, s | warm, ms | speed-up |")
    print("|---|---|--:|--:|--:|--:|")
    for name in (name for name in WORKLOADS if options.only in name):
        jax.clear_caches()
        ours = None
        for library, run in WORKLOADS[name](options.dtype).items():
            (first, answer), warm = time_once(run), time_warm(run)
            ratio, ours = "" if ours is None else f"{warm / ours:.1f}×", ours or warm
            cells = name, library, f"{answer:.8g}", f"{first:.2f}", f"{warm * 1e3:,.2f}", ratio
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
