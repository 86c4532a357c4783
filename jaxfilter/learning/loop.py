"""The iteration loop behind every fit: it runs one job or thousands, and shows progress.

A step of a job evaluates its likelihood once. That is then compiled once, and jobs that
run side by side never wait for one another's line searches.
"""

import enum
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxfilter.core.arrays import is_traced
from jaxfilter.core.memory import check_fits, float_size
from jaxfilter.kernel import modes
from jaxfilter.learning.objective import choose

_SECONDS_BEFORE_PROGRESS = 2.0
_SECONDS_PER_UPDATE = 0.2
_FIRST_TURNS = 64
_ENDLESS = np.iinfo(np.int32).max


class Stop(enum.IntEnum):
    """Why a fit stopped. `Stop(int(fit.stop))` names it."""

    RUNNING = 0
    CONVERGED = 1
    MAX_STEPS = 2
    BLOCKED = 3
    FAILED = 4


class Report(NamedTuple):
    """How a job stands. `height` goes into the history, and the last `result` is kept."""

    stop: Int[Array, ""]
    steps: Int[Array, ""]
    height: Float[Array, ""]
    result: PyTree


class Jobs(Protocol):
    """A pytree of `count` jobs, of which `width` are to run side by side."""

    @property
    def count(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def max_steps(self) -> int: ...

    def begin(self, job: Int[Array, ""]) -> Any: ...
    def step(self, job: Int[Array, ""], state: Any) -> Any: ...
    def report(self, state: Any) -> Report: ...


class _Pool(NamedTuple):
    running: Int[Array, " width"]
    states: PyTree
    finished: Int[Array, ""]
    reports: Report
    history: Float[Array, "count steps"]


def iterate(jobs: Jobs, progress: bool) -> tuple[Report, Float[Array, "count steps"]]:
    """Each job's last report, and its height at the start and after each step, then NaN."""
    history = f"The history of {jobs.count:,} starts or series, with max_steps={jobs.max_steps:,},"
    check_fits(jobs.count * jobs.max_steps * float_size(), history, "Ask for fewer of either.")
    pool = _fill(jobs)
    if is_traced((jobs, pool)):
        pool = _advance(jobs, pool, np.int32(_ENDLESS))
    else:
        pool = _watch(jobs, pool, progress)
    return pool.reports, pool.history


def _watch(jobs: Jobs, pool: _Pool, progress: bool) -> _Pool:
    """Come back to Python now and then, to draw the bar and to hear an interrupt."""
    turns, bar = _FIRST_TURNS, None
    pool = _advance(jobs, pool, np.int32(turns))
    if is_traced(pool):  # a function of the model closes over a traced value
        return _advance(jobs, pool, np.int32(_ENDLESS))
    try:
        while (finished := int(pool.finished)) < jobs.count:
            if bar is None:
                bar = _new_bar(jobs, progress)
            if jobs.count == 1:
                height = float(np.asarray(pool.reports.height)[0])
                bar.set_postfix_str(f"log-likelihood {height:.7g}", refresh=False)
                finished = int(np.asarray(pool.reports.steps)[0])
            bar.update(finished - bar.n)
            start = time.perf_counter()
            pool = jax.block_until_ready(_advance(jobs, pool, np.int32(turns)))
            turns = math.ceil(turns * min(_SECONDS_PER_UPDATE / (time.perf_counter() - start), 8))
    finally:
        if bar is not None:
            bar.close()
    return pool


def _new_bar(jobs: Jobs, progress: bool) -> Any:
    from tqdm import tqdm  # slow to import, and most programs never get here

    total, unit = (jobs.max_steps, "step") if jobs.count == 1 else (jobs.count, "fit")
    return tqdm(
        total=total, unit=unit, delay=_SECONDS_BEFORE_PROGRESS, leave=False, disable=not progress
    )


@modes.filter_jit
def _fill(jobs: Jobs) -> _Pool:
    running = jnp.arange(jobs.width, dtype=jnp.int32)
    states = _for_each(jobs.begin, running)
    report = _for_each(lambda _, state: jobs.report(state), running, states)
    reports = jax.tree.map(lambda x: jnp.zeros((jobs.count, *x.shape[1:]), x.dtype), report)
    history = jnp.full((jobs.count, jobs.max_steps + 1), jnp.nan, report.height.dtype)
    return _Pool(running, states, jnp.int32(0), reports, history)


@partial(modes.filter_jit, donate="all-except-first")
def _advance(jobs: Jobs, pool: _Pool, turns: np.int32) -> _Pool:
    """A job that stops gives its place to the next, so a slow one holds up only itself."""

    def step(job: Array, state: Any) -> tuple[Any, Report]:
        state = jobs.step(job, state)
        return state, jobs.report(state)

    def renew(job: Array, stopped: Array, state: Any) -> Any:
        return choose(stopped, jobs.begin(job), state)

    def turn(loop: tuple[Array, _Pool]) -> tuple[Array, _Pool]:
        done, (running, states, finished, reports, history) = loop
        # A place that has no job left repeats the last one, and its reports are dropped.
        states, report = _for_each(step, jnp.minimum(running, jobs.count - 1), states)
        reports = jax.tree.map(
            lambda all, new: all.at[running].set(new, mode="drop"), reports, report
        )
        history = history.at[running, report.steps].set(report.height, mode="drop")
        stopped = report.stop != Stop.RUNNING
        tally = finished + jnp.cumsum(stopped & (running < jobs.count), dtype=jnp.int32)
        if jobs.count > 1:
            running = jnp.where(stopped & (running < jobs.count), tally + jobs.width - 1, running)
            states = _for_each(renew, jnp.minimum(running, jobs.count - 1), stopped, states)
        return done + 1, _Pool(running, states, tally[-1], reports, history)

    def unfinished(loop: tuple[Array, _Pool]) -> Bool[Array, ""]:
        return (loop[0] < turns) & (loop[1].finished < jobs.count)

    return lax.while_loop(unfinished, turn, (jnp.int32(0), pool))[1]


def _for_each(function: Callable, running: Int[Array, " width"], *arguments: PyTree) -> Any:
    """A job on its own is not mapped, so that it runs only the branches that it takes."""
    if len(running) > 1:
        return jax.vmap(function)(running, *arguments)
    result = function(*jax.tree.map(lambda x: x[0], (running, *arguments)))
    return jax.tree.map(lambda x: jnp.asarray(x)[None], result)
