"""Run the passes that a set of outputs needs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxfilter.kalman.backward import SMOOTHED, run_smoother
from jaxfilter.kalman.curvature import changed_totals, has_curvature
from jaxfilter.kalman.feedback import run_feedback
from jaxfilter.kalman.forward import TOTALS, begin, run_forward, totals
from jaxfilter.kalman.score import is_gradient, run_score
from jaxfilter.kalman.system import Plan, System
from jaxfilter.kernel.routines import Names, Outputs

Run: TypeAlias = Callable[[System, Names], Outputs]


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
    if plan.dense and has_curvature(system, plan, names):
        outputs = _differentiated(partial(changed_totals, plan=plan), system, names)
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
