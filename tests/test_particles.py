"""The particle filter converges to answers that are known exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxfilter as jf
from tests import families, oracle
from tests.helpers import NAN, close, inner_product, walk

KEY = jax.random.key(0)


def test_converges_to_the_kalman_filter():
    model, ys, _ = families.dense(np.random.default_rng(0))
    batch = np.stack([ys, -ys])
    batch[1, 3] = NAN
    out = jf.particle_filter(model, batch, KEY, particles=200_000)
    for i, series in enumerate(batch):
        expected = oracle.answers(model, series)
        close(out.mean[i], expected["mean"], 0.02)
        close(out.cov[i], expected["cov"], 0.02)
        close(out.log_likelihood[i] - expected["log_likelihood"], 0, 0.04)
        close(out.weights[i] @ out.particles[i], out.mean[i, -1])
        close(out.effective_sample_size[i, -1], 1 / (out.weights[i] ** 2).sum())
    assert out.effective_sample_size.min() < 100_000  # so it has resampled


def test_the_likelihood_is_unbiased_and_its_gradient_consistent():
    model, ys = walk(), np.array([[1.0], [NAN], [3.0], [1.0]])
    expected = oracle.answers(model, ys)["log_likelihood"]
    few = jf.particle_filter(model, np.tile(ys, (100_000, 1, 1)), KEY, particles=5)
    close(np.exp(few.log_likelihood - expected).mean(), 1, 0.01)
    assert few.log_likelihood.mean() < expected - 0.3

    def likelihood(model):
        out = jf.particle_filter(model, ys, KEY, particles=300_000, resample_below=1)
        return out.log_likelihood

    gradient = jax.grad(likelihood)(model)
    leaves, tree = jax.tree.flatten(model)
    for changed in range(len(leaves)):
        direction = tree.unflatten(
            np.full(x.shape, float(i == changed)) for i, x in enumerate(leaves)
        )
        slope = oracle.derivatives((model, ys), (direction, np.zeros_like(ys)))["log_likelihood"]
        close(inner_product(gradient, direction), slope, 0.03)


def test_counts_with_their_own_density_equal_a_grid():
    def density(y, x, exposure):
        return jax.scipy.stats.poisson.logpmf(y[0], exposure[0] * jnp.exp(x[0]))

    motion = jf.Nonlinear(lambda x, w: jnp.sin(x) + w, 0.3, additive=False)
    model = jf.StateSpaceModel(jf.Gaussian(0, 1), motion, jf.Density(density))
    counts, exposures = [2, 0, NAN, 7], [1, 2, 1, 3]
    out = jf.particle_filter(model, counts, KEY, exposures, particles=200_000)

    grid, total = np.linspace(-6, 6, 601), 0
    belief = stats.norm.pdf(grid) * 0.02
    for t, (count, exposure) in enumerate(zip(counts, exposures, strict=True)):
        belief *= 1 if np.isnan(count) else stats.poisson.pmf(count, exposure * np.exp(grid))
        total, belief = total + np.log(belief.sum()), belief / belief.sum()
        close(out.mean[t, 0], belief @ grid, 0.01)
        belief = 0.02 * stats.norm.pdf(grid[:, None], np.sin(grid), 0.3**0.5) @ belief
    close(out.log_likelihood - total, 0, 0.03)


def test_a_drifting_heading_through_the_cut_and_a_collapse():
    def model(noise):
        turning = jf.Continuous(jnp.ones_like, 0.01, angles=[0])
        return jf.StateSpaceModel(jf.Gaussian(3, 0.01), turning, jf.Nonlinear(jnp.copy, noise, [0]))

    with jax.enable_x64(False):
        ys, times = [NAN, -3.1], [0, 0.1]
        out = jf.particle_filter(model(0.011), ys, KEY, times=times, particles=50_000)
        close(abs(out.mean[1, 0]), np.pi, 1e-3)
        close(out.cov[1, 0, 0] / 0.0055, 1, 0.02)
        with pytest.warns(jf.DivergenceWarning, match="No particle"):
            out = jf.particle_filter(model(0), ys, KEY, times=times, particles=50_000)
    assert out.status == jf.Status.COLLAPSED and np.isnan(out.log_likelihood)
    assert np.isfinite(out.mean[0]).all() and np.isnan(out.mean[1]).all()
