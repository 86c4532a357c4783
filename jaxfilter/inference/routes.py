"""Choose how to run the passes: shared or separately, in sequence or in parallel in time."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxfilter import kernel
from jaxfilter.core.batching import pick
from jaxfilter.inference.series import (
    LARGEST_IN_LANES,
    last_steps,
    repays_sharing,
    run_separately,
    run_shared,
    suits_a_kernel,
)
from jaxfilter.kalman.backward import SMOOTHED
from jaxfilter.kalman.forward import TOTALS
from jaxfilter.kalman.parallel import FEWEST_STEPS, run_in_parallel
from jaxfilter.kalman.recursion import Schedule
from jaxfilter.kalman.regression import run_regression
from jaxfilter.kalman.score import is_gradient
from jaxfilter.kalman.system import Plan, System
from jaxfilter.kernel.routines import Names, Outputs, count_series


class Route(NamedTuple):
    """How to run a system.

    Attributes:
        kept: For how many of the last steps to return outputs.
        dense: Whether the run is to be differentiated.
        parallel: Whether to run in parallel in time.
        alike: Whether diffuse states are alike, if that is known.
    """

    kept: int
    dense: bool
    parallel: bool = False
    alike: bool | None = None


def run_route(system: System, names: Names, route: Route) -> Outputs:
    """A series whose diffuse states turn out to be alike is run again, with them as unknowns.

    The output "alike" is 1 for such a series.
    """
    if route.alike is False or not may_be_alike(system):
        return _run_usual(system, names, route)
    watched = _with_sizes(system)
    if route.alike:
        return _run_augmented(watched, names, route)
    if (unknowns := system.start.unknowns) is not None:
        alike = unknowns.directions.any()
    elif route.dense:  # the derivative of a run that is thrown away could still be NaN
        plain = Route(system.rows.y.shape[1], False)
        alike = run_route(lax.stop_gradient(system), ("alike",), plain)["alike"].any()
    else:
        asked, names = names, tuple(name for name in names if name != "alike")
        found = _run_usual(watched, tuple(dict.fromkeys([*names, "coarseness"])), route)
        each, found = jnp.isinf(found["coarseness"]), {name: found[name] for name in names}
        again = partial(_run_augmented, watched, names, route, (each, found))
        found = lax.cond(each.any(), again, lambda: found) if names else found
        return found | {"alike": each.astype(system.rows.y.dtype)} if "alike" in asked else found
    return lax.cond(
        alike,
        lambda: _run_augmented(watched, names, route),
        lambda: _run_usual(system, names, route),
    )


def may_be_alike(system: System) -> bool:
    """Two states can be, only if the observation's matrix varies."""
    start, rows = system.start, system.rows
    if not start.is_diffuse or rows.functions:
        return False
    is_fixed = start.unknowns is None and rows.stages[1].matrix.shape[1] == 1
    return start.mean.shape[-1] > 1 + is_fixed


def _with_sizes(system: System) -> System:
    sensor = system.rows.stages[1]
    sizes = abs(lax.stop_gradient(sensor.matrix)).max(1, keepdims=True)
    return system._replace(rows=system.rows._replace(observation=sensor._replace(sizes=sizes)))


@kernel.rarely
def _run_augmented(
    system: System, names: Names, route: Route, usual: tuple[Array, Outputs] | None = None
) -> Outputs:
    """`usual` says which series are alike, and has the outputs of the others."""
    plan = plan_for(system, route)
    plan = plan._replace(schedule=plan.schedule._replace(constant=False), augmented=True)
    stepwise = tuple(x for x in names if x not in (*TOTALS, *SMOOTHED) and not is_gradient(x))
    if system.start.unknowns is not None or (stepwise and {*names} <= {*stepwise, *TOTALS}):
        return run_separately(system, plan, names)
    gated = ("rejected",) * (system.rule is not None and "rejected" not in names)
    filtered = run_separately(system, plan, stepwise + gated) if stepwise or gated else {}
    if system.rule is not None:
        y = jnp.where(filtered["rejected"][..., None] > 0, jnp.nan, system.rows.y)
        system = system._replace(rows=system.rows._replace(y=y), rule=None)
    others = tuple(name for name in names if name not in stepwise)

    def run(directions: System, names: Names) -> Outputs:
        plan = plan_for(directions, Route(directions.rows.y.shape[1], route.dense))
        is_large = directions.sizes[0] > LARGEST_IN_LANES and not route.dense
        shares = is_large or not suits_a_kernel(directions)
        return (run_shared if shares else run_separately)(directions, plan, names)

    def regress(index: Array) -> Outputs:
        return run_regression(jax.tree.map(lambda x: x[None], pick(system, index)), others, run)

    def if_alike(index: Array) -> Outputs:
        if usual is None:
            return regress(index)
        kept = {name: usual[1][name][index][None] for name in others}
        return lax.cond(usual[0][index], regress, lambda _: kept, index)

    found = lax.map(if_alike, jnp.arange(count_series(system)))
    return {name: filtered[name] if name in stepwise else found[name][:, 0] for name in names}


def _run_usual(system: System, names: Names, route: Route) -> Outputs:
    plan = plan_for(system, route)
    if route.parallel and not route.dense and system.rows.y.shape[1] >= FEWEST_STEPS:

        def run_blocks(blocks: System, names: Names) -> Outputs:
            return run_separately(
                blocks, plan_for(blocks, Route(blocks.rows.y.shape[1], False)), names
            )

        return last_steps(run_in_parallel(system, names, run_blocks), plan)
    shared, separately = (partial(run, system, plan, names) for run in (run_shared, run_separately))
    if not (shares_covariances(system) and repays_sharing(system)):
        return separately()
    if len(system.rows.y) == 1:
        return shared()
    return lax.cond(have_same_gaps(system.rows.y), shared, kernel.rarely(separately))


def plan_for(system: System, route: Route) -> Plan:
    rows = system.rows
    constant = system.rule is None and not route.dense and rows.is_constant(1)
    schedule = Schedule(constant, route.kept if route.kept < rows.y.shape[1] else None)
    # A sample is a function of the factors themselves, so those are differentiated.
    return Plan(schedule, route.dense and system.last_draws is None, system.rule)


def shares_covariances(system: System) -> bool:
    start = system.start._replace(mean=None, excess=None)  # type: ignore[arg-type]
    return system.rule is None and count_series((system.rows.for_covariances(), start)) == 1


def have_same_gaps(ys: Float[Array, "series steps sensors"]) -> Bool[Array, ""]:
    def compare() -> Bool[Array, ""]:
        return (jnp.isnan(ys) == jnp.isnan(ys[0])).all()

    # A sum is the quickest way to learn that there are no gaps at all.
    return lax.cond(jnp.isnan(lax.stop_gradient(ys).sum()), compare, lambda: jnp.array(True))
