"""A forward and then a backward pass, with a tape for only one segment of a long series."""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from jaxfilter.factors.factor import Factor
from jaxfilter.kalman import loops
from jaxfilter.kalman.forward import begin, run_forward, totals
from jaxfilter.kalman.recursion import Pass, Recursion
from jaxfilter.kalman.system import Plan, Rows, System


class Backward(NamedTuple):
    """A backward pass.

    Attributes:
        recursion: Its rows are pairs of `Rows` and the forward pass's outputs.
        turn: The state and carry that it starts from, given the last predicted factor.
        unread: The fields of the forward pass's records that it does not need.
    """

    recursion: Recursion
    turn: Callable[[Factor], tuple[PyTree, PyTree]]
    unread: tuple[str, ...]


def round_trip(
    system: System, plan: Plan, names: Collection[str], backward: Backward
) -> tuple[tuple[PyTree, PyTree], dict[str, Array]]:
    """The backward pass's last state and carry, and both passes' outputs in `names`."""
    steps, segments = system.rows.y.shape[0], plan.segments
    taped = {*names, "decorrelated", *([] if "lookback" in backward.unread else ["predicted_mean"])}

    # jit traces each pass once, although its shapes may be needed first.
    @partial(jax.jit, inline=True)
    def there(beginning: tuple, rows: Rows) -> Pass:
        return run_forward(beginning, rows, plan, taped, backward.unread)

    @partial(jax.jit, inline=True)
    def back(later: tuple, rows: Rows, forward: Pass) -> tuple[tuple, dict[str, Array]]:
        inputs = rows, forward.outputs
        state, carry = later
        found = loops.run(backward.recursion, state, carry, inputs, plan.schedule, forward.tape)
        outputs = forward.outputs | found.outputs
        return (found.state, found.carry), {
            name: outputs[name] for name in outputs if name in names
        }

    first = begin(system.start, plan)
    if segments == 1:
        forward = there(first, system.rows)
        last, outputs = back(backward.turn(forward.state), system.rows, forward)
        return last, outputs | totals(forward.carry)

    length = -(-steps // segments)
    whole = pad_rows(system.rows, segments * length - steps)

    def cut(segment: Array | int) -> Rows:
        return jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, segment * length, length) if len(x) > 1 else x,
            whole,
        )

    # One loop goes out and back, so that both ways run the same compiled forward pass.
    # Two copies might round differently, and disagree about a pivot at a boundary.
    def visit(leg: Array, loop: tuple) -> tuple:
        starts, later, outputs = loop
        segment = jnp.minimum(leg, 2 * segments - 2 - leg)
        rows = cut(segment)
        forward = there(_get(starts, segment), rows)
        later = jax.tree.map(
            partial(jnp.where, leg < segments), backward.turn(forward.state), later
        )
        later, output = lax.cond(
            leg >= segments - 1,
            lambda: back(later, rows, forward),
            lambda: (later, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)),
        )
        starts = _put(starts, (forward.state, forward.carry), segment + 1)
        return starts, later, _put(outputs, output, segment)

    last = backward.turn(first[0])
    shapes = back.eval_shape(last, cut(0), there.eval_shape(first, cut(0)))[1]
    outputs = jax.tree.map(lambda x: lax.empty((segments, *x.shape), x.dtype), shapes)
    starts = jax.tree.map(lambda x: jnp.broadcast_to(x, (segments + 1, *x.shape)), first)
    starts, last, outputs = lax.fori_loop(0, 2 * segments - 1, visit, (starts, last, outputs))
    outputs = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:steps], outputs)
    return last, outputs | totals(_get(starts, segments)[1])


def pad_rows(rows: Rows, extra: int) -> Rows:
    """Add steps at which nothing is observed."""
    return padded(rows, extra)._replace(y=padded(rows.y, extra, jnp.nan))


def padded(arrays: PyTree, extra: int, value: float = 0) -> PyTree:
    def pad(array: Array) -> Array:
        widths = [(0, extra)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, widths, constant_values=value) if len(array) > 1 else array

    return jax.tree.map(pad, arrays)


def _get(rows: PyTree, index: Array | int) -> PyTree:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), rows)


def _put(rows: PyTree, row: PyTree, index: Array) -> PyTree:
    return jax.tree.map(lambda xs, x: lax.dynamic_update_index_in_dim(xs, x, index, 0), rows, row)
