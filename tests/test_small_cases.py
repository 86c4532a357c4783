"""Small inputs that have broken other filtering libraries, with answers known by hand."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxfilter as jf
from tests.helpers import NAN, close, walk

YS = [1, 2, 3]
FILTERED, SMOOTHED = [0.5, 1.4, 2.384615], [0.923077, 1.769231, 2.384615]
LIKELIHOOD = -5.231598


def agrees(actual, expected):
    close(actual, expected, 2e-6)


def test_random_walk(dtype):
    filtered, smoothed = jf.filter(walk(), YS), jf.smooth(walk(), YS)
    assert filtered.mean.dtype == dtype
    agrees(filtered.mean[:, 0], FILTERED)
    agrees(filtered.cov[:, 0, 0], [0.5, 0.6, 0.615385])
    agrees(smoothed.mean[:, 0], SMOOTHED)
    agrees(smoothed.std[:, 0] ** 2, [0.384615, 0.461538, 0.615385])
    for value in (filtered.log_likelihood, smoothed.log_likelihood, jf.log_likelihood(walk(), YS)):
        agrees(value, LIKELIHOOD)


def test_gradient_with_a_gap(dtype):
    slope = jax.value_and_grad(lambda q: jf.log_likelihood(walk(q=q), [1, NAN, 3]))
    agrees(slope(1.0), (-3.953689, 0.224490))
    agrees(jax.vmap(slope)(jnp.ones(2)), [[-3.953689] * 2, [0.224490] * 2])


def test_a_state_with_no_variance_at_all(dtype):
    def model(r):
        singular = np.diag([1.0, 0.0])
        return jf.StateSpaceModel(
            jf.Gaussian([0, 0], singular), jf.Linear(np.eye(2), singular), jf.Linear([[1, 1]], r)
        )

    agrees(
        jax.value_and_grad(lambda r: jf.log_likelihood(model(r), YS))(1.0), (LIKELIHOOD, -0.550296)
    )
    agrees(jf.smooth(model(1.0), YS).mean.T, [SMOOTHED, [0, 0, 0]])


def test_unstable_transition(dtype):
    transition = jf.Linear([[1.2, 1], [0, 1.2]], 1)
    model = jf.StateSpaceModel(jf.Gaussian([0, 0], 1), transition, jf.Linear([[1, 0]], 1))
    last = jf.filter(model, np.zeros(200)).cov[-1]
    agrees(last, [[0.860493, 0.547715], [0.547715, 2.614466]])
    assert (last == last.T).all()


def test_exact_sensor(dtype):
    for run in (jf.filter, jf.smooth):
        out = run(walk(r=0.0), YS)
        agrees(out.mean[:, 0], YS)
        assert (out.cov == 0).all()
        agrees(out.log_likelihood, -4.256816)


def test_a_certain_prediction_adds_nothing_if_right_and_is_impossible_if_wrong(dtype):
    agrees(jf.log_likelihood(walk(q=0.0, r=0.0), [1, 1, 1]), -1.418939)
    assert jf.log_likelihood(walk(q=0.0, r=0.0), [1, 1, 2]) == -np.inf


def test_a_repeating_pattern_is_forecast_exactly(dtype):
    transition = jf.Linear(np.roll(np.eye(4), 1, 0), [1e-6, 0, 0, 0])
    model = jf.StateSpaceModel(jf.Diffuse(4), transition, jf.Linear(np.eye(1, 4), 0))
    out = jf.forecast(model, [10, 20, 30, 40] * 5, 8)
    agrees(out.mean[:, 0], [10, 20, 30, 40] * 2)
    agrees(out.cov[:, 0, 0] * 1e6, [1] * 4 + [2] * 4)


def test_autoregression_near_a_unit_root():
    model = jf.StateSpaceModel(jf.Stationary(), jf.Linear(0.9999997, 1), jf.Linear(1, 0))
    agrees(jf.log_likelihood(model, YS), -10.919985)


def test_one_of_two_correlated_sensors_is_missing(dtype):
    observation = jf.Linear([[1], [1]], [[1, 0.5], [0.5, 2]], offset=[0, 5])
    out = jf.filter(jf.StateSpaceModel(jf.Gaussian(0, 1), jf.Linear(1, 1), observation), [[1, NAN]])
    agrees([out.mean[0, 0], out.cov[0, 0, 0], out.log_likelihood], [0.5, 0.5, -1.515512])


def test_series_of_unequal_length(dtype):
    out = jf.smooth(walk(), np.array([[1, 2, 3, NAN], [1, 2, NAN, NAN]])[..., None])
    agrees(out.log_likelihood, [LIKELIHOOD, -3.342596])
    agrees(out.mean[1, :, 0], [0.8, 1.4, 1.4, 1.4])


def test_a_gap_after_the_covariance_has_settled(dtype):
    agrees(jf.filter(walk(), [0] * 100 + [NAN, 0]).cov[-3:, 0, 0], [0.618034, 1.618034, 0.723607])


def test_nothing_observed(dtype):
    out = jf.smooth(walk(), [NAN] * 3)
    agrees(out.cov[:, 0, 0], [1, 2, 3])
    assert out.log_likelihood == 0


def test_regression_with_autoregressive_errors():
    """y = 2t + e, with e autoregressive: the forecast is the same online as afresh."""
    observation = jf.Linear(1, 0, control=[[2]])
    model = jf.StateSpaceModel(jf.Stationary(), jf.Linear(0.5, 1), observation)
    agrees(jf.forecast(model, [2, 4, 7, 10], 1, inputs=[1, 2, 3, 4, 5]).mean, [[11]])
    belief = jf.initial_belief(model)
    for t, y in enumerate([2, 4, 7, 10], 1):
        belief = jf.predict(model, jf.update(model, belief, y, t)[0])
    agrees(belief.mean + 2 * 5, [11])


def test_small_and_large_units(dtype):
    small = jf.filter(walk(1e-12, 1e-12, 1e-12), np.array(YS) * 1e-6)
    agrees(small.mean[:, 0] * 1e6, FILTERED)
    agrees(small.log_likelihood, 36.214934)
    large = jf.forecast(walk(1e8, 1e8, 1e8), np.array(YS) * 1e4, 3)
    agrees(large.mean[:, 0], [23846.15] * 3)
    agrees(large.state.cov[0, 0, 0], 1.615385e8)


def test_a_high_level_under_a_diffuse_prior():
    model = jf.StateSpaceModel(jf.Diffuse(1), jf.Linear(1, 1), jf.Linear(1, 0))
    out = jf.filter(model, 1e9 + np.array([0, 1, 3, 2]))
    agrees(out.log_likelihood, -5.756816)
    agrees(out.innovation_cov[:, 0, 0], [np.inf, 1, 1, 1])
    agrees(out.innovation[1:, 0], [1, 2, -1])


def test_a_decaying_state_stays_diffuse_through_a_long_gap(dtype):
    model = jf.StateSpaceModel(jf.Diffuse(1), jf.Linear(0.5, 1), jf.Linear(1, 2))
    out = jf.filter(model, [NAN] * 600 + [5])
    agrees([out.mean[-1, 0], out.cov[-1, 0, 0]], [5, 2])


def test_a_single_step(dtype):
    model = jf.StateSpaceModel(
        jf.Gaussian([0, 0, 0], 1), jf.Linear(np.eye(3), 1), jf.Linear(np.eye(2, 3), 1)
    )
    for run in (jf.filter, jf.smooth):
        out = run(model, [[1, 2]])
        agrees(out.mean, [[0.5, 1, 0]])
        agrees(out.log_likelihood, -3.781024)


def test_offset_in_the_transition(dtype):
    agrees(jf.smooth(walk(offset=[10]), [1, 12, 23]).mean[:, 0], [0.923077, 11.769231, 22.384615])


def test_a_transition_ignores_row_zero():
    transition = jf.Linear(
        jf.PerStep([[[NAN]], [[1]], [[1]]]), jf.PerStep([-1, 1, 1]), control=[[1]]
    )
    model = jf.StateSpaceModel(jf.Gaussian(0, 1), transition, jf.Linear(1, 1))
    agrees(
        jf.smooth(model, [1, 12, 23], [NAN, 10, 10]).mean[:, 0], [0.923077, 11.769231, 22.384615]
    )
