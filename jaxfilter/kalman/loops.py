"""The time loop that serves every filter, smoother and gradient."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxfilter import kernel
from jaxfilter.core import xla
from jaxfilter.core.repetition import anywhere
from jaxfilter.core.rounding import epsilon
from jaxfilter.kalman.recursion import (
    Pass,
    Recursion,
    Schedule,
    Tape,
    means_only,
    merge,
    reused,
    split,
)
from jaxfilter.kalman.system import Rows
from jaxfilter.kernel.pieces import in_pieces

_SETTLED_WITHIN_EPSILONS = 32
_FEWEST_CALM_STEPS = 4


def run(
    recursion: Recursion,
    state: PyTree,
    carry: PyTree,
    inputs: PyTree,
    schedule: Schedule,
    tape: Tape | None = None,
) -> Pass:
    """Run forwards, or backwards along a `tape`.

    Each input has a leading axis with one row per step, or one row for all steps.
    """
    if (kept := schedule.kept) is not None:
        schedule, quiet = schedule._replace(kept=None), _without_outputs(recursion)
        state, carry, *_ = run(quiet, state, carry, _cut(inputs, slice(-kept)), schedule)
        inputs = _cut(inputs, slice(-kept, None))
    if schedule.split:
        return _half_by_half(recursion, state, carry, inputs, schedule._replace(split=False), tape)
    varying, constant = split(inputs)
    loop = kernel.fuse(scan, steps=0) if schedule.fused and jax.tree.leaves(varying) else scan
    return loop((varying, tape), constant, state, carry, recursion, schedule)


def scan(
    scanned: tuple,
    constant: PyTree,
    state: PyTree,
    carry: PyTree,
    recursion: Recursion,
    schedule: Schedule,
) -> Pass:
    steps = next((x.shape[0] for x in jax.tree.leaves(scanned)), 1)
    # Outside a kernel, a GPU would stop at every step to ask whether to pause.
    if schedule.constant and xla.on_cpu():
        return _pausing_scan(scanned, constant, state, carry, recursion, steps)

    def step(both: tuple, rows: tuple) -> tuple[tuple, tuple]:
        row, taped = merge(rows[0], constant), rows[1]
        state, gains, record = recursion.covariance_step(both[0], row, taped and taped.records)
        carry, outputs = recursion.mean_step(both[1], gains, row)
        return (state, carry), (outputs, Tape(record, None))

    # Recomputing a step is faster than storing what its derivative needs.
    body = jax.checkpoint(in_pieces(step) if schedule.pieces else step, prevent_cse=False)
    last, made = lax.scan(body, (state, carry), scanned, _length(scanned), reverse=bool(scanned[1]))
    return Pass(*last, *made)


class _Watch(NamedTuple):
    """Tells when a covariance state has settled.

    Attributes:
        anchor: The state when it last moved by more than the tolerance.
        calm: For how many steps it has not.
    """

    state: PyTree
    anchor: PyTree
    calm: Array

    def moved(self, state: PyTree, repeats: Array, recursion: Recursion) -> "_Watch":
        """After a step, which `repeats` the one before if it has the same gaps."""
        stays = repeats & recursion.is_close(state, self.anchor, self._tolerance())
        anchor = jax.tree.map(partial(jnp.where, stays), self.anchor, state)
        return _Watch(state, anchor, jnp.where(stays, self.calm + 1, 0))

    def has_settled(self, steps: int) -> Array:
        """It takes longer in a longer series, so that a drift too slow to show in that time
        could not add up to more than √ε over all of it.
        """
        share = math.sqrt(_SETTLED_WITHIN_EPSILONS * self._tolerance())
        return self.calm >= jnp.maximum(_FEWEST_CALM_STEPS, jnp.asarray(steps) * share)

    def _tolerance(self) -> float:
        leaves = jax.tree.leaves(self.state)
        return _SETTLED_WITHIN_EPSILONS * epsilon(leaves[0]) if leaves else 0


def _pausing_scan(
    scanned: tuple, constant: PyTree, state: PyTree, carry: PyTree, recursion: Recursion, steps: int
) -> Pass:
    """It keeps its gains while the covariances have settled and the gaps repeat."""
    covariance_step = jax.jit(recursion.covariance_step, inline=True)  # traced once

    def pattern(row: PyTree, taped: Any) -> Array:
        return recursion.pattern(merge(row, constant)) if recursion.pattern else taped.slots

    def step(loop: tuple, rows: tuple) -> tuple[tuple, tuple]:
        (watch, _, count), before, carry = loop
        row, now = merge(rows[0], constant), pattern(*rows)
        repeats = (now == before).all()

        def renew() -> tuple:
            state, *made = covariance_step(watch.state, row, rows[1] and rows[1].records)
            return watch.moved(state, repeats, recursion), made, count + 1

        moves = anywhere(~(repeats & watch.has_settled(steps)))
        kept = _, (gains, record), count = lax.cond(moves, renew, lambda: loop[0])
        carry, outputs = recursion.mean_step(carry, gains, row)
        return (kept, now, carry), (outputs, Tape(record, count))

    row, taped = jax.tree.map(lambda x: x[0], scanned)
    _, *made = covariance_step.eval_shape(state, merge(row, constant), taped and taped.records)
    made, zero = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), made), jnp.int32(0)
    first = (_Watch(state, state, zero), made, zero), pattern(row, taped), carry
    ((watch, *_), _, carry), made = lax.scan(
        step, first, scanned, _length(scanned), reverse=bool(taped)
    )
    return Pass(watch.state, carry, *made)


def _half_by_half(
    recursion: Recursion,
    state: PyTree,
    carry: PyTree,
    inputs: PyTree,
    schedule: Schedule,
    tape: Tape | None,
) -> Pass:
    common = (
        inputs.for_covariances() if isinstance(inputs, Rows) else (inputs[0].for_covariances(),)
    )
    first_half, second_half = _halves(recursion)
    found = run(first_half, state, None, common, schedule, tape)
    plain, way = schedule._replace(constant=False), tape and Tape(None, None)
    means = run(second_half, None, carry, (found.outputs, inputs), plain, way)
    return found._replace(carry=means.carry, outputs=means.outputs)


@reused
def _halves(recursion: Recursion) -> tuple[Recursion, Recursion]:
    first = recursion._replace(mean_step=lambda _, gains, __: (None, gains))
    return first, means_only(lambda carry, _, both: recursion.mean_step(carry, *both))


def _length(scanned: tuple) -> int | None:
    """A single step has no arrays that could tell `lax.scan` its length."""
    return None if jax.tree.leaves(scanned) else 1


@reused
def _without_outputs(recursion: Recursion) -> Recursion:
    return recursion._replace(mean_step=lambda *x: (recursion.mean_step(*x)[0], None))


def _cut(inputs: PyTree, steps: slice) -> PyTree:
    return jax.tree.map(lambda x: x[steps] if len(x) > 1 else x, inputs)
