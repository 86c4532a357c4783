"""Derivatives equal finite differences of the oracle, in directions that raise ranks too."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfilter as jf
from tests import families, oracle
from tests.helpers import all_fields, close, inner_product, pick, random_direction, stack

pytestmark = pytest.mark.quick_compilation


def problem(family, seed):
    random = np.random.default_rng(seed)
    arguments = family(random)
    return arguments, random_direction(random, arguments)


def along(function, arguments, direction):
    """`function` of the distance moved from `arguments`."""
    return lambda t: function(*jax.tree.map(lambda x, d: x + t * d, arguments, direction))


@pytest.mark.parametrize("family", families.FAMILIES)
def test_gradient_of_the_likelihood_in_everything(family):
    gradient = jax.jit(jax.grad(lambda arguments: jf.log_likelihood(*arguments)))
    for seed in range(10):
        arguments, direction = problem(family, seed)
        expected = oracle.derivatives(arguments, direction)["log_likelihood"]
        close(inner_product(gradient(arguments), direction), expected, 1e-7)


@pytest.mark.parametrize(
    "family",
    [families.singular_noise, families.arma, families.partly_diffuse, families.time_varying],
)
def test_forward_derivatives_of_every_field(family):
    change = jax.jit(lambda a, d: jax.jacfwd(along(all_fields, a, d))(0.0))
    for seed in range(5):
        arguments, direction = problem(family, seed)
        found, expected = change(arguments, direction), oracle.derivatives(arguments, direction)
        for name, value in oracle.answers(*arguments).items():
            if name in found:
                known = np.isfinite(value)
                close(np.array(found[name])[known], expected[name][known], 1e-6, f"{name}, {seed}")


def test_gradient_of_filtered_and_smoothed_outputs_under_vmap():
    names = ("mean", "cov", "smoothed_mean", "smoothed_cov", "lag_one_cov")

    def summarise(fields):
        return sum(fields[name].sum() for name in names)

    problems = [problem(families.singular_noise, seed) for seed in range(3)]
    gradient = jax.grad(lambda arguments: summarise(all_fields(*arguments)))
    gradients = jax.jit(jax.vmap(gradient))(stack([arguments for arguments, _ in problems]))
    for i, (arguments, direction) in enumerate(problems):
        expected = summarise(oracle.derivatives(arguments, direction))
        close(inner_product(pick(gradients, i), direction), expected, 1e-6)


@pytest.mark.parametrize("family", [families.arma, families.diffuse])
def test_hessian_of_the_likelihood_under_vmap(family):
    problems = [problem(family, seed) for seed in range(4)]
    curvature = jax.vmap(lambda a, d: jax.hessian(along(jf.log_likelihood, a, d))(0.0))
    expected = [oracle.derivatives(*each, order=2)["log_likelihood"] for each in problems]
    close(jax.jit(curvature)(*stack(problems)), np.array(expected), 1e-6)


def test_second_derivatives_in_reverse_mode_and_of_the_smoother():
    arguments, direction = problem(families.singular_noise, 0)
    expected = oracle.derivatives(arguments, direction, order=2)
    likelihood = along(jf.log_likelihood, arguments, direction)
    close(jax.jit(jax.grad(jax.grad(likelihood)))(0.0), expected["log_likelihood"], 1e-6)

    def moments(t):
        out = along(jf.smooth, arguments, direction)(t)
        return out.mean, out.cov

    mean, cov = jax.jit(jax.jacfwd(jax.jacfwd(moments)))(0.0)
    close(mean, expected["smoothed_mean"], 1e-6)
    close(cov, expected["smoothed_cov"], 1e-6)


def test_gradient_through_the_steps():
    def online(model, ys, _):
        def step(belief, y):
            belief, info = jf.update(model, belief, y)
            return jf.predict(model, belief), info.log_likelihood

        return jax.lax.scan(step, model.prior, ys)[1].sum()

    arguments, direction = problem(families.singular_noise, 1)
    expected = oracle.derivatives(arguments, direction)["log_likelihood"]
    close(jax.grad(along(online, arguments, direction))(0.0), expected, 1e-7)


def test_gradient_in_the_noise_of_a_state_that_decays_without_any(dtype):
    """Its variance vanishes, and its coefficients in L·D·Lᵀ grow without bound."""
    transition = jf.Linear(np.diag([0.2, 1.0]), np.diag([0.0, 0.01]))
    model = jf.StateSpaceModel(
        jf.Gaussian([0, 0], np.eye(2)), transition, jf.Linear([[1, 1]], [[1.0]])
    )
    random = np.random.default_rng(0)
    ys = random.normal(size=(40, 1))
    direction = random_direction(random, model)
    expected = oracle.derivatives((model, ys), (direction, 0 * ys))["log_likelihood"]
    found = inner_product(jax.grad(jf.log_likelihood)(model, ys), direction)
    close(found, expected, 1e-8 if dtype == "float64" else 1e-3)


def test_gradient_in_a_loading_on_a_state_that_is_still_diffuse():
    """The second sensor does not see the slope, and any change would make it."""
    observation = jf.Linear([[1, 0], [1, 0]], [1, 2])
    model = jf.StateSpaceModel(jf.Diffuse(2), jf.Linear([[1, 1], [0, 1]], 0.1), observation)
    random = np.random.default_rng(0)
    ys, direction = random.normal(size=(5, 2)), random_direction(random, model)
    expected = oracle.derivatives((model, ys), (direction, 0 * ys))
    for name, found in jax.jit(
        lambda: jax.jvp(partial(all_fields, ys=ys), (model,), (direction,))
    )()[1].items():
        # The filter's first two predictions jump with such a change.
        rows = ... if name.startswith(("smoothed", "lag", "log")) else slice(2, None)
        close(found[rows], expected[name][rows], 1e-8, name)


def test_gradient_of_a_mean_in_a_wide_prior():
    random = np.random.default_rng(0)
    model, ys, _ = families.dense(random)
    change = random_direction(random, model).prior.cov

    def moved(t):
        return eqx.tree_at(lambda x: x.prior.cov, model, np.diag([1e12, 1e10, 1e11]) + t * change)

    direction = jax.tree.map(lambda a, b: a - b, moved(2.0**40), moved(0))
    expected = oracle.derivatives((moved(0), ys), (direction, 0 * ys))["smoothed_mean"] / 2**40
    found = jax.jit(jax.jacfwd(lambda t: jf.smooth(moved(t), ys).mean))(0.0)
    close(1e10 * found, 1e10 * expected, 1e-14)  # a relative change, to within rounding


def test_a_weighted_sum_over_series_that_share_a_model():
    model, ys, _ = families.dense(np.random.default_rng(0))
    batch, weights = np.stack([ys, 2 * ys, ys[::-1]]), jnp.array([1.0, -2.0, 0.5])
    single = jax.grad(jf.log_likelihood)
    for count in (2, 3):  # with the same gaps, then with different ones
        total = jax.grad(
            lambda m, count=count: weights[:count] @ jf.log_likelihood(m, batch[:count])
        )
        parts = stack([single(model, series) for series in batch[:count]])
        expected = jax.tree.map(lambda x, count=count: np.tensordot(weights[:count], x, 1), parts)
        assert eqx.tree_equal(
            jax.tree.map(np.array, total(model)), expected, rtol=1e-10, atol=1e-12
        )
