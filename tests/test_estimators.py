"""The static estimators: the textbook identities, SciPy's solver and quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import least_squares

import jaxfilter as jf
from tests.helpers import NAN, close, covariance

pytestmark = pytest.mark.quick_compilation
RANDOM, KEY = np.random.default_rng(0), jax.random.key(0)
DESIGN, Y = RANDOM.normal(size=(20, 3)), RANDOM.normal(size=20)
VARIANCES, MEAN, COV = 0.5 + RANDOM.random(20), RANDOM.normal(size=3), covariance(RANDOM, 3)
Y[4] = NAN
SEEN = ~np.isnan(Y)


def normal_equations(noise, information=0, mean=MEAN, rows=SEEN):
    weighted = np.linalg.solve(noise[np.ix_(rows, rows)], DESIGN[rows]).T
    cov = np.linalg.inv(weighted @ DESIGN[rows] + information)
    return cov @ (weighted @ Y[rows] + np.dot(information, mean)), cov


def same(found, mean, cov, tolerance=1e-9):
    close(found.mean, mean, tolerance)
    close(found.cov, cov, tolerance)


def test_maximum_likelihood_is_weighted_least_squares():
    expected = normal_equations(np.diag(VARIANCES))
    same(jf.least_squares(DESIGN, Y, VARIANCES), *expected)
    same(jf.maximum_likelihood(jf.Linear(DESIGN, VARIANCES), Y), *expected)
    noise = covariance(np.random.default_rng(1), 20)
    same(jf.least_squares(DESIGN, Y, noise), *normal_equations(noise))
    scale = np.nansum((Y - DESIGN @ expected[0]) ** 2 / VARIANCES) / 16
    same(jf.least_squares(DESIGN, Y, weights=7 / VARIANCES), expected[0], scale * expected[1])


def test_recursive_is_batch_after_every_row():
    for forgetting in 1.0, 0.8:
        found = jf.recursive_least_squares(DESIGN, Y, VARIANCES, forgetting=forgetting)
        assert np.isinf(found.std[1]).all()
        for row in range(2, 20):
            noise = np.diag(VARIANCES / forgetting ** (row - np.arange(20)))
            mean, cov = normal_equations(noise, rows=SEEN & (np.arange(20) <= row))
            close(found.mean[row], mean)
            close(found.cov[row], cov)


def test_map_is_mmse_when_linear():
    prior, sensor = jf.Gaussian(MEAN, COV), jf.Linear(DESIGN, VARIANCES)
    expected = normal_equations(np.diag(VARIANCES), np.linalg.inv(COV))
    same(jf.linear_mmse(prior, sensor, Y), *expected)
    same(jf.maximum_a_posteriori(prior, sensor, Y), *expected)
    same(jf.sampled_mmse(prior, sensor, Y, key=KEY), *expected, 0.01)
    singular = jf.Gaussian(MEAN, np.outer(MEAN, MEAN))
    exact = jf.linear_mmse(singular, sensor, Y)
    same(jf.maximum_a_posteriori(singular, sensor, Y), exact.mean, exact.cov)


def test_the_mmse_error_is_orthogonal_to_the_data():
    """Exactly: the estimate is linear in y, and its slope is the gain."""
    design, prior = DESIGN[:2], jf.Gaussian(MEAN, COV)
    gain = jax.jacfwd(lambda y: jf.linear_mmse(prior, jf.Linear(design, 2), y).mean)(Y[:2])
    close(gain @ (design @ COV @ design.T + 2 * np.eye(2)) - COV @ design.T, np.zeros((3, 2)))


def test_a_curve_in_awkward_units_from_a_flat_start(dtype):
    times = np.linspace(0, 8e6, 50)
    y = 3e-7 * np.exp(-times / 2e6) + 1e-8 * np.random.default_rng(0).normal(size=50)
    decay = jf.Nonlinear(lambda x, t: x[0] * jnp.exp(-x[1] * t), 1e-16)
    found = jf.maximum_likelihood(decay, y, times, start=[0, 1e-6])
    residuals = lambda x: 1e8 * (1e-7 * x[0] * np.exp(-1e-7 * x[1] * times) - y)  # noqa: E731
    best = least_squares(residuals, [3, 5], "3-point", xtol=1e-15, ftol=1e-15, gtol=1e-15)
    tolerance = 1e-7 if dtype == "float64" else 1e-4
    close(1e7 * found.mean, best.x, tolerance)
    close(1e14 * found.cov, np.linalg.inv(best.jac.T @ best.jac), tolerance)


def test_sampling_against_quadrature_with_two_peaks_or_a_sharp_one():
    grid = np.linspace(-8, 8, 1_600_001)
    for function, variance in (jnp.square, 0.5), (jnp.sinh, 1e-6):
        odds = np.exp(-((grid - 0.3) ** 2) / 4 - (2 - function(grid)) ** 2 / variance / 2)
        mean, spread = np.average(grid, weights=odds), np.cov(grid, aweights=odds, ddof=0)
        found = jf.sampled_mmse(jf.Gaussian(0.3, 2), jf.Nonlinear(function, variance), 2, key=KEY)
        close([(found.mean[0] - mean) / spread**0.5, found.cov[0, 0] / spread], [0, 1], 0.04)


def test_a_start_between_two_peaks_is_left():
    found = jf.maximum_a_posteriori(jf.Gaussian(0, 4), jf.Nonlinear(jnp.square, 0.01), 4)
    close(found.mean**2, [4 - 0.01 / 8])


def test_a_radar_estimate_across_pi_reaches_the_bound():
    radar, truth = jf.range_bearing([4, 1e-4]), np.array([-1000, 1.0])
    estimator = lambda ys: jf.maximum_likelihood(radar, ys, start=[-500, 300])  # noqa: E731
    found = jf.assess(estimator, radar, truth, key=KEY, trials=2000, measurements=4)
    close(found.bound, [[1, 0.024], [0.024, 25]], 1e-4)
    close(np.diag(found.cov) / [1, 25], [1, 1], 0.1)
    close(found.claimed_cov, found.bound, 0.02)
    assert (abs(found.bias) < 3 * found.bias_error).all() and found.failures == 0


def test_a_random_truth_has_van_trees_bound():
    found = jf.assess(
        lambda ys: ys[0] * 3 / 4, jf.Linear(1, 1), jf.Gaussian(0, 3), key=KEY, trials=9999
    )
    close(found.bound, [[0.75]])
    close(found.mean_square, [[0.75]], 0.03)


ESTIMATORS = {
    "least squares": lambda s: jf.least_squares(DESIGN + s, Y + s, VARIANCES + s),
    "recursive": lambda s: jax.tree.map(
        lambda x: x[-1] if x.ndim else x,
        jf.recursive_least_squares(DESIGN[:, :2] + s, Y, forgetting=s),
    ),
    "likelihood": lambda s: jf.maximum_likelihood(
        jf.Nonlinear(lambda x: jnp.exp(s * DESIGN @ x), 1), 2 + Y + s, start=MEAN / 9
    ),
    "MAP": lambda s: jf.maximum_a_posteriori(
        jf.Gaussian(jnp.array([9, s]), s), jf.range_bearing(s), [[7, 0.5], [8, NAN]]
    ),
}


@pytest.mark.parametrize("estimator", ESTIMATORS.values(), ids=ESTIMATORS)
def test_gradients_equal_finite_differences(estimator):
    def summary(s):
        found = estimator(s)
        return found.mean.sum() + found.cov.sum()

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(summary)))(
        0.9 + np.array([-1e-4, 0, 1e-4])
    )
    close(slopes[1], (values[2] - values[0]) / 2e-4, 1e-5)


def test_faults_are_named(float32):
    # JAX 0.10 remembers the type that it gave an array in the other mode.
    y, variances = Y.copy(), VARIANCES.copy()
    redundant = np.c_[DESIGN[:, :2], DESIGN[:, :2] @ [0.3, 1e3]]
    for solver in jf.least_squares, jf.recursive_least_squares:
        with pytest.raises(ValueError, match="column 2 is zero, or a combination"):
            solver(redundant, y, variances)
        with pytest.raises(ValueError, match="Only y may have gaps"):
            solver(DESIGN + NAN, y, variances)
    with pytest.warns(jf.PrecisionWarning, match="y varies too little"):
        jf.least_squares(redundant[:, :2], y + 1e8)
    with pytest.raises(ValueError, match="positive definite"):
        jf.least_squares(redundant[:, :2], y, 0 * variances)
    with pytest.raises(ValueError, match="do not determine the unknowns"):
        jf.maximum_likelihood(jf.Linear(redundant, variances), y)
    with pytest.raises(ValueError, match="needs start="):
        jf.maximum_likelihood(jf.range_bearing(1), [1, 1])
