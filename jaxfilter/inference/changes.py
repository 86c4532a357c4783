"""The tangents of the outputs of all the series of a system, as one kernel."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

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
from jaxfilter.inference.series import (
    count_taped,
    repays_sharing,
    suits_a_kernel,
    takes_pieces,
    takes_turns,
    tapes_fit,
    with_one_covariance,
)
from jaxfilter.kalman.passes import run_passes
from jaxfilter.kalman.recursion import Schedule, merge
from jaxfilter.kalman.score import is_gradient
from jaxfilter.kalman.system import Plan, System
from jaxfilter.kalman.tangent_pass import (
    COVARIANCES,
    WITH_TANGENTS,
    Direction,
    direction_of,
    run_tangents,
)
from jaxfilter.kernel.devices import is_spread
from jaxfilter.kernel.platforms import by_platform
from jaxfilter.kernel.routines import Names, Outputs, count_series

# Each block computes the covariances again. A larger one would leave a core's cache.
_MOST_SERIES_IN_A_BLOCK = 256


def has_tangents(system: System, names: Names) -> bool:
    """Whether `changes_in` serves. The rest takes a dense pass."""
    start, rows = system.start, system.rows
    if start.unknowns is not None or system.last_draws is not None or is_separated(system):
        return False
    # Only one kernel for each series keeps it on its own device.
    if is_spread(system) and _way_for_each(system).segments:
        return False
    return (
        {*names} <= WITH_TANGENTS
        and not (rows.fades or (start.is_diffuse and rows.functions))
        and all(function.mode == "forward" for function in rows.functions)
    )


class _Way(NamedTuple):
    """How to run some series. With no `segments`, each series or block takes one kernel."""

    segments: int | None = None
    fuses_loops: bool = False
    in_turn: bool = False
    pieces: bool = False


def changes_in(
    names: Names, system: System, changes: Outputs, failed: Bool[Array, " series"]
) -> Outputs:
    """Of all steps. In a batch, a series that `failed` would spoil every shared gradient."""
    plan = plan_for(system, Route(system.rows.y.shape[1], dense=False))
    direction = direction_of({path: x for path, x in changes.items() if is_gradient(path)})

    def separately(way: _Way) -> Outputs:
        arguments = system, direction, failed & (count_series(system) > 1)
        if way.segments is None:
            return for_each(partial(_fused, tangents, plan, names), *arguments)
        return _loop_by_loop(way, plan, names, *arguments)

    def shared(way: _Way) -> Outputs:
        if way.segments is None:
            return _in_blocks(plan, names, with_one_covariance(system), direction)
        return _loop_by_loop(way, plan, names, with_one_covariance(system), direction, False)

    def run(ways: tuple[_Way, _Way | None]) -> Outputs:
        if ways[1] is None:
            return separately(ways[0])
        are_sound = have_same_gaps(system.rows.y) & ~failed.any()
        rest = kernel.rarely(partial(separately, ways[0]))
        return lax.cond(are_sound, partial(shared, ways[1]), rest)

    return by_platform(lambda: (_way_for_each(system), _way_to_share(system)), run)


def _way_for_each(system: System) -> _Way:
    series, fuses, in_turn = count_series(system), suits_a_kernel(system), takes_turns(system)
    if fuses and tapes_fit(system, series):
        return _Way()
    taped = count_taped(system) * (1 if in_turn else series)
    return _Way(
        xla.count_segments(system.rows.y.shape[1], taped), fuses, in_turn, takes_pieces(system)
    )


def _way_to_share(system: System) -> _Way | None:
    if not (shares_covariances(system) and repays_sharing(system)) or is_spread(system):
        return None
    if suits_a_kernel(system) and tapes_fit(system, 2):
        return _Way()
    taped = count_taped(system, count_series(system))
    return _Way(xla.count_segments(system.rows.y.shape[1], taped))


def tangents(run: Callable, plan: Plan, names: Names, *arguments: Any) -> Outputs:
    system, direction, is_skipped = arguments
    return run(system, jax.tree.map(lambda x: jnp.where(is_skipped, 0, x), direction), plan, names)


def shared_tangents(run: Callable, plan: Plan, names: Names, *arguments: Any) -> Outputs:
    """For series on the last axis, of length 1 where they share. Their gradients sum inside."""
    own, shared = eqx.partition(arguments, lambda x: x.shape[-1] > 1)
    shared = jax.tree.map(lambda x: x[..., 0], shared)
    axes = {name: None if name in COVARIANCES else -1 for name in names}
    return jax.vmap(lambda own: run(*merge(own, shared), plan, names), -1, axes)(own)


def _in_blocks(plan: Plan, names: Names, system: System, direction: Direction) -> Outputs:
    series = count_series(system)
    blocks = 2 * -(-series // (2 * _MOST_SERIES_IN_A_BLOCK))  # an even number, for the threads

    def blocked(array: Array) -> Array:
        if len(array) == 1:
            return array[..., None]
        padded = jnp.pad(array, [(0, -series % blocks)] + [(0, 0)] * (array.ndim - 1))
        return jnp.moveaxis(padded.reshape(blocks, -1, *array.shape[1:]), 1, -1)

    def joined(name: str, array: Array) -> Array:
        if name in COVARIANCES:
            return jnp.broadcast_to(array[0], (series, *array.shape[1:]))
        return jnp.moveaxis(array, -1, 1).reshape(-1, *array.shape[1:-1])[:series]

    arguments = jax.tree.map(blocked, (system, direction))
    found = for_each(partial(_fused, shared_tangents, plan, names), *arguments)
    return {name: joined(name, array) for name, array in found.items()}


def _loop_by_loop(way: _Way, plan: Plan, names: Names, *arguments: Any) -> Outputs:
    schedule = plan.schedule._replace(fused=way.fuses_loops, pieces=way.pieces)
    plan = plan._replace(schedule=schedule, segments=way.segments or 1)
    return _twinned(each_in_its_loops, "plain")(plan, names, way.in_turn, *arguments)


def each_in_its_loops(
    run: Callable, plan: Plan, names: Names, in_turn: bool, *arguments: Any
) -> Outputs:
    return for_each(partial(tangents, run, plan, names), *arguments, in_turn=in_turn)


def _fused(
    function: Callable, plan: Plan, names: Names, system: System, direction: Direction, *others: Any
) -> Outputs:
    """A kernel takes the arrays that have a row for each step apart from the rest."""
    varying, (rows, changes) = eqx.partition((system.rows, direction.rows), lambda x: len(x) > 1)
    rest = system._replace(rows=rows), direction._replace(rows=changes), *others
    form = None if function is tangents else "rolled"
    return _twinned(_joining(function), form, steps=2)(plan, names, varying, *rest)


@functools.cache
def _joining(function: Callable) -> Callable:
    @functools.wraps(function)
    def joined(run: Callable, plan: Plan, names: Names, varying: tuple, *rest: Any) -> Outputs:
        system, direction, *others = rest
        rows, changes = merge(varying, (system.rows, direction.rows))
        both = system._replace(rows=rows), direction._replace(rows=changes)
        return function(run, plan, names, *both, *others)

    return joined


@functools.cache
def _twinned(function: Callable, form: Any, steps: Any = ()) -> Callable:
    """Its derivatives are those of a dense pass, which has the same values."""
    own = functools.wraps(function)(partial(function, run_tangents))
    return kernel.fuse(own, steps, derivatives=partial(function, _by_a_dense_pass), form=form)


def _by_a_dense_pass(system: System, direction: Direction, plan: Plan, names: Names) -> Outputs:
    run = partial(run_passes, plan=Plan(Schedule(), True, plan.rule), names=names)
    changes = direction.start | direction.rows
    arrays = {path: x for path, x in system.by_path().items() if path in changes}
    return jax.jvp(lambda x: run(system.replacing(x)), (arrays,), (changes,))[1]
