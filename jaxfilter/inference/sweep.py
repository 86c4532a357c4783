"""The outputs of a run over whole series: their names, shapes and derivatives."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxfilter import kernel
from jaxfilter.core.memory import check_fits
from jaxfilter.factors.factor import differentiate_densely
from jaxfilter.inference.changes import changes_in, has_tangents
from jaxfilter.inference.collapse import is_separated, run_collapsed, run_expanded
from jaxfilter.inference.routes import Route, may_be_alike, run_route
from jaxfilter.kalman.backward import SMOOTHED
from jaxfilter.kalman.forward import TOTALS
from jaxfilter.kalman.score import F, H, is_gradient
from jaxfilter.kalman.system import System
from jaxfilter.kalman.tangent_pass import COVARIANCES
from jaxfilter.kernel import routines
from jaxfilter.kernel.cotangents import scaled
from jaxfilter.kernel.routines import Names, Outputs, count_series

# The axes of each output that has a row per step, in states (n), sensors (m) and evidence (e).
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
    "variance": "n",
    "smoothed_variance": "n",
    "belief_mean": "n",
    "belief_excess": "n",
    "belief_cov": "nn",
    "belief_factor": "nn",
    "belief_directions": "nn",
    "belief_evidence": "en",
    "predicted_finite": "nn",
    "predicted_directions": "nn",
}
_CHEAPER = (
    "Ask for fewer steps or series at a time, as filter_chunk allows. filter and smooth store less "
    'with covariances="diagonal" or False, and log_likelihood nothing per step.'
)


def sweep(
    system: System,
    names: Sequence[str],
    keep_last: int | None = None,
    parallel: bool = False,
) -> Outputs:
    """The named outputs for each series, and for all steps or only the last ones."""
    routine = Sweep(keep_last or system.rows.y.shape[1], parallel and system.rule is None)
    functions = system.rows.functions
    if all(function.suits_a_kernel and not function.jaxpr.effects for function in functions):
        return routines.call(routine, system, tuple(names))

    # JAX's own rules share a network's weights between series, and keep what is printed.
    def run(system: System, dense: bool) -> Outputs:
        if not dense or count_series(system) == 1:
            return routine.run(system, tuple(names), dense=dense)
        values = run(lax.stop_gradient(system), dense=False)
        return routine.run_for_derivatives(system, tuple(names), values)

    return differentiate_densely(run, system)


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The `routines.Routine` behind every call on whole series. The fields are `Route`'s."""

    kept: int
    parallel: bool = False
    alike: bool | None = None

    def shape(self, arguments: System, name: str) -> tuple[int, ...]:
        if name in (*TOTALS, "alike"):
            return ()
        if is_gradient(name):
            return arguments.by_path()[name].shape[1:]
        states, sensors = arguments.sizes
        return self.kept, *({"n": states, "m": sensors, "e": states + 2}[x] for x in _AXES[name])

    def evaluate(self, arguments: System, names: Names) -> Outputs:
        # Only now is it known which outputs are read.
        entries = sum(math.prod(self.shape(arguments, name)) for name in names)
        size = count_series(arguments) * entries * arguments.rows.y.dtype.itemsize
        check_fits(size, "The result", _CHEAPER)
        return self.run(arguments, names, dense=False)

    def jvp(
        self, arguments: System, tangents: Sequence[Array | None], names: Names
    ) -> tuple[Outputs, Outputs]:
        """The likelihood's tangent comes from the score, and the rest from a pass of its own."""
        arrays = arguments.by_path()
        moving = {path: t for path, t in zip(arrays, tangents, strict=True) if t is not None}
        # The score does not reach the unknowns that a chunk inherits.
        by_score = TOTALS if arguments.start.unknowns is None else TOTALS[1:]
        scored = [
            x for x in moving if is_gradient(x) and "log_likelihood" in {*names} & {*by_score}
        ]
        others = tuple(name for name in names if name not in (*by_score, "rejected", "alike"))
        watches = bool(others) and has_tangents(arguments, others) and may_be_alike(arguments)
        wanted = dict.fromkeys([*names, *scored, "log_likelihood", *["alike"] * watches])
        outputs = routines.call(self, arguments, tuple(wanted))

        changes: Outputs = {}
        if scored:
            changes["log_likelihood"] = jnp.asarray(
                sum(_inner_product(outputs[path], moving[path]) for path in scored)
            )
        if others:
            changes |= self._tangents(arguments, moving, others, outputs)
        return outputs, changes

    def _tangents(self, system: System, moving: Outputs, names: Names, values: Outputs) -> Outputs:
        def densely(alike: bool | None = None) -> Outputs:
            def run(arrays: Outputs) -> Outputs:
                sweep = dataclasses.replace(self, alike=alike)
                return sweep.run_for_derivatives(system.replacing(arrays), names, values)

            arrays = {path: x for path, x in system.by_path().items() if path in moving}
            return jax.jvp(run, (arrays,), (moving,))[1]

        def from_records() -> Outputs:
            found = changes_in(names, system, moving, jnp.isnan(values["log_likelihood"]))
            found = {name: x[:, -self.kept :] for name, x in found.items()}
            if not system.start.is_diffuse:
                return found
            if F in moving or H in moving:
                found = self._mended(system, found, partial(densely, alike=False))
            bounded = {
                x: jnp.where(jnp.isinf(values[x]), 0, found[x]) for x in COVARIANCES & {*names}
            }
            return found | bounded

        if not has_tangents(system, names):
            return densely()
        if not may_be_alike(system):
            return from_records()
        return lax.cond(values["alike"].any(), partial(densely, alike=True), from_records)

    def _mended(self, system: System, found: Outputs, densely: Callable[[], Outputs]) -> Outputs:
        """An undetermined mean follows its diffuse direction, which only a dense pass turns."""
        covs = {x: "smoothed_cov" if x in SMOOTHED else "predicted_cov" for x in found}
        values = routines.call(self, lax.stop_gradient(system), tuple(dict.fromkeys(covs.values())))
        are_open = {name: jnp.isinf(values[cov]).any((2, 3)) for name, cov in covs.items()}

        def mended() -> Outputs:
            return jax.tree.map(_where, are_open, densely(), found)

        if "predicted_cov" in values:
            return mended()
        return lax.cond(
            jnp.isinf(values["smoothed_cov"]).any(), kernel.rarely(mended), lambda: found
        )

    def run_for_derivatives(self, system: System, names: Names, values: Outputs) -> Outputs:
        """A dense pass, in which the series whose `values` are NaN keep those, as constants.

        A sound series runs in their place. Their NaN would reach every shared parameter.
        """
        if count_series(system) == 1:
            return self.run(system, names, dense=True)
        diverged = jnp.isnan(values["log_likelihood"])
        stand_in, replace = jnp.argmin(diverged), partial(_where, diverged)
        system = jax.tree.map(lambda x: replace(x[stand_in], x) if len(x) > 1 else x, system)
        outputs = self.run(system, names, dense=True)
        return {name: replace(values[name], outputs[name]) for name in names}

    def run(self, system: System, names: Names, dense: bool) -> Outputs:
        route = Route(self.kept, dense, self.parallel, self.alike)
        if not is_separated(system):
            return run_route(system, names, route)
        if dense or system.last_draws is not None:
            return run_expanded(system, names, partial(run_route, route=route))
        return run_collapsed(system, names, partial(run_route, route=route))


def _where(leading: Array, chosen: Array, otherwise: Array) -> Array:
    """With a mask on the leading axes."""
    mask = jnp.expand_dims(leading, range(leading.ndim, otherwise.ndim))
    return jnp.where(mask, chosen, otherwise)


def _inner_product(gradient: Array, tangent: Array) -> Array:
    return scaled(tangent, gradient).sum(tuple(range(1, gradient.ndim)))
