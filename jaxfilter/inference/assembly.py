"""Check a model against its data, and assemble them into a `System`."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from jaxfilter import kernel
from jaxfilter.core.arrays import check_shape
from jaxfilter.core.status import Status, flag, spoil
from jaxfilter.inference.data import Clock, Data, Origin
from jaxfilter.inference.fields import Fields, live_steps
from jaxfilter.inference.inputs import Inputs, as_rows, blank_row
from jaxfilter.inference.stages import (
    assemble_stage,
    count_outputs,
    matrix_shape,
    takes_inputs,
    title,
)
from jaxfilter.inference.starts import assemble_start
from jaxfilter.kalman.system import Curve, Rows, System
from jaxfilter.models.continuous import Continuous
from jaxfilter.models.parameters import PerStep, is_per_step, varies_in_time, without_marks
from jaxfilter.models.priors import Gaussian, Stationary
from jaxfilter.models.state_space import StateSpaceModel, is_linear

_MOST_ENTRIES, _MOST_DIFFUSE_ENTRIES = 64, 16


def prepare(model: StateSpaceModel, *arrays: PyTree) -> tuple:
    """The model without marks, and the arrays, all in their common floating-point type."""
    if not isinstance(model, StateSpaceModel):
        raise TypeError(f"model must be a StateSpaceModel, but is {type(model).__name__}.")
    return cast(model, *arrays)


def cast(*trees: PyTree) -> tuple:
    """Likewise for any pytrees."""
    everything = without_marks(trees)
    dtype = common_type(everything)
    return jax.tree.map(lambda x: jnp.asarray(x, dtype) if _is_real(x) else x, everything)


def common_type(tree: PyTree) -> jnp.dtype:
    """Python numbers follow the arrays. Half precision is too coarse to filter in."""
    dtype = jnp.result_type(*filter(_is_real, jax.tree.leaves(tree)), float)
    return jnp.promote_types(dtype, jnp.float32)


def count_states(model: StateSpaceModel) -> int:
    model.check_can_start_from(model.prior)
    if is_linear(model.transition):
        return matrix_shape("transition", model.transition, "states")[0]
    assert isinstance(model.prior, Gaussian)
    check_shape("prior.mean (m0)", model.prior.mean.shape, ("states",), ())
    return model.prior.mean.size


def observation_fields(model: StateSpaceModel, inputs: Inputs, batch_axes: int = 0) -> Fields:
    """For one step, which is enough to learn the sizes."""
    if inputs is not None:
        check_takes_inputs(model)
    states, dtype = count_states(model), common_type(model)
    return Fields("observation", model.observation, states, dtype, 1, blank_row(inputs, batch_axes))


def blank_data(model: StateSpaceModel, steps: int, inputs: Inputs, clock: Clock | None) -> Data:
    """Zeros for observations, where there are none."""
    sensors = count_outputs(observation_fields(model, inputs))
    return Data(jnp.zeros((steps, sensors), common_type(model)), inputs, clock)


def as_observation_rows(model: StateSpaceModel, data: Data) -> Float[Array, "*batch steps sensors"]:
    ys, fields = data.ys, observation_fields(model, data.inputs, max(data.ys.ndim - 2, 0))
    sensors = count_outputs(fields)
    if ys.size == 0:
        raise ValueError(f"ys has no rows: its shape is {ys.shape}.")
    if sensors == 1 and ys.ndim == 1:
        return ys[:, None]
    source = "rows" if is_linear(model.observation) else "result"
    hint = " For several scalar series, pass ys[..., None]" if sensors == 1 else ""
    reason = f": its last axis follows the {source} of {title(fields)}.{hint}"
    check_shape("ys", ys.shape, (*(ys.shape[:-1] or ["steps"]), sensors), reason=reason.rstrip("."))
    return ys


def assemble(
    model: StateSpaceModel, data: Data, future: int = 0
) -> tuple[System, Int[Array, " #series"]]:
    """The system of a prepared model, and the faults in the model, inputs and times.

    `ys` must have a sensor axis. `future` unobserved steps are added to it.
    """
    *batch, past, sensors = data.ys.shape
    ys = data.ys.reshape(math.prod(batch), past, sensors)
    if future:
        ys = jnp.pad(ys, [(0, 0), (0, future), (0, 0)], constant_values=jnp.nan)
    steps = past + future
    model, inputs = _with_series_axis(model, tuple(batch), data.origin), data.inputs
    if inputs is not None:
        check_takes_inputs(model)
        inputs = as_rows(inputs, tuple(batch), steps)
    clock = _as_clock_rows(model, data.clock, tuple(batch), steps)
    parts = _fused_parts(model, sensors, steps) if inputs is None and clock is None else None
    start, *stages, status = parts or _parts(model, sensors, ys.dtype, steps, inputs, clock)
    if clock is not None:
        needed = ~jnp.isnan(ys).all(-1) | (jnp.arange(steps) >= past)
        status |= flag(Status.NONFINITE_TIMES, (clock.padding & needed).any(1))

    # From here NaN reaches the means, likelihood and gradients of a faulty series.
    start = start._replace(mean=spoil(start.mean, status[:, None]))
    if clock is not None:
        status |= flag(Status.COARSE_TIMES, jnp.ravel(clock.coarse) & (status == 0))
    return System(start, Rows(stages[0], stages[1], ys)), status


def _parts(
    model: StateSpaceModel,
    sensors: int,
    dtype: jnp.dtype,
    steps: int = 1,
    inputs: PyTree = None,
    clock: Clock | None = None,
) -> tuple:
    """The start, the transition, the observation and their faults."""
    states = count_states(model)
    moves = Fields("transition", model.transition, states, dtype, steps, inputs, clock, True)
    sees = Fields("observation", model.observation, states, dtype, steps, inputs)
    stages = assemble_stage(moves, states), assemble_stage(sees, sensors)
    start, status = assemble_start(model.prior, model, states, dtype)
    return start, *stages, status | moves.status | sees.status


def _fused_parts(model: StateSpaceModel, sensors: int, steps: int) -> tuple | None:
    """For a small model that is the same at all steps, and has no equation to solve.

    As XLA's separate operations, its checks would take longer than filtering a short series.
    """
    prior, dtype = getattr(model.prior, "rest", model.prior), common_type(model)
    solves = isinstance(prior, Stationary) or isinstance(model.transition, Continuous)
    if solves or varies_in_time(model) or not is_small(model):
        return None
    start, *stages, status = checks(model, sensors, dtype)
    for i, part in enumerate(stages):
        if isinstance(part, Curve):
            if not all(x.is_small for x in part.functions):  # each series would get its own copy
                return None
            stages[i] = dataclasses.replace(part, live=live_steps(steps, i == 0, dtype))
    return start, *stages, status


@kernel.fuse
def checks(model: StateSpaceModel, sensors: int, dtype: jnp.dtype) -> tuple:
    return _parts(model, sensors, dtype)


def is_small(arrays: PyTree, diffuse: bool = False) -> bool:
    """Whether a kernel for them compiles as soon as XLA's code. A `diffuse` step is longer."""
    largest = max(jnp.size(x) for x in jax.tree.leaves(arrays))
    return largest <= (_MOST_DIFFUSE_ENTRIES if diffuse else _MOST_ENTRIES)


def check_takes_inputs(model: StateSpaceModel) -> None:
    if not (takes_inputs(model.transition) or takes_inputs(model.observation)):
        raise ValueError(
            "inputs are given, but the model has no control matrix to apply, and no function "
            "that takes them."
        )


def check_takes_times(model: StateSpaceModel, name: str) -> None:
    if not isinstance(model.transition, Continuous):
        raise ValueError(
            f"{name} is given, but the transition is {type(model.transition).__name__}, which "
            "takes equal steps. Use Continuous, or pass the gaps as inputs."
        )


def _with_series_axis(
    model: StateSpaceModel, batch: tuple[int, ...], origin: Origin | None
) -> StateSpaceModel:
    """Each `PerStep` with batch axes gets one in their place, for the series of the data."""

    def flattened(node: Any) -> Any:
        if not (is_per_step(node) and node.batch_axes):
            return node
        whole, shape = origin.batch if origin else batch, node.value.shape
        if shape[: node.batch_axes] != whole:
            raise ValueError(
                f"A PerStep with batch_axes={node.batch_axes} has shape {shape}, but the series of "
                f"the call have the axes {whole}."
            )
        rows = node.value.reshape(-1, *shape[node.batch_axes :])
        return PerStep(rows[origin.index.ravel()] if origin else rows, 1)

    return jax.tree.map(flattened, model, is_leaf=is_per_step)


def _as_clock_rows(
    model: StateSpaceModel, clock: Clock | None, batch: tuple[int, ...], steps: int
) -> Clock | None:
    if clock is None:
        return None
    check_takes_times(model, "times")
    options = dict.fromkeys([(*batch, steps), (steps,)])
    check_shape("times", clock.gaps.shape, *options, reason=", with one entry per step")
    return Clock(clock.gaps.reshape(-1, steps), clock.padding.reshape(-1, steps), clock.coarse)


def _is_real(leaf: Any) -> bool:
    """A function may also hold indices, masks or keys."""
    return jnp.issubdtype(jax.typeof(leaf).dtype, jnp.floating)
