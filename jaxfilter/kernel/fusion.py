"""The transformation itself."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxfilter.kernel import platforms, primitive, routes
from jaxfilter.kernel.devices import varying_alike
from jaxfilter.kernel.graph import UnsupportedError
from jaxfilter.kernel.streams import STEPS
from jaxfilter.kernel.tasks import Form, Task, Type, chosen, inverse, merged, sized

_is_rare = contextvars.ContextVar("is_rare", default=False)


def fuse(
    function: Callable,
    steps: int | Sequence[int] = (),
    *,
    derivatives: bool | Callable = True,
    form: Form = None,
) -> Callable:
    """`function`, as one machine kernel that also takes in any `vmap` or derivative around it.

    The function is for one series of small arrays. Where it cannot be a kernel, XLA runs it as
    it is: `explain` tells which. As under `jax.jit`, it is traced once for each set of types.

    Args:
        function: Of pytrees. Arrays and floats are traced, and other leaves must be hashable.
        steps: The positions of the arguments whose arrays all have a row for each step. That
            number is read at run time, so another length generates no new code.
        derivatives: If False they are left to XLA, for a function whose own would be too long.
            If a function, one with the same values that is differentiated in its place.
        form: "rolled" keeps arrays as loops on a CPU, for a function of long vectors. "plain"
            leaves the function to XLA, so that only `derivatives` has any effect.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxfilter import kernel
        >>> def decayed_sum(rate, xs):
        ...     return jax.lax.scan(lambda total, x: (rate * total + x, None), 0.0, xs)[0]
        >>> batch = jax.vmap(kernel.fuse(decayed_sum, steps=1), (None, 0))
        >>> print(batch(0.5, jnp.ones((2, 3))), *kernel.explain(batch, 0.5, jnp.ones((2, 3))))
        [1.75 1.75] decayed_sum: a kernel
    """
    positions = {steps} if isinstance(steps, int) else set(steps)
    name = getattr(function, "__name__", type(function).__name__)

    @functools.wraps(function)
    def fused(*arguments: Any) -> Any:
        leaves, tree = jax.tree.flatten(arguments)
        traced = tuple(eqx.is_array(x) or isinstance(x, float) for x in leaves)
        has_steps = [i in positions for i, x in enumerate(arguments) for _ in jax.tree.leaves(x)]
        arrays = varying_alike([jnp.asarray(x) for x in chosen(leaves, traced)])
        types = _types(name, arrays, chosen(has_steps, traced))
        layout: tuple = tree, traced, tuple((type(x), x) for x in chosen(leaves, inverse(traced)))
        try:
            routes.check_mode()
            task, results = _trace(function, name, layout, types, bool(jax.enable_x64.value))
        except UnsupportedError as error:
            routes.announce(name, str(error))
            return (derivatives if callable(derivatives) else function)(*arguments)
        task = dataclasses.replace(
            task, has_derivatives=bool(derivatives), is_rare=_is_rare.get(), form=form
        )
        if callable(derivatives):
            twin = dataclasses.replace(task, rule=_twin_leaves, sources=(derivatives, layout))
            task = dataclasses.replace(task, twin=twin)
        return results.unflatten(primitive.call(task, arrays, [()] * len(arrays)))

    return fused


def rarely(branch: Callable) -> Callable:
    """For a branch that most programs never take. On a CPU, its kernels compile when it is."""

    @functools.wraps(branch)
    def marked(*arguments: Any) -> Any:
        token = _is_rare.set(True)
        try:
            return branch(*arguments)
        finally:
            _is_rare.reset(token)

    return marked


def _types(name: str, arrays: list[Array], has_steps: Sequence[bool]) -> tuple[Type, ...]:
    shapes = [x.shape for x in chosen(arrays, has_steps)]
    if () in shapes or len({shape[0] for shape in shapes}) > 1:
        raise ValueError(f"The arrays of {name} with a row for each step have the shapes {shapes}.")
    return tuple(
        Type((STEPS, *x.shape[1:]) if is_long else x.shape, x.dtype, x.weak_type)
        for x, is_long in zip(map(jax.typeof, arrays), has_steps, strict=True)
    )


def _apply(function: Callable, layout: tuple, arrays: Sequence[Array]) -> Any:
    tree, traced, others = layout
    return function(*tree.unflatten(merged(traced, arrays, (x for _, x in others))))


def _leaves(function: Callable, arrays: Sequence[Array]) -> list[Array]:
    return jax.tree.leaves(function([*arrays]))


def _twin_leaves(function: Callable, layout: tuple, arrays: Sequence[Array]) -> list[Array]:
    return jax.tree.leaves(_apply(function, layout, arrays))


@functools.lru_cache(256)
def _trace(
    function: Callable, name: str, layout: tuple, types: tuple[Type, ...], x64: bool
) -> tuple[Task, Any]:
    """The task, and the structure of its results. It raises for what the primitive would hide."""
    function = jax.jit(functools.partial(_apply, function, layout))  # which keeps its trace
    trace = jax.make_jaxpr(function, return_shape=True)
    try:
        with platforms.in_a_kernel():
            jaxpr, results = trace([x.struct for x in types])
    except Exception as error:  # a fault of the function's own is raised by the plain call
        raise UnsupportedError(f"it cannot be traced for any number of steps: {error}") from error
    if any(isinstance(x, jax.core.Tracer) for x in jaxpr.consts):
        raise UnsupportedError("it closes over a traced value, which should be an argument")
    if jaxpr.effects or not types:
        raise UnsupportedError("it has side effects" if types else "it takes no array")
    outputs = tuple(Type(x.shape, x.dtype) for x in jaxpr.out_avals)
    for output in outputs:
        sized(output.shape, 2)
    return Task(name, types, outputs, _leaves, (function,)), jax.tree.structure(results)
