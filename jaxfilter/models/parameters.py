"""The wrappers that may stand in for an array in a model."""

from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxfilter.core.arrays import as_float_array, check_count
from jaxfilter.core.labels import axes_of, check_order, hold_labels, labels_of


class Marked(eqx.Module):
    """A value to be learned. Outside a fit it stands for its starting value."""

    value: PyTree


class PerStep(eqx.Module):
    """An array that changes with time: `value` has one row per step.

    Row t belongs to the step that ends at t, so a transition ignores row 0.

    Args:
        value: [steps, ...].
        batch_axes: If `value` is [*batch, steps, ...], with rows of its own for each series of
            `ys`: how many axes the batch has.
    """

    value: Array | Marked
    batch_axes: int = eqx.field(static=True, default=0)

    def __init__(self, value: Any, batch_axes: int = 0) -> None:
        self.batch_axes = batch_axes and check_count("batch_axes", batch_axes)
        if self.batch_axes and axes_of(value):
            raise ValueError(
                "With batch_axes, PerStep cannot follow labels. Pass the value's .to_numpy()."
            )
        check_order(value, "the array in PerStep")
        self.value = as_fixed_parameter(value, "The array in PerStep")
        hold_labels(self, axes_of(value)[1:], steps=labels_of(value))


Parameter: TypeAlias = Array | Marked | PerStep


def as_parameter(value: Any, name: str) -> Parameter:
    return value if isinstance(value, PerStep) else as_fixed_parameter(value, name)


def as_optional_parameter(value: Any, name: str) -> Parameter | None:
    return None if value is None else as_parameter(value, name)


def as_fixed_parameter(value: Any, name: str) -> Array | Marked:
    if isinstance(value, PerStep):
        raise ValueError(f"{name} cannot be PerStep.")
    return value if isinstance(value, Marked) else as_float_array(value, name)


def is_marked(node: Any) -> bool:
    return isinstance(node, Marked)


def is_per_step(node: Any) -> bool:
    return isinstance(node, PerStep)


def shape_at_a_step(value: Parameter) -> tuple[int, ...]:
    front = value.batch_axes + 1 if isinstance(value, PerStep) else 0
    return jnp.shape(jax.tree.leaves(value)[0])[front:]


def varies_in_time(tree: PyTree) -> bool:
    return any(map(is_per_step, jax.tree.leaves(tree, is_leaf=is_per_step)))


def check_one_series(tree: PyTree, reason: str) -> None:
    if any(is_per_step(x) and x.batch_axes for x in jax.tree.leaves(tree, is_leaf=is_per_step)):
        raise ValueError(f"{reason}, but a PerStep has batch_axes. Use jax.vmap.")


def without_marks(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.value if is_marked(x) else x, tree, is_leaf=is_marked)
