"""Every route through the loops gives the same answers: batched, settled, cut or plain."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfilter as jf
from jaxfilter.core import xla
from jaxfilter.inference import compiling, series
from jaxfilter.inference.data import Data, read_data
from jaxfilter.inference.outcome import load
from jaxfilter.inference.sweep import Sweep
from jaxfilter.kalman.methods import read_rule
from jaxfilter.kalman.score import F, H, Q, R, Y
from jaxfilter.kernel import modes
from tests import families
from tests.helpers import NAN, close, dense_model, pick, stack, walk, with_gaps

pytestmark = pytest.mark.quick_compilation


def same(first, second, tolerance=1e-10):
    jax.tree.map(lambda a, b: close(a, b, tolerance), first, second)


def everything(model, ys):
    return jf.smooth(model, ys), jax.grad(lambda m: jf.log_likelihood(m, ys).sum())(model)


@pytest.mark.parametrize(("shape", "states"), [((2, 31, 5, 3), 4), ((2, 2, 2, 2), 2)])
def test_leading_axes_equal_a_loop(shape, states):
    random = np.random.default_rng(0)
    model = dense_model(random, states, shape[-1])
    same_gaps = random.normal(size=shape) + 0 * with_gaps(random, shape[2:])
    for ys in (same_gaps, with_gaps(random, shape)):
        expected = stack([stack([jf.smooth(model, series) for series in row]) for row in ys])
        same(jf.smooth(model, ys), expected)


def test_vmap_over_models_equals_a_loop():
    random = np.random.default_rng(0)
    models, ys = [dense_model(random) for _ in range(7)], random.normal(size=(7, 150, 2))
    ys[3, 100] = NAN
    one = jax.jit(everything)
    same(jax.jit(jax.vmap(everything))(stack(models), ys), stack(list(map(one, models, ys))))


def test_nested_vmap_and_leading_axes():
    qs, ys = jnp.array([0.5, 1.0, 2.0]), with_gaps(np.random.default_rng(0), (4, 6, 1))

    def likelihood(q, ys):
        return jf.log_likelihood(walk(q=q), ys)

    expected = np.array([[likelihood(q, series) for series in ys] for q in qs])
    close(jax.vmap(likelihood, (0, None))(qs, ys), expected)
    close(jax.vmap(jax.vmap(likelihood, (0, None)), (None, 1), 1)(qs, ys.swapaxes(0, 1)), expected)


def test_inputs_of_each_series_or_of_all():
    model, ys, inputs = families.time_varying(np.random.default_rng(0))
    batch, own = np.stack([ys, -ys]), np.stack([inputs, 2 * inputs])
    expected = stack([jf.filter(model, y, u) for y, u in zip(batch, own, strict=True)])
    same(jf.filter(model, batch, own), expected)
    same(pick(jf.filter(model, batch, inputs), 0), pick(expected, 0))


@pytest.mark.parametrize("count", [16_385, 32_769])
def test_every_row_of_an_awkward_batch_size(count):
    random = np.random.default_rng(0)
    matrices, means = random.normal(size=(count, 3, 3)), random.normal(size=(count, 3))

    def likelihood(matrix, mean):
        model = jf.StateSpaceModel(
            jf.Gaussian(mean, 0), jf.Linear(np.eye(3), 1), jf.Linear(matrix, 1)
        )
        return jf.log_likelihood(model, np.zeros((1, 3)))

    squares = ((matrices @ means[..., None]) ** 2).sum((1, 2))
    close(jax.jit(jax.vmap(likelihood))(matrices, means), -(squares + 3 * np.log(2 * np.pi)) / 2)


NAMES = ("log_likelihood", "cov", "smoothed_mean", "smoothed_cov", "lag_one_cov", F, Q, H, R, Y)


def sweep(model, ys):
    def run(model, ys):
        return Sweep(ys.shape[-2]).evaluate(
            load(model, read_data(model, ys, None, None), read_rule(None)).system, NAMES
        )

    return modes.jit(run)(model, ys)


def test_settling_and_segments_equal_the_plain_loop_that_accelerators_run(monkeypatch):
    random = np.random.default_rng(0)
    model, ys = families.diffuse(random)[0], random.normal(size=(1001, 2))
    ys[300], ys[500:700, 0], ys[-1, 1] = NAN, NAN, NAN
    whole = sweep(model, ys)
    monkeypatch.setattr(xla, "count_segments", lambda *_: 3)
    monkeypatch.setattr(series, "_fits_one_kernel", lambda *_: False)
    in_segments = sweep(model, ys)
    monkeypatch.undo()
    monkeypatch.setattr(xla, "on_cpu", lambda: False)
    with jf.kernel.disabled():
        same([whole, in_segments], [sweep(model, ys)] * 2)


def test_a_slow_drift_is_not_taken_for_settling():
    """Each step adds only three units in the last place to the variance."""
    with jax.enable_x64(False):
        step = 3 * 2.0**-23
        cov = jf.filter(walk(q=step), np.full(100_000, NAN)).cov[-1, 0, 0]
    close(cov, 1 + 99_999 * step, 1e-5)


def test_a_cycling_covariance_is_not_taken_for_settling():
    swap = jf.Linear([[0, 1], [1, 0]], 0)
    model = jf.StateSpaceModel(jf.Gaussian([0, 0], [1, 2]), swap, jf.Linear([[0, 0]], 1))
    close(jf.filter(model, np.zeros(40)).cov[:, 0, 0], [1, 2] * 20)


def test_a_million_terms_keep_their_precision_in_float32():
    ys = np.random.default_rng(0).normal(size=1_000_000).astype("float32")
    expected = jf.log_likelihood(walk(), ys)
    with jax.enable_x64(False):
        close(jf.log_likelihood(walk(), ys), expected, 3e-7)


def compiled(function, *arguments):
    return jax.jit(function).lower(*arguments).compile()


def working_megabytes(function, *arguments):
    return compiled(function, *arguments).memory_analysis().temp_size_in_bytes / 1e6


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the limits are those of the CPU route")
class TestMemory:
    def test_a_million_steps(self):
        model, ys = (
            dense_model(np.random.default_rng(0), 4),
            jax.ShapeDtypeStruct((10**6, 2), float),
        )
        assert working_megabytes(jf.log_likelihood, model, ys) < 0.1
        assert working_megabytes(jax.grad(jf.log_likelihood), model, ys) < 60

    def test_no_covariances_per_series_and_step_unless_read(self):
        model, ys = (
            dense_model(np.random.default_rng(0), 2),
            jax.ShapeDtypeStruct((10_000, 200, 2), float),
        )
        covariances = 10_000 * 200 * 4 * 8 / 1e6
        assert working_megabytes(jf.log_likelihood, model, ys) < covariances / 3
        assert working_megabytes(lambda *a: jf.filter(*a).mean, model, ys) < covariances / 3


def test_without_covariances():
    out = jf.smooth(walk(), [1, 2, 3], covariances=False)
    close(out.mean, jf.smooth(walk(), [1, 2, 3]).mean)
    assert out.cov is out.lag_one_cov is out.predicted_cov is None
    assert jf.filter(walk(), [1, 2], covariances=np.True_).cov.shape == (2, 1, 1)
    with pytest.raises(ValueError, match="covariances=False"):
        _ = out.std


def test_a_repeated_call_does_not_compile_again(caplog):
    def calls(value):
        model, ys = walk(q=value), np.full(5, value)
        jf.filter(model, ys), jax.grad(jf.log_likelihood)(model, ys)
        jf.predict(model, jf.update(model, model.prior, value)[0])

    calls(1.0)
    with jax.log_compiles():
        calls(2.0)
    assert "Compiling" not in caplog.text


def test_only_recent_shapes_keep_their_code(monkeypatch):
    monkeypatch.setattr(compiling, "_MOST_SHAPES", 2)
    traced = []
    run = compiling.jit_for_recent_shapes(lambda data: traced.append(len(data.ys)))
    for steps in 1, 2, 1, 3, 1, 2:
        run(Data(np.zeros(steps)))
    assert traced == [1, 2, 3, 2]


def test_with_jit_disabled():
    with jax.disable_jit():
        close(jf.log_likelihood(walk(), [1, 2, 3]), -5.231598, 1e-6)
