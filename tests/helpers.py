"""Models and comparisons that several test files use."""

from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxfilter as jf

ROOT = Path(__file__).parent.parent
SHARED_DATA = ROOT.parent / "shared/data"
NAN = float("nan")

needs_shared_data = pytest.mark.skipif(not SHARED_DATA.exists(), reason="../shared/data is absent")


def walk(q=1.0, r=1.0, p=1.0, offset=None):
    """The scalar random walk."""
    return jf.StateSpaceModel(
        jf.Gaussian([0.0], [[p]]), jf.Linear([[1.0]], [[q]], offset), jf.Linear([[1.0]], [[r]])
    )


def local_level(level, observation):
    return jf.StateSpaceModel(jf.Diffuse(1), jf.Linear(1, level), jf.Linear(1, observation))


def unknown_level(level=1.0, observation=1.0):
    return local_level(jf.Positive(level), jf.Positive(observation))


def noisy_walks(series, steps, level=0.3, observation=2.0):
    walks, noise = np.random.default_rng(0).normal(size=(2, series, steps, 1))
    return level**0.5 * walks.cumsum(1) + observation**0.5 * noise


def close(actual, expected, tolerance=1e-9, name=""):
    assert np.shape(actual) == np.shape(expected), name
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, err_msg=name)


def smoother_fields(out):
    """The smoother's results, named as the oracle names them."""
    same = ("predicted_mean", "predicted_cov", "innovation", "innovation_cov", "lag_one_cov")
    fields = {name: getattr(out, name) for name in (*same, "log_likelihood")}
    return fields | {"smoothed_mean": out.mean, "smoothed_cov": out.cov}


def all_fields(model, ys, inputs=None, method=None, parallel=False):
    """Those, and the filter's where it has the field."""
    filtered = jf.filter(model, ys, inputs, None, method, parallel)
    fields = smoother_fields(jf.smooth(model, ys, inputs, None, method, parallel))
    shared = [name for name in ("mean", "cov", *fields) if hasattr(filtered, name)]
    return fields | {name: getattr(filtered, name) for name in shared}


def covariance(random, size, rank=None, steps=()):
    root = random.normal(size=(*steps, size, rank or size + 2))
    return root @ root.mT / root.shape[-1]


def stable(random, size, radius=0.9):
    matrix = random.normal(size=(size, size))
    return matrix * radius / abs(np.linalg.eigvals(matrix)).max()


def dense_model(random, states=3, sensors=2):
    return jf.StateSpaceModel(
        jf.Gaussian(random.normal(size=states), covariance(random, states)),
        jf.Linear(stable(random, states), covariance(random, states)),
        jf.Linear(random.normal(size=(sensors, states)), covariance(random, sensors)),
    )


def with_gaps(random, shape, share=0.25):
    return np.where(random.random(shape) < share, np.nan, random.normal(size=shape))


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def pick(tree, index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def random_direction(random, tree):
    """A tangent that keeps the covariances symmetric, but may raise their rank."""

    def tangent(path, leaf):
        change = random.normal(size=np.shape(leaf))
        is_matrix = change.ndim >= 2 and change.shape[-1] == change.shape[-2]
        return change + change.mT if is_matrix and ".cov" in jax.tree_util.keystr(path) else change

    return jax.tree.map_with_path(tangent, tree)


def inner_product(first, second):
    return sum(jax.tree.leaves(jax.tree.map(lambda a, b: (a * b).sum(), first, second)))


def nile():
    return np.loadtxt(ROOT / "examples/data/nile.csv", delimiter=",", skiprows=1)[:, 1]


def airline():
    table = pd.read_csv(ROOT / "examples/data/airline.csv", index_col=0)
    return np.log(table["passengers"].set_axis(pd.PeriodIndex(table.index, freq="M")))


def shared_table(name):
    return pd.read_csv(SHARED_DATA / f"{name}.csv", index_col=0)
