"""Run the passes that a set of outputs needs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxfilter.kalman import loops, tangents
from jaxfilter.kalman.adjoint import without_overflow
from jaxfilter.kalman.backward import SMOOTHED, run_smoother
from jaxfilter.kalman.curvature import likelihood_step
from jaxfilter.kalman.feedback import run_feedback
from jaxfilter.kalman.forward import Record, begin, run_forward, totals
from jaxfilter.kalman.linearisation import needs_belief
from jaxfilter.kalman.methods import Method
from jaxfilter.kalman.recursion import Recursion, merge, reused, split, undivided
from jaxfilter.kalman.score import START_COV, START_MEAN, F, H, is_gradient, run_score
from jaxfilter.kalman.smoother_tangents import Later, after_the_last, smoother_step
from jaxfilter.kalman.system import Plan, Rows, System
from jaxfilter.kernel.cotangents import tangent_only
from jaxfilter.kernel.routines import Names, Outputs

Run: TypeAlias = Callable[[System, Names], Outputs]

TOTALS = ("log_likelihood", "coarseness", "stalled")
COVARIANCES = {"cov", "variance", "predicted_cov", "innovation_cov", *SMOOTHED[1:]}
WITH_TANGENTS = {
    *("mean", "predicted_mean", "smoothed_mean", "expected", "innovation", "normalised"),
    *("rejected", *COVARIANCES),
}
_TAPED = "predicted_mean", "mean", "decorrelated"


def run_passes(system: System, plan: Plan, names: Names) -> Outputs:
    outputs: Outputs = {}
    if any(map(is_gradient, names)):
        outputs = _run_gradients(system, plan, [x for x in names if x in TOTALS or is_gradient(x)])
    if left := [name for name in names if name not in outputs]:
        if any(name in SMOOTHED for name in left):
            outputs = run_smoother(system, plan, left) | outputs
        else:
            forward = run_forward(begin(system.start, plan), system.rows, plan, left)
            outputs = totals(forward.carry, "belief_mean" not in names) | forward.outputs | outputs
    return {name: outputs[name] for name in names}


def _run_gradients(system: System, plan: Plan, names: Sequence[str]) -> Outputs:
    """A series that diverges has no gradient, so that the others can still be learned from."""
    if plan.dense and _has_curvature(system, plan, names):
        outputs = _differentiated(partial(_changed_likelihood, plan=plan), system, names)
    elif plan.rule is None:
        outputs = run_score(system, plan, names)
    elif plan.dense:
        outputs = _differentiated(partial(run_passes, plan=plan, names=TOTALS), system, names)
    else:
        outputs = run_feedback(system, plan, [*names, "log_likelihood"])
    if plan.rule is None:
        return outputs
    failed = jnp.isnan(outputs["log_likelihood"])
    filler = jnp.where(jnp.isnan(system.start.mean).any(), jnp.nan, 0)
    return {
        name: jnp.where(failed, filler, x) if is_gradient(name) else x
        for name, x in outputs.items()
    }


def _differentiated(
    run: Callable[[System], Outputs], system: System, names: Sequence[str]
) -> Outputs:
    def total(values: Outputs) -> tuple[Array, Outputs]:
        found = run(system.replacing(values))
        return found["log_likelihood"], found

    values = {path: x for path, x in system.by_path().items() if path in names}
    gradients, outputs = jax.grad(total, has_aux=True)(values)
    return outputs | gradients


def _has_curvature(system: System, plan: Plan, names: Sequence[str]) -> bool:
    """Whether `likelihood_step` serves. A matrix may change what absorbs a diffuse state."""
    rows = system.rows
    if system.start.is_diffuse and (rows.functions or F in names or H in names):
        return False
    parts = (rows.transition, False), (rows.observation, True)
    return not (
        rows.fades or rows.seen is not None or any(needs_belief(plan.method, *x) for x in parts)
    )


def _changed_likelihood(system: System, plan: Plan) -> Outputs:
    """The totals, with exact derivatives of every order for the likelihood."""
    fixed = lax.stop_gradient(system)
    settles = plan.rule is None and system.rows.is_constant(0)
    plain = Plan(plan.schedule._replace(constant=settles), False, plan.rule)
    prior, _ = beginning = begin(fixed.start, plain)
    forward = run_forward(beginning, fixed.rows, plain, (*_TAPED, *TOTALS), unread=())
    first = tangents.of_the_prior(prior, system.start.mean, system.start.noise.cov)
    inputs = system.rows, forward.tape.records, forward.outputs
    terms = loops.run(_curving(plan.method), first, None, inputs, plan.schedule).outputs
    found = totals(forward.carry)
    return found | {"log_likelihood": found["log_likelihood"] + tangent_only(terms.sum())}


@reused
def _curving(method: Method) -> Recursion:
    def step(predicted: tangents.Change, inputs: tuple, _: None) -> tuple:
        row, *recorded = inputs
        return *likelihood_step(method, predicted, row, *without_overflow(recorded, row)), None

    return undivided(step)


def run_tangents(
    system: System, direction: tangents.Direction, plan: Plan, names: Names
) -> Outputs:
    """The tangents of outputs.

    They are linear in the `direction`, so JAX transposes this into one backward pass for them all.
    """
    prior, _ = beginning = begin(system.start, plan)
    forward = run_forward(beginning, system.rows, plan, _TAPED, unread=())
    varying, constant = split((system.rows, direction.rows))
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
    changes = direction.start.get(START_MEAN, zeros[0]), direction.start.get(START_COV, zeros)
    first = jax.jvp(partial(tangents.of_the_prior, prior), (zeros[0], zeros), changes)[1]
    steps, outputs = lax.scan(there, first, scanned)[1]
    if not any(name in SMOOTHED for name in names):
        return outputs
    return (
        outputs | lax.scan(back, after_the_last(forward.state), (scanned, steps), reverse=True)[1]
    )
