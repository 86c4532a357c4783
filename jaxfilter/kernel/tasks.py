"""A function of one series' arrays, and the functions that JAX's transformations make of it.

Tasks are compared by what they were made from, and their shapes leave the number of steps open.
So a call with another length finds the code that an earlier one generated.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from jaxfilter.kernel import platforms
from jaxfilter.kernel.streams import evaluated, is_long

Mask = tuple[bool, ...]
Form = Literal["rolled", "plain"] | None
PRIMITIVE = "jaxfilter_fused"


class Type(NamedTuple):
    shape: tuple
    dtype: np.dtype
    weak_type: bool = False

    @property
    def struct(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype, weak_type=self.weak_type)

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.inexact)


@dataclasses.dataclass(frozen=True)
class Task:
    """`rule(*sources, arrays)` gives the outputs. If it `has_derivatives`, they are tasks too.

    A `twin` has the same values, and is differentiated in its place.
    """

    name: str
    inputs: tuple[Type, ...]
    outputs: tuple[Type, ...]
    rule: Callable
    sources: tuple
    has_derivatives: bool = True
    is_rare: bool = False
    form: Form = None
    twin: "Task | None" = None

    def __call__(self, *arrays: Array) -> list[Array]:
        return list(self.rule(*self.sources, arrays))

    def derived(self, name: str, *parts: Any, twin: "Task | None" = None) -> "Task":
        """Another that is compiled in the same way."""
        return Task(f"{name}({self})", *parts, True, self.is_rare, self.form, twin)  # type: ignore[call-arg]

    def __repr__(self) -> str:
        return self.name


def chosen(items: Iterable, mask: Iterable[bool]) -> tuple:
    return tuple(itertools.compress(items, mask))


def merged(mask: Iterable[bool], picked: Iterable, others: Iterable) -> list:
    """`picked` where the mask is set, and `others` elsewhere."""
    sources = iter(others), iter(picked)
    return [next(sources[is_picked]) for is_picked in mask]


def inverse(mask: Iterable[bool]) -> Mask:
    return tuple(not x for x in mask)


def plain(task: Task, mapped: tuple[Mask, ...], sizes: tuple) -> Callable:
    """The task for a batch, in JAX's own operations."""
    function: Callable = task
    for level in reversed(range(len(sizes))):
        axes = tuple(0 if levels[level] else None for levels in mapped)
        function = jax.vmap(function, axes, axis_size=sizes[level])
    return function


def keeping(task: Task, used: Sequence[bool]) -> Task:
    """With only those outputs."""
    if all(used):
        return task
    if task.rule is _tangent:
        return tangent(keeping(task.sources[0], used), task.sources[1])
    if task.twin is not None:
        plain = keeping(dataclasses.replace(task, twin=None), used)
        return dataclasses.replace(plain, twin=keeping(task.twin, used))
    if task.rule is _kept:
        task, earlier = task.sources
        used = merged(earlier, used, itertools.repeat(False))
    outputs = chosen(task.outputs, used)
    return dataclasses.replace(task, outputs=outputs, rule=_kept, sources=(task, tuple(used)))


def tangent(task: Task, moving: Mask) -> Task:
    """From the inputs, and the tangents of those that move, to the outputs' tangents."""
    task = task.twin or task
    inputs = *task.inputs, *(Type(*x[:2]) for x in chosen(task.inputs, moving))
    return task.derived("jvp", inputs, task.outputs, _tangent, (task, moving))


def transposed(task: Task, linear: Mask, given: Mask) -> Task:
    """From the other inputs, and the `given` cotangents, to those of the `linear` inputs."""
    twin, task = task.twin and transposed(task.twin, linear, given), keeping(task, given)
    inputs = *chosen(task.inputs, inverse(linear)), *task.outputs
    outputs = tuple(Type(*x[:2]) for x in chosen(task.inputs, linear))
    return task.derived("transpose", inputs, outputs, _transposed, (task, linear), twin=twin)


@functools.lru_cache(256)
def responding(task: Task, moving: Mask, x64: bool) -> Mask:
    """Which outputs have a tangent. Whatever reads one of the others can then skip its own."""
    found = [x.is_float and any(moving) for x in task.outputs]
    if task.twin is not None or not any(found):
        return tuple(found)
    probe = jax.custom_jvp(lambda *outputs: ())

    def note(_: tuple, tangents: tuple) -> tuple:
        found[:] = [
            is_float and not isinstance(x, SymbolicZero)
            for is_float, x in zip(found, tangents, strict=True)
        ]
        return (), ()

    def run(*arrays: Array) -> None:
        function, point = (
            of_some(task, moving, chosen(arrays, inverse(moving))),
            chosen(arrays, moving),
        )
        jax.jvp(lambda *x: probe(*function(*x)), point, point)

    probe.defjvp(note, symbolic_zeros=True)
    with platforms.in_a_kernel():
        jax.eval_shape(run, *(x.struct for x in task.inputs))
    return tuple(found)


def _kept(task: Task, used: Mask, arrays: Sequence[Array]) -> tuple:
    return chosen(task(*arrays), used)


def of_some(task: Callable, mask: Mask, others: Sequence[Array]) -> Callable:
    return lambda *picked: task(*merged(mask, picked, others))


def _tangent(task: Task, moving: Mask, arrays: Sequence[Array]) -> Any:
    function = of_some(task, moving, chosen(arrays, inverse(moving)))
    return jax.jvp(function, chosen(arrays, moving), tuple(arrays[len(moving) :]))[1]


def _transposed(task: Task, linear: Mask, arrays: Sequence[Array]) -> tuple:
    count = len(linear) - sum(linear)
    known, cotangents = arrays[:count], list(arrays[count:])
    if task.rule is _tangent and not any(linear[: len(task.sources[1])]):
        # The function's own pullback, which also serves one with a `custom_vjp`.
        inner, moving = task.sources
        mask = tuple(merged(moving, linear[len(moving) :], itertools.repeat(False)))
        known = known[: len(moving)]
        function, point = of_some(inner, mask, chosen(known, inverse(mask))), chosen(known, mask)
    else:
        steps = count_steps([*chosen(task.inputs, inverse(linear)), *task.outputs], arrays)
        function = of_some(task, linear, known)
        point = tuple(
            jnp.zeros(sized(x.shape, steps), x.dtype) for x in chosen(task.inputs, linear)
        )
    return jax.vjp(function, *point)[1](cotangents)


def count_steps(types: Sequence[Type], arrays: Sequence[Any]) -> Any:
    """From the first array that has them, whatever axes of series precede its own. Else 1."""
    for kind, array in zip(types, arrays, strict=True):
        for length, actual in zip(kind.shape[::-1], array.shape[::-1], strict=False):
            if is_long(length):
                return actual - evaluated(length, 0)
    return 1


def sized(shape: tuple, steps: Any) -> tuple:
    return tuple(evaluated(length, steps) for length in shape)
