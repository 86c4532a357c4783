"""The tools for one Gaussian, against SciPy and the textbook formulas."""

import jax
import numpy as np
import pytest
from scipy.stats import multivariate_normal

import jaxfilter as jf
from jaxfilter import gaussian
from tests.helpers import NAN, close, covariance

pytestmark = pytest.mark.quick_compilation
RANDOM = np.random.default_rng(0)
MEAN, COV, OTHER = RANDOM.normal(size=3), covariance(RANDOM, 3), covariance(RANDOM, 3)


def same(found, mean, cov, tolerance=1e-9):
    close(found.mean, mean, tolerance)
    close(found.cov, cov, tolerance)


def test_samples_give_back_their_gaussian():
    x = gaussian.sample(jf.Gaussian(MEAN, COV), jax.random.key(0), 40_000)
    same(gaussian.fit(x), MEAN, COV, 0.03)
    weights = np.arange(len(x)) % 3
    same(gaussian.fit(x, weights), np.average(x, 0, weights), np.cov(x.T, fweights=weights, ddof=0))


def test_a_fit_far_from_zero(float32):
    x = (1e5 + np.random.default_rng(0).normal(size=(100_000, 2))).astype(np.float32)
    close(gaussian.fit(x).cov, np.cov(x.T.astype(float), ddof=0), 1e-5)


def test_densities():
    x = np.random.default_rng(0).normal(size=(2, 4, 3))
    close(gaussian.log_density(jf.Gaussian(MEAN, COV), x), multivariate_normal(MEAN, COV).logpdf(x))
    x[1, 2, 0] = NAN
    rest = multivariate_normal(MEAN[1:], COV[1:, 1:]).logpdf(x[1, 2, 1:])
    close(gaussian.log_density(jf.Gaussian(MEAN, COV), x)[1, 2], rest)
    flat = gaussian.log_density(
        jf.Gaussian([0, 0, 0], np.ones((3, 3))), np.where(x > 9, x, [1, 1, 1])
    )
    close(flat[0, 0], -0.5 - np.log(2 * np.pi) / 2)
    assert np.isneginf(gaussian.log_density(jf.Gaussian([0, 0, 0], np.ones((3, 3))), x)).all()


def test_marginals_maps_and_sums():
    joint, matrix = jf.Gaussian(MEAN, COV), np.array([[1, 2, 3], [0, 1, -1]])
    same(gaussian.marginal(joint, [-1, 0]), MEAN[[2, 0]], COV[np.ix_([2, 0], [2, 0])])
    same(gaussian.affine(joint, matrix, [1, 2]), matrix @ MEAN + [1, 2], matrix @ COV @ matrix.T)
    same(gaussian.add(joint, jf.Gaussian([1, 1, 1], 2)), MEAN + 1, COV + 2 * np.eye(3))


def test_conditioning_and_its_gradient():
    gain = np.linalg.solve(COV[1:, 1:], COV[1:, 0])
    given = lambda values: gaussian.condition(jf.Gaussian(MEAN, COV), [2, 1], values[::-1])  # noqa: E731
    same(given(np.ones(2)), [MEAN[0] + gain @ (1 - MEAN[1:])], [[COV[0, 0] - gain @ COV[1:, 0]]])
    close(jax.grad(lambda values: given(values).mean[0])(np.ones(2)), gain)


def test_fusion_adds_information():
    first, second = jf.Gaussian(MEAN, COV), jf.Gaussian(-MEAN, OTHER)
    cov = np.linalg.inv(np.linalg.inv(COV) + np.linalg.inv(OTHER))
    mean = cov @ (np.linalg.solve(COV, MEAN) - np.linalg.solve(OTHER, MEAN))
    same(gaussian.fuse(first, second), mean, cov)
    total = gaussian.to_information(first) + gaussian.to_information(second)
    same(gaussian.from_information(total), mean, cov)

    exact = jf.Gaussian([1, 2, 3], np.diag([0, 1, 1]))
    same(gaussian.fuse(exact, jf.Gaussian([5, 4, 3], np.eye(3))), [1, 3, 3], np.diag([0, 0.5, 0.5]))
    with pytest.raises(ValueError, match="contradict"):
        gaussian.fuse(exact, jf.Gaussian([2, 2, 3], exact.cov))
    with pytest.raises(ValueError, match="no inverse"):
        gaussian.to_information(exact)
    with pytest.raises(ValueError, match="negative variance"):
        gaussian.fuse(exact, jf.Gaussian(MEAN, -COV))
