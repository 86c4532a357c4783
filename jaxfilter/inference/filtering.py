"""Filter, smooth, score and forecast whole series."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxfilter.core.arrays import check_count
from jaxfilter.core.status import reported
from jaxfilter.inference.collapse import is_separated
from jaxfilter.inference.compiling import jit_for_recent_shapes
from jaxfilter.inference.data import Data, read_data
from jaxfilter.inference.deferred import Deferred
from jaxfilter.inference.iterated import as_nonlinear, relinearise
from jaxfilter.inference.outcome import Problem, load, solve
from jaxfilter.inference.results import Filtered, Forecast, Moments, Smoothed
from jaxfilter.kalman.methods import Method, Rule, read_rule
from jaxfilter.models.state_space import StateSpaceModel

Detail: TypeAlias = bool | Literal["diagonal"]


def filter(
    model: StateSpaceModel,
    ys: Any,
    inputs: Any = None,
    times: Any = None,
    method: Method | None = None,
    parallel: bool = False,
    *,
    gate: float | None = None,
    covariances: Detail = True,
) -> Filtered:
    """The distribution of each state given the observations up to it (Kalman, 1960).

    Args:
        model: Shared by all series. For one model per series, use `jax.vmap`.
        ys: [..., steps, sensors], or [steps] for one sensor. NaN is a missing value.
        inputs: [..., steps, inputs] or [steps, inputs], for a model that takes them. Functions
            also take a pytree of arrays, each [..., steps, *any] or [steps, *any].
        times: [..., steps] or [steps], for a `Continuous` transition. Dates count in seconds.
        method: For a nonlinear model: `Extended()`, which is the default, or `Unscented()`.
        parallel: Whether a linear model runs in parallel in time, which suits long series on a GPU.
        gate: A probability, such as 0.999. An observation outside the region in which the
            filter expects it with that probability is treated as missing.
        covariances: If False or "diagonal", the covariance fields are None, but the second keeps
            `std`. Under `jax.jit` there is no need: whatever is not read is not computed.

    Examples:
        >>> import jaxfilter as jf
        >>> walk = jf.StateSpaceModel(jf.Gaussian(0, 1), jf.Linear(1, 1), jf.Linear(1, 1))
        >>> print(*map("{:.3f}".format, jf.filter(walk, [1, 2, 3]).mean[:, 0]))
        0.500 1.400 2.385
    """
    data, rule = read_data(model, ys, inputs, times), read_rule(method, gate, parallel)
    return reported(*_filter(model, data, rule, covariances=read_covariances(covariances)))


def smooth(
    model: StateSpaceModel,
    ys: Any,
    inputs: Any = None,
    times: Any = None,
    method: Method | None = None,
    parallel: bool = False,
    *,
    gate: float | None = None,
    covariances: Detail = True,
) -> Smoothed:
    """The distribution of each state given the whole series. The arguments are `filter`'s.

    For a nonlinear model, `parallel=True` gives the iterated smoother, which linearises
    around its own estimate until that stands still.

    Examples:
        >>> import jaxfilter as jf
        >>> walk = jf.StateSpaceModel(jf.Gaussian(0, 1), jf.Linear(1, 1), jf.Linear(1, 1))
        >>> print(*map("{:.3f}".format, jf.smooth(walk, [1, 2, 3]).mean[:, 0]))
        0.923 1.769 2.385
    """
    data, rule = read_data(model, ys, inputs, times), read_rule(method, gate, parallel)
    return reported(*_smooth(model, data, rule, covariances=read_covariances(covariances)))


def log_likelihood(
    model: StateSpaceModel,
    ys: Any,
    inputs: Any = None,
    times: Any = None,
    method: Method | None = None,
    parallel: bool = False,
) -> Float[Array, "*batch"]:
    """log p(ys) of each series, with no storage per step. The arguments are `filter`'s.

    Examples:
        >>> import jax, jaxfilter as jf
        >>> walk = jf.StateSpaceModel(jf.Gaussian(0, 1), jf.Linear(1, 1), jf.Linear(1, 1))
        >>> gradient = jax.grad(jf.log_likelihood)(walk, [1, float("nan"), 3])
        >>> print(f"{gradient.transition.cov:.4f}")
        0.2245
    """
    data, rule = read_data(model, ys, inputs, times), read_rule(method, None, parallel)
    return reported(*_log_likelihood(model, data, rule))


def forecast(
    model: StateSpaceModel,
    ys: Any,
    steps: int,
    inputs: Any = None,
    times: Any = None,
    method: Method | None = None,
    parallel: bool = False,
) -> Forecast:
    """The distribution of the next `steps` observations and states.

    `inputs`, `times` and `PerStep` arrays must cover the series and then the forecast.

    Examples:
        >>> import jaxfilter as jf
        >>> walk = jf.StateSpaceModel(jf.Gaussian(0, 1), jf.Linear(1, 1), jf.Linear(1, 1))
        >>> lower, upper = jf.forecast(walk, [1, 2, 3], steps=2).interval(0.95)
        >>> print(f"{lower[1, 0]:.2f} to {upper[1, 0]:.2f}")
        -1.34 to 6.11
    """
    data = read_data(model, ys, inputs, times, future=(steps := check_count("steps", steps)))
    return reported(*_forecast(model, data, read_rule(method, None, parallel), steps=steps))


def read_covariances(covariances: Any) -> Detail:
    if covariances not in (True, False, "diagonal"):
        raise ValueError(f'covariances must be True, False or "diagonal", but is {covariances!r}.')
    return "diagonal" if covariances == "diagonal" else bool(covariances)


def estimate(
    problem: Problem, covariances: Detail, smooths: bool = False, extra: Sequence[str] = ()
) -> dict[str, Any]:
    """The fields of a result, and the `extra` outputs."""
    prefix, many = "smoothed_" * smooths, is_separated(problem.system)
    fields = {
        "mean": (f"{prefix}mean", True),
        "cov": (f"{prefix}cov", covariances is True),
        "_variance": (f"{prefix}variance", covariances == "diagonal"),
        "predicted_cov": ("predicted_cov", covariances is True),
        "_innovation_cov": ("innovation_cov", covariances is True and not many),
        "_normalised": ("normalised", not many),
    }
    fields |= {name: (name, True) for name in ("predicted_mean", "innovation", "rejected", *extra)}
    fields |= {"lag_one_cov": ("lag_one_cov", covariances is True)} if smooths else {}
    deferred = _deferred_names(problem) if covariances is True else []
    outputs = solve(problem, [name for name, wanted in fields.values() if wanted] + deferred)
    outputs["rejected"] = outputs["rejected"] > 0
    result: dict[str, Any] = {name: outputs[name] for name in ("log_likelihood", "status")}
    result["_deferred"] = _defer(problem, outputs) if deferred else None
    return result | {field: outputs.get(name) for field, (name, _) in fields.items()}


def _deferred_names(problem: Problem) -> list[str]:
    diffuse = problem.system.start.is_diffuse
    return ["predicted_finite", *["predicted_directions"] * diffuse] * is_separated(problem.system)


def _defer(problem: Problem, outputs: dict[str, Array]) -> Deferred:
    sensor, finite = problem.system.rows.stages[1], outputs["predicted_finite"]
    kept = (x[:, -finite.shape[-3] :] for x in (sensor.matrix, sensor.noise.cov))
    each = (jnp.broadcast_to(x, (math.prod(problem.batch), *x.shape[1:])) for x in kept)
    matrix, variances = (x.reshape(*problem.batch, *x.shape[1:]) for x in each)
    return Deferred(matrix, variances, finite, outputs.get("predicted_directions"))


@partial(jit_for_recent_shapes, static_argnames="covariances")
def _filter(
    model: StateSpaceModel, data: Data, rule: Rule, covariances: Detail
) -> tuple[Filtered, Array]:
    fields = estimate(load(model, data, rule), covariances)
    return Filtered(**fields), fields["status"]


@partial(jit_for_recent_shapes, static_argnames="covariances")
def _smooth(
    model: StateSpaceModel, data: Data, rule: Rule, covariances: Detail
) -> tuple[Smoothed, Array]:
    problem, restless = load(model, data, rule), None
    if rule.parallel and not model.is_linear:
        problem, restless = relinearise(problem)
    fields = estimate(problem, covariances, smooths=True)
    if restless is not None:
        fields = as_nonlinear(fields, restless, model)
    if covariances is True:
        fields["lag_one_cov"] = fields["lag_one_cov"][..., :-1, :, :]
    return Smoothed(**fields), fields["status"]


@jit_for_recent_shapes
def _log_likelihood(
    model: StateSpaceModel, data: Data, rule: Rule
) -> tuple[Float[Array, "*batch"], Int[Array, "*batch"]]:
    outputs = solve(load(model, data, rule), [])
    return outputs["log_likelihood"], outputs["status"]


@partial(jit_for_recent_shapes, static_argnames="steps")
def _forecast(model: StateSpaceModel, data: Data, rule: Rule, steps: int) -> tuple[Forecast, Array]:
    problem = load(model, data, rule, steps)
    deferred = _deferred_names(problem)
    names = ["expected", "predicted_mean", "predicted_cov"]
    outputs = solve(problem, names + (deferred or ["innovation_cov"]), keep_last=steps)
    cov = _defer(problem, outputs).cov() if deferred else outputs["innovation_cov"]
    mean, *state = (outputs[name] for name in names)
    return Forecast(mean, cov, Moments(*state), outputs["status"]), outputs["status"]
