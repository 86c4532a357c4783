"""Run the passes, which are written for one series, on all the series of a system."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxfilter import kernel
from jaxfilter.core import xla
from jaxfilter.core.batching import for_each
from jaxfilter.kalman.backward import SMOOTHED
from jaxfilter.kalman.forward import TOTALS
from jaxfilter.kalman.passes import run_passes
from jaxfilter.kalman.recursion import merge
from jaxfilter.kalman.score import is_gradient
from jaxfilter.kalman.system import Plan, Rows, System
from jaxfilter.kernel.routines import Names, Outputs, count_series

_TAPED_MATRICES = 6
# A kernel for all the passes tapes whole series: on a CPU those in progress, and on a GPU all.
_MOST_TAPED_ON_A_CPU = 1 << 24
# A settled step is so quick that fresh memory for its tape would take most of the time.
_MOST_TAPED_IF_SETTLED = 1 << 22
_SERIES_IN_PROGRESS, LARGEST_IN_LANES = 32, 8
# Sharing compiles a second route, for unequal gaps. It gains with the series and with the size.
_FEWEST_SERIES_TO_SHARE, _LEAST_WORK_TO_SHARE, _LARGEST_UNSHARED = 16, 8000, 2


def repays_sharing(system: System) -> bool:
    """Whether to compute covariances once, rather than in each series' kernel."""
    series, size = count_series(system), _size(system)
    is_batch = series >= max(_FEWEST_SERIES_TO_SHARE, _LEAST_WORK_TO_SHARE / size**3)
    is_batch &= size > _LARGEST_UNSHARED
    return series > 1 and (not xla.suits_a_kernel(size) or (is_batch and xla.on_cpu()))


def with_one_covariance(system: System) -> System:
    """For series with the same covariances, which `vmap` then leaves unbatched."""
    start, first = system.start, jax.tree.map(lambda x: x[:1], system.start)
    return system._replace(
        start=first._replace(mean=start.mean, excess=start.excess),
        rows=system.rows._replace(seen=~jnp.isnan(system.rows.y[:1])),
    )


def run_shared(system: System, plan: Plan, names: Names) -> Outputs:
    system = with_one_covariance(system)
    # The derivative of a kernel would give each series its own gradient in every gain.
    fuses = suits_a_kernel(system) and not plan.dense and system.last_draws is None
    plan = plan._replace(schedule=plan.schedule._replace(fused=fuses, split=fuses))
    return _loop_by_loop(system, plan, names, count_taped(system, count_series(system)))


def run_separately(system: System, plan: Plan, names: Names) -> Outputs:
    """As one kernel, unless that would store too much."""
    series, taped = count_series(system), count_taped(system)
    if (fuses := suits_a_kernel(system)) and _fits_one_kernel(system, plan, names, taped):
        whole = plan._replace(schedule=plan.schedule._replace(kept=None))
        return last_steps(for_each(partial(_in_one_kernel, whole, names), system), plan)
    in_turn = takes_turns(system)
    pieces = not plan.dense and takes_pieces(system)
    plan = plan._replace(schedule=plan.schedule._replace(fused=fuses, pieces=pieces))
    return _loop_by_loop(system, plan, names, taped * (1 if in_turn else series), in_turn)


def takes_pieces(system: System) -> bool:
    """Whether only a wide network keeps a GPU from running a whole loop as a kernel."""
    return not (xla.on_cpu() or suits_a_kernel(system)) and xla.suits_a_kernel(_size(system))


def takes_turns(system: System) -> bool:
    """Whether series with loops of their own are quicker one by one than under `vmap`."""
    return _size(system) > LARGEST_IN_LANES and xla.on_cpu() and not system.rows.functions


def last_steps(outputs: Outputs, plan: Plan) -> Outputs:
    stepwise = [name for name in outputs if name not in TOTALS and not is_gradient(name)]
    return outputs | {name: outputs[name][:, -(plan.schedule.kept or 0) :] for name in stepwise}


def _loop_by_loop(
    system: System, plan: Plan, names: Names, taped: int, in_turn: bool = False
) -> Outputs:
    """`taped` is how many numbers a backward pass needs of each step."""
    whole = plan
    if _goes_back(names):
        # Padding would need draws of its own.
        steps = system.rows.y.shape[1] if system.last_draws is None else 1
        segments = xla.count_segments(steps, taped)
        whole = plan._replace(schedule=plan.schedule._replace(kept=None), segments=segments)
    passes = partial(run_passes, plan=whole, names=names)
    return last_steps(for_each(passes, system, in_turn=in_turn), plan)


def _in_one_kernel(plan: Plan, names: Names, system: System) -> Outputs:
    varying, constant = eqx.partition(system.rows, lambda x: len(x) > 1)
    return kalman(varying, system._replace(rows=constant), plan, names)


@partial(kernel.fuse, steps=0)
def kalman(varying: Rows, system: System, plan: Plan, names: Names) -> Outputs:
    return run_passes(system._replace(rows=merge(varying, system.rows)), plan, names)


def _size(system: System) -> int:
    """Many sources of noise count too."""
    sources = (part.noise.weights.shape[-1] // 2 for part in system.rows[:2] if part.noise)
    return max(*system.sizes, *sources)


def suits_a_kernel(system: System) -> bool:
    are_held = all(x.suits_a_kernel if xla.on_cpu() else x.is_small for x in system.rows.functions)
    return are_held and xla.suits_a_kernel(_size(system)) and system.rows.y.shape[1] > 1


def _goes_back(names: Names) -> bool:
    return any(is_gradient(name) or name in SMOOTHED for name in names)


def _fits_one_kernel(system: System, plan: Plan, names: Names, taped: int) -> bool:
    series, entries = count_series(system), taped * system.rows.y.shape[1]
    if plan.schedule.kept is not None and series * entries > _MOST_TAPED_ON_A_CPU:
        return False
    settles = plan.schedule.constant and series < _FEWEST_SERIES_TO_SHARE
    return not _goes_back(names) or tapes_fit(system, series, settles)


def tapes_fit(system: System, series: int, settles: bool = False) -> bool:
    """Whether one kernel has room for the tapes of so many series."""
    entries = count_taped(system) * system.rows.y.shape[1]
    if not xla.on_cpu():
        return series * entries <= xla.most_taped_on_a_gpu()
    in_progress = min(series, _SERIES_IN_PROGRESS if _size(system) <= LARGEST_IN_LANES else 2)
    return in_progress * entries <= (_MOST_TAPED_IF_SETTLED if settles else _MOST_TAPED_ON_A_CPU)


def count_taped(system: System, sharers: int = 0) -> int:
    """The numbers that a backward pass needs of each step, for one series or for `sharers`."""
    states = system.sizes[0]
    return states * (_TAPED_MATRICES * states + 2 * sharers)
