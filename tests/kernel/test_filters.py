"""The filters take the routes that the manual gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfilter as jf
from jaxfilter.kernel import routes
from tests.helpers import dense_model, stack, with_gaps
from tests.kernel.helpers import same

pytestmark = pytest.mark.quick_compilation


def everything(method):
    def run(model, ys):
        slopes = jax.grad(jf.log_likelihood)(model, ys, method=method)
        return jf.smooth(model, ys, method=method).cov, slopes.observation.cov

    return jax.jit(jax.vmap(run))


def bearing(x):
    return jnp.arctan2(x[0], 2 + jnp.cos(x[1]))


def bent(model):
    sensor = jf.Nonlinear(bearing, 0.1, angles=[0])
    return jf.StateSpaceModel(model.prior, model.transition, sensor)


@pytest.mark.parametrize("method", [None, jf.Unscented()])
def test_a_batch_is_a_kernel_and_equals_xla(method):
    random = np.random.default_rng(0)
    models, ys = stack([dense_model(random, 2, 1) for _ in range(5)]), with_gaps(random, (5, 9, 1))
    run = everything(method)
    call = (lambda m, ys: run(jax.vmap(bent)(m), ys)) if method else run
    assert [*map(str, jf.kernel.explain(call, models, ys))] == [
        "checks: a kernel",
        "kalman: a kernel",
        "transpose(jvp(checks)): a kernel",
    ]
    found = call(models, ys)
    with jf.kernel.disabled():
        same(found, call(models, ys), 1e4)


def test_another_length_or_batch_generates_no_code():
    random = np.random.default_rng(0)
    model, run = dense_model(random, 2, 1), jax.jit(lambda m, ys: jf.filter(bent(m), ys).mean)
    run(model, with_gaps(random, (3, 9, 1)))
    generated = routes._compiled_in.cache_info().misses
    run(model, with_gaps(random, (40, 500, 1)))
    assert routes._compiled_in.cache_info().misses == generated


def test_results_are_written_with_no_tape():
    model = dense_model(np.random.default_rng(0), 2, 1)
    run = jax.jit(lambda ys: jf.filter(model, ys).cov).lower(np.zeros((100_000, 1)))
    assert run.compile().memory_analysis().temp_size_in_bytes < 10_000


@pytest.mark.parametrize(
    ("states", "series", "kernels"), [(13, 1, {"kalman"}), (5, 64, {"kalman", "scan"})]
)
def test_larger_models_and_shared_covariances(states, series, kernels):
    random = np.random.default_rng(0)
    model, ys = dense_model(random, states, 3), random.normal(size=(series, 150, 3))
    ys[:, 3, 1] = np.nan
    run = jax.jit(jax.value_and_grad(lambda model: jf.log_likelihood(model, ys).sum()))
    routes = jf.kernel.explain(run, model)
    assert kernels <= {x.function for x in routes} and not any(x.reason for x in routes)
    found = run(model)
    with jf.kernel.disabled():
        same(found, run(model), 1e5)
