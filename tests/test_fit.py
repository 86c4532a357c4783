"""Fits reach maxima that are known in closed form, and say so only when they do."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from matplotlib.figure import Figure
from scipy.optimize import minimize_scalar

import jaxfilter as jf
from jaxfilter.learning import loop
from tests.helpers import NAN, close, local_level, nile, noisy_walks, unknown_level, walk

pytestmark = pytest.mark.quick_compilation


def independent_draws(mean, cov):
    """Independent normal observations: the maximum is at their sample moments."""
    observation = jf.Linear(np.zeros((3, 1)), cov, offset=mean)
    return jf.StateSpaceModel(jf.Gaussian(0.1, 0.3), jf.Linear(0.7, 0.3), observation)


def test_sample_moments_and_their_errors_in_mixed_units(float32):
    random, units = np.random.default_rng(0), np.array([100, 1, 0.01])
    ys, squares = (
        random.normal(size=(200, 3)) @ random.normal(size=(3, 3)) + 1,
        np.outer(units, units),
    )
    model = independent_draws(jf.Free(np.zeros(3)), jf.Covariance(np.eye(3)))
    fit = jf.fit(model, (ys * units).reshape(4, 50, 3))
    assert fit.converged
    cov, errors = np.cov(ys.T, bias=True), fit.standard_errors.observation
    close(fit.model.observation.offset / units, ys.mean(0), 1e-2)
    close(fit.model.observation.cov / squares, cov, 1e-2)
    variances = np.diagonal(cov)
    close(errors.offset / units / np.sqrt(variances / 200), np.ones(3), 1e-2)
    wishart = np.sqrt((np.outer(variances, variances) + cov**2) / 200)
    close(errors.cov / squares / wishart, np.ones((3, 3)), 1e-2)
    close(np.array([fit.aic, fit.bic]) + 2 * fit.log_likelihood, [18, 9 * np.log(200)], 1e-4)
    assert eqx.tree_equal((model.prior, model.transition), (fit.model.prior, fit.model.transition))


def test_limited_parameters_with_a_log_prior():
    """This prior counts as ten more observations that lie at the mean."""
    ys = np.random.default_rng(0).normal(size=(40, 3)) * [1, 2, 3] + 0.4

    def build(params):
        return independent_draws(params["mean"] * jnp.ones(3), params["total"] * params["shares"])

    def log_prior(params):
        return -5 * jnp.log(params["total"] * params["shares"]).sum()

    shares, total = jf.Simplex([0.3, 0.3, 0.4]), jf.Bounded(3, 1, np.inf)
    params = {"mean": jf.Probability(0.9), "shares": shares, "total": total, "note": "kept"}
    fit = jf.fit(params, ys, build=build, log_prior=log_prior)
    assert fit.converged and fit.params["note"] == "kept" and fit.parameter_count == 4
    variances = np.square(ys - fit.params["mean"]).sum(0) / 50
    close(fit.model.observation.cov, variances, 1e-4)
    close(fit.params["mean"], np.average(ys.mean(0), weights=1 / variances), 1e-4)
    close(fit.history[-1], fit.log_likelihood + log_prior(fit.params))


def test_tied_parameters_under_vmap():
    """With all variances in proportion, the best scale is the mean squared innovation."""
    ys = np.random.default_rng(0).normal(size=(2, 30, 1))
    unit = jf.filter(walk(), ys)
    expected = (unit.innovation[..., 0] ** 2 / unit.innovation_cov[..., 0, 0]).mean(1)

    def build(params):
        return walk(*[params["scale"]] * 3)

    fits = jax.vmap(lambda y: jf.fit({"scale": jf.Positive(50.0)}, y, build=build))(ys)
    assert fits.converged.all()
    close(fits.params["scale"], expected, 1e-5)


def test_the_results_of_a_local_level():
    fit = jf.fit(unknown_level(), nile())
    estimates = np.array([fit.model.transition.cov, fit.model.observation.cov])

    def height(shift):
        return float(jf.log_likelihood(local_level(*estimates + shift), nile()))

    steps = np.diag(estimates / 1000)
    bends = [
        [height(a + b) + height(-a - b) - height(a - b) - height(b - a) for a in steps]
        for b in steps
    ]
    errors = np.sqrt(np.diagonal(steps @ np.linalg.inv(np.array(bends) / -4) @ steps))
    close([fit.standard_errors.transition.cov, fit.standard_errors.observation.cov], errors, 1e-4)
    ends = [end.transition.cov for end in fit.interval(0.9)]
    close(
        ends, estimates[0] * np.exp(np.array([-1, 1]) * 1.644854 * errors[0] / estimates[0]), 1e-4
    )
    assert fit.standard_errors.transition.matrix == 0

    assert len(fit.history) == fit.steps + 1 and np.diff(fit.history).min() > -1e-9
    close(np.array(fit.history)[[0, -1]], [height(1 - estimates), fit.log_likelihood])
    assert repr(fit).startswith("Fit(CONVERGED after") and "transition.cov, obs" in repr(fit)
    label, *row = fit.summary(0.9).splitlines()[-2].split()
    assert label == "transition.cov"
    close(np.array(row, float), [estimates[0], errors[0], *ends], 1e-4)

    # A maximum at zero variance.
    ys = np.tile([1.0, -1.0], 50)
    fit = jf.fit(unknown_level(), ys)
    assert fit.converged and fit.model.transition.cov < 1e-8
    close(fit.model.observation.cov, ys.var(ddof=1), 1e-4)
    close(fit.standard_errors.observation.cov, ys.var(ddof=1) * np.sqrt(2 / 99), 1e-3)
    assert fit.caveats.transition.cov == jf.Caveat.BOUNDARY and "on a boundary" in fit.summary()
    assert np.isnan(fit.standard_errors.transition.cov)

    # One difference tells only q + 2r.
    fit = jf.fit(unknown_level(), np.r_[0, 3, [NAN] * 98])
    close(fit.model.transition.cov + 2 * fit.model.observation.cov, 9, 1e-4)
    assert fit.caveats.transition.cov == fit.caveats.observation.cov == jf.Caveat.SINGULAR

    for ys, message in [
        (np.r_[nile()[1:], np.inf], "infinite value"),
        (nile() * NAN, "only missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            jf.fit(unknown_level(), ys)

    # New data and a new start reuse the compiled code.
    with jax.no_tracing():
        assert jf.fit(unknown_level(5.0, 7.0), nile()[::-1], tol=1e-6).converged


def test_another_optimiser_with_a_progress_bar(monkeypatch, capsys):
    monkeypatch.setattr(loop, "_SECONDS_BEFORE_PROGRESS", 0)
    adam = optax.adam(0.1)
    for progress in True, False:
        fit = jf.fit(
            unknown_level(1e3, 1e3), nile(), optimizer=adam, max_steps=3000, progress=progress
        )
        assert ("/3000" in capsys.readouterr().err) == progress
    assert fit.converged
    close(fit.log_likelihood, -632.545625, 1e-8)


def test_an_optimiser_that_asks_for_the_objective():
    sophia = optax.contrib.sophia(optax.cosine_decay_schedule(0.1, 300), weight_decay=0)
    fit = jf.fit(unknown_level(1e3, 1e3), nile(), optimizer=sophia, max_steps=300)
    close(fit.log_likelihood, -632.545625, 1e-6)


def test_running_out_of_steps_is_not_convergence():
    fit = jf.fit(unknown_level(), nile(), max_steps=2)
    assert fit.stop == jf.Stop.MAX_STEPS and fit.steps == 2
    assert fit.log_likelihood > fit.history[0]
    assert fit.caveats.transition.cov == jf.Caveat.NOT_CONVERGED
    assert fit.summary().splitlines()[0].split() == ["converged", "False"]


def test_minibatches_reach_the_maximum_of_all_the_series(float32):
    ys = np.random.default_rng(0).normal(size=(30, 4, 3)) + np.linspace(0, 4, 30)[:, None, None]
    adam = optax.adam(optax.cosine_decay_schedule(0.1, 1000))
    fit = jf.fit(independent_draws(jf.Free(np.zeros(3)), 1), ys, optimizer=adam, batch_size=4)
    close(fit.model.observation.offset, ys.mean((0, 1)), 1e-2)
    squares = np.square(ys - np.asarray(fit.model.observation.offset))
    close(fit.log_likelihood, -(squares + np.log(2 * np.pi)).sum() / 2, 1e-5)


def test_several_starts_find_the_highest_peak():
    def build(frequency):
        wave = jf.PerStep(jnp.cos(frequency * np.arange(30.0))[:, None])
        return jf.StateSpaceModel(
            jf.Gaussian(0, 0), jf.Linear(1, 0), jf.Linear(0, 0.1, offset=wave)
        )

    def search(starts):
        ys = np.cos(2 * np.arange(30))
        return jf.fit(jf.Bounded(0.3, 0, np.pi), ys, build=build, starts=starts).params

    near, far = jf.Bounded(1.98, 0, np.pi), jf.Bounded(0.3, 0, np.pi)
    assert abs(search([far] * 39) - 2) > 1
    close([search([far] * 38 + [near]), search(40)], [2, 2], 1e-5)


def test_constant_data_have_no_maximum(float32):
    assert jax.jit(jf.fit)(unknown_level(), np.ones(100)).stop == jf.Stop.BLOCKED


def test_a_learned_prior_far_from_its_start(float32):
    prior = jf.Gaussian(jf.Free([0, 0]), 1)
    model = jf.StateSpaceModel(prior, jf.Linear([[1, 1], [0, 1]], 0.1), jf.Linear([[1, 0]], 1))
    fit = jf.fit(model, 500 + 2 * np.arange(10))
    assert fit.converged
    close(fit.model.prior.mean, [500, 2], 1e-3)


def test_a_stationary_fit_to_a_trend_from_either_side(float32):
    ys = np.arange(1, 51)

    def loss(phi):
        variance = ((1 - phi**2) + np.square(ys[1:] - phi * ys[:-1]).sum()) / 50
        return 25 * np.log(2 * np.pi * np.e * variance) - np.log(1 - phi**2) / 2

    best = minimize_scalar(loss, bounds=(0, 1), options={"xatol": 1e-9})
    for start in -0.5, 0.9999997:
        transition = jf.Linear(jf.Stable(start), jf.Positive(1))
        fit = jf.fit(jf.StateSpaceModel(jf.Stationary(), transition, jf.Linear(1, 0)), ys)
        assert fit.converged
        close([fit.model.transition.matrix, fit.log_likelihood], [best.x, -best.fun], 1e-5)


def test_a_large_module_through_the_unscented_filter(float32):
    ys = noisy_walks(1, 200)[0] + 3 * np.arange(200)[:, None]

    class Residual(eqx.Module):
        weights: jax.Array

        def __call__(self, x):
            return x + self.weights.mean()

    transition = jf.Nonlinear(jf.Free(Residual(jnp.ones(300))), jf.Positive(1e4))
    model = jf.StateSpaceModel(jf.Gaussian([0], 1), transition, jf.Linear(1, 0))
    fit = jf.fit(model, ys, method=jf.Unscented())
    assert fit.converged and fit.parameter_count == 301
    close(fit.model.transition.function.weights.mean(), np.diff(ys, axis=0).mean(), 1e-3)
    close(fit.model.transition.cov, np.diff(ys, axis=0).var(), 1e-3)
    assert fit.caveats.transition.cov == jf.Caveat.TOO_MANY_PARAMETERS
    assert "weights (300 numbers)" in fit.summary()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": walk}, ValueError, "Nothing is marked"),
        ({"model": lambda: {"q": jf.Positive(1)}}, TypeError, "needs build="),
        ({"ys": []}, ValueError, "no rows"),
        ({"optimizer": optax.adam}, TypeError, "must be from optax"),
        ({"optimizer": optax.lookahead(optax.adam(1), 2, 0.5)}, TypeError, "lookahead"),
        ({"batch_size": 2}, ValueError, "needs an optimizer"),
        ({"batch_size": 2, "optimizer": optax.adam(1)}, ValueError, "that many series"),
        ({"starts": 0}, ValueError, "starts must be a positive integer"),
        ({"starts": [{}]}, ValueError, "must have marks at"),
        ({"tol": -1}, ValueError, "tol must be"),
        ({"max_steps": 1.5}, ValueError, "max_steps must be"),
        ({"log_prior": lambda _: jnp.ones(2)}, ValueError, "log_prior has shape"),
    ],
)
def test_misuse(options, error, message):
    options = {"model": unknown_level, "ys": [1, 2, 4]} | options
    with pytest.raises(error, match=message):
        jf.fit(options.pop("model")(), **options)


def test_a_fit_refuses_to_be_differentiated():
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.jit(jax.jacfwd(lambda ys: jf.fit(unknown_level(), ys).log_likelihood))(nile())


def test_plots_of_a_fit_and_its_states():
    fit = jf.fit(unknown_level(), nile())
    level = jf.smooth(fit.model, nile())
    left, right = Figure().subplots(1, 2)
    close(jf.plot.history(fit, axes=left).lines[0].get_ydata(), fit.history)
    dots, line = jf.plot.states(level, nile(), axes=right).lines
    close([dots.get_ydata(), line.get_ydata()], [nile(), level.mean[:, 0]])
