"""The inputs of a call: a table with a row for each step, or a pytree of any arrays."""

import warnings
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from jaxfilter.core.arrays import (
    as_float_array,
    as_real_array,
    check_shape,
    dotted,
    is_traced,
    with_gaps,
)
from jaxfilter.core.labels import follow
from jaxfilter.kernel.jaxprs import may_spoil_integers
from jaxfilter.models.state_space import input_names


class InputTree(eqx.Module):
    """The arrays that begin with the axes of the batch, and those that all series share."""

    own: PyTree
    shared: PyTree


Inputs: TypeAlias = Array | InputTree | None


def read_inputs(
    model: Any, inputs: Any, axes: tuple[int, ...], arrange: Callable = lambda x: x
) -> Inputs:
    """`axes` are those of the batch and the steps, or none for one row. `arrange` orders rows."""
    if inputs is None:
        return None
    parts = getattr(model, "transition", None), getattr(model, "observation", None)
    has_control = any(getattr(part, "control", None) is not None for part in parts)
    if has_control and isinstance(inputs, dict):
        raise ValueError("inputs is a dict, but a control matrix needs an array.")
    if has_control or not _is_tree(inputs, axes):
        table = in_models_order(model, arrange(inputs), axis=int(bool(axes)))
        return _as_numbers(table, "inputs", widens=True)
    tree = jax.tree.map_with_path(
        lambda path, x: _as_numbers(arrange(x), f"inputs.{dotted(path)}"),
        inputs,
        is_leaf=lambda x: x is not inputs and isinstance(x, list),
    )
    return InputTree(*eqx.partition(tree, lambda x: len(axes) > 1 and x.shape[: len(axes)] == axes))


def in_models_order(model: Any, inputs: Any, axis: int = 1) -> Any:
    """`axis` is that of the different inputs."""
    return follow(inputs, input_names(model), "inputs", "the model's control", axis)


def as_rows(inputs: Array | InputTree, batch: tuple[int, ...], steps: int) -> PyTree:
    """With the axes of series and steps in front of each array. The first may have length 1."""
    reason = ", with one row per step"
    if not isinstance(inputs, InputTree):
        options: list[tuple[int | str, ...]] = [(*batch, steps, "inputs")] if batch else []
        check_shape("inputs", inputs.shape, *options, (steps, "inputs"), (steps,), reason=reason)
        return inputs.reshape(-1, steps, inputs.shape[-1] if inputs.ndim > 1 else 1)
    for path, x in jax.tree.leaves_with_path(inputs.shared):
        options = [(*front, steps, *x.shape[len(front) + 1 :]) for front in {(): 0, batch: 0}]
        check_shape(f"inputs.{dotted(path)}", x.shape, *options, reason=reason)
    own = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(batch) :]), inputs.own)
    return eqx.combine(own, jax.tree.map(lambda x: x[None], inputs.shared))


def as_one_row(inputs: Array | InputTree) -> PyTree:
    """Likewise for the inputs of a single step."""
    if isinstance(inputs, InputTree):
        return jax.tree.map(lambda x: x[None, None], inputs.shared)
    check_shape("inputs", inputs.shape, ("inputs",), ())
    return inputs.reshape(1, 1, -1)


def blank_row(inputs: Inputs, batch_axes: int) -> PyTree:
    """Likewise, of zeros in the shapes of one step of a series' inputs."""
    if not isinstance(inputs, InputTree):
        width = inputs.shape[-1] if inputs is not None and inputs.ndim > 1 else 1
        return None if inputs is None else jnp.zeros((1, 1, width), inputs.dtype)

    def blank(front: int, arrays: PyTree) -> PyTree:
        return jax.tree.map(lambda x: jnp.zeros((1, 1, *x.shape[front:]), x.dtype), arrays)

    return eqx.combine(blank(batch_axes + 1, inputs.own), blank(1, inputs.shared))


def along_steps(function: Callable[[Array, int], Array], inputs: Inputs, batch_axes: int) -> Inputs:
    """Apply a function to each array and the position of its steps."""
    if not isinstance(inputs, InputTree):
        return None if inputs is None else function(inputs, max(inputs.ndim - 2, 0))
    return InputTree(
        jax.tree.map(lambda x: function(x, batch_axes), inputs.own),
        jax.tree.map(lambda x: function(x, 0) if x.ndim else x, inputs.shared),
    )


def one_step_of(rows: PyTree) -> PyTree:
    """The type of what a function is given."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), rows)


def suited_to(function: Callable, rows: PyTree, dtype: DTypeLike) -> PyTree:
    """A table of integers as it is, unless the function is only safe with the same in floats."""
    if not isinstance(rows, jax.Array) or jnp.issubdtype(rows.dtype, jnp.floating):
        return rows

    def traced(kind: DTypeLike) -> Any:
        with warnings.catch_warnings(action="ignore"):
            try:
                return jax.make_jaxpr(function)(jax.ShapeDtypeStruct(rows.shape[2:], kind))
            except Exception:  # the real call will raise it again
                return None

    is_safe = (jaxpr := traced(rows.dtype)) is not None and not may_spoil_integers(jaxpr)
    return rows if is_safe or traced(dtype) is None else rows.astype(dtype)


def _is_tree(value: Any, lengths: Collection[int] = ()) -> bool:
    """A list is a table. So is a plain tuple of numbers, of steps or of series."""
    if type(value) is tuple:
        are_arrays = (isinstance(x, list) or getattr(x, "ndim", 0) or _is_tree(x) for x in value)
        return len(value) not in (0, *lengths) and all(are_arrays)
    return not (isinstance(value, list) or jax.tree_util.all_leaves([value]))


def _as_numbers(value: Any, name: str, widens: bool = False) -> Array:
    """Integers stay so if JAX's type holds them. If it `widens`, none is small or unsigned."""
    floats, limits = as_real_array(value, name), np.iinfo(jax.dtypes.canonicalize_dtype(int))
    array = (jnp if is_traced(value) or isinstance(value, jax.Array) else np).asarray(
        with_gaps(value)
    )
    if array.dtype.kind not in ("iu" if widens else "biu"):
        return as_float_array(floats, name)
    if isinstance(array, np.ndarray):
        fits = limits.min <= array.min(initial=0) and array.max(initial=0) <= limits.max
    else:
        fits = not widens or np.can_cast(array.dtype, limits.dtype)
    return jnp.asarray(array, int if widens else None) if fits else as_float_array(floats, name)
