"""EM takes the textbook's steps, never descends, and ends where L-BFGS does."""

import equinox as eqx
import jax
import numpy as np
import pytest

import jaxfilter as jf
from jaxfilter.models.parameters import without_marks
from tests import oracle
from tests.helpers import (
    NAN,
    close,
    covariance,
    nile,
    noisy_walks,
    stable,
    unknown_level,
    with_gaps,
)

pytestmark = pytest.mark.quick_compilation


def expected_moments(model, ys, inputs):
    """For each part, the sum over its steps of E[z·zᵀ], for z = (output, state, input, 1)."""
    found = {"prior": [], "transition": [], "observation": []}
    for y, u in zip(ys, inputs, strict=True):
        mean, cov, states, sensors = oracle.joint(model, u)
        rows = np.eye(len(mean) + 1)
        seen = np.vstack([rows[sensor, :-1] for sensor in sensors])[~np.isnan(y.ravel())]
        gain = cov @ seen.T @ np.linalg.inv(seen @ cov @ seen.T)
        mean = np.r_[mean + gain @ (y[~np.isnan(y)] - seen @ mean), 1]
        moments = np.pad(cov - gain @ seen @ cov, (0, 1)) + np.outer(mean, mean)

        def add(part, *blocks, moments=moments, one=rows[-1]):
            z = np.vstack([*blocks, one])
            found[part].append(z @ moments @ z.T)

        add("prior", rows[states[0]])
        observed = np.flatnonzero(~np.isnan(y).all(1))
        for t in range(1, observed[-1] + 1):
            add("transition", rows[states[t]], rows[states[t - 1]], np.outer(u[t], rows[-1]))
        for t in observed:
            add("observation", rows[sensors[t]], rows[states[t]], np.outer(u[t], rows[-1]))
    return {part: np.mean(terms, 0) for part, terms in found.items()}


def test_one_step_is_the_regression_on_the_dense_posterior():
    """With gaps in single components, unequal lengths, inputs, and a diagonal R."""
    random = np.random.default_rng(0)
    ys, inputs = with_gaps(random, (3, 7, 2)), random.normal(size=(3, 7, 1))
    ys[0, 5:] = ys[1, 2] = NAN

    def linear(cov):
        offset, control = jf.Free(random.normal(size=2)), jf.Free(random.normal(size=(2, 1)))
        return jf.Linear(jf.Free(stable(random, 2)), cov, offset, control)

    prior = jf.Gaussian(jf.Free([1, -1]), jf.Covariance(covariance(random, 2)))
    parts = linear(jf.Covariance(covariance(random, 2))), linear(jf.Positive([0.5, 2]))
    model = jf.StateSpaceModel(prior, *parts)
    fit = jf.fit_em(model, ys, inputs, max_steps=1)
    for name, moments in expected_moments(without_marks(model), ys, inputs).items():
        part = getattr(fit.model, name)
        slopes = moments[:2, 2:] @ np.linalg.inv(moments[2:, 2:])
        cov = moments[:2, :2] - slopes @ moments[2:, :2]
        ours = [part.mean] if name == "prior" else [part.matrix, part.control, part.offset]
        close(np.column_stack(ours), slopes, 1e-8, name)
        close(part.cov, cov if part.cov.ndim == 2 else np.diagonal(cov), 1e-8, name)


def test_plain_steps_climb_to_the_maximum_with_fixed_entries_and_singular_noise():
    def model(matrix, shock, noise):
        transition = jf.Linear(matrix, shock, driving=[[1, 0], [0.5, 1], [0, 0]])
        return jf.StateSpaceModel(
            jf.Gaussian([0, 0, 0], 1), transition, jf.Linear(np.eye(2, 3), noise)
        )

    matrix = np.array([[0.9, 0, -0.3], [0.4, 0.7, 0], [1, 0, 0]])
    _, ys = jf.simulate(model(matrix, 1, 0.5), jax.random.key(0), 300)
    fixed = np.array([[0, 1, 0], [0, 0, 1], [1, 1, 1]], bool)
    start = jf.Free(np.where(fixed, matrix, 0.1), fixed=fixed)
    fit = jf.fit_em(model(start, jf.Positive(5), jf.Covariance(np.eye(2))), ys, tol=0)
    assert fit.steps > 200 and np.diff(fit.history).min() > -1e-9  # L-BFGS would take far fewer
    assert (fit.model.transition.matrix == matrix)[fixed].all()
    slopes = jax.grad(jf.log_likelihood)(fit.model, ys)
    learned = slopes.transition.matrix[~fixed], slopes.transition.cov, slopes.observation.cov
    assert max(abs(slope).max() for slope in learned) < 1e-3


def test_the_nile_from_poor_starts(float32):
    for start in (0.1, 1), (1e7, 1e8), (0.1, 1e8), (1e7, 1):
        fit = jf.fit_em(unknown_level(*start), nile())
        assert fit.converged and np.diff(fit.history).min() > -1e-3
        close([fit.model.transition.cov, fit.model.observation.cov], [1469.176, 15098.52], 1e-3)
        close(fit.standard_errors.transition.cov, 1280.4, 1e-2)


def test_a_prior_learned_from_series_that_start_alike(float32):
    ys = 5 + noisy_walks(10, 50, level=0.01, observation=0.04)
    prior = jf.Gaussian(jf.Free(0), jf.Positive(1))
    fit = jf.fit_em(eqx.tree_at(lambda x: x.prior, unknown_level(), prior), ys)
    assert fit.converged and 0 < fit.model.prior.cov < 0.05
    close(fit.model.prior.mean, 5, 0.03)


def test_data_with_no_noise_end_at_a_reported_floor(float32):
    def linear(matrix):
        size = len(matrix)
        return jf.Linear(jf.Free(matrix), jf.Covariance(np.eye(size)), jf.Free(np.zeros(size)))

    wave = np.sin(0.3 * np.arange(100))
    prior = jf.Gaussian(jf.Free([0, 0]), jf.Covariance(np.eye(2)))
    sensors = np.random.default_rng(0).normal(size=(3, 2))
    model = jf.StateSpaceModel(prior, linear(0.9 * np.eye(2)), linear(sensors))
    with pytest.warns(jf.PrecisionWarning):
        fit = jf.fit_em(model, np.c_[wave, wave, np.full(100, 5)], max_steps=300, tol=0)
    assert fit.stop == jf.Stop.BLOCKED and np.diff(fit.history).min() > -1e-2
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(fit.model))


@pytest.mark.parametrize(
    ("transition", "message"),
    [
        (lambda: jf.Linear(jf.Stable(np.eye(2) / 2), 1), "transition.matrix: it is marked Stable"),
        (lambda: jf.Linear(np.eye(2), jf.Bounded(1, 0, 2)), "transition.cov: it is marked Bounded"),
        (lambda: jf.Linear(np.eye(2), 1, driving=jf.Free(np.eye(2))), "a driving matrix"),
        (lambda: jf.Linear(np.eye(2), jf.PerStep(jf.Positive([1, 2]))), "it is PerStep"),
        (lambda: jf.Linear(jf.Free(np.eye(2)), jf.PerStep([1, 2])), "noise of the transition"),
        (
            lambda: jf.Linear(np.eye(2), jf.Covariance(np.eye(2), fixed=np.eye(2, dtype=bool))),
            "not whole blocks",
        ),
        (lambda: jf.Nonlinear(abs, jf.Positive(1)), "needs a Linear transition"),
    ],
)
def test_marks_without_an_m_step_are_refused(transition, message):
    model = jf.StateSpaceModel(jf.Gaussian([0, 0], 1), transition(), jf.Linear([[1, 0]], 1))
    with pytest.raises(ValueError, match=message):
        jf.fit_em(model, [1, 2])


def test_a_stationary_prior_has_no_m_step_for_the_transition():
    with pytest.raises(ValueError, match="Stationary prior depends on the transition"):
        jf.fit_em(eqx.tree_at(lambda x: x.prior, unknown_level(), jf.Stationary()), [1, 2])
