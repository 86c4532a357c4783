"""A fused function under JAX's transformations, on any number of series, and in its fallback."""

import concurrent.futures
import functools
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

from jaxfilter import kernel
from jaxfilter.kernel import cpu, program, routes
from jaxfilter.kernel.handler import define_handler
from tests.helpers import ROOT
from tests.kernel.helpers import agrees, same, with_gradient

pytestmark = pytest.mark.quick_compilation


def recurrence(matrix, xs):
    def step(state, x):
        return jnp.tanh(matrix @ state + x), state

    last, states = lax.scan(step, xs[0], xs)
    return {"total": last.sum(), "states": states, "rises": last > 0}


FUSED = kernel.fuse(recurrence, steps=1)
BATCH = jax.jit(jax.vmap(FUSED))


def arguments(*series, steps=5, seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=(*series, 2, 2)) / 2, random.normal(size=(*series, steps, 2))


def test_any_number_of_series_and_steps_shares_one_kernel(monkeypatch):
    matrices, xs = arguments(35, steps=7)
    expected, _ = jax.vmap(recurrence)(matrices, xs)["states"], BATCH(matrices, xs)
    monkeypatch.setattr(program, "traced", None)
    for series in range(1, 35):
        steps = 1 + series % 7
        found = BATCH(matrices[:series], xs[:series, :steps])["states"]
        same(found, np.asarray(expected)[:series, :steps])


@pytest.mark.parametrize(
    ("outer", "inner"), [((0, None), (None, 0)), ((None, 1), (0, 0)), ((1, 0), (0, None))]
)
def test_nested_vmap(outer, inner):
    def shaped(array, outer_axis, inner_axis):
        array = array[:, 0] if inner_axis is None else array
        return array[0] if outer_axis is None else np.moveaxis(array, 0, outer_axis)

    given = map(shaped, arguments(3, 5), outer, inner)
    agrees(
        lambda f: with_gradient(jax.vmap(jax.vmap(f, inner), outer)), recurrence, *given, steps=1
    )


@pytest.mark.parametrize(
    "derivative", [jax.jacfwd, jax.jacrev, jax.hessian, lambda f: jax.jacrev(jax.grad(f))]
)
def test_derivatives(derivative):
    agrees(lambda f: derivative(lambda *x: f(*x)["total"]), recurrence, *arguments(), steps=1)


def test_eager_calls_and_static_arguments():
    matrix, xs = arguments()
    same(with_gradient(FUSED)(matrix, xs), with_gradient(recurrence)(matrix, xs))
    power = kernel.fuse(lambda x, options: x ** options["power"])
    assert [power(3.0, {"power": n}) for n in (2, 3)] == [9, 27]


def test_a_custom_gradient_and_a_linear_function():
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))
    agrees(with_gradient, lambda x: 5 * clipped(x), np.arange(3.0))
    xs, differences = arguments()[1], lambda xs: xs[1:] - 2 * xs[:-1]
    agrees(lambda f: jax.linear_transpose(f, xs), differences, xs[1:], steps=0)


def test_inside_a_loop_of_xla():
    def repeated(function):
        def run(matrices, xs):
            return lax.fori_loop(0, 3, lambda _, x: jax.vmap(function)(matrices, x)["states"], xs)

        return with_gradient(run)

    agrees(repeated, recurrence, *arguments(9), steps=1)


def test_inside_another_kernel(form):
    agrees(
        with_gradient,
        lambda *x: jax.vmap(FUSED, (0, None))(*x)["total"],
        arguments(3)[0],
        arguments()[1],
        steps=1,
    )


def test_a_result_that_is_not_read_takes_no_memory():
    total = jax.jit(lambda *x: jax.vmap(FUSED)(*x)["total"])
    compiled = total.lower(*arguments(4, steps=100_000)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10_000


def test_calls_from_several_threads(float32):
    batches = [arguments(200, steps=300, seed=seed) for seed in range(8)]
    expected = [jax.vmap(recurrence)(*x) for x in batches]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        same(
            [*pool.map(lambda x: jax.block_until_ready(BATCH(*x)), batches * 5)], expected * 5, 1000
        )


@pytest.mark.parametrize("width", [16, 32, 64])
def test_vectors_of_each_width(width, monkeypatch, dtype, form):
    monkeypatch.setattr(cpu, "_vector_bytes", lambda: width)
    function = lambda *x: recurrence(*x)  # noqa: E731
    agrees(lambda f: with_gradient(jax.vmap(f)), function, *arguments(11), steps=1)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_each_device_runs_its_own_series(kind):
    mesh, (matrices, xs) = (
        jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")),
        arguments(6),
    )

    def slope(function):
        return jax.grad(lambda a, xs: jax.vmap(function, (None, 0))(a, xs)["total"].sum())

    expected = slope(recurrence)(matrices[0], xs)
    with jax.set_mesh(mesh):
        given = matrices[0], jax.device_put(xs, jax.P("x"))
        compiled = jax.jit(slope(FUSED)).lower(*given).compile()
        assert "all-gather" not in compiled.as_text() and "jaxfilter_" in compiled.as_text()
        same(compiled(*given), expected)
        manual = jax.shard_map(slope(FUSED), in_specs=(jax.P(), jax.P("x")), out_specs=jax.P())
        same(jax.jit(manual)(*given), expected)


def test_steps_that_disagree_are_refused():
    with pytest.raises(ValueError, match=r"row for each step have the shapes \[\(3,\), \(4,\)\]"):
        kernel.fuse(lambda a, b: a + b, steps=(0, 1))(np.ones(3), np.ones(4))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda a, xs: jnp.linalg.solve(a, xs[0]), "it uses .*, for which kernels have no rule"),
        (lambda a, xs: jnp.tile(a, (70, 70)).sum(), "an array of 19,600 entries"),
        (lambda a, xs: xs @ xs.T, "two axes of steps"),
        (lambda a, xs: xs.ravel(), "not the steps plus a number"),
        (lambda a, xs: jnp.tile(xs, (2, 1))[-1], "not the steps plus a number"),
        (lambda a, xs: a.at[np.array([1])].apply(jnp.sin), "a function through an index"),
        (lambda a, xs: xs.cumsum(0), "cumulative sum"),
        (lambda a, xs: sum(xs[i] for i in range(len(xs))), "any number of steps"),
        (lambda a, xs: (a.astype("bfloat16") + 1).astype(a.dtype), "type bfloat16"),
        (lambda a, xs: (jax.debug.callback(lambda _: None, a), a)[1], "side effects"),
    ],
)
def test_what_cannot_be_a_kernel_runs_as_it_is(function, reason):
    fused, given = jax.vmap(kernel.fuse(function, steps=1)), arguments(3)
    assert re.search(f"XLA, since .*{reason}", str(*kernel.explain(fused, *given)))
    same(jax.jit(fused)(*given), jax.jit(jax.vmap(function))(*given))


def test_a_traced_value_in_a_closure_keeps_its_gradient():
    slope = jax.grad(lambda a: kernel.fuse(lambda x: a * x)(3.0))
    assert slope(2.0) == 3 and "closes over" in kernel.explain(slope, 2.0)[0].reason


def test_modes_without_kernels():
    given = arguments(3)
    for mode, reason in (kernel.disabled(), "disabled"), (jax.debug_nans(True), "jax_debug_nans"):
        with mode:
            assert reason in kernel.explain(BATCH, *given)[0].reason
    exported = jax.export.export(BATCH)(*given)
    assert "jaxfilter_" not in exported.mlir_module().split("#loc")[0]
    same(exported.call(*given), BATCH(*given))
    assert BATCH(*arguments(0))["states"].shape == (0, 5, 2)


def test_a_machine_that_fails_the_trial_uses_xla(monkeypatch):
    def broken(*_):
        raise OSError("no executable memory")

    monkeypatch.setattr(routes, "_compiled", broken)
    monkeypatch.setattr(routes, "_fault_of", functools.cache(routes._fault_of.__wrapped__))
    sine = kernel.fuse(jnp.sin)
    with pytest.warns(RuntimeWarning, match="no executable memory"):
        assert "no executable memory" in kernel.explain(sine, 1.0)[0].reason
    assert sine(0.0) == 0  # with no second warning


def test_the_persistent_cache_serves_another_process(tmp_path):
    script = """
import sys, jax, jax.numpy as jnp
from jaxfilter import kernel
from jaxfilter.kernel import cpu
from jaxfilter.kernel.handler import define_handler
for name in sys.argv[1:]:
    function = lambda x: getattr(jnp, name)(x).sum()
    print(jax.jit(jax.grad(kernel.fuse(function)))(1.0))
"""
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def run(*names):
        command = [sys.executable, "-c", script, *names]
        printed = subprocess.check_output(command, env=os.environ | settings, cwd=ROOT)
        return sorted(printed.split()), sorted(tmp_path.glob("jit*-cache"))

    first = run("sin", "exp")
    assert first[1] and run("exp", "sin") == first


def test_a_rare_branch_is_compiled_only_when_it_is_taken(monkeypatch):
    written = []
    monkeypatch.setattr(cpu, "define_handler", lambda *x: (written.append(1), define_handler(*x)))
    rare = kernel.rarely(kernel.fuse(lambda x: jnp.cumsum(x * x)))
    run = jax.jit(lambda x: jax.lax.cond(x[0] > 0, rare, jnp.negative, x))
    kernel.explain(kernel.fuse(jnp.sin), 1.0)  # so that the trial kernel is not counted
    written.clear()
    same(run(jnp.array([-1.0, 2])), jnp.array([1.0, -2]))
    assert not written
    for _ in range(2):
        same(run(jnp.array([1.0, 2])), jnp.array([1.0, 5]))
    assert len(written) == 1


def test_a_twin_is_differentiated_in_a_function_s_place():
    def frozen(x, change):
        return jax.lax.stop_gradient(jnp.cos(x)) * change

    fused = kernel.fuse(frozen, derivatives=lambda x, change: jnp.cos(x) * change)
    same(jax.grad(fused)(0.5, 2.0), -2 * jnp.sin(0.5))

    def transposed(x):
        return jax.linear_transpose(lambda change: fused(x, change), 1.0)(2.0)[0]

    same(jax.grad(transposed)(0.5), -2 * jnp.sin(0.5))
