"""The JAX primitive for a task over a batch of series, with its rule for each transformation.

An argument has a leading axis for each level of `vmap` that is set in its entry of `mapped`,
and a result has one for every level.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxtyping import Array

from jaxfilter.kernel import platforms, routes, tasks
from jaxfilter.kernel.devices import lower_on_each_device, placement_of_results
from jaxfilter.kernel.modes import unchecked
from jaxfilter.kernel.tasks import Mask, Task, chosen, count_steps, inverse, merged, sized


def call(task: Task, arrays: Sequence[Array], mapped: Sequence[Mask], sizes: tuple = ()) -> list:
    return _primitive.bind(*arrays, task=task, mapped=tuple(mapped), sizes=sizes)


def _result_types(*arrays: Any, task: Task, mapped: tuple[Mask, ...], sizes: tuple) -> list:
    """Generated code trusts the shapes, so every one is checked here."""
    steps = count_steps(task.inputs, arrays)
    for array, kind, levels in zip(arrays, task.inputs, mapped, strict=True):
        shape = *chosen(sizes, levels), *sized(kind.shape, steps)
        if (array.shape, array.dtype) != (shape, kind.dtype):
            raise ValueError(f"{task} was given {array}, but needs {kind.dtype} of shape {shape}.")
    placement = placement_of_results(arrays, mapped, len(sizes))
    return [
        ShapedArray((*sizes, *sized(x.shape, steps)), x.dtype, **placement) for x in task.outputs
    ]


@functools.lru_cache(256)
def _jitted(**params: Any) -> Callable:
    return jax.jit(functools.partial(_primitive.bind, **params))


def _run_eagerly(*arrays: Array, **params: Any) -> list[Array]:
    with jax.disable_jit(False):
        return _jitted(**params)(*arrays)


@unchecked
def _lower(context: Any, *operands: Any, task: Task, mapped: tuple[Mask, ...], sizes: tuple) -> Any:
    def run(*arrays: Array) -> list[Array]:
        # A device may have only its share of the outermost level.
        outermost = [len(x) for x, levels in zip(arrays, mapped, strict=True) if any(levels[:1])]
        own, steps = (
            (*outermost[:1], *sizes[len(outermost[:1]) :]),
            count_steps(task.inputs, arrays),
        )
        if kernel := routes.choose(task, mapped, steps, own, context.module_context):
            types = [
                jax.ShapeDtypeStruct((*own, *sized(x.shape, steps)), x.dtype) for x in task.outputs
            ]
            return kernel(types, arrays, steps, own)
        return tasks.plain(task, mapped, own)(*arrays)

    with platforms.lowering(context):
        return lower_on_each_device(run, context, operands, [any(levels[:1]) for levels in mapped])


def _batch(
    arrays: Sequence[Array], axes: Sequence, *, task: Task, mapped: tuple, sizes: tuple
) -> Any:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    arrays = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(arrays, axes, strict=True)]
    mapped = tuple((axis is not None, *levels) for axis, levels in zip(axes, mapped, strict=True))
    return call(task, arrays, mapped, (size, *sizes)), [0] * len(task.outputs)


@unchecked
def _jvp(arrays: Sequence, tangents: Sequence, *, task: Task, mapped: tuple, sizes: tuple) -> Any:
    """The tangents come from a call of their own, so that it alone is transposed."""
    moving = tuple(
        x.is_float and not isinstance(t, ad.Zero)
        for x, t in zip(task.inputs, tangents, strict=True)
    )
    if not task.has_derivatives:
        function = tasks.of_some(
            tasks.plain(task, mapped, sizes), moving, chosen(arrays, inverse(moving))
        )
        return jax.jvp(function, chosen(arrays, moving), chosen(tangents, moving))
    results = call(task, arrays, mapped, sizes)
    smooth = tasks.responding(task, moving, bool(jax.enable_x64.value))
    changes = any(smooth) and call(
        tasks.tangent(tasks.keeping(task, smooth), moving),
        [*arrays, *chosen(tangents, moving)],
        [*mapped, *chosen(mapped, moving)],
        sizes,
    )
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in chosen(results, inverse(smooth))]
    return results, merged(smooth, changes or (), zeros)


@unchecked
def _transpose(cotangents: Sequence, *arrays: Any, task: Task, mapped: tuple, sizes: tuple) -> list:
    linear = tuple(map(ad.is_undefined_primal, arrays))
    if not any(given := tuple(not isinstance(x, ad.Zero) for x in cotangents)):
        return [None] * len(arrays)
    found = call(
        tasks.transposed(task, linear, given),
        [*chosen(arrays, inverse(linear)), *chosen(cotangents, given)],
        [*chosen(mapped, inverse(linear)), *[(True,) * len(sizes)] * sum(given)],
        sizes,
    )
    shared = (chosen(range(len(sizes)), inverse(levels)) for levels in chosen(mapped, linear))
    return merged(linear, map(jnp.sum, found, shared), [None] * len(arrays))


def _drop_unused(used: Sequence[bool], *context: Any) -> tuple[list[bool], JaxprEqn | None]:
    equation = context[-1]  # JAX 0.12 passes the live inputs before it
    if not any(used):
        return [False] * len(equation.invars), None
    params = {**equation.params, "task": tasks.keeping(equation.params["task"], used)}
    kept = equation.replace(outvars=[*chosen(equation.outvars, used)], params=params)
    return [True] * len(equation.invars), kept


_primitive = Primitive(tasks.PRIMITIVE)
_primitive.multiple_results = True
_primitive.def_impl(_run_eagerly)
_primitive.def_abstract_eval(_result_types)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
partial_eval.dce_rules[_primitive] = _drop_unused
mlir.register_lowering(_primitive, _lower)
