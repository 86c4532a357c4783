"""The tangents of the outputs of all the series of a system, as one kernel."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxfilter import kernel
from jaxfilter.core.batching import for_each
from jaxfilter.inference.collapse import is_separated
from jaxfilter.inference.routes import Route, plan_for, shares_covariances
from jaxfilter.inference.series import LARGEST_IN_LANES, repays_sharing, suits_a_kernel
from jaxfilter.kalman.passes import WITH_TANGENTS, run_passes, run_tangents
from jaxfilter.kalman.recursion import Schedule, merge
from jaxfilter.kalman.score import is_gradient
from jaxfilter.kalman.system import Plan, System
from jaxfilter.kernel.routines import Names, Outputs, count_series


def has_tangents(system: System, names: Names) -> bool:
    """Whether `changes_in` serves. The rest takes a dense pass."""
    fades = getattr(system.rows.transition, "forgetting", None) is not None
    if system.start.is_diffuse or system.last_draws is not None or fades or is_separated(system):
        return False
    # With many states, sharing the covariances of a dense pass gains more than a kernel does.
    shares = shares_covariances(system) and repays_sharing(system)
    return (
        {*names} <= WITH_TANGENTS
        and suits_a_kernel(system)
        and all(function.mode == "forward" for function in system.rows.functions)
        and not (shares and max(system.sizes) > LARGEST_IN_LANES)
    )


def changes_in(
    names: Names, system: System, changes: Outputs, failed: Bool[Array, " series"]
) -> Outputs:
    """Of all steps. In a batch, a series that `failed` would spoil every shared gradient."""
    plan = plan_for(system, Route(system.rows.y.shape[1], dense=False))
    names = tuple(name for name in names if name != "rejected")
    changes = {path: x for path, x in changes.items() if is_gradient(path)}
    fused = kernel.fuse(tangents, steps=0, derivatives=_by_a_dense_pass)

    def one(system: System, changes: Outputs, is_skipped: Array) -> Outputs:
        per_row = {path: x for path, x in changes.items() if path.startswith("rows.")}
        varying, constant = eqx.partition((system.rows, per_row), lambda x: len(x) > 1)
        at_start = {path: x for path, x in changes.items() if path not in per_row}
        return fused(varying, constant, system.start, at_start, is_skipped, plan, names)

    return for_each(one, system, changes, failed & (count_series(system) > 1))


def tangents(*arguments: Any) -> Outputs:
    return run_tangents(*_joined(*arguments))


def _by_a_dense_pass(*arguments: Any) -> Outputs:
    """The same values, with exact derivatives of their own."""
    system, changes, plan, names = _joined(*arguments)
    run = partial(run_passes, plan=Plan(Schedule(), True, plan.rule), names=names)
    arrays = {path: x for path, x in system.by_path().items() if path in changes}
    return jax.jvp(lambda x: run(system.replacing(x)), (arrays,), (changes,))[1]


def _joined(*arguments: Any) -> tuple:
    varying, constant, start, at_start, is_skipped, plan, names = arguments
    rows, per_row = merge(varying, constant)
    changes = jax.tree.map(lambda x: jnp.where(is_skipped, 0, x), at_start | per_row)
    return System(start, rows, None, plan.rule), changes, plan, names
