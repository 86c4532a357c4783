"""A GPU's route: what it launches, and what its kernels compute when the CPU runs them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfilter as jf
from jaxfilter.kernel import platforms
from tests.emulation import emulated_gpu
from tests.helpers import dense_model, local_level, stack, with_gaps
from tests.kernel.helpers import same
from tests.kernel.test_filters import bent

pytestmark = pytest.mark.quick_compilation


def training_step(models, ys):
    """Each model has a batch of its own, so the arrays have series on none, one or two levels."""

    def loss(noise):
        def one(model, ys):
            model = jf.StateSpaceModel(
                model.prior, jf.Linear(model.transition.matrix, noise), model.observation
            )
            out = jf.smooth(bent(model), ys)
            return out.log_likelihood.sum() + (out.mean**2).sum(), out.cov

        totals, covs = jax.vmap(one)(models, ys)
        return totals.sum(), covs

    return jax.value_and_grad(loss, has_aux=True)(jnp.ones(2))


def test_threads_equal_the_plain_route_on_a_batch_that_fills_no_block(float32):
    random = np.random.default_rng(0)
    models, ys = (
        stack([dense_model(random, 2, 1) for _ in range(37)]),
        with_gaps(random, (37, 6, 1)),
    )
    with emulated_gpu():
        routes = jf.kernel.explain(training_step, models, ys)
        found = jax.jit(training_step)(models, ys)
    assert len(routes) > 2 and not any(route.reason for route in routes)
    with jf.kernel.disabled():
        same(found, jax.jit(training_step)(models, ys), 1e3)


def test_arrays_that_only_some_levels_of_a_batch_have():
    def running(scale, shift, xs):
        return jax.lax.scan(lambda x, row: (scale * x + row + shift,) * 2, xs[0], xs)[1]

    def nested(function):
        return jax.jit(jax.vmap(jax.vmap(function, (0, None, 0)), (None, 0, 0)))

    arrays = [np.random.default_rng(0).normal(size=x) for x in [(11, 2), (3, 2), (3, 11, 5, 2)]]
    with emulated_gpu():
        found = nested(jf.kernel.fuse(running, steps=2))(*arrays)
    same(found, nested(running)(*arrays))


@pytest.mark.parametrize("shape", [(300, 11), (40, 20_000)])
def test_a_call_that_is_lowered_for_a_gpu_has_no_loop(shape):
    """On a CPU, these series would share their covariances, or go in segments."""

    def loss(model, ys):
        out = jf.filter(model, ys)
        return out.log_likelihood.sum() + out.mean.sum()

    model = dense_model(np.random.default_rng(0), 3, 1)
    with jax.default_device(jax.devices("cpu")[0]):
        traced = jax.jit(jax.grad(loss)).trace(model, jax.ShapeDtypeStruct((*shape, 1), float))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert 0 < text.count("xla.gpu.ptx") < 6 and "stablehlo.while" not in text


def test_a_wide_network_has_kernels_for_the_algebra_around_it():
    random = np.random.default_rng(0)
    weights, ys = random.normal(size=(33, 33)) / 9, with_gaps(random, (3, 5, 1))

    @jax.grad
    def slope(weights):
        motion = jf.Nonlinear(lambda x: weights[:2] @ jnp.tanh(weights @ weights[:, :2] @ x), 1)
        out = jf.filter(
            jf.StateSpaceModel(jf.Gaussian([1, 2], 1), motion, jf.Linear([[1, 1]], 1)), ys
        )
        return out.log_likelihood.sum() + out.mean.sum()

    with emulated_gpu():
        routes, found = jf.kernel.explain(slope, weights), jax.jit(slope)(weights)
    assert {("piece", None), ("transpose(jvp(piece))", None)} <= {*routes}
    with jf.kernel.disabled():
        same(found, jax.jit(slope)(weights), 1e4)


def test_a_build_multiplies_in_full_precision():
    def build(root):
        return local_level((root @ root.T)[0, 0], 1)

    def fitted(ys):
        return jf.fit(jf.Free(np.ones((1, 7))), ys, build=build).model.transition.cov

    text = str(jax.make_jaxpr(fitted)(np.ones(3)))
    assert "dot_general" in text and "precision=None" not in text


def test_an_eager_call_follows_its_arguments(monkeypatch):
    monkeypatch.setattr(platforms, "_is_default_a_cpu", lambda: False)
    ask = platforms.following(lambda _: platforms.on_cpu())
    assert ask(jax.device_put(1.0, jax.devices("cpu")[0])) and not ask(np.ones(2))
