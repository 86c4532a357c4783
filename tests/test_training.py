"""What a loss needs of a filter: clean gradients, per-series arrays, and any inputs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfilter as jf
from tests.helpers import close, walk

pytestmark = pytest.mark.quick_compilation
Model, NAN = jf.StateSpaceModel, float("nan")
RANDOM = np.random.default_rng(0)
YS, VARIANCES = RANDOM.normal(size=(3, 6, 1)).cumsum(1), RANDOM.uniform(0.5, 2, (3, 6))


def scalar_filter(ys, move, noise, variances):
    """An extended filter from N(0, 1). `move(t, x)` gives the next mean and the slope."""
    mean, variance, total, means = 0.0, 1.0, 0.0, []
    for t, (y, r) in enumerate(zip(np.ravel(ys), variances, strict=True)):
        if t:
            (mean, slope), q = move(t, mean), noise(t, mean, variance)
            variance = slope**2 * variance + q
        total -= (np.log(2 * np.pi * (variance + r)) + (y - mean) ** 2 / (variance + r)) / 2
        mean, variance = (
            mean + variance / (variance + r) * (y - mean),
            variance * r / (variance + r),
        )
        means.append(mean)
    return np.array(means), total


def driven(ys, pushes):
    return scalar_filter(ys, lambda t, x: (x + pushes[t], 1), lambda *_: 1, np.ones(6))[1]


def with_motion(motion):
    return Model(jf.Gaussian(0.0, 1.0), motion, jf.Linear(1, 1))


def test_a_missing_component_needs_no_derivative():
    def likelihood(mean, beacon):
        see = jf.Nonlinear(lambda x: jnp.array([x[0], jnp.linalg.norm(x - beacon)]), 1)
        model = Model(jf.Gaussian(mean, 1), jf.Linear(np.eye(2), 1), see)
        return jf.log_likelihood(model, [[1, NAN], [NAN, NAN]])

    close(np.ravel(jax.grad(likelihood, (0, 1))(*np.zeros((2, 2)))), [0.5, 0, 0, 0])


def test_a_bad_series_adds_nothing_to_a_shared_gradient():
    def losses(q, r):
        out = jf.filter(walk(q, r), [1, 2, 3])
        return jnp.array([out.log_likelihood, out.mean[-1, 0]])

    @jax.jit
    @jax.grad
    def slope(q, rs):
        return jnp.nansum(jax.vmap(losses, (None, 0))(q, rs))

    def by_hand(q):
        found = [
            scalar_filter([1, 2, 3], lambda t, x: (x, 1), lambda *_: q, [r] * 3) for r in (1, 2)
        ]
        return sum(means[-1] + total for means, total in found)

    for bad in np.inf, NAN, -1:
        close(
            slope(1.0, np.array([1, bad, 2])), (by_hand(1 + 1e-6) - by_hand(1 - 1e-6)) / 2e-6, 1e-7
        )


@pytest.mark.parametrize(
    ("motion", "at", "expected"),
    [
        (lambda a: jf.Linear(a, 1.0), 1.1, 1.144366),
        (lambda a: jf.Nonlinear(lambda x: x + a * x * x, 1.0), 0.1, 0.911837),
    ],
)
def test_padding_that_overflows_leaves_the_gradient_alone(motion, at, expected, float32):
    def last_mean(a, ys):
        return jf.filter(with_motion(motion(a)), ys).mean[2, 0]

    ys = np.array([1, 2, 3] + [NAN] * 500)
    slopes = jax.grad(lambda a, ys: jf.log_likelihood(with_motion(motion(a)), ys), (0, 1))(at, ys)
    close(slopes[0], expected, 1e-5)
    close(slopes[1][3:], np.zeros(500))
    slope = jax.jit(jax.grad(last_mean))
    close(slope(at, ys), slope(at, ys[:3]), 1e-5)


def test_a_lost_particle_leaves_the_gradient_finite():
    def likelihood(a):
        model = with_motion(jf.Nonlinear(lambda x: a * jnp.sqrt(x), 0.1))
        return jf.particle_filter(
            model, [1, 1, 1], jax.random.key(0), resample_below=0
        ).log_likelihood

    value = jax.jit(likelihood)
    close(jax.jit(jax.grad(likelihood))(1.0), (value(1 + 1e-8) - value(1 - 1e-8)) / 2e-8, 1e-5)


@pytest.mark.parametrize("sensor", [jf.Linear(1, 1), jf.Nonlinear(jnp.sin, 1)])
def test_gaps_are_no_error_while_jax_looks_for_nan(sensor):
    model, ys = Model(jf.Gaussian(0, 1), jf.Linear(0.9, 1), sensor), np.array([1, NAN, 2])

    def outputs():
        return jf.smooth(model, ys).std, jax.grad(jf.log_likelihood)(model, ys).transition.cov

    with jax.debug_nans(True):
        found = outputs()
    jax.tree.map(close, found, outputs())


def with_variances(variances, q=1.0):
    sensor = jf.Linear(1, jf.PerStep(variances, batch_axes=variances.ndim - 1))
    return Model(jf.Gaussian(0, 1), jf.Linear(1, q), sensor)


def test_each_series_has_its_own_rows():
    def by_hand(variances):
        pairs = zip(YS, variances, strict=True)
        return [scalar_filter(y, lambda t, x: (x, 1), lambda *_: 1, r) for y, r in pairs]

    means, totals = map(np.array, zip(*by_hand(VARIANCES), strict=True))
    belief, _ = jf.filter_chunk(with_variances(VARIANCES[:, :3]), None, YS[:, :3])
    close(
        jf.filter_chunk(with_variances(VARIANCES[:, 3:]), belief, YS[:, 3:])[1].mean[..., 0],
        means[:, 3:],
    )
    value, slopes = jax.value_and_grad(lambda r: jf.log_likelihood(with_variances(r), YS).sum())(
        VARIANCES
    )
    close(value, totals.sum())
    moved = sum(total for _, total in by_hand(VARIANCES * (1 + 1e-7)))
    close((slopes * VARIANCES).sum(), (moved - totals.sum()) / 1e-7, 1e-5)
    with pytest.raises(ValueError, match=r"batch_axes=1 has shape \(3, 6\), but .* \(2,\)"):
        jf.filter(with_variances(VARIANCES), YS[:2])
    with pytest.raises(ValueError, match="one series, but a PerStep has batch_axes"):
        jf.update(with_variances(VARIANCES), jf.Gaussian(0, 1), 1.0, step=0)


def test_separate_fits_take_their_own_rows_and_inputs():
    pushes = RANDOM.normal(size=(3, 6))
    motion = jf.Nonlinear(lambda x, u: x + u["push"], jf.Positive(1.0))
    model = Model(jf.Gaussian(0, 1), motion, with_variances(VARIANCES).observation)
    fits = jf.fit_each(model, YS[..., 0], {"push": pushes})
    for y, r, push, q, found in zip(
        YS, VARIANCES, pushes, fits.model.transition.cov, fits.log_likelihood, strict=True
    ):
        close(found, scalar_filter(y, lambda t, x: (x + push[t], 1), lambda *_: float(q), r)[1])  # noqa: B023


class Signals(NamedTuple):
    mode: np.ndarray
    image: np.ndarray


def test_inputs_may_be_integers_or_a_pytree():
    table, modes, images = (
        jnp.array([0.5, -1, 2]),
        np.arange(6) % 3,
        RANDOM.normal(size=(3, 6, 2, 2)),
    )
    pushes = np.asarray(table)[modes]
    looked_up = with_motion(jf.Nonlinear(lambda x, u: x + table[u[0]], 1))
    close(jf.log_likelihood(looked_up, YS[0], modes.tolist()), driven(YS[0], pushes))

    model = with_motion(jf.Nonlinear(lambda x, u: x + table[u[0]] * u[1].sum(), 1))
    expected = [driven(y, pushes * x.sum((1, 2))) for y, x in zip(YS, images, strict=True)]
    for inputs in Signals(modes, images), (modes, images):
        close(jf.log_likelihood(model, YS, inputs), expected)
    step = jf.predict(model, model.prior, Signals(2, images[0, 0]))
    close(step.mean, [2 * images[0, 0].sum()])
    with pytest.raises(ValueError, match=r"inputs.mode has shape \(5,\)"):
        jf.filter(model, YS, Signals(modes[:5], images))


def test_integer_inputs_neither_round_nor_overflow(float32):
    seconds = 1_700_000_001 + np.arange(6)
    parity = with_motion(jf.Nonlinear(lambda x, u: x + (u % 2).astype(float), 1))
    close(jf.log_likelihood(parity, YS[0], seconds), driven(YS[0], seconds % 2), 1e-5)
    square = with_motion(jf.Nonlinear(lambda x, u: x + 1e-18 * u**2, 1))
    close(jf.log_likelihood(square, YS[0], seconds), driven(YS[0], 1e-18 * seconds**2), 1e-5)


def restless(scale):
    return with_motion(jf.Nonlinear(lambda x: x / 2, jf.OfState(lambda x: 1 + scale * x**2)))


@pytest.mark.parametrize("method", [jf.Extended(), jf.Unscented()])
def test_noise_that_depends_on_the_state(method):
    def by_hand(scale):
        def noise(t, mean, variance):
            return 1 + scale * (mean**2 + variance * method.uses_covariance)

        return scalar_filter(YS[0], lambda t, x: (x / 2, 1 / 2), noise, np.ones(6))[1]

    likelihood = jax.value_and_grad(lambda x: jf.log_likelihood(restless(x), YS[0], method=method))
    value, slope = likelihood(0.7)
    close(value, by_hand(0.7))
    close(slope, (by_hand(0.700001) - by_hand(0.699999)) / 2e-6, 1e-7)


def test_particles_take_the_noise_at_their_own_states():
    def spread(x):
        return 1 + 0.7 * x**2

    def density(x, variance):
        return np.exp(-(x**2) / (2 * variance)) / np.sqrt(2 * np.pi * variance)

    grid = np.linspace(-15, 15, 601)
    first = density(grid, 1) * density(2 - grid, spread(grid))
    second = first @ density(grid - grid[:, None] / 2, spread(grid)[:, None])
    expected = np.log((second * density(3 - grid, spread(grid))).sum() * 0.05**2)
    model = Model(
        jf.Gaussian(0, 1), restless(0.7).transition, jf.Nonlinear(lambda x: x, jf.OfState(spread))
    )
    found = jf.particle_filter(model, [2, 3], jax.random.key(0), particles=100_000)
    np.testing.assert_allclose(found.log_likelihood, expected, atol=0.02)


def test_a_state_with_no_covariance_diverges_and_other_parts_refuse():
    whole = jf.OfState(lambda x: jnp.eye(2) - jnp.outer(x, x))
    model = Model(jf.Gaussian([0, 0], 1), jf.Nonlinear(lambda x: x, whole), jf.Linear([[1, 1]], 1))
    with pytest.warns(jf.DivergenceWarning, match="OfState"):
        found = jf.log_likelihood(model, np.array([[[0.0], [1]], [[9], [1]]]))
    close(found[0], -(np.log(4 * np.pi**2 * 3 * 11 / 3) + 3 / 11) / 2)
    assert np.isnan(found[1])
    with pytest.raises(ValueError, match="OfState"):
        jf.Linear(1, whole)
    with pytest.raises(ValueError, match="only Nonlinear"):
        jf.filter(with_motion(jf.Continuous(-1, whole, dt=1)), [1, 2])


def test_one_series_nan_does_not_cost_another_its_gradient_without_kernels():
    def likelihoods(weights, means):
        see = jf.Nonlinear(lambda x: jnp.array([x[0], weights @ jnp.log(x)]), 1)

        def one(mean, y):
            model = Model(jf.Gaussian(mean, 1), jf.Linear(np.eye(2), 1), see)
            return jf.update(model, model.prior, y)[1].log_likelihood

        return jax.vmap(one)(means, np.array([[1, 2], [1, NAN]])[: len(means)]).sum()

    slope, means = jax.jit(jax.grad(likelihoods)), np.array([[1.0, 2], [-1, 2]])
    with jf.kernel.disabled():
        close(slope(np.ones(2), means), slope(np.ones(2), means[:1]))
