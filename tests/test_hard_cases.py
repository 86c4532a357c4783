"""Ill-conditioned problems at default settings, in both precisions."""

import itertools
import json
import runpy
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfilter as jf
from tests import oracle
from tests.emulation import emulated_gpu
from tests.helpers import ROOT, all_fields, covariance, dense_model, stable, with_gaps

FOLDER = ROOT.parent / "shared/hard_cases"
needs_cases = pytest.mark.skipif(not FOLDER.exists(), reason="../shared/hard_cases is absent")
MOMENTS = "mean", "cov", "smoothed_mean", "smoothed_cov"
METHODS = {"kalman": None, "extended": jf.Extended(), "unscented": jf.Unscented()}


def variances(cov):
    return np.diagonal(cov, axis1=-2, axis2=-1)


def build(case, q=1.0, r=1.0, as_functions=False):
    def part(matrix, cov):
        if as_functions:
            return jf.Nonlinear(jax.tree_util.Partial(jnp.matmul, jnp.array(matrix)), cov)
        return jf.Linear(matrix, cov)

    return jf.StateSpaceModel(
        jf.Gaussian(case["m0"], case["P0"]),
        part(case["F"], q * jnp.array(case["Q"])),
        part(case["H"], r * jnp.array(case["R"])),
    )


@jax.jit
def online(model, ys):
    def step(belief, y):
        belief, _ = jf.update(model, belief, y)
        return jf.predict(model, belief), (belief.mean, belief.cov)

    return jax.lax.scan(step, model.prior, ys)[1]


def padded(case, states=4, sensors=6, steps=200):
    """With idle states, sensors and steps added, so that all cases compile as one."""

    def pad(name, *shape, value=0):
        array = np.array(case[name], float)
        widths = [(0, size - own) for size, own in zip(shape, array.shape, strict=True)]
        return np.pad(array, widths, constant_values=value)

    arrays = {name: pad(name, states, states) for name in ("P0", "F", "Q")}
    arrays |= {"m0": pad("m0", states), "H": pad("H", sensors, states)}
    return arrays | {"R": pad("R", sensors, sensors)}, pad("y", steps, sensors, value=np.nan)


@needs_cases
@pytest.mark.parametrize("name", METHODS)
def test_reference_cases(name, dtype):
    check_reference_cases(METHODS[name], dtype)


@needs_cases
def test_reference_cases_without_kernels(dtype):
    with jf.kernel.disabled():
        check_reference_cases(None, dtype)


@needs_cases
@pytest.mark.quick_compilation
def test_reference_cases_in_a_gpu_s_kernels(float32):
    with emulated_gpu():
        check_reference_cases(None, "float32")


@needs_cases
@pytest.mark.quick_compilation
def test_reference_cases_in_parallel():
    check_reference_cases(None, "float64", parallel=True)


def check_reference_cases(method, dtype, parallel=False):
    check = runpy.run_path(str(FOLDER / "score.py"))["check"]

    @jax.jit
    def gradient(arrays, ys):
        def likelihood(q, r):
            return jf.log_likelihood(
                build(arrays, q, r, bool(method)), ys, None, None, method, parallel
            )

        return jax.grad(likelihood, (0, 1))(1.0, 1.0)

    failures = {}
    for path in sorted(FOLDER.glob("*.json")):
        case = json.loads(path.read_text())
        arrays, ys = padded(case)
        model = build(arrays, as_functions=bool(method))
        if dtype == "float32" and not case["float32_attainable"]:
            with pytest.warns(jf.PrecisionWarning, match="jax_enable_x64"):
                jf.filter(model, ys, method=method, parallel=parallel)
            continue
        found, own = (
            all_fields(model, ys, None, method, parallel),
            np.s_[: len(case["y"]), : len(case["m0"])],
        )
        got = dict(zip(("dloglik_dQscale", "dloglik_dRscale"), gradient(arrays, ys), strict=True))
        got["log_likelihood"] = found["log_likelihood"]
        moments = [
            ("filtered", found["mean"], found["cov"]),
            ("smoothed", found["smoothed_mean"], found["smoothed_cov"]),
        ]
        failures[path.stem] = check(case, got, dtype)
        for kind, mean, cov in moments + (
            [] if method or parallel else [("filtered", *online(model, ys))]
        ):
            got = {f"{kind}_mean": np.array(mean)[own], f"{kind}_var": variances(cov)[own]}
            failures[path.stem] += check(case, got, dtype)
    assert failures and not any(failures.values()), failures


def parts(random):
    model = dense_model(random)
    m0, P0, F, Q = model.prior.mean, model.prior.cov, model.transition.matrix, model.transition.cov
    arrays = {
        "m0": m0,
        "P0": P0,
        "F": F,
        "Q": Q,
        "H": model.observation.matrix,
        "R": model.observation.cov,
    }
    return jax.device_get(arrays)


def wide_prior(random):
    """Dense matrices, so that no cancellation comes out exact by luck."""
    case = parts(random)
    return case | {"P0": 1e10 * np.eye(3), "Q": 1e-3 * case["Q"], "R": 1e-4 * case["R"]}


def collinear_sensors(random):
    H = random.uniform(0.5, 2, 3) + 2e-4 * random.normal(size=(2, 3))
    return parts(random) | {"F": np.eye(3), "Q": 3e-8 * np.eye(3), "H": H, "R": 3e-8 * np.eye(2)}


def mixed_scales(random):
    case, units = parts(random), 10.0 ** random.permutation([-7, 0, 7])
    square = np.outer(units, units)
    scaled = {"m0": case["m0"] * units, "P0": case["P0"] * square, "Q": case["Q"] * square}
    return case | scaled | {"F": case["F"] * units[:, None] / units, "H": case["H"] / units}


def tiny_units(random):
    case = parts(random)
    return (
        case | {name: 1e-24 * case[name] for name in ("P0", "Q", "R")} | {"m0": 1e-12 * case["m0"]}
    )


def no_process_noise(random):
    return parts(random) | {"Q": np.zeros((3, 3))}


def unstable(random):
    return parts(random) | {
        "F": stable(random, 3, radius=1.4),
        "R": covariance(random, 2) + 0.1 * np.eye(2),
    }


def test_random_cases_of_the_same_kinds():
    """As one test, since each process that took a kind would compile for it."""
    kinds = wide_prior, collinear_sensors, mixed_scales, tiny_units, no_process_noise, unstable
    for kind, seed in itertools.product(kinds, range(8)):
        print(kind.__name__, seed)
        random = np.random.default_rng(seed)
        case = {name: np.asarray(x, "float32").astype(float) for name, x in kind(random).items()}
        # Data from the wide prior itself would be too large for float32 to hold.
        source = build(case | {"P0": np.eye(3)} if kind is wide_prior else case)
        ys = jf.simulate(source, jax.random.key(seed), 12).observations
        ys = np.asarray(ys + 0 * with_gaps(random, ys.shape, 0.15), "float32")
        model = build(case)
        expected, slopes = oracle.answers(model, ys), {}
        # Each matrix times its gradient has no units.
        for field in ("transition", "observation", *["prior"] * (kind is wide_prior)):
            direction = jax.tree.map(np.zeros_like, model)
            getattr(direction, field).cov[:] = getattr(model, field).cov
            slopes[field] = oracle.derivatives((model, ys), (direction, np.zeros_like(ys)))
        for dtype, tolerance in [("float64", 1e-6), ("float32", 1e-2)]:
            with jax.enable_x64(dtype == "float64"):
                compare(build(case), ys, expected, slopes, tolerance)


def compare(model, ys, expected, slopes, tolerance):
    with warnings.catch_warnings(action="ignore", category=jf.PrecisionWarning):
        found = jax.tree.map(np.array, all_fields(model, ys))
    for prefix in ("", "smoothed_"):
        true = variances(expected[f"{prefix}cov"])
        assert (abs(variances(found[f"{prefix}cov"]) - true) <= tolerance * true).all()
        error = abs(found[f"{prefix}mean"] - expected[f"{prefix}mean"])
        rounding = 4 * np.finfo(found["mean"].dtype).eps * abs(expected[f"{prefix}mean"])
        assert (error <= tolerance * np.sqrt(true) + rounding).all()
    assert abs(found["log_likelihood"] - expected["log_likelihood"]) <= tolerance * ys.size**0.5

    gradient = jax.grad(jf.log_likelihood)(model, ys)
    for field in "transition", "observation":
        true = slopes[field]
        slope = np.vdot(getattr(gradient, field).cov, getattr(model, field).cov)
        assert abs(slope - true["log_likelihood"]) <= tolerance * (1 + abs(true["log_likelihood"]))

    # Each entry of the moments has a weight of about one over its own spread.
    for name in MOMENTS:
        std = np.sqrt(variances(expected[name.replace("mean", "cov")]))
        scale = std if name.endswith("mean") else std[..., None] * std[:, None]
        weights = {x: np.zeros_like(found[x]) for x in MOMENTS}
        weights[name] += np.cos(np.arange(scale.size)).reshape(scale.shape) / scale
        gradient = pulled_back(model, ys, weights)
        for field, true in slopes.items():
            slope, terms = (
                np.vdot(getattr(gradient, field).cov, getattr(model, field).cov),
                weights[name] * true[name],
            )
            assert abs(slope - terms.sum()) <= tolerance * (1 + abs(terms).sum()), (name, field)


@jax.jit
def pulled_back(model, ys, weights):
    def loss(model):
        fields = all_fields(model, ys)
        return sum((fields[name] * x).sum() for name, x in weights.items())

    return jax.grad(loss)(model)
