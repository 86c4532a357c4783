"""Published figures, and a peer's, on real series. See the README files beside the data."""

import itertools

import numpy as np
import pandas as pd
from scipy.linalg import block_diag
from statsmodels.tsa.statespace.structural import UnobservedComponents

import jaxfilter as jf
from tests.helpers import NAN, ROOT, close, local_level, nile, unknown_level


def test_nile_at_the_published_variances(dtype):
    model = local_level(1469.1, 15099)
    out = jf.smooth(model, nile())
    close(out.log_likelihood, -632.545625, 3e-7)
    close(np.array(out.mean)[[0, 49, 99], 0], [1111.6683, 834.7633, 798.3703], 1e-6)
    close(np.array(out.cov)[[0, 49, 99], 0, 0], [4032.158, 2326.757, 4032.158], 5e-6)
    close(jf.steady_state(model).predicted_cov, [[5501.258]], 1e-6)


def test_nile_is_learned_from_any_start_and_in_any_units(dtype):
    gaps = nile()
    gaps[20:40] = gaps[60:80] = NAN
    published = [1469.176, 15098.52, -632.545625], [685.821, 17899.84, -380.007729]
    starts = (1, 1), (1e-4, 1e-4), (1e8, 1), (1e-6, 1e4), (1e4, 1e-8)
    for ys, expected in zip([nile(), gaps], published, strict=True):
        for start, unit in itertools.product(starts, [1, 2**-20, 2**20]):
            fit = jf.fit(unknown_level(*start), ys * unit)
            assert fit.converged
            variances = np.array([fit.model.transition.cov, fit.model.observation.cov])
            close(variances / unit**2, expected[:2], 2e-5)
            close(
                fit.log_likelihood, expected[2] - (int(fit.observations) - 1) * np.log(unit), 3e-7
            )
            assert jf.fit(fit.marked, ys * unit).log_likelihood < fit.log_likelihood + 1e-3


def test_weekly_co2(dtype):
    def harmonic(k):
        angle = 2 * np.pi * k * 7 / 365.25
        return [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]

    model = jf.StateSpaceModel(
        jf.Gaussian([315, 0, 0, 0, 0, 0], 100),
        jf.Linear(
            block_diag([[1, 1], [0, 1]], harmonic(1), harmonic(2)), [0.02, 1e-7] + [1e-5] * 4
        ),
        jf.Linear([[1, 0, 1, 0, 1, 0]], 0.085),
    )
    out = jf.filter(model, pd.read_csv(ROOT / "tests/data/co2_weekly.csv")["co2_ppm"])
    close(out.log_likelihood, -995.734122, 1e-9 if dtype == "float64" else 1e-4)
    close(out.mean[-1, 0], 371.919631, 1e-8 if dtype == "float64" else 1e-6)


# statsmodels 0.15 calls numpy.require in a way that NumPy 2.6 deprecates.
def test_a_diffuse_seasonal_model_agrees_with_statsmodels(dtype):
    """Thirteen diffuse states, with gaps among the first rows."""
    ys = pd.read_csv(ROOT / "tests/data/co2_weekly.csv")["co2_ppm"].to_numpy()[:600:4]
    peer = UnobservedComponents(ys, "local linear trend", seasonal=12, use_exact_diffuse=True)
    expected = peer.smooth([0.1, 0.05, 1e-4, 0.01])
    transition = jf.Linear(peer["transition"], peer["state_cov"], driving=peer["selection"])
    out = jf.smooth(
        jf.StateSpaceModel(jf.Diffuse(13), transition, jf.Linear(peer["design"], 0.1)), ys
    )
    tolerance = 1e-8 if dtype == "float64" else 1e-3
    close(out.log_likelihood, expected.llf_obs.sum() + 13 * np.log(2 * np.pi) / 2, tolerance)
    close(out.mean, expected.smoothed_state.T, tolerance)
    close(out.cov, expected.smoothed_state_cov.T, tolerance)
