"""Diffuse states that the first observations can hardly tell apart, against least squares."""

import jax
import numpy as np
import pytest
from scipy.linalg import block_diag, expm

import jaxfilter as jf
from tests.helpers import close

pytestmark = pytest.mark.quick_compilation
STEPS, DAYS = 700, np.arange(700)
PERIODS = {
    "slow": 365.25 / np.arange(1, 6),
    "slow and quick": [7, 3.5, 365.25, 182.625, 121.75],
    "equal": [4, 4, 7, 8, 9],
    "hidden by the gaps": 12 / np.arange(1, 6),
}


def waves(periods, variance=1.0):
    """A level and five waves, beside a diffuse state that is never seen."""
    turns = [expm(2 * np.pi / x * np.array([[0, 1], [-1, 0]])) for x in periods]
    motion, sensor = block_diag(1, *turns, 1), jf.Linear([np.r_[1, [1, 0] * 5, 0]], variance)
    return jf.StateSpaceModel(jf.Diffuse(12), jf.Linear(motion, 0), sensor)


def least_squares(periods, y):
    """The fitted values, the diffuse log-likelihood, and its slope in the noise's variance."""
    angles, seen = 2 * np.pi * DAYS[:, None] / np.array(periods), ~np.isnan(y)
    design = np.c_[np.ones(STEPS), np.cos(angles), np.sin(angles)][seen]
    left, values, _ = np.linalg.svd(design, full_matrices=False)
    left, values = left[:, values > 1e-9], values[values > 1e-9]
    fitted, spare = left @ (left.T @ y[seen]), seen.sum() - len(values)
    squares = np.square(y[seen] - fitted).sum()
    likelihood = -(spare * np.log(2 * np.pi) + squares) / 2 - np.log(values).sum()
    return fitted, likelihood, (squares - spare) / 2


def two_series():
    ys = 10 + 3 * np.sin(2 * np.pi * DAYS / 365.25) + np.random.default_rng(0).normal(size=(2, 700))
    ys[1, DAYS % 12 > 7] = np.nan
    return ys


@pytest.mark.parametrize("periods", PERIODS.values(), ids=PERIODS)
def test_the_smoother_is_least_squares(periods, dtype):
    model, ys = waves(periods), two_series()
    found = jax.jit(jf.smooth)(model, ys[..., None])
    # What is hidden to within float32's rounding may not be in truth.
    assert dtype == "float32" or not found.status.any()
    tolerance = 1e-6 if dtype == "float64" else 3e-2
    for y, mean, likelihood in zip(ys, found.mean, found.log_likelihood, strict=True):
        fitted, expected, _ = least_squares(periods, y)
        signal = np.asarray(mean)[~np.isnan(y)] @ np.asarray(model.observation.matrix[0])
        np.testing.assert_allclose(signal, fitted, atol=tolerance, rtol=0)
        np.testing.assert_allclose(likelihood, expected, atol=10 * tolerance, rtol=0)
    assert np.isinf(found.std[..., -1]).all()


def test_the_gradient_and_other_units():
    periods, y = PERIODS["slow"], two_series()[0]
    _, expected, slope = least_squares(periods, y)
    for unit in 1.0, 1e-9:
        likelihood, gradient = jax.value_and_grad(jf.log_likelihood)(
            waves(periods, unit**2), y * unit
        )
        close(likelihood + (STEPS - 11) * np.log(unit), expected, 1e-8)
        close(gradient.observation.cov * unit**2, slope, 1e-5)


@pytest.mark.parametrize(
    "column",
    [1 / (1 + np.exp(35 - DAYS / 10)), np.exp(-((DAYS - 350) ** 2) / 999), 50 + DAYS / 365],
    ids=["ramp", "bump", "nearly constant"],
)
def test_a_regressor_that_starts_tiny_or_nearly_constant(column, float32):
    design, y = np.c_[np.ones(STEPS), column], two_series()[0]
    sensor = jf.Linear(jf.PerStep(design[:, None]), 1)
    found = jf.smooth(jf.StateSpaceModel(jf.Diffuse(2), jf.Linear(np.eye(2), 0), sensor), y)
    best, std = np.linalg.lstsq(design, y)[0], np.linalg.norm(np.linalg.pinv(design), axis=1)
    mean, spread = jax.device_get((found.mean, found.std))
    close([(mean - best) / std, spread / std - 1], np.zeros((2, STEPS, 2)), 0.05)


def test_a_sensor_that_starts_late():
    model, ys = waves(PERIODS["slow"]), two_series()[0, :, None] * [1, 1]
    ys[:20, 0] = np.nan
    rows = np.vstack([model.observation.matrix, np.eye(1, 12)])
    turns = np.array([np.linalg.matrix_power(model.transition.matrix, t) for t in DAYS])
    design = (rows @ turns)[~np.isnan(ys)][:, :11]
    found = jf.filter(jf.StateSpaceModel(model.prior, model.transition, jf.Linear(rows, 1)), ys)
    close(found.mean[-1], turns[-1, :, :11] @ np.linalg.lstsq(design, ys[~np.isnan(ys)])[0], 1e-6)


def test_states_too_alike_for_float32_give_a_warning(float32):
    ys = np.where(DAYS < 60, two_series(), np.nan)
    with pytest.warns(jf.PrecisionWarning, match="too alike"):
        jf.smooth(waves(PERIODS["slow"]), ys[..., None])
    years = jf.Linear(jf.PerStep(np.c_[np.ones(STEPS), 2000 + DAYS / 365][:, None]), 1)
    with pytest.warns(jf.PrecisionWarning, match="too alike"):
        jf.smooth(
            jf.StateSpaceModel(jf.Diffuse(2), jf.Linear(np.eye(2), 0), years), two_series()[0]
        )


def test_many_sensors_of_slow_waves_in_large_units():
    periods, y, model = PERIODS["slow"], two_series()[0], waves(PERIODS["slow"])
    sensors = jf.Linear(np.repeat(model.observation.matrix, 24, 0), 24e24)
    model = jf.StateSpaceModel(model.prior, model.transition, sensors)
    found = jf.forecast(model, np.outer(1e12 * y[:-1], np.ones(24)), 1)
    alone = jf.forecast(waves(periods), y[:-1], 1)
    close(found.mean[:, :1] / 1e12, alone.mean, 1e-6)


def wave(x):
    """A level and a slow wave that drift, from their angle and the two variances."""
    cos, sin = jax.numpy.cos(x[0] / 1000), jax.numpy.sin(x[0] / 1000)
    turn = jax.numpy.array([[1, 0, 0], [0, cos, sin], [0, -sin, cos]])
    return jf.StateSpaceModel(jf.Diffuse(3), jf.Linear(turn, x[1]), jf.Linear([[1, 1, 0]], x[2]))


def test_derivatives_of_the_smoother_and_the_likelihood():
    point, y = np.array([3, 0.01, 0.8]), two_series()[1]

    def outputs(x):
        out = jf.smooth(wave(x), y)
        return jax.numpy.array([out.mean[9, 0], out.std[9, 1], out.log_likelihood])

    values, steps = jax.jit(outputs), 1e-4 * np.diag(point)
    expected = [(values(point + h) - values(point - h)) / (2 * h.sum()) for h in steps]
    np.testing.assert_allclose(jax.jit(jax.jacfwd(outputs))(point).T, expected, rtol=1e-5)


def test_draws_and_covariances_are_those_of_generalised_least_squares():
    model, y = wave([3, 0.01, 0.8]), two_series()[0, :40]
    F, (H,), steps = np.asarray(model.transition.matrix), model.observation.matrix, len(y)
    # Each row is a whitened equation in all the states.
    motion = (np.eye(3 * steps, k=3) - np.kron(np.eye(steps), F))[:-3] / 0.1
    rows = np.vstack([motion, np.kron(np.eye(steps), H) / 0.8**0.5])
    root = np.linalg.pinv(rows).reshape(steps, 3, -1)
    mean, found = root[..., -steps:] @ y / 0.8**0.5, jf.smooth(model, y)
    close(found.mean, mean, 1e-6)
    close(found.cov, root @ root.mT, 1e-6)
    close(found.lag_one_cov, root[1:] @ root[:-1].mT, 1e-6)

    keys = jax.random.split(jax.random.key(0), 400)
    draws = jax.vmap(lambda key: jf.sample_posterior(model, y, key))(keys)
    whitened = (np.asarray(draws) - mean).reshape(len(keys), -1) @ np.linalg.qr(rows, mode="r").T
    assert abs(whitened.mean(0)).max() < 0.2 and abs(whitened.std(0) - 1).max() < 0.15


def test_the_gate_drops_an_outlier_from_the_regression():
    model, y = wave([3, 0.01, 0.8]), two_series()[0, :40]
    outlying, missing = (np.where(DAYS[:40] == 30, x, y) for x in (99, np.nan))
    found, expected = jf.smooth(model, outlying, gate=0.99999), jf.smooth(model, missing)
    close(found.mean, expected.mean, 1e-8)
    close(found.log_likelihood, expected.log_likelihood, 1e-8)
