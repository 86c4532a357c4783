"""Run a linear model in parallel in time.

A scan over blocks of steps gives each block the belief that it starts from, and the evidence
that follows it. The blocks are then separate series, which the usual passes run side by side.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxfilter.core.batching import for_each, fused_if_small
from jaxfilter.factors.covariance import Noise
from jaxfilter.kalman import spans
from jaxfilter.kalman.backward import SMOOTHED
from jaxfilter.kalman.passes import Run
from jaxfilter.kalman.round_trip import pad_rows
from jaxfilter.kalman.score import is_gradient
from jaxfilter.kalman.system import Rows, Stage, Start, System
from jaxfilter.kernel.routines import Names, Outputs, count_series

FEWEST_STEPS = 4
# Longer than the scan has levels, so that the scan's extra work does not show.
_LONGEST_BLOCK = 32


def run_in_parallel(system: System, names: Names, run: Run) -> Outputs:
    """`run` gives the outputs of all steps, in sequence."""
    series, steps = count_series(system), system.rows.y.shape[1]
    length = min(math.isqrt(steps), _LONGEST_BLOCK)
    blocks = -(-steps // length)
    rows = jax.tree.map(lambda x: _cut(x, series, blocks), _pad(system.rows, blocks * length))
    rows = rows._replace(y=jnp.broadcast_to(rows.y, (series * blocks, *rows.y.shape[1:])))
    backwards = tuple(name for name in names if name in SMOOTHED or is_gradient(name))
    before, after = _surroundings(rows, blocks, looks_ahead=bool(backwards))

    start = jax.tree.map(lambda x: _cut(x[:, None], series, blocks)[:, 0], system.start)
    start = for_each(fused_if_small(start_after, system.sizes[0]), start, before)

    found: Outputs = {}
    if forwards := tuple(name for name in names if name not in backwards):
        found |= run(System(start, rows), forwards)
    if backwards:
        found |= run(System(start, _followed_by(rows, after)), backwards)

    def join(name: str, x: Array) -> Array:
        x = x.reshape(series, blocks, *x.shape[1:])
        if x.ndim == 2:
            return x.sum(1) if name == "log_likelihood" else x.max(1)
        if name.startswith("start."):
            return x[:, 0]
        x = x[:, :, :length].reshape(series, -1, *x.shape[3:])
        if not is_gradient(name):
            return x[:, :steps]
        shape = system.by_path()[name].shape
        x = x.sum(1, keepdims=True) if shape[1] == 1 else x
        return x[:, *map(slice, shape[1:])]

    return {name: join(name, found[name]) for name in names}


def _pad(rows: Rows, steps: int) -> Rows:
    by_time = jax.tree.map(lambda x: x.swapaxes(0, 1), rows)
    return jax.tree.map(lambda x: x.swapaxes(0, 1), pad_rows(by_time, steps - len(by_time.y)))


def _cut(array: Array, series: int, blocks: int) -> Array:
    """With a series for each block, unless they all share the array."""
    if array.shape[:2] == (1, 1):
        return array
    array = jnp.broadcast_to(array, (series, *array.shape[1:]))
    if array.shape[1] == 1:
        return jnp.repeat(array, blocks, 0)
    return array.reshape(series * blocks, -1, *array.shape[2:])


def start_after(start: Start, span: Rows) -> Start:
    mean, factor, *_ = spans.follow(start.mean, start.factor(dense=False), span)
    noise = Noise(jnp.zeros_like(start.noise.cov), factor.basis, factor.weights)
    return Start(mean, noise, factor.diffuse)


def _surroundings(rows: Rows, blocks: int, looks_ahead: bool) -> tuple[Rows, Rows]:
    """For each block, the span of all before it, and if it `looks_ahead`, of all after it."""
    count, ways = len(rows.y), [-1, 1][: 1 + looks_ahead]
    own = for_each(spans.compose_in_turn, rows)
    own = jax.tree.map(lambda x: jnp.concatenate([x] * len(ways)), own)
    both = spans.accumulate(own, jnp.repeat(jnp.array(ways), count), blocks)
    return jax.tree.map(lambda x: x[:count], both), jax.tree.map(lambda x: x[-count:], both)


def _followed_by(rows: Rows, later: Rows) -> Rows:
    """With one more step, which observes the evidence of all later blocks."""
    sees, evidence = rows.stages[1], later.stages[1]
    (series, length, sensors), size = rows.y.shape, later.y.shape[1]
    width = max(sensors, size)

    def extend(own: Array, last: Array, widths: tuple[int, ...], filler: float = 0) -> Array:
        def widen(x: Array, steps: int) -> Array:
            gaps = [(0, 0), (0, 0), *((0, a - b) for a, b in zip(widths, x.shape[2:], strict=True))]
            return jnp.broadcast_to(
                jnp.pad(x, gaps, constant_values=filler), (series, steps, *widths)
            )

        return jnp.concatenate([widen(own, length), widen(last[:, None], 1)], 1)

    sources = max(sees.noise.weights.shape[-1], size)
    basis = extend(sees.noise.basis, evidence.noise.basis, (width, sources))
    weights = extend(sees.noise.weights, evidence.noise.weights, (sources,))
    nothing = jnp.zeros_like(later.y)
    sees = Stage(
        extend(sees.matrix, evidence.matrix, (width, size)),
        None if sees.offset is None else extend(sees.offset, nothing, (width,)),
        Noise(None, basis, weights),  # type: ignore[arg-type]
    )
    moves = _pad(rows, length + 1).stages[0]
    return Rows(moves, sees, extend(rows.y, later.y, (width,), jnp.nan))
