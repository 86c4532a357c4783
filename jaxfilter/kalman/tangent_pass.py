"""The tangents of a series' outputs.

They are linear in the changes, so JAX transposes this into one backward pass for all the outputs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from jaxfilter.kalman import loops
from jaxfilter.kalman.adjoint import without_overflow
from jaxfilter.kalman.backward import SMOOTHED
from jaxfilter.kalman.forward import begin, run_forward
from jaxfilter.kalman.methods import Method
from jaxfilter.kalman.recursion import Recursion, Tape, merge, reused, undivided
from jaxfilter.kalman.round_trip import pad_rows, padded
from jaxfilter.kalman.score import START_COV, START_MEAN
from jaxfilter.kalman.smoother_tangents import Later, after_the_last, smoother_step
from jaxfilter.kalman.system import Plan, System
from jaxfilter.kalman.tangents import TAPED, filter_step, of_the_prior
from jaxfilter.kernel.routines import Names, Outputs

COVARIANCES = {"cov", "variance", "predicted_cov", "innovation_cov", *SMOOTHED[1:]}
WITH_TANGENTS = {
    *("mean", "predicted_mean", "smoothed_mean", "expected", "innovation", "normalised"),
    *("rejected", *COVARIANCES),
}


class Direction(NamedTuple):
    """Changes in a system's arrays, by their paths."""

    start: Outputs
    rows: Outputs


def direction_of(changes: Outputs) -> Direction:
    rows = {path: x for path, x in changes.items() if path.startswith("rows.")}
    return Direction({path: x for path, x in changes.items() if path not in rows}, rows)


def run_tangents(system: System, direction: Direction, plan: Plan, names: Names) -> Outputs:
    """A long series takes segments, each of which records its steps again when it needs them."""
    schedule, segments = plan.schedule._replace(constant=False), plan.segments
    filtering, smoothing = _recursions(plan.method, names)

    def there(start: tuple, inputs: tuple) -> tuple[tuple, tuple, Outputs]:
        forward = run_forward(start[0], inputs[0], plan, TAPED, unread=())
        if segments > 1:  # two versions of this pass might disagree about a pivot at a boundary
            forward = lax.optimization_barrier(forward)
        recorded = *inputs, forward.tape.records, forward.outputs
        found = loops.run(filtering, start[1], None, recorded, schedule)
        changes, outputs = found.outputs
        return ((forward.state, forward.carry), found.state), (*recorded, changes), outputs

    def back(later: Later, recorded: tuple) -> tuple[Later, Outputs]:
        found = loops.run(smoothing, later, None, recorded, schedule, Tape(None, None))
        return found.state, found.outputs

    prior, _ = beginning = begin(system.start, plan)
    zeros, smooths = jnp.zeros_like(prior.basis), any(name in SMOOTHED for name in names)
    changes = direction.start.get(START_MEAN, zeros[0]), direction.start.get(START_COV, zeros)
    change = jax.jvp(partial(of_the_prior, prior), (zeros[0], zeros), changes)[1]
    first = beginning, (change, zeros[0] if system.start.is_diffuse else None)
    if segments == 1:
        ((last, _), _), recorded, outputs = there(first, (system.rows, direction.rows))
        return outputs | (back(after_the_last(last), recorded)[1] if smooths else {})

    def out(start: tuple, inputs: tuple, _: Any) -> tuple:
        following, _, outputs = there(start, inputs)
        return following, (start, outputs)

    def home(later: Later, inputs: tuple, start: tuple) -> tuple:
        return back(later, there(start, inputs)[1])

    extra = -(steps := len(system.rows.y)) % segments
    inputs = pad_rows(system.rows, extra), padded(direction.rows, extra)
    ((last, _), _), (starts, outputs) = _by_segments(out, first, inputs, None, segments)
    if smooths:
        outputs |= _by_segments(home, after_the_last(last), inputs, starts, segments)[1]
    return {name: x.reshape(-1, *x.shape[2:])[:steps] for name, x in outputs.items()}


def _by_segments(
    run: Callable, state: PyTree, inputs: PyTree, starts: PyTree | None, count: int
) -> tuple:
    """Backwards, if it has the `starts` of a forward pass."""
    varying, constant = eqx.partition(inputs, lambda x: len(x) > 1)
    parts = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), varying)
    step = jax.checkpoint(lambda x, own: run(x, merge(own[0], constant), own[1]), prevent_cse=False)
    return lax.scan(step, state, (parts, starts), reverse=starts is not None)


@reused
def _recursions(method: Method, names: Names) -> tuple[Recursion, Recursion]:
    def filtering(predicted: tuple, inputs: tuple, _: None) -> tuple:
        row, changed, *recorded = inputs
        record, taped = without_overflow(recorded, row)
        return *filter_step(method, predicted, row, changed, record, taped, names), None

    def smoothing(later: Later, inputs: tuple, _: None) -> tuple:
        row, _, *recorded, changes = inputs
        record, taped = without_overflow(recorded, row)
        return *smoother_step(later, changes, row, record, taped["decorrelated"], names), None

    return undivided(filtering), undivided(smoothing)
