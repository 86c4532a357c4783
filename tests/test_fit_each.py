"""Separate fits agree with independent answers, and leave one another alone."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from statsmodels.tsa.statespace.structural import UnobservedComponents

import jaxfilter as jf
from tests.helpers import NAN, close, noisy_walks, unknown_level

pytestmark = pytest.mark.quick_compilation


def test_a_thousand_local_levels(float32):
    ys = noisy_walks(1000, 200)[..., 0]
    fits = jf.fit_each(unknown_level(), ys)
    assert fits.converged.all() and repr(fits).startswith("Fit(1000 of 1000 converged")
    for i in 0, 517, 999:
        peer = UnobservedComponents(ys[i], "llevel", use_exact_diffuse=True)
        expected = peer.fit(disp=False, method="nm", xtol=1e-7, ftol=1e-10, maxiter=999).params
        close([fits[i].model.observation.cov, fits[i].model.transition.cov], expected, 1e-3)

    # Three standard deviations of the share are 0.02.
    lower, upper = fits.interval(0.95)
    for part, truth in ("transition", 0.3), ("observation", 2):
        covered = (getattr(lower, part).cov < truth) & (truth < getattr(upper, part).cov)
        assert 0.93 < covered.mean() < 0.97

    ys[0], ys[1], ys[2, 7] = 1, NAN, np.inf
    with pytest.warns(RuntimeWarning, match="affects 1 series") as warnings:
        spoiled = jf.fit_each(unknown_level(), pd.DataFrame(ys))
    assert len(warnings) == 3
    assert spoiled.stop[:3].tolist() == [jf.Stop.BLOCKED, jf.Stop.FAILED, jf.Stop.FAILED]
    assert spoiled.status[1:3].tolist() == [jf.Status.NO_DATA, jf.Status.INFINITE_DATA]
    assert np.isnan(spoiled.aic[1:3]).all() and spoiled.summary().startswith(
        "997  stopped at a max"
    )
    close(spoiled.model.transition.cov[3:], fits.model.transition.cov[3:], 1e-3)
    with pytest.raises(IndexError):
        fits[1000]


def test_autoregressions_near_a_unit_root(float32):
    def model(matrix, variance):
        transition = jf.Linear(matrix, variance, driving=[[1], [0]])
        return jf.StateSpaceModel(jf.Stationary(), transition, jf.Linear([[1, 0]], 0))

    shocks = [np.random.default_rng(seed).normal(size=700) for seed in range(100)]
    ys = lfilter([1], [1, -1.8, 0.9], shocks)[:, 500:, None]
    shorter = np.where(np.arange(200)[:, None] < 199, ys, NAN)
    companion = jf.Stable([[0, 0], [1, 0]], fixed=[[False, False], [True, True]])
    fits = jf.fit_each(model(companion, jf.Positive(1)), [ys, shorter])
    assert fits.converged.shape == (2, 100) and fits.converged.all()
    assert (fits[0].log_likelihood > jf.log_likelihood(model([[1.8, -0.9], [1, 0]], 1), ys)).all()
    close(*fits.model.transition.matrix, 0.03)


def test_own_inputs_and_times_with_a_drift_that_closes_over_the_parameters():
    """A state that is seen exactly, and moves at a speed in proportion to its input."""
    random = np.random.default_rng(0)
    gaps, inputs = random.uniform(0.5, 2, size=(2, 2, 20))
    moves = 3 * inputs * gaps + np.sqrt(gaps) * random.normal(size=(2, 20))

    def build(gain):
        motion = jf.Continuous(lambda x, u: gain * u, 1)
        return jf.StateSpaceModel(jf.Gaussian([0], 1), motion, jf.Linear(1, 0))

    fits = jf.fit_each(jf.Free(0), moves.cumsum(1), inputs, gaps.cumsum(1), build=build)
    information = (inputs**2 * gaps)[:, 1:].sum(1)
    close(fits.params, (moves * inputs)[:, 1:].sum(1) / information, 1e-6)
    close(fits.standard_errors, information**-0.5, 1e-6)
    close(fits[1].model.transition.drift(0, 1), fits.params[1])
    close(jax.vmap(lambda fit: fit.model.transition.drift(0, 1))(fits), fits.params)
    with pytest.raises(ValueError, match=r"Use fits\[i\].model"):
        _ = fits.model


@pytest.mark.parametrize(
    ("ys", "message"),
    [
        (np.ones(9), "For one series, use fit"),
        (np.ones((9, 1)), "For one series, use fit"),
        (pd.DataFrame(np.ones((9, 2)), pd.date_range("2020", periods=9)), r"Pass ys\.T"),
    ],
)
def test_misuse(ys, message):
    with pytest.raises(ValueError, match=message):
        jf.fit_each(unknown_level(), ys)
