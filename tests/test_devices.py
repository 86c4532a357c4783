"""A batch that is spread over devices or processes, and the route that a GPU takes."""

import os
import re
import runpy
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxfilter as jf
from jaxfilter.core import xla
from tests.helpers import ROOT, close, dense_model, noisy_walks, unknown_level, walk

pytestmark = pytest.mark.quick_compilation
YS = noisy_walks(8, 30)
YS[1, 3] = np.nan


def sharded(kind="Auto"):
    kinds = (getattr(jax.sharding.AxisType, kind),)
    mesh = jax.make_mesh((2,), ("series",), axis_types=kinds, devices=jax.devices("cpu")[:2])
    return jax.device_put(YS, jax.NamedSharding(mesh, jax.P("series")))


def test_a_sharded_batch_is_never_gathered():
    def run(model, ys):
        slopes = jax.grad(lambda model: jf.log_likelihood(model, ys).sum())(model)
        return jf.filter(model, ys).mean, slopes.observation.cov

    compiled = jax.jit(run).lower(walk(), sharded()).compile()
    assert not re.search("all-gather|all-to-all", compiled.as_text())
    jax.tree.map(close, compiled(walk(), sharded()), jax.jit(run)(walk(), YS))


def test_a_loss_on_the_means_of_a_large_sharded_batch_stays_on_its_devices():
    """On one device, so many series would share their covariances."""
    model, ys = dense_model(np.random.default_rng(0), 3, 1), noisy_walks(300, 4)
    slope = jax.jit(jax.grad(lambda model, ys: jf.filter(model, ys).mean.sum()))
    text = slope.lower(model, jax.device_put(ys, sharded("Explicit").sharding)).compile().as_text()
    assert "all-reduce" in text and not re.search("all-gather|all-to-all", text)


def test_inside_shard_map_and_on_an_explicit_mesh():
    ys, expected = sharded("Explicit"), jf.log_likelihood(walk(), YS)
    specs = {"in_specs": (jax.P(), jax.P("series")), "out_specs": jax.P("series")}
    close(
        jax.jit(jax.shard_map(jf.log_likelihood, mesh=ys.sharding.mesh, **specs))(walk(), ys),
        expected,
    )
    close(jf.log_likelihood(walk(), ys), expected)


def test_separate_fits_stay_on_their_devices_and_equal_those_of_the_gpu_route(monkeypatch):
    fits = jf.fit_each(unknown_level(), sharded("Explicit"))
    assert fits.log_likelihood.addressable_data(0).shape == (4,) and fits.converged.all()

    monkeypatch.setattr(xla, "on_cpu", lambda: False)
    plain = jf.fit_each(unknown_level(), YS, max_steps=999)  # another limit, so compiled anew
    close(plain.log_likelihood, fits.log_likelihood, 1e-7)
    with jf.kernel.disabled():
        steps = jax.jit(lambda ys: jf.smooth(unknown_level(), ys).mean).lower(YS[0]).as_text()
    assert "stablehlo.while" in steps and "stablehlo.case" not in steps  # a GPU would stop at each


def test_two_processes_equal_one(float32):
    example = ROOT / "examples/two_processes.py"
    settings = {
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": "--xla_cpu_parallel_codegen_split_count=1",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "PYTHONPATH": str(ROOT),
    }
    printed = subprocess.check_output(
        [sys.executable, example], env=os.environ | settings, text=True
    )
    found = sorted(
        re.findall(r"process (\d): variances (\S+) and (\S+), last level (-?[\d.]+)", printed)
    )

    ys = np.vstack([runpy.run_path(str(example))["own_series"](process) for process in (0, 1)])
    model = jf.fit(unknown_level(), ys).model
    levels = jf.filter(model, ys).mean[::32, -1, 0]
    expected = [[i, model.transition.cov, model.observation.cov, levels[i]] for i in (0, 1)]
    close(np.array(found, float), np.array(expected), 1e-3)
