"""Run the passes that a set of outputs needs."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxfilter.kalman.backward import SMOOTHED, run_smoother
from jaxfilter.kalman.feedback import run_feedback
from jaxfilter.kalman.forward import begin, run_forward, totals
from jaxfilter.kalman.score import is_gradient, run_score
from jaxfilter.kalman.system import Plan, System
from jaxfilter.kernel.routines import Names, Outputs

Run: TypeAlias = Callable[[System, Names], Outputs]

TOTALS = ("log_likelihood", "coarseness", "stalled")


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
