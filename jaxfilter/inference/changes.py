"""The tangents of the outputs of all the series of a system, as one kernel."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxfilter import kernel
from jaxfilter.core import xla
from jaxfilter.core.batching import for_each
from jaxfilter.inference.collapse import is_separated
from jaxfilter.inference.routes import Route, have_same_gaps, plan_for, shares_covariances
from jaxfilter.inference.series import repays_sharing, suits_a_kernel, with_one_covariance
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
    return (
        {*names} <= WITH_TANGENTS
        and suits_a_kernel(system)
        and all(function.mode == "forward" for function in system.rows.functions)
    )


def changes_in(
    names: Names, system: System, changes: Outputs, failed: Bool[Array, " series"]
) -> Outputs:
    """Of all steps. In a batch, a series that `failed` would spoil every shared gradient."""
    plan = plan_for(system, Route(system.rows.y.shape[1], dense=False))
    names = tuple(name for name in names if name != "rejected")
    changes = {path: x for path, x in changes.items() if is_gradient(path)}

    def separately() -> Outputs:
        is_skipped = failed & (count_series(system) > 1)
        return for_each(partial(_in_one_kernel, plan, names), system, changes, is_skipped)

    if not (shares_covariances(system) and repays_sharing(system) and xla.on_cpu()):
        return separately()
    is_alike = have_same_gaps(system.rows.y) & ~failed.any()
    shared = partial(_in_blocks, plan, names, with_one_covariance(system), changes)
    return lax.cond(is_alike, shared, kernel.rarely(separately))


def _in_one_kernel(
    plan: Plan, names: Names, system: System, changes: Outputs, is_skipped: Array
) -> Outputs:
    fused = kernel.fuse(tangents, steps=0, derivatives=_by_a_dense_pass)
    return fused(*_by_steps(system, changes), is_skipped, plan, names)


def _in_blocks(plan: Plan, names: Names, system: System, changes: Outputs) -> Outputs:
    series = count_series(system)
    blocks = 2 * -(-series // 512)
    size = -(-series // blocks)
    own, shared = eqx.partition((system, changes), lambda x: len(x) > 1)
    shared = jax.tree.map(lambda x: x[0], shared)

    def blocked(x):
        x = jnp.pad(x, [(0, blocks * size - series)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(blocks, size, *x.shape[1:])

    def one(own):
        (start, rows, *_), changed = own
        rows, per_row = jax.tree.map(lambda x: x.swapaxes(0, 1), (rows, {k: x for k, x in changed.items() if k.startswith("rows.")}))
        own = System(start, rows), changed | per_row
        a, b = _by_steps(*own), _by_steps(*shared)
        return kernel.fuse(block, steps=(0, 1))(a[0], b[0], a[1:], b[1:], plan, names)

    found = jax.vmap(one)(jax.tree.map(blocked, own))
    return {k: x.swapaxes(1, 2).reshape(blocks * size, -1, *x.shape[3:])[:series] for k, x in found.items()}


def block(v, sv, c, sc, plan, names):
    def one(v, c):
        return tangents(merge(v, sv), *merge(c, sc), False, plan, names)
    return jax.vmap(one, (1, (1, 0, 0)), 1)(v, c)


def _by_steps(system, changes):
    per_row = {path: x for path, x in changes.items() if path.startswith("rows.")}
    varying, constant = eqx.partition((system.rows, per_row), lambda x: len(x) > 1)
    at_start = {path: x for path, x in changes.items() if path not in per_row}
    return varying, constant, system.start, at_start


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
