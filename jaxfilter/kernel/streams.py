"""Arrays of nodes. One with an axis of steps, whose length is not yet known, is a `Stream`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxfilter.kernel.graph import INDEX, Graph, Node, UnsupportedError, where

# While tracing, this stands for any number of steps.
(STEPS,) = jax.export.symbolic_shape("steps", constraints=["steps >= 2"])
Coordinate: TypeAlias = int | Node
Place: TypeAlias = Sequence[Coordinate]


class Stream:
    """It is computed a step at a time, wherever one is read.

    `axis` is that of the steps. It has length 1 in what `at` returns.
    """

    def __init__(self, shape: tuple, read: Callable[[Node], np.ndarray]) -> None:
        self.shape, self.axis = shape, step_axis(shape)
        self._read = functools.cache(lambda step, _: read(step))

    def at(self, step: Node) -> np.ndarray:
        return self._read(step, step.graph.region)


Value: TypeAlias = np.ndarray | Stream


def is_long(length: Any) -> bool:
    return type(length) is not int and jax.export.is_symbolic_dim(length)


def step_axis(shape: Sequence) -> int | None:
    axes = [axis for axis, length in enumerate(shape) if is_long(length)]
    if len(axes) > 1:
        raise UnsupportedError(f"an array of shape {tuple(shape)} has two axes of steps")
    return axes[0] if axes else None


def one_step(shape: Sequence) -> tuple[int, ...]:
    return tuple(1 if is_long(length) else length for length in shape)


def evaluated(length: Any, steps: Any) -> Any:
    """A length, given the number of steps as an integer or a node."""
    if not is_long(length):
        return int(length)
    if is_long(extra := length - STEPS):
        raise UnsupportedError(f"an axis has length {length}, which is not the steps plus a number")
    return steps + int(extra)


def boxed(nodes: Any, shape: Sequence[int] = ()) -> np.ndarray:
    """NumPy gives a bare node in place of an array with no axis."""
    if isinstance(nodes, np.ndarray):
        return nodes
    return np.array(nodes, object).reshape(shape)


def each(function: Callable[..., Node], *arrays: np.ndarray) -> np.ndarray:
    return boxed(np.frompyfunc(function, len(arrays), 1)(*arrays))


def at_step(value: Value, step: Node) -> np.ndarray:
    return value.at(step) if isinstance(value, Stream) else value


def stepwise(shape: tuple, function: Callable[..., np.ndarray], values: Sequence[Value]) -> Value:
    """Apply a function that treats each step on its own."""
    if step_axis(shape) is None:
        return boxed(function(*values))
    return Stream(shape, lambda step: function(*(at_step(x, step) for x in values)))


def tabulate(shape: tuple, entry: Callable[[tuple[Coordinate, ...]], Node]) -> Value:
    axis, places = step_axis(shape), list(np.ndindex(one_step(shape)))
    if axis is None:
        return boxed([entry(place) for place in places], shape)

    def read(step: Node) -> np.ndarray:
        entries = [entry((*place[:axis], step, *place[axis + 1 :])) for place in places]
        return boxed(entries, one_step(shape))

    return Stream(shape, read)


def pick(graph: Graph, value: Any, place: Place) -> Node:
    """The entry there. Outside the array it is some other entry."""
    place = list(place)
    if not isinstance(value, np.ndarray | Stream):
        return value.entry(graph, place)  # a table of a rolled kernel
    if isinstance(value, Stream):
        assert value.axis is not None
        place[value.axis], value = 0, value.at(graph.steps.like(place[value.axis]))
    if not place:
        return value.item()
    first, *rest = place
    if not isinstance(first, Node):
        return pick(graph, value[min(max(first, 0), len(value) - 1), ...], rest)
    found = pick(graph, value[0, ...], rest)
    for i in range(1, len(value)):
        found = where(first.equals(i), pick(graph, value[i, ...], rest), found)
    return found


def coordinate(index: Node) -> Coordinate:
    return int(index.detail) if index.op == "constant" else index.astype(INDEX)
