"""Each mark reaches its whole range and nothing else, and keeps its fixed entries."""

import equinox as eqx
import jax
import numpy as np
import pytest

import jaxfilter as jf
from tests.helpers import NAN, close

pytestmark = pytest.mark.quick_compilation

COV = np.array([[4e6, 10, 100], [10, 1e-4, 1e-3], [100, 1e-3, 1]])
CORNERS = np.eye(3, k=2, dtype=bool) | np.eye(3, k=-2, dtype=bool)


def is_semi_definite(cov):
    std = np.sqrt(np.diagonal(cov))
    return np.linalg.eigvalsh(cov / std / std[:, None]).min() > -1e-12


# A mark, how many numbers it leaves free, and a test of its range.
MARKS = {
    "free": (lambda: jf.Free([[1, 2], [3, 4]], fixed=np.eye(2, dtype=bool)), 2, np.isfinite),
    "positive": (
        lambda: jf.Positive([1e-9, 0, 5], fixed=[False, True, False]),
        2,
        lambda x: x >= 0,
    ),
    "bounded": (
        lambda: jf.Bounded([0, 3, -7], [-1, 2, -np.inf], [5, np.inf, -6]),
        3,
        lambda x: (x > [-1, 2, -np.inf]) & (x < [5, np.inf, -6]),
    ),
    "probability": (lambda: jf.Probability([1e-6, 0.9]), 2, lambda x: (x > 0) & (x < 1)),
    "simplex": (
        lambda: jf.Simplex([[0.2, 0.3, 0.5]] * 3, fixed=CORNERS),
        4,
        lambda x: (x > 0) & np.allclose(x.sum(1), 1),
    ),
    "covariance": (lambda: jf.Covariance(COV), 6, is_semi_definite),
    "correlation": (lambda: jf.Covariance(COV, fixed=np.eye(3, dtype=bool)), 3, is_semi_definite),
    "banded": (lambda: jf.Covariance(COV * ~CORNERS, fixed=CORNERS), 5, is_semi_definite),
    "stable number": (lambda: jf.Stable(-0.999), 1, lambda x: abs(x) < 1),
    "stable matrix": (
        lambda: jf.Stable([[0.5, 0], [1, 0]], fixed=[[False, False], [True, True]]),
        2,
        lambda x: np.isnan(x[0]).all() or abs(np.linalg.eigvals(x)).max() < 1,
    ),
}


@pytest.mark.parametrize("name", MARKS)
def test_coordinates_cover_the_range(name):
    make, count, is_inside = MARKS[name]
    mark = make()

    @jax.jit
    def there_and_back(coordinates):
        value = mark.at(coordinates)
        return value, mark.at(mark.locate(value)), mark.at(mark.locate(mark.value))

    assert len(mark.strides()) == count
    for point in np.random.default_rng(0).normal(size=(30, count)):
        value, again, start = map(np.asarray, there_and_back(point))
        assert np.all(is_inside(value))
        np.testing.assert_allclose(again, value, rtol=1e-6)
        np.testing.assert_allclose(start, mark.value, rtol=1e-9)
        assert (value == mark.value)[mark.held].all()


def test_rounding_never_reaches_a_limit(float32):
    for mark in jf.Stable([[0.5]]), jf.Probability([0.5]), jf.Bounded([0.5], 0.1, 1):
        low, high = mark.limits()
        assert low < mark.at(np.float32([-200])) < mark.at(np.float32([200])) < high


def test_a_whole_module_is_marked():
    layer = eqx.nn.Linear(2, 3, key=jax.random.key(0))
    marked = jf.Free(eqx.tree_at(lambda x: x.bias, layer, jf.Positive([1, 2, 3])))
    assert type(marked.bias) is jf.Positive and type(marked.weight) is jf.Free
    close(marked.weight.value, layer.weight)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jf.Positive([1, 0]), "must start above zero"),
        (lambda: jf.Positive(NAN), "must start above zero"),
        (lambda: jf.Probability(1), "strictly between"),
        (lambda: jf.Bounded(1, 2, 0), "strictly between"),
        (lambda: jf.Bounded(1, -np.inf, np.inf), "use Free"),
        (lambda: jf.Simplex([0.5, 0.6]), "sum to one"),
        (lambda: jf.Stable([[1, 1], [0, 1]]), "largest has size 1"),
        (lambda: jf.Covariance([[1, 2], [2, 1]]), "positive definite"),
        (lambda: jf.Covariance([[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: jf.Covariance([[1, 0], [0, 0]]), "row and column fixed"),
        (lambda: jf.Covariance([[1, 2]]), r"has shape \(1, 2\)"),
        (lambda: jf.Covariance(np.eye(2), fixed=np.tri(2, dtype=bool)), "must be symmetric"),
        (lambda: jf.Free([1, 2], fixed=[0]), "True or False"),
        (lambda: jf.Free([1, 2], fixed=[True]), r"has shape \(1,\)"),
        (lambda: jf.Free({"name": "text"}), "at least one such array"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(ValueError, match=message):
        call()
