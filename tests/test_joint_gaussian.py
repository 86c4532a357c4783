"""Property tests: every result equals the dense joint Gaussian's."""

import jax
import numpy as np
import pytest

import jaxfilter as jf
from tests import oracle
from tests.families import FAMILIES, STEPS, dense
from tests.helpers import NAN, all_fields, close, dense_model, with_gaps

pytestmark = pytest.mark.quick_compilation


def check(model, ys, inputs=None, tolerance=1e-8):
    found, expected = all_fields(model, ys, inputs), oracle.answers(model, ys, inputs)
    for name, value in found.items():
        # Beside an infinite variance, a mean or a finite covariance means nothing.
        cov = expected.get(name.replace("mean", "cov") if "mean" in name else f"{name}_cov")
        if cov is not None and cov.ndim == 3:
            known = np.isfinite(np.diagonal(cov, axis1=1, axis2=2))
        elif name.endswith("cov") and name != "lag_one_cov":
            known = np.isfinite(np.diagonal(expected[name], axis1=1, axis2=2))
            known = (known[:, :, None] & known[:, None]) | np.isinf(expected[name])
        else:
            known = np.ones(np.shape(value), bool)
        close(np.where(known, value, 0), np.where(known, expected[name], 0), tolerance, name)


@pytest.mark.parametrize("family", FAMILIES)
def test_random_models(family):
    for seed in range(25):
        check(*family(np.random.default_rng(seed)))


@pytest.mark.parametrize(
    ("states", "sensors", "steps"), [(1, 1, 1), (10, 9, 3), (18, 2, 3), (34, 2, 3), (2, 34, 3)]
)
def test_sizes_on_each_side_of_the_kernel_limits(states, sensors, steps):
    random = np.random.default_rng(0)
    check(dense_model(random, states, sensors), with_gaps(random, (steps, sensors)))


def seasonal_model(period, units=1.0):
    """Level, slope and dummy seasons, all diffuse, with the states in any units."""
    size = period + 1
    matrix = np.eye(size, k=-1)
    matrix[:3] = 0
    matrix[0, :2], matrix[1, 1], matrix[2, 2:] = 1, 1, -1
    units = np.ones(size) * units
    noise = np.array([0.3, 0.01, 0.1] + [0] * (size - 3)) * units**2
    sensor = (np.eye(1, size) + np.eye(1, size, 2)) / units
    transition = jf.Linear(matrix * units[:, None] / units, noise)
    return jf.StateSpaceModel(jf.Diffuse(size), transition, jf.Linear(sensor, 0.2))


def test_gaps_that_prolong_the_diffuse_phase(dtype):
    for seed in range(6):
        ys = with_gaps(np.random.default_rng(seed), (16, 1), share=0.3)
        check(seasonal_model(4), ys, tolerance=1e-8 if dtype == "float64" else 1e-3)


def test_diffuse_states_in_mixed_units(dtype):
    units = np.array([1e3, 1e-3, 7.0, 1e-2, 300.0])
    ys = np.random.default_rng(0).normal(size=(16, 1))
    ys[[1, 5, 6]] = NAN
    plain, scaled = jf.smooth(seasonal_model(4), ys), jf.smooth(seasonal_model(4, units), ys)
    tolerance = 1e-9 if dtype == "float64" else 1e-3
    close(np.asarray(scaled.mean) / units, plain.mean, tolerance)
    close(np.asarray(scaled.std) / units, plain.std, tolerance)
    close(scaled.log_likelihood, plain.log_likelihood + np.log(units).sum(), tolerance)


def test_a_state_that_the_data_never_determine_keeps_an_infinite_variance():
    model = jf.StateSpaceModel(
        jf.Diffuse(3), jf.Linear(np.eye(3), 0.1), jf.Linear([[1, 0, 0], [0, 0.3, 0.7]], 1)
    )
    ys = np.random.default_rng(0).normal(size=(4, 2))
    out, expected = jf.smooth(model, ys), oracle.answers(model, ys)
    close(out.log_likelihood, expected["log_likelihood"])
    close(out.mean[:, 0], expected["smoothed_mean"][:, 0])
    close(out.cov, expected["smoothed_cov"])


def test_diffuse_beside_stationary_states():
    transition = jf.Linear([[1, 0.4], [0, 0.6]], [0.1, 1.0], offset=[0.0, 2.0])
    prior = jf.Diffuse(2, states=[0], rest=jf.Stationary())
    check(jf.StateSpaceModel(prior, transition, jf.Linear([[1, 1]], 0)), [NAN, 1.0, 3.0, NAN, 2.0])


@pytest.mark.parametrize("family", FAMILIES)
def test_forecast_is_the_prediction_of_unobserved_rows(family):
    model, ys, inputs = family(np.random.default_rng(1))
    seen = STEPS - 2
    out = jf.forecast(model, ys[:seen], 2, inputs)
    expected = oracle.answers(
        model, np.concatenate([ys[:seen], np.full_like(ys[seen:], NAN)]), inputs
    )
    close(out.state.mean, expected["predicted_mean"][seen:])
    close(out.state.cov, expected["predicted_cov"][seen:])
    close(out.cov, expected["innovation_cov"][seen:])
    probe = oracle.answers(model, np.concatenate([ys[:seen], np.zeros_like(ys[seen:])]), inputs)
    close(out.mean[0], -probe["innovation"][seen])
    lower, upper = out.interval(0.9)
    close(upper - out.mean, 1.6448536269514722 * out.std)
    close(out.mean - lower, upper - out.mean)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_steps_under_scan_are_the_filter(family):
    model, ys, inputs = family(np.random.default_rng(2))

    def step(belief, row):
        t, y, u = row
        belief = jax.lax.cond(t > 0, lambda: jf.predict(model, belief, u, step=t), lambda: belief)
        belief, info = jf.update(model, belief, y, u, step=t)
        return belief, (belief.mean, belief.std, info.log_likelihood)

    start = model.prior if family is dense else jf.initial_belief(model)
    _, (means, stds, terms) = jax.lax.scan(step, start, (np.arange(STEPS), ys, inputs))
    expected = oracle.answers(model, ys, inputs)
    variances = np.diagonal(expected["cov"], axis1=1, axis2=2)
    known = np.isfinite(variances)
    close(means[known], expected["mean"][known])
    close(stds**2, variances)
    close(terms.sum(), expected["log_likelihood"])
