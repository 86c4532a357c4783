"""The platform that the code being traced is meant for.

JAX learns it only when it lowers a call. Kernels and routines are traced again then, if it is not
the default one.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
from jax import lax

Choice = TypeVar("Choice", bound=Hashable)
Result = TypeVar("Result")

# It is part of the key to JAX's traces, so it is None wherever it equals the default.
_is_cpu = jax.make_user_context(None)


def on_cpu() -> bool:
    return _is_default_a_cpu() if _is_cpu.value is None else _is_cpu.value


def assuming(cpu: bool) -> contextlib.AbstractContextManager:
    return _is_cpu(None if cpu == _is_default_a_cpu() else cpu)


def lowering(context: Any) -> contextlib.AbstractContextManager:
    return assuming(tuple(context.module_context.platforms) == ("cpu",))


def following(function: Callable[..., Result]) -> Callable[..., Result]:
    """For a compiled function, which runs where its arguments have been put."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Result:
        if not _is_default_a_cpu() and any(map(_is_put_on_a_cpu, jax.tree.leaves(arguments))):
            with assuming(cpu=True):
                return function(*arguments, **keywords)
        return function(*arguments, **keywords)

    return call


def in_a_kernel() -> contextlib.AbstractContextManager:
    """A GPU's thread branches as cheaply as a CPU does, so it gets the same code."""
    return assuming(cpu=True)


def by_platform(choose: Callable[[], Choice], run: Callable[[Choice], Result]) -> Result:
    """`run(choose())`, outside a lowering. It traces twice only if the two choices differ."""
    with assuming(cpu=True):
        for_cpu = choose()
    with assuming(cpu=False):
        for_others = choose()
    if for_cpu == for_others:
        return run(for_cpu)
    return lax.platform_dependent(
        cpu=functools.partial(run, for_cpu), default=functools.partial(run, for_others)
    )


def _is_put_on_a_cpu(leaf: Any) -> bool:
    is_placed = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return is_placed and leaf.committed and leaf.devices().pop().platform == "cpu"


def _is_default_a_cpu() -> bool:
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"
