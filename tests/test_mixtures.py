"""Mixtures against published figures and a textbook EM step."""

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.special import logsumexp
from scipy.stats import binom, multivariate_normal

import jaxfilter as jf
from tests.helpers import NAN, close, covariance, needs_shared_data, shared_table

pytestmark = pytest.mark.quick_compilation
HEADS = [5, 9, 8, 4, 7]


def blobs(rows=272):
    random = np.random.default_rng(0)
    return random.normal(size=(rows, 2)) + 4 * random.integers(2, size=(rows, 1))


def log_joint(weights, means, covs, x):
    parts = zip(weights, means, covs, strict=True)
    return np.array([np.log(w) + multivariate_normal(m, c).logpdf(x) for w, m, c in parts]).T


def as_matrices(covs, kind):
    covs = np.asarray(covs)
    if kind in ("full", "tied"):
        return np.broadcast_to(covs, (3, 2, 2))
    return covs.reshape(3, -1, 1) * np.eye(2)


def test_the_two_coins(dtype):
    coins = jf.BinomialMixture([0.5, 0.5], jf.Probability([0.6, 0.5]), trials=10)
    for steps, expected in (1, [0.713012, 0.581339]), (10, [0.796744, 0.519659]):
        fit = jf.fit_em(coins, HEADS, max_steps=steps)
        close(fit.model.probabilities, expected, 1e-6)
        assert (
            fit.steps == steps and fit.parameter_count == 2 and fit.model.weights is coins.weights
        )
    chances = np.asarray(fit.model.probabilities)[:, None]
    close(fit.log_likelihood, np.log(binom.pmf(HEADS, 10, chances).mean(0)).sum(), 1e-5)


def test_coins_that_are_certain_and_tossed_unequally():
    heads, trials = np.array([[0, 30], [0, 50], [9, 1], [6, 2.0]]), [30, 50, 9, 8]
    start = jf.BinomialMixture([0.3, 0.7], [[0.4, 0.6], [0.6, 0.4]], trials)
    fit = jf.fit_em(start, heads, starts=2, tol=0)
    order = np.argsort(fit.model.probabilities[:, 0])
    close(fit.model.probabilities[order], [[0, 1], [15 / 17, 3 / 17]], 1e-6)
    close(fit.model.log_density(heads).sum(), fit.log_likelihood)
    with pytest.raises(ValueError, match="whole numbers from 0 to trials"):
        jf.fit_em(start, heads + 0.5, starts=2)


def test_densities_of_very_many_trials(float32):
    heads = [3_000_000, 3_001_000, 10]
    found = jf.BinomialMixture([1], [0.3], trials=1e7).log_density(heads)
    close(found, binom.logpmf(heads, 10**7, 0.3), 1e-4)


@needs_shared_data
def test_old_faithful_at_default_settings(dtype):
    x = shared_table("old_faithful").reset_index()
    fit = jf.fit_gaussian_mixture(x, 2)
    assert fit.converged
    assert abs(float(fit.log_likelihood) + 1130.263960) < (1e-6 if dtype == "float64" else 2e-4)
    model, order = fit.model, np.argsort(fit.model.weights)
    close(model.means[order], [[2.036388, 54.478516], [4.289662, 79.968115]], 1e-5)
    close(model.covs[order[0]], [[0.069168, 0.435168], [0.435168, 33.697282]], 1e-4)
    close([fit.bic, model.bic(x)], [2 * 1130.26396 + 11 * np.log(272)] * 2, 1e-6)
    assert "covs[1, 1, 0]" in fit.summary()


@pytest.mark.parametrize("kind", ["full", "tied", "diagonal", "spherical"])
def test_one_weighted_step_is_the_textbook_step(kind):
    """Enough rows for several blocks, of which the last is padded."""
    random, x = np.random.default_rng(1), blobs(9001)
    counts, means = random.integers(3, size=len(x)), random.normal(size=(3, 2))
    covs = {"full": covariance(random, 2, steps=(3,)), "tied": covariance(random, 2)}
    covs = (covs | {"diagonal": 1 + random.random((3, 2)), "spherical": [1, 2, 3]})[kind]
    start = jf.GaussianMixture([0.2, 0.3, 0.5], means, covs)
    fit = jf.fit_em(start, x, weights=counts, max_steps=1)

    joint = log_joint(start.weights, means, as_matrices(covs, kind), x)
    shares = np.exp(joint - logsumexp(joint, 1, keepdims=True))
    close(start.responsibilities(x), shares)
    close(fit.history[0], counts @ logsumexp(joint, 1))
    shares *= counts[:, None]
    weights = shares.sum(0) / counts.sum()
    full = np.array([np.cov(x.T, aweights=column, ddof=0) for column in shares.T])
    diagonals = np.diagonal(full, 0, 1, 2)
    expected = {"full": full, "tied": np.tensordot(weights, full, 1), "diagonal": diagonals}
    close(fit.model.weights, weights)
    close(fit.model.means, shares.T @ x / shares.sum(0)[:, None])
    close(fit.model.covs, expected.get(kind, diagonals.mean(1)))


def test_only_what_is_marked_is_learned_and_all_is_saved(tmp_path):
    x, held = blobs(), np.array([[True, True], [False, False]])
    covs = jf.Covariance([np.eye(2)] * 2)
    start = jf.GaussianMixture([0.5, 0.5], jf.Free([[0.1, 0], [3, 3]], fixed=held), covs)
    jf.save(tmp_path / "fit.zip", jf.fit_em(start, x, tol=0))
    fit = jf.load(tmp_path / "fit.zip")
    close([fit.model.weights, fit.model.means[0]], [[0.5, 0.5], [0.1, 0]], 0)
    slopes = jax.grad(lambda model: model.log_density(x).sum())(fit.model)
    close([slopes.means[1], *slopes.covs.reshape(4, 2)], np.zeros((5, 2)), 1e-6)
    assert fit.parameter_count == 8

    draws, labels = fit.model.sample(jax.random.key(0), 20_000)
    close(np.cov(draws[labels == 1].T), fit.model.covs[1], 0.05)
    close([labels.mean(), *draws.mean(0)], [0.5, *fit.model.means.mean(0)], 0.05)


def test_the_best_start_reports_its_own_likelihood_and_labels():
    x = np.array([0, 0.1, 5, 5.1, 10, 10.1, 15, 15.1])
    keys = jax.random.split(jax.random.key(0), 20)
    fits = jax.jit(jax.vmap(lambda key: jf.fit_gaussian_mixture(x, 3, key=key, starts=8)))(keys)
    for model, likelihood in ((fits[i].model, fits.log_likelihood[i]) for i in range(20)):
        joint = log_joint(model.weights, model.means, model.covs, x)
        close(likelihood, logsumexp(joint, 1).sum())
        close(model.labels(x), joint.argmax(1))


def test_units_and_collapse(float32):
    x, units = blobs(), np.array([1e-8, 1e8])
    plain, scaled = jf.fit_gaussian_mixture(x, 2), jf.fit_gaussian_mixture(x * units, 2)
    close(np.sort(scaled.model.means, 0) / units, np.sort(plain.model.means, 0), 1e-4)

    repeated, constant, line = (
        np.vstack([x[:200], np.full((72, 2), 50)]),
        x * [1, 0] + 7,
        x[:, [0, 0]],
    )
    for degenerate in repeated, constant, line:
        fit, tiny = (jf.fit_gaussian_mixture(degenerate * unit, 2) for unit in (1, 2**-20))
        assert fit.stop == jf.Stop.BLOCKED and np.isfinite(fit.model.log_density(x)).all()
        close(tiny.log_likelihood - 544 * 20 * np.log(2), fit.log_likelihood, 1e-2)

    with pytest.warns(jf.PrecisionWarning, match="Subtract an offset"):
        jf.fit_gaussian_mixture(x + 1e8, 2)
    apart = jf.fit_gaussian_mixture(np.where(np.arange(272)[:, None] < 271, x, 1e7), 2).model
    close(apart.covs[np.argmax(apart.weights)], np.cov(x[:-1].T, ddof=0), 1e-4)
    for bad, message in (x > 9, "fewer distinct rows"), (np.where(x > 6, NAN, x), "NaN"):
        with pytest.raises(ValueError, match=message):
            jf.fit_gaussian_mixture(bad, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jf.fit_gaussian_mixture([1, 2], 3), "components is 3, but x has only 2 rows"),
        (lambda: jf.fit_gaussian_mixture([1, 2], 1, covariance="diag"), "must be one of"),
        (lambda: jf.GaussianMixture([1, 1], [0, 1], [1, 1]), "sum to one"),
        (lambda: jf.GaussianMixture([1], [0], [0]), "positive definite"),
        (lambda: jf.GaussianMixture([0.5, 0.5], np.eye(2), np.eye(2)), '"tied" or "diagonal"'),
        (lambda: jf.GaussianMixture([1], [[0, 0]], [1]).labels([[1, 2, 3]]), r"\(1, 3\)"),
        (lambda: jf.fit_em(jf.BinomialMixture([1], jf.Free([0.5])), [1]), "Mark it Probability"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_ellipses_hold_their_probability_and_names_stay_text():
    mixture = jf.GaussianMixture([1], [[1, 2, 3]], [[[4, 0, -1], [0, 1, 0], [-1, 0, 1]]])
    x = pd.DataFrame(
        np.asarray(mixture.sample(jax.random.key(0), 4000).x), columns=["$a$", "b", "c"]
    )
    axes = jf.plot.clusters(mixture, x, columns=(0, 2), axes=Figure().subplots())
    inside = [line.get_path().contains_points(x[["$a$", "c"]]).mean() for line in axes.lines[:2]]
    close(inside, [0.5, 0.95], 0.02)
    assert axes.get_xlabel() == r"\$a\$"
