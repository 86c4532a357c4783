"""SARIMAX against the dense joint Gaussian and hand arithmetic, and on awkward series."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.stats import norm

import jaxfilter as jf
from jaxfilter.timeseries.routes import General
from tests import oracle
from tests.helpers import NAN, airline, close

pytestmark = pytest.mark.quick_compilation

S10 = [2, 4, 5, 4, 6, 3, 2, 1, 3, 4]
FULL = jf.SARIMAX((2, 1, 1), (1, 1, 1, 3), trend="c")
PARAMS = {"ar": [0.5, -0.3], "ma": 0.4, "seasonal_ar": -0.6, "seasonal_ma": 0.7}
PARAMS |= {"trend": 0.2, "exog": 1.5, "sigma2": 2.0}


def test_gaps_anywhere_against_the_dense_joint_gaussian():
    """Among the steps that differencing loses too, and in a season that is never seen."""
    random = np.random.default_rng(0)
    y, exog = random.normal(size=(2, 16))
    model, inputs = FULL.build(PARAMS), np.c_[FULL.trend_columns(16), exog]
    close(np.diff(inputs[3:, 0] - inputs[:-3, 0]), np.ones(12))
    for gaps in [], [0, 1, 7, 15], [1, 3, 4, 6], [2, 5, 8, 11, 14]:
        ys = np.where(np.isin(np.arange(16), gaps), NAN, y)
        known, expected = FULL.filter(PARAMS, ys, exog), oracle.answers(model, ys, inputs)
        close(known.predict().std ** 2, expected["innovation_cov"][:, 0, 0])
        vague = np.isinf(known.predict().std)
        close(known.residuals, np.where(vague, NAN, expected["innovation"][:, 0]))

        row, filled = np.asarray(model.observation.matrix)[0], known.fill_gaps()
        if len(gaps) == 5:
            assert np.isnan(filled.mean[gaps]).all() and np.isinf(filled.std[gaps]).all()
            # With a state left undetermined, the constant depends on how the states are chosen.
            other = PARAMS | {"ar": [0.1, 0.2], "sigma2": 5}
            change = (
                oracle.answers(FULL.build(other), ys, inputs)["log_likelihood"]
                - expected["log_likelihood"]
            )
            close(FULL.filter(other, ys, exog).log_likelihood - known.log_likelihood, change)
            continue
        close(known.log_likelihood, expected["log_likelihood"])
        close(filled.mean, expected["smoothed_mean"] @ row + inputs @ [0.2, 1.5])
        close(filled.std**2, expected["smoothed_cov"] @ row @ row)


def test_the_differentiable_likelihood():
    y, exog = np.random.default_rng(0).normal(size=(2, 16))
    y[[1, 9]] = NAN
    params = {name: np.array(x) for name, x in PARAMS.items()}
    value, slopes = jax.jit(jax.value_and_grad(FULL.log_likelihood))(params, y, exog)
    close(value, FULL.filter(params, y, exog).log_likelihood)
    for name in params:
        up, down = (FULL.filter(params | {name: params[name] + h}, y, exog) for h in (1e-6, -1e-6))
        close(slopes[name].sum(), (up.log_likelihood - down.log_likelihood) / 2e-6, 1e-6, name)


def test_cases_by_hand():
    ar = jf.SARIMAX((1, 0, 0))
    close(ar.filter({"ar": 0.9999997, "sigma2": 1}, [1, 2, 3]).log_likelihood, -10.919985, 1e-7)
    close(
        ar.filter({"ar": 0.5, "exog": 2, "sigma2": 1}, [1, 10], [0, 3]).forecast(1, [4]).mean, [10]
    )

    walk = jf.SARIMAX((0, 1, 0)).filter({"sigma2": 1}, 1e9 + np.array([0, 1, 3, 2]))
    close(walk.log_likelihood, -5.756816, 1e-7)
    close(walk.residuals, [NAN, 1, 2, -1])
    close(walk.forecast(4).interval(0.9)[1] - 1e9, 2 + norm.ppf(0.95) * np.sqrt([1, 2, 3, 4]), 1e-6)

    rising, params = jf.SARIMAX((1, 0, 0), trend="t"), {"ar": 0.5, "trend": 2, "sigma2": 1}
    for known in rising.filter(params, [2, 4, 7]).append(10), rising.filter(params, [2, 4, 7, 10]):
        close(known.forecast(1).mean, [11])


def test_simulated_futures_have_the_moments_of_the_forecast():
    spec, params = jf.SARIMAX((1, 1, 1), trend="c"), {"ar": 0.6, "ma": 0.9, "trend": 3, "sigma2": 4}
    known = spec.filter(params, [5, 7, NAN, 16, NAN])
    paths, (mean, std) = known.simulate(jax.random.key(0), 3, paths=10_000), known.forecast(3)
    close((paths.mean(0) - mean) / std, np.zeros(3), 0.04)
    close(paths.std(0) / std, np.ones(3), 0.03)
    changes = np.diff(spec.simulate(params, jax.random.key(0), 20_000))
    close([changes.mean(), changes.var()], [3, 4 * (1 + 1.5**2 / 0.64)], 0.05)


def test_short_constant_and_broken_series_in_one_batch():
    ys = np.array([S10, np.full(10, 5), np.arange(10), [*S10[:3], *[NAN] * 7], [np.inf, *S10[1:]]])
    spec = jf.SARIMAX((2, 0, 2), trend="c")
    with pytest.warns(RuntimeWarning, match=r"Too few observations.*2 series failed.*\[3\]"):
        fits = spec.fit_each(ys)
    mean, std = fits.forecast(4)
    assert np.isfinite([mean[:3], std[:3]]).all() and np.isnan([mean[3:], std[3:]]).all()
    assert (fits.stop[3:] == jf.Stop.FAILED).all()
    close(mean[1], np.full(4, 5))
    close(fits.log_likelihood[0], spec.fit_each([S10] * 5).log_likelihood[4])
    for ar, ma in zip(fits.params["ar"][:3], fits.params["ma"][:3], strict=True):
        assert abs(np.roots([1, *-ar])).max() < 1 and abs(np.roots([1, *ma])).max() < 1 + 1e-7


def test_a_short_moving_average_and_an_exact_season():
    assert np.isfinite(jf.SARIMAX((0, 1, 5)).fit(S10).forecast(3)).all()
    ahead = jf.SARIMAX((0, 0, 0), (0, 1, 0, 4)).fit([10, 20, 30, 40] * 5).forecast(8)
    close(np.array(ahead.interval()), [[10, 20, 30, 40] * 2] * 2)


def test_autoregressions_near_a_unit_root_with_unequal_lengths():
    shocks = [np.random.default_rng(seed).normal(size=700) for seed in range(100)]
    ys, spec = lfilter([1], [1, -1.8, 0.9], shocks)[:, 500:], jf.SARIMAX((2, 0, 0))
    fits, shorter = spec.fit_each(ys), spec.fit_each(np.c_[ys[:, :-1], np.full(100, NAN)])
    truth = [spec.filter({"ar": [1.8, -0.9], "sigma2": 1}, y).log_likelihood for y in ys]
    assert fits.converged.all() and (fits.log_likelihood > truth).all()
    close(fits.params["ar"], shorter.params["ar"], 0.03)
    lower, upper = fits.interval()
    assert 0.88 <= ((lower["ar"] < [1.8, -0.9]) & (upper["ar"] > [1.8, -0.9])).mean() < 1


def test_a_season_of_365_with_gaps():
    spec = jf.SARIMAX((1, 0, 1), (0, 1, 0, 365))
    y = lfilter(
        [1, 0.4],
        np.convolve([1, -0.5], spec.differencing),
        np.random.default_rng(0).normal(size=1000),
    )
    y[[10, 500]] = NAN
    fit = spec.fit(y)
    assert fit.converged and np.isfinite(fit.forecast(30)).all()
    close(np.r_[fit.params["ar"], fit.params["ma"], fit.params["sigma2"]], [0.5, 0.4, 1], 0.1)
    with pytest.raises(ValueError, match="may be at most"):
        fit.forecast(100_000)


def test_many_gaps_go_through_the_core():
    """Every other value of an AR(1) is an AR(1) in the square of its coefficient."""
    y = lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=20_001))
    y[1::2] = NAN
    spec, (before, after) = jf.SARIMAX((1, 0, 0)), (y[:-2:2], y[2::2])
    assert isinstance(spec.route(np.isnan(y[None]), 1), General)
    fit = spec.fit(y)
    (ar,), sigma2 = fit.params["ar"], fit.params["sigma2"]
    close(ar**2, before @ after / (before @ before), 1e-3)
    close(fit.fill_gaps().mean[1::2], (before + after) * ar / (1 + ar**2))
    close(np.ravel(fit.forecast(1)), [ar * y[-1], sigma2**0.5])


def test_the_automatic_choice():
    y = airline()
    fit = jf.auto_sarimax(y.drop(y.index[[50, 90]]), period=12, max_order=2, max_seasonal_order=1)
    assert fit.spec == jf.SARIMAX((0, 1, 1), (0, 1, 1, 12)) and fit.observations == 129


X = pd.DataFrame(np.random.default_rng(0).normal(size=(10, 2)), columns=["price", "rain"])
AR = jf.SARIMAX((1, 0, 0), trend="c")


def with_regressors():
    return AR.filter({"ar": 0.5, "trend": 1, "exog": [1, 2], "sigma2": 1}, S10, X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jf.SARIMAX((0, 1, 1), (0, 1, 1, 12)).fit(S10), "y has 10, but .* at least 27"),
        (lambda: AR.fit(S10, X[:9]), r"exog has shape \(9, 2\), but must have shape \(10, "),
        (lambda: AR.fit(S10, X.assign(sum=X.price + X.rain)), "collinear: 'sum'"),
        (lambda: AR.fit(S10, np.full(10, 7)), "collinear: column 0"),
        (lambda: jf.SARIMAX((0, 1, 0)).fit(S10, np.ones(10)), "collinear: column 0"),
        (lambda: AR.fit([NAN, *S10[1:]], np.eye(10)[0]), "collinear: column 0"),
        (lambda: AR.fit(S10, X.where(X < 1.3)), "no finite value of 'price' at step 3"),
        (lambda: with_regressors().forecast(2), "exog must give their values for the 2 steps"),
        (lambda: with_regressors().forecast(2, X[:3]), r"must have shape \(2, regressors\)"),
        (lambda: with_regressors().forecast(2, X[["rain"]][:2]), "must have 'price' once"),
        (lambda: with_regressors().forecast(2, [1, 2]), "1 regressors, but the model has 2"),
        (lambda: AR.fit([*S10, np.inf]), "infinite value"),
        (lambda: AR.fit([]), "no rows"),
        (lambda: AR.fit([S10, S10]), "use fit_each"),
        (lambda: AR.fit_each(S10), "use fit"),
        (lambda: AR.filter({"ar": 1, "trend": 0, "sigma2": 1}, S10), "not stationary"),
        (lambda: AR.filter({"ar": 0, "trend": 0, "sigma2": -1}, S10), "sigma2 is -1"),
        (lambda: AR.filter({"ar": 0, "sigma2": 1}, S10), r'params\["trend"\] has shape'),
        (lambda: AR.filter({"phi": 0}, S10), "has no .'phi'."),
        (lambda: jf.SARIMAX((1, 0.5, 0)), r"order must be \(p, d, q\)"),
        (lambda: jf.SARIMAX((1, 0, 0), (1, 0, 0, 0)), "at least 2"),
        (lambda: jf.SARIMAX((1, 0, 0), (0, 1, 0, 10**9)), "the limit is 4096"),
        (lambda: jf.SARIMAX(trend="linear"), "trend must be"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(ValueError, match=message):
        call()
