"""Run a sweep on a user's model and data, and say how each series fared."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxfilter.core.angles import wrap
from jaxfilter.core.rounding import COARSEST_SPACING, epsilon
from jaxfilter.core.status import Status, first_of, flag
from jaxfilter.inference.assembly import as_observation_rows, assemble, prepare
from jaxfilter.inference.collapse import is_worth_collapsing, separated
from jaxfilter.inference.data import Data
from jaxfilter.inference.sweep import sweep
from jaxfilter.kalman.forward import TOTALS
from jaxfilter.kalman.methods import Rule
from jaxfilter.kalman.system import System
from jaxfilter.models.parameters import shape_at_a_step
from jaxfilter.models.state_space import StateSpaceModel


class Problem(NamedTuple):
    """A system, the faults found while assembling it, the leading axes of `ys`, and how to run."""

    system: System
    status: Int[Array, " #series"]
    batch: tuple[int, ...]
    parallel: bool = False


def load(model: StateSpaceModel, data: Data, rule: Rule, future: int = 0) -> Problem:
    """The problem, with `future` unobserved steps added at the end."""
    model, data = prepare(model, data)
    data = data._replace(ys=as_observation_rows(model, data))
    system, status = assemble(model, data, future)
    # Every method is the Kalman filter on a linear model.
    if not model.is_linear or rule.gate is not None:
        system = system._replace(rule=rule)
    elif _has_many_separate_sensors(model, system):
        system = separated(system)
    return Problem(system, status, data.ys.shape[:-2], rule.parallel)


def _has_many_separate_sensors(model: StateSpaceModel, system: System) -> bool:
    sensor: Any = model.observation
    rank = len(shape_at_a_step(sensor.cov))
    return rank < 2 and sensor.driving is None and is_worth_collapsing(*system.sizes)


def solve(problem: Problem, names: Sequence[str], keep_last: int | None = None) -> dict[str, Array]:
    """The named outputs, log-likelihood, coarseness and status, in the shape of the batch."""
    system, status, batch, parallel = problem
    rows = system.rows
    outputs = sweep(system, [*names, *TOTALS], keep_last, parallel)
    failed = jnp.isnan(outputs["log_likelihood"])
    # Only a failure is worth a second pass over the data.
    infinite = lax.cond(
        failed.any(), lambda: failed & jnp.isinf(rows.y).any((1, 2)), lambda: failed
    )
    # A NaN spreads along its pass, so it shows at one end or the other.
    for name in names:
        if name.endswith(("mean", "cov")):
            ends = jnp.isnan(outputs[name][:, 0]) | jnp.isnan(outputs[name][:, -1])
            failed |= ends.reshape(len(ends), -1).any(1)
        if name.endswith("mean"):
            outputs[name] = wrap(outputs[name], rows.transition.angles, axis=-1)
    if "expected" in names and rows.functions:
        failed |= jnp.isnan(outputs["expected"]).any((1, 2))
    status |= flag(Status.INFINITE_DATA, infinite)
    trouble = explain(not rows.functions, failed, outputs.pop("stalled"), outputs["coarseness"])
    outputs["status"] = add_trouble(status, trouble)
    return {name: x.reshape((*batch, *x.shape[1:])) for name, x in outputs.items()}


def explain(
    linear: bool,
    failed: Bool[Array, "..."],
    stalled: Float[Array, "..."] | None = None,
    coarseness: Float[Array, "..."] | None = None,
) -> Int[Array, "..."]:
    """The status of a computation whose arguments were sound."""
    status = flag(Status.OVERFLOW if linear else Status.DIVERGED, failed)
    if stalled is not None:
        status = first_of(flag(Status.TOO_MANY_STEPS, stalled > 0), status)
    if coarseness is None:
        return status
    coarse = coarseness > (COARSEST_SPACING / epsilon(coarseness)) ** 2
    return first_of(status, flag(Status.LOW_PRECISION, coarse))


def add_trouble(status: Int[Array, "..."], trouble: Int[Array, "..."]) -> Int[Array, "..."]:
    """A fault in the arguments explains any trouble, but coarse times do not."""
    return jnp.where(status & ~Status.COARSE_TIMES.value, status, status | trouble)
