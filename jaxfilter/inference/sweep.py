"""Choose the passes, the layout and the derivative rule for a set of outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxfilter.core import batching, xla
from jaxfilter.core.batching import Names, Outputs
from jaxfilter.core.factor import differentiate_densely
from jaxfilter.core.lanes import spread
from jaxfilter.core.recursion import Schedule
from jaxfilter.inference.backward import SMOOTHED, run_smoother
from jaxfilter.inference.feedback import run_feedback
from jaxfilter.inference.forward import begin, run_forward, totals
from jaxfilter.inference.score import is_gradient, run_score
from jaxfilter.inference.system import Plan, Start, System
from jaxfilter.inference.widening import may_be_alike, widen

_TOTALS = ("log_likelihood", "coarseness", "stalled")
# Beyond this many numbers in a function, a gradient for each series costs too much.
_MOST_SCORED_CONSTANTS = 512
# The axes of each output that has a row per step, in states (n) and sensors (m).
_AXES = {
    "mean": "n",
    "cov": "nn",
    "predicted_mean": "n",
    "predicted_cov": "nn",
    "expected": "m",
    "innovation": "m",
    "normalised": "m",
    "rejected": "",
    "innovation_cov": "mm",
    "gain": "nm",
    "smoothed_mean": "n",
    "smoothed_cov": "nn",
    "lag_one_cov": "nn",
}


def sweep(system: System, names: Sequence[str], keep_last: int | None = None) -> Outputs:
    """The named outputs for each series, and for all steps or only the last ones."""
    routine, functions = Sweep(keep_last or system.rows.y.shape[1]), system.rows.functions
    constants = sum(leaf.size for leaf in jax.tree.leaves(functions))
    if constants <= _MOST_SCORED_CONSTANTS and not any(f.jaxpr.effects for f in functions):
        return batching.call(routine, system, tuple(names))

    # JAX's own rules share a network's weights between series, and keep what is printed.
    def run(system: System, dense: bool) -> Outputs:
        if not dense or batching.count_series(system) == 1:
            return routine.run(system, tuple(names), tuned=False, dense=dense)
        values = run(lax.stop_gradient(system), dense=False)
        return routine.run_for_derivatives(system, tuple(names), values)

    return differentiate_densely(run, system)


@dataclass(frozen=True)
class Sweep:
    """The `batching.Routine` behind every call on whole series."""

    kept: int

    def shape(self, arguments: System, name: str) -> tuple[int, ...]:
        if name in _TOTALS:
            return ()
        if is_gradient(name):
            return arguments.by_path()[name].shape[1:]
        states, sensors = _sizes(arguments)
        return self.kept, *(states if axis == "n" else sensors for axis in _AXES[name])

    def evaluate(self, arguments: System, names: Names, on_cpu: bool) -> Outputs:
        return self.run(arguments, names, tuned=on_cpu, dense=False)

    def jvp(
        self, arguments: System, tangents: Sequence[Array | None], names: Names
    ) -> tuple[Outputs, Outputs]:
        """The likelihood's tangent comes from the score, and the rest from a dense pass."""
        arrays = arguments.by_path()
        moving = {path: t for path, t in zip(arrays, tangents, strict=True) if t is not None}
        scored = [path for path in moving if is_gradient(path) and "log_likelihood" in names]
        wanted = dict.fromkeys([*names, *scored, "log_likelihood"])
        outputs = batching.call(self, arguments, tuple(wanted))

        changes: Outputs = {}
        if scored:
            changes["log_likelihood"] = jnp.asarray(
                sum(_inner_product(outputs[path], moving[path]) for path in scored)
            )
        if others := tuple(name for name in names if name not in _TOTALS):

            def differentiable(values: dict[str, Array]) -> Outputs:
                return self.run_for_derivatives(arguments.replacing(values), others, outputs)

            values = {path: arrays[path] for path in moving}
            changes |= jax.jvp(differentiable, (values,), (moving,))[1]
        return outputs, changes

    def run_for_derivatives(self, system: System, names: Names, values: Outputs) -> Outputs:
        """A dense pass, in which the series whose `values` diverged keep those, as constants.

        A sound series runs in their place. Their NaN would reach every shared parameter.
        """
        if not system.rows.functions or batching.count_series(system) == 1:
            return self.run(system, names, tuned=False, dense=True)
        diverged = jnp.isnan(values["log_likelihood"])

        def replace(new: Array, old: Array) -> Array:
            return jnp.where(diverged.reshape(-1, *[1] * (old.ndim - 1)), new, old)

        stand_in = jnp.argmin(diverged)
        system = jax.tree.map(lambda x: replace(x[stand_in], x) if len(x) > 1 else x, system)
        outputs = self.run(system, names, tuned=False, dense=True)
        return {name: replace(values[name], outputs[name]) for name in names}

    def run(self, system: System, names: Names, tuned: bool, dense: bool) -> Outputs:
        """Run one covariance recursion for all series if they allow it."""
        rows, start, rule = system.rows, system.start, system.rule
        steps, series, size = rows.y.shape[1], batching.count_series(system), max(_sizes(system))
        stages = [stage._replace(offset=None) for stage in rows.stages] if rule is None else None
        constant = rule is None and all(array.shape[1] == 1 for array in jax.tree.leaves(stages))
        tuned &= all(function.inlines for function in rows.functions)
        schedule = Schedule(steps, self.kept, tuned, constant, tuned and xla.is_small(size))
        # A sample is a function of the factors themselves, so those are differentiated.
        dense &= system.last_draws is None

        can_share = rule is None and batching.count_series((stages, start.noise, start.flat)) == 1
        same_gaps = can_share and (len(rows.y) == 1 or _have_same_gaps(rows.y))
        shift: Array | float = 0
        if may_be_alike(system):
            start, shift = widen(system, series, same_gaps, _normalised_innovations)

        def run(shared: bool, settles: bool = constant) -> Outputs:
            heavy = bool(rows.functions)
            lanes = xla.group_size(series, size, shared, settles, heavy) if tuned else series
            passes = partial(
                _run_passes, plan=Plan(schedule, lanes, shared, dense, rule), names=names
            )
            noise, flat = jax.tree.map(lambda x: x[:1] if shared else x, start[1:])
            started = system._replace(start=Start(start.mean, noise, flat))
            return batching.in_groups(passes, started, lanes, schedule.one_kernel)

        if isinstance(same_gaps, bool):
            outputs = run(shared=same_gaps)
        else:
            outputs = lax.cond(
                same_gaps, lambda: run(shared=True), lambda: run(shared=False, settles=False)
            )
        return {name: x + shift if name == "log_likelihood" else x for name, x in outputs.items()}


def _normalised_innovations(system: System) -> Float[Array, "series steps sensors"]:
    """Of series with the same covariances, by the loop that compiles soonest."""
    series, steps, _ = system.rows.y.shape
    plan = Plan(Schedule(steps, steps, False, False, False), series, True, False, None)
    passes = partial(_run_passes, plan=plan, names=("normalised",))
    return batching.in_groups(passes, system, series, False)["normalised"]


def _have_same_gaps(ys: Float[Array, "series steps sensors"]) -> Bool[Array, ""]:
    def compare() -> Bool[Array, ""]:
        return (jnp.isnan(ys) == jnp.isnan(ys[0])).all()

    # A sum is the quickest way to learn that there are no gaps at all.
    return lax.cond(jnp.isnan(lax.stop_gradient(ys).sum()), compare, lambda: jnp.array(True))


def _run_passes(system: System, plan: Plan, names: Names) -> Outputs:
    outputs: Outputs = {}
    if any(map(is_gradient, names)):
        run = run_score if plan.rule is None else _run_relinearised_score
        outputs = run(system, plan, [name for name in names if name not in _AXES])
    if left := [name for name in names if name not in outputs]:
        if any(name in SMOOTHED for name in left):
            outputs = run_smoother(system, plan, left) | outputs
        else:
            forward = run_forward(begin(system.start, plan), system.rows, plan, left)
            outputs = totals(forward.carry) | forward.outputs | outputs
    return {name: outputs[name] for name in names}


def _run_relinearised_score(system: System, plan: Plan, names: Sequence[str]) -> Outputs:
    """A series that diverges has no gradient, so that the others can still be learned from."""
    if plan.dense:  # for second derivatives, which the hand-written pass does not have
        arrays = system.by_path()

        def total(values: Outputs) -> tuple[Array, Outputs]:
            found = _run_passes(system.replacing(values), plan, _TOTALS)
            return found["log_likelihood"].sum(), found

        values = {name: spread(arrays[name], plan.lanes) for name in names if is_gradient(name)}
        gradients, outputs = jax.grad(total, has_aux=True)(values)
        outputs |= gradients
    else:
        outputs = run_feedback(system, plan, [*names, "log_likelihood"])
    diverged = jnp.isnan(outputs["log_likelihood"]) & ~jnp.isnan(system.start.mean).any(0)
    return {
        name: jnp.where(diverged, 0, x) if is_gradient(name) else x for name, x in outputs.items()
    }


def _sizes(system: System) -> tuple[int, int]:
    """The numbers of states and sensors."""
    return system.start.mean.shape[-1], system.rows.y.shape[-1]


def _inner_product(gradient: Array, tangent: Array) -> Array:
    return (gradient * tangent).sum(tuple(range(1, gradient.ndim)))
