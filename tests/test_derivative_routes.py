"""Derivatives on the routes for shared models, long series, and large or diffuse states."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfilter as jf
from tests import families, oracle
from tests.helpers import (
    NAN,
    all_fields,
    close,
    dense_model,
    inner_product,
    random_direction,
    walk,
    with_gaps,
)

pytestmark = pytest.mark.quick_compilation


def difference(function, point, direction, step=1e-6):
    ahead, behind = (
        function(jax.tree.map(lambda x, d, h=h: x + h * d, point, direction)) for h in (step, -step)
    )
    return (ahead - behind) / (2 * step)


def test_a_batch_that_shares_its_model():
    """In one call the gaps are equal, in the next they differ, and in the last a series is bad."""
    random = np.random.default_rng(0)
    model, ys, _ = families.singular_noise(random)
    direction, scales = random_direction(random, model), random.normal(size=(127, 1, 1))

    def total(mean, cov):
        return mean.sum((-2, -1)) + cov.sum((-3, -2, -1))

    def loss(model, batch):
        out = jf.smooth(model, batch)
        return jnp.nansum(total(out.mean, out.cov))

    def of_one(ys):
        found = oracle.derivatives((model, ys), (direction, np.zeros_like(ys)))
        return total(found["smoothed_mean"], found["smoothed_cov"])

    # The loss is affine in the data, so the mean series stands for the rest.
    slope, rest = jax.jit(jax.grad(loss)), 126 * of_one(ys * scales[1:].mean())
    other = np.where(np.arange(len(ys))[:, None] == 2, NAN, ys)
    for first, own in (ys, of_one(ys)), (other, of_one(other)), (ys * np.inf, 0):
        batch = np.concatenate([first[None], ys * scales[1:]])
        close(inner_product(slope(model, batch), direction), rest + own, 1e-6)


def test_a_long_series_is_recorded_a_segment_at_a_time():
    random = np.random.default_rng(0)
    model, ys = dense_model(random), with_gaps(random, (400_001, 2))
    direction, weights = random_direction(random, model), random.normal(size=(len(ys), 3))

    def loss(model, ys, weights):
        return (jf.smooth(model, ys).mean * weights).sum()

    compiled = jax.jit(jax.value_and_grad(loss)).lower(model, ys, weights).compile()
    expected = difference(lambda x: compiled(x, ys, weights)[0], model, direction)
    close(inner_product(compiled(model, ys, weights)[1], direction), expected, 1e-6)
    assert compiled.memory_analysis().temp_size_in_bytes < 30 * weights.nbytes


def test_a_single_step():
    """The mean is y·p/(p + 1)."""
    close(jax.grad(lambda p: jf.smooth(walk(p=p), [2.0]).mean.sum())(1.0), 0.5)


def test_more_states_than_a_kernel_takes():
    random = np.random.default_rng(0)
    model, ys = dense_model(random, states=33), with_gaps(random, (5, 2))
    loss = jax.jit(jax.value_and_grad(lambda x: (jf.filter(x, ys).mean ** 2).sum()))
    direction = random_direction(random, model)
    expected = difference(lambda x: loss(x)[0], model, direction)
    close(inner_product(loss(model)[1], direction), expected, 1e-6)


def test_variances_under_a_diffuse_prior():
    """Undetermined states count too, and in the second series some stay so."""
    random = np.random.default_rng(0)
    model, ys, _ = families.partly_diffuse(random)

    def variances(x):
        return x.prior.rest.cov, x.transition.cov, x.observation.cov

    change = random_direction(random, variances(model))
    direction = eqx.tree_at(variances, jax.tree.map(np.zeros_like, model), change)

    def moved(t):
        pairs = zip(variances(model), change, strict=True)
        return eqx.tree_at(variances, model, tuple(x + t * d for x, d in pairs))

    slopes = jax.jit(jax.jacfwd(lambda t, ys: all_fields(moved(t), ys)))
    curvature = jax.jit(jax.hessian(lambda t, ys: jf.log_likelihood(moved(t), ys)))
    sparse = np.full_like(ys, NAN)
    sparse[2, 0] = 1
    for data in ys, sparse:
        along = partial(oracle.derivatives, (model, data), (direction, np.zeros_like(ys)))
        values, expected = oracle.answers(model, data), along()
        for name, found in slopes(0.0, data).items():
            known = np.isfinite(values[name])
            close(np.array(found)[known], expected[name][known], 1e-6, name)
        close(curvature(0.0, data), along(order=2)["log_likelihood"], 1e-6)


def test_second_and_third_derivatives_of_an_extended_filter():
    ys = with_gaps(np.random.default_rng(0), (6, 2))

    def likelihood(t):
        motion = jf.Nonlinear(lambda x: t * jnp.sin(x[::-1]), t**2)
        sensor = jf.Nonlinear(lambda x: x + t * x[0] * x[1], t)
        prior = jf.Gaussian(jnp.array([t, 1]), jnp.array([[1 + t, t], [t, 2]]))
        return jf.log_likelihood(jf.StateSpaceModel(prior, motion, sensor), ys)

    def with_slope(function):
        return lambda t: jax.jvp(function, (t,), (1.0,))

    orders = jax.jit(with_slope(with_slope(jax.grad(likelihood))))
    close(orders(0.7)[1], difference(lambda t: np.array(orders(t)[0]), 0.7, 1.0), 1e-6)


def test_a_wide_network_runs_in_a_kernel():
    """Its last output has no derivative, and is never observed."""
    random = np.random.default_rng(0)
    weights = [random.normal(size=shape) / 5 for shape in [(27, 2), (27, 27), (2, 27)]]
    ys = with_gaps(random, (3, 5, 3)) * [1, 1, NAN]

    def likelihood(weights):
        def see(x):
            found = weights[2] @ jnp.tanh(weights[1] @ jnp.tanh(weights[0] @ x))
            return jnp.append(found, jnp.sqrt(found[0] - found[0]))

        model = jf.StateSpaceModel(
            jf.Gaussian([0, 1], 1), jf.Linear(np.eye(2), 1), jf.Nonlinear(see, 1)
        )
        return jf.log_likelihood(model, ys).sum()

    loss, direction = jax.jit(jax.value_and_grad(likelihood)), random_direction(random, weights)
    expected = difference(lambda x: loss(x)[0], weights, direction)
    close(inner_product(loss(weights)[1], direction), expected, 1e-6)
    assert ("kalman", None) in jf.kernel.explain(loss, weights)
