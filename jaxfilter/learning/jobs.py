"""The jobs of a fit: one for each start, and for each series if those are fitted separately."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxfilter.core import xla
from jaxfilter.inference.data import Data
from jaxfilter.kernel import modes
from jaxfilter.learning.coordinates import Position, with_values
from jaxfilter.learning.loop import Report, Stop, iterate
from jaxfilter.learning.objective import Objective
from jaxfilter.learning.results import Fit
from jaxfilter.learning.series import Series, split_series
from jaxfilter.learning.uncertainty import standard_errors

# A start that converged wins against one that is higher by less than this, in nats.
_TIE = 1e-3


class Algorithm(Protocol):
    @property
    def max_steps(self) -> int: ...

    def begin(self, objective: Objective, start: Position) -> Any: ...
    def step(self, objective: Objective, state: Any) -> Any: ...
    def report(self, state: Any) -> Report: ...


class Fits(eqx.Module):
    """With `own_marks`, the marks and the starts have an axis of series in front."""

    objective: Objective
    starts: Any
    algorithm: Algorithm
    separately: bool = eqx.field(static=True)
    own_marks: bool = eqx.field(static=True, default=False)

    @property
    def batch(self) -> tuple[int, ...]:
        return self.objective.data.ys.shape[:-2] if self.separately else ()

    @property
    def count(self) -> int:
        return math.prod(self.batch) * self.starts.shape[-2]

    @property
    def width(self) -> int:
        return xla.fits_side_by_side(self.count, self.objective.has_lanes) if self.separately else 1

    @property
    def max_steps(self) -> int:
        return self.algorithm.max_steps

    def begin(self, job: Int[Array, ""]) -> Any:
        starts = self.starts.reshape(-1, self.starts.shape[-1])
        return self.algorithm.begin(self._objective(job), starts[job % len(starts)])

    def step(self, job: Int[Array, ""], state: Any) -> Any:
        return self.algorithm.step(self._objective(job), state)

    def report(self, state: Any) -> Report:
        return self.algorithm.report(state)

    @modes.filter_jit
    def conclude(self, reports: Report, history: Float[Array, "count steps"]) -> Fit:
        """From the best start of each series, with only the list of marks as `marked`."""

        def best(reports: Report, history: Array, jobs: Int[Array, " starts"]) -> Fit:
            objective = self._objective(jobs[0])
            coordinates, seen = objective.coordinates, ~jnp.isnan(objective.data.ys)
            merit = _TIE * (reports.stop == Stop.CONVERGED) - reports.result.loss
            winner = jnp.argmax(jnp.where(jnp.isnan(merit), -jnp.inf, merit))
            (stop, steps, _, found), history = jax.tree.map(lambda x: x[winner], (reports, history))
            values = coordinates.values_at(found.position)
            errors, caveats = standard_errors(coordinates, found, stop == Stop.CONVERGED)
            return Fit(
                marked=with_values(coordinates.marks, values),
                log_likelihood=found.log_likelihood,
                stop=stop,
                steps=steps,
                status=found.status,
                observations=(seen.any(-1) if seen.ndim > 1 else seen).sum(dtype=jnp.int32),
                parameter_count=len(found.position),
                _built=None,
                _errors=errors,
                _caveats=caveats,
                _history=history,
            )

        each: Callable = best
        for _ in self.batch:
            each = jax.vmap(each)
        shape = *self.batch, self.starts.shape[-2]
        columns = reports, history, np.arange(self.count)
        return each(*jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), columns))

    @modes.filter_jit
    def by_device(self, split: jax.P) -> Fit:
        """Each device runs the separate fits of the series that it holds."""
        own, shared = split_series(self.objective.data)
        rest = dataclasses.replace(self, objective=dataclasses.replace(self.objective, data=shared))
        arrays, others = eqx.partition(rest, eqx.is_array)

        def run(arrays: Fits, own: Data) -> Fit:
            jobs = eqx.combine(arrays, others)
            objective = dataclasses.replace(
                jobs.objective, data=eqx.combine(own, jobs.objective.data)
            )
            jobs = dataclasses.replace(jobs, objective=objective)
            return jobs.conclude(*iterate(jobs, progress=False))

        return jax.shard_map(run, in_specs=(jax.P(), split), out_specs=split, check_vma=False)(
            arrays, own
        )

    def _objective(self, job: Int[Array, ""]) -> Objective:
        if not self.separately:
            return self.objective
        series, marked = job // self.starts.shape[-2], self.objective.marked
        marked = jax.tree.map(lambda x: x[series], marked) if self.own_marks else marked
        data = Series(self.objective.data).pick(series)
        return dataclasses.replace(self.objective, marked=marked, data=data)
