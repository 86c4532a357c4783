"""Run the passes that a set of outputs needs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxfilter.kalman import tangents
from jaxfilter.kalman.adjoint import without_overflow
from jaxfilter.kalman.backward import SMOOTHED, run_smoother
from jaxfilter.kalman.feedback import run_feedback
from jaxfilter.kalman.forward import Record, begin, run_forward, totals
from jaxfilter.kalman.recursion import merge, split
from jaxfilter.kalman.score import START_COV, START_MEAN, is_gradient, run_score
from jaxfilter.kalman.smoother_tangents import Later, after_the_last, smoother_step
from jaxfilter.kalman.system import Plan, Rows, System
from jaxfilter.kernel.routines import Names, Outputs

Run: TypeAlias = Callable[[System, Names], Outputs]

TOTALS = ("log_likelihood", "coarseness", "stalled")
WITH_TANGENTS = {
    *("mean", "cov", "variance", "predicted_mean", "predicted_cov"),
    *("expected", "innovation", "innovation_cov", "normalised", "rejected", *SMOOTHED),
}
_TAPED = "predicted_mean", "mean", "decorrelated"


def run_passes(system: System, plan: Plan, names: Names) -> Outputs:
    outputs: Outputs = {}
    if any(map(is_gradient, names)):
        run = run_score if plan.rule is None else _run_relinearised_score
        outputs = run(system, plan, [x for x in names if x in TOTALS or is_gradient(x)])
    if left := [name for name in names if name not in outputs]:
        if any(name in SMOOTHED for name in left):
            outputs = run_smoother(system, plan, left) | outputs
        else:
            forward = run_forward(begin(system.start, plan), system.rows, plan, left)
            outputs = totals(forward.carry, "belief_mean" not in names) | forward.outputs | outputs
    return {name: outputs[name] for name in names}


def _run_relinearised_score(system: System, plan: Plan, names: Sequence[str]) -> Outputs:
    """A series that diverges has no gradient, so that the others can still be learned from."""
    if plan.dense:  # for second derivatives, which the hand-written pass does not have
        arrays = system.by_path()

        def total(values: Outputs) -> tuple[Array, Outputs]:
            found = run_passes(system.replacing(values), plan, TOTALS)
            return found["log_likelihood"], found

        values = {name: arrays[name] for name in names if is_gradient(name)}
        gradients, outputs = jax.grad(total, has_aux=True)(values)
        outputs |= gradients
    else:
        outputs = run_feedback(system, plan, [*names, "log_likelihood"])
    failed = jnp.isnan(outputs["log_likelihood"])
    filler = jnp.where(jnp.isnan(system.start.mean).any(), jnp.nan, 0)
    return {
        name: jnp.where(failed, filler, x) if is_gradient(name) else x
        for name, x in outputs.items()
    }


def run_tangents(system: System, changes: Outputs, plan: Plan, names: Names) -> Outputs:
    """The tangents of outputs, from the `changes` in arrays of the system.

    They are linear in those, so JAX transposes this into one backward pass for all the outputs.
    """
    prior, _ = beginning = begin(system.start, plan)
    forward = run_forward(beginning, system.rows, plan, _TAPED, unread=())
    per_row = {path: x for path, x in changes.items() if path.startswith("rows.")}
    varying, constant = split((system.rows, per_row))
    scanned, method = (varying, forward.tape.records, forward.outputs), plan.method

    def read(scanned: tuple) -> tuple[Rows, Outputs, Record, Outputs]:
        row, changed = merge(scanned[0], constant)
        return row, changed, *without_overflow(scanned[1:], row)

    @partial(jax.checkpoint, prevent_cse=False)
    def there(predicted: tangents.Change, scanned: tuple) -> tuple:
        return tangents.filter_step(method, predicted, *read(scanned), names)

    def back(later: Later, scanned: tuple) -> tuple[Later, Outputs]:
        row, _, record, taped = read(scanned[0])
        return smoother_step(later, scanned[1], row, record, taped["decorrelated"], names)

    zeros = jnp.zeros_like(prior.basis)
    at_start = changes.get(START_MEAN, zeros[0]), changes.get(START_COV, zeros)
    steps, outputs = lax.scan(there, tangents.of_the_prior(prior, *at_start), scanned)[1]
    if not any(name in SMOOTHED for name in names):
        return outputs
    return (
        outputs | lax.scan(back, after_the_last(forward.state), (scanned, steps), reverse=True)[1]
    )
