"""Turn a transition or an observation into the arrays that the loop reads."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxfilter.core.arrays import check_shape
from jaxfilter.core.functions import Traced, trace
from jaxfilter.inference.discretisation import discretise
from jaxfilter.inference.fields import Fields, factor_rows, label, live_steps, or_number
from jaxfilter.inference.inputs import one_step_of, suited_to
from jaxfilter.kalman.system import Curve, Integration, Scatter, Stage
from jaxfilter.models.continuous import Continuous
from jaxfilter.models.functions import accepts
from jaxfilter.models.nonlinear import Density, Nonlinear, OfState
from jaxfilter.models.parameters import PerStep, shape_at_a_step
from jaxfilter.models.state_space import Part, is_linear


def assemble_stage(fields: Fields, size: int) -> Stage | Curve:
    """The part as a map to `size` outputs. Its faults are left in `fields.status`."""
    if not is_linear(fields.part):
        return _curve(fields, size)
    stage = linear_stage(fields, size)
    return discretise(stage, fields.read_gaps()) if isinstance(fields.part, Continuous) else stage


def linear_stage(fields: Fields, size: int) -> Stage:
    """For a `Continuous` part, these are the rates of change."""
    part = fields.part
    matrix = fields.read(_main_field(part), *or_number((size, fields.states)))
    noise = fields.read_noise(size)
    offset = None
    if part.offset is not None:
        offset = fields.read("offset", *or_number((size,)))
        offset = offset.reshape(len(offset), -1, size)
    if part.control is not None:
        inputs = fields.read_inputs(f"{fields.name}.control is set")
        push = (fields.read("control", (size, inputs.shape[-1])) * inputs[:, :, None]).sum(-1)
        offset = push if offset is None else offset + push
    return Stage(matrix.reshape(len(matrix), -1, size, fields.states), offset, noise)


def matrix_shape(name: str, part: Part, rows: str) -> tuple[int, ...]:
    """Of a linear part."""
    matrix = getattr(part, _main_field(part))
    shape = shape_at_a_step(matrix) or (1, 1)
    hint = ". Wrap a time-varying array in PerStep, and use jax.vmap for one model per series"
    check_shape(label(name, _main_field(part)), shape, (rows, "states"), reason=hint)
    if 0 in shape:
        raise ValueError("A model needs at least one state and one observed component.")
    return shape


def count_outputs(fields: Fields) -> int:
    """Of an observation."""
    part = fields.part
    if isinstance(part, Density):
        raise ValueError("An observation that is a Density can only be used in particle_filter.")
    if is_linear(part):
        return matrix_shape(fields.name, part, "sensors")[0]
    if part.additive or isinstance(part.cov, PerStep):
        noises = None if part.additive else (*shape_at_a_step(part.cov), 1)[0]
    else:
        noises = fields.read_noise(None).weights.shape[-1]
    size = _trace(fields, None, noises)[0].size
    if part.additive and isinstance(part.cov, jax.Array) and part.cov.ndim in (1, 2):
        reason = f", to match {label(fields.name, 'cov')} of shape {part.cov.shape}"
        check_shape(f"The result of {title(fields)}", (size,), part.cov.shape[:1], reason=reason)
    return size


def title(fields: Fields) -> str:
    """The name of a part's matrix or function, for an error."""
    name = _main_field(fields.part)
    if not callable(function := getattr(fields.part, name)):
        return label(fields.name, name)
    function = getattr(function, "unwrapped", function)
    return f"{fields.name}.{name} ({getattr(function, '__name__', type(function).__name__)})"


def takes_inputs(part: Part) -> bool:
    noise = getattr(part, "diffusion", getattr(part, "cov", None))
    if callable(noise) and accepts(noise, 1 + isinstance(noise, OfState)):
        return True
    if is_linear(part):
        return getattr(part, "control", None) is not None
    return accepts(getattr(part, _main_field(part)), 2 + _has_second_vector(part))


def _curve(fields: Fields, size: int) -> Curve:
    part, live = fields.part, live_steps(fields.steps, fields.shift, fields.dtype)
    if isinstance(part, Density):
        return Curve(*_trace(fields, 1, size), None, live)
    if not all(-size <= index < size for index in part.angles):
        raise ValueError(f"{fields.name}.angles is {list(part.angles)}, for {size} components.")
    additive = not _has_second_vector(part)
    if isinstance(getattr(part, "cov", None), OfState):
        normal = factor_rows(fields.name, jnp.ones((1, 1), fields.dtype), size)[0]
        curve = Curve(*_trace(fields, size, None), normal, live, None, part.angles)
        return dataclasses.replace(curve, scatter=Scatter(*_trace_noise(fields, size)))
    noise = fields.read_noise(size if additive else None)
    function, inputs = _trace(fields, size, None if additive else noise.weights.shape[-1])
    integration = None
    if isinstance(part, Continuous):
        integration = Integration(fields.read_gaps(), part.tol, part.max_steps, part.max_dt)
    return Curve(function, inputs, noise, live, integration, part.angles, additive)


def _trace(fields: Fields, size: int | None, second: int | None) -> tuple[Traced, PyTree]:
    """The function of (x, u, a vector of size `second`), and its inputs if it takes any."""
    function = getattr(fields.part, _main_field(fields.part))
    options = [("outputs",), ()] if size is None else or_number((size,))
    return _trace_function(fields, function, title(fields), options, second)


def _trace_noise(fields: Fields, size: int) -> tuple[Traced, PyTree]:
    name, options = label(fields.name, "cov"), [(size, size), (size,), ()]
    return _trace_function(fields, fields.part.cov, name, options, None)


def _trace_function(
    fields: Fields, function: Callable, name: str, shapes: Sequence, second: int | None
) -> tuple[Traced, PyTree]:
    def call(x: Array, u: PyTree, other: Array | None) -> Array:
        ordered = (other, x, u) if isinstance(fields.part, Density) else (x, u, other)
        arguments = [argument for argument in ordered if argument is not None]
        try:
            result = jnp.asarray(fields.part.version.call(function, *arguments))
        except Exception as error:
            given = ", ".join(str(jax.tree.map(jnp.shape, x)) for x in arguments)
            error.add_note(f"This is from {name}, on arguments of shapes {given}.")
            raise
        reason = f" in a model with {fields.states} states"
        check_shape(f"The result of {name}", result.shape, *shapes, reason=reason)
        if jnp.iscomplexobj(result) or not result.size:
            raise ValueError(f"{name} must return real numbers, but returns {result.aval}.")
        return result.reshape(-1).astype(fields.dtype)

    def vector(size: int | None) -> Any:
        return None if size is None else jnp.zeros(size, fields.dtype)

    count, inputs, x, other = 1 + (second is not None), None, vector(fields.states), vector(second)
    if accepts(function, count + 1) and (fields.inputs is not None or not accepts(function, count)):
        last = "y" if isinstance(fields.part, Density) else "the noise"
        inputs = fields.read_inputs(f"{name} takes u besides x" + f" and {last}" * (count > 1))
        inputs = suited_to(lambda u: call(x, u, other), inputs, fields.dtype)
    return jax.tree.map(lambda x: x[None, None], trace(call, x, one_step_of(inputs), other)), inputs


def _main_field(part: Part) -> str:
    return next(name for name in ("matrix", "drift", "function") if hasattr(part, name))


def _has_second_vector(part: Part) -> bool:
    return isinstance(part, Density) or (isinstance(part, Nonlinear) and not part.additive)
