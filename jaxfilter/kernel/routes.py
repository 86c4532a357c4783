"""Whether a call runs as a kernel or is left to XLA, and why."""

import concurrent.futures
import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxfilter.kernel import program
from jaxfilter.kernel.graph import UnsupportedError
from jaxfilter.kernel.modes import unchecked
from jaxfilter.kernel.streams import STEPS
from jaxfilter.kernel.tasks import Mask, Task, Type, sized

_MOST_CACHED = 256
# Both are part of the key to whatever JAX has compiled.
_is_on = jax.make_user_context(True)
_listener = jax.make_user_context(None)


class Route(NamedTuple):
    """`reason` says why XLA runs the function, and is None for a kernel."""

    function: str
    reason: str | None

    def __str__(self) -> str:
        return f"{self.function}: {f'XLA, since {self.reason}' if self.reason else 'a kernel'}"


class _Listener:
    def __init__(self) -> None:
        self.routes: list[Route] = []


def disabled() -> contextlib.AbstractContextManager:
    """Within this context, XLA runs everything."""
    return _is_on(False)


def explain(function: Callable, *arguments: Any) -> list[Route]:
    """The way that each fused function goes in `jax.jit(function)(*arguments)`. Nothing runs."""
    with _listener(listener := _Listener()):
        jax.jit(function).lower(*arguments)
    return [*dict.fromkeys(listener.routes)]


def announce(function: str, reason: str | None) -> None:
    if _listener.value is not None:
        _listener.value.routes.append(Route(function, reason))


def check_mode() -> None:
    """The modes in which JAX must see each operation of a function."""
    if not _is_on.value:
        raise UnsupportedError("kernels are disabled")
    for mode in "jax_disable_jit", "jax_debug_nans", "jax_debug_infs":
        if getattr(jax.config, mode):
            raise UnsupportedError(f"{mode} is set")


def choose(
    task: Task, mapped: tuple[Mask, ...], steps: int, sizes: tuple, context: Any
) -> Callable | None:
    """The kernel for a call that is being lowered, if there can be one."""
    lengths = [
        *sizes,
        *(n for x in (*task.inputs, *task.outputs) for n in sized(x.shape, steps)[:1]),
    ]
    if task.form == "plain":
        return None
    if context.lowering_parameters.for_export:
        found: Callable | str = "it is being exported"
    elif min(lengths, default=1) < 1:
        found = "an array is empty"
    elif max(steps, math.prod(sizes)) >= 2**31:
        found = "it has 2³¹ or more steps or series"
    else:
        found = _for_platform(task, mapped, len(sizes), " and ".join(context.platforms))
    announce(task.name, found if isinstance(found, str) else None)
    return None if isinstance(found, str) else found


def _for_platform(
    task: Task, mapped: tuple[Mask, ...], levels: int, platform: str
) -> Callable | str:
    if platform not in ("cpu", "cuda"):
        return f"there are no kernels for {platform}"
    return _fault_of(platform) or _compiled(task, mapped, levels, platform)


def _compiled(task: Task, mapped: tuple[Mask, ...], levels: int, platform: str) -> Callable | str:
    return _compiled_in(task, mapped, levels, platform, bool(jax.enable_x64.value))


@functools.lru_cache(_MOST_CACHED)
def _compiled_in(
    task: Task, mapped: tuple[Mask, ...], levels: int, platform: str, x64: bool
) -> Callable | str:
    from jaxfilter.kernel import cpu, gpu  # LLVM takes a while to load

    try:
        jaxpr, buffers = program.traced(task, mapped, levels)
        with np.errstate(all="ignore"):  # constants fold as the processor would compute them
            if platform == "cpu":
                return cpu.compile_kernel(
                    jaxpr, buffers, levels, task.is_rare, task.form != "rolled"
                )
            return gpu.compile_kernel(jaxpr, buffers, levels)
    except UnsupportedError as error:
        return str(error)
    except Exception as error:  # XLA will raise it again, if the fault is the function's own
        return f"generating its code failed with {error!r}"


def _there_and_back(arrays: Sequence) -> list:
    """It has what a filter has: a tape of several types, a branch, and a repeated argument."""
    factors, limit, same_limit = arrays

    def there(total: Any, factor: Any) -> tuple:
        total = lax.cond(total[0] > limit, lambda: total - factor, lambda: total * factor)
        return total, (total, total > same_limit)

    def back(total: Any, row: tuple) -> tuple:
        return (total + row[0] * row[1],) * 2

    return [lax.scan(back, *lax.scan(there, factors[0], factors), reverse=True)[1]]


@functools.cache
def _fault_of(platform: str) -> str | None:
    """Run a small kernel once, to learn whether this machine and this JAX allow any."""
    try:
        device = jax.local_devices(backend=platform)[0]
    except RuntimeError:
        return None  # the code is for another machine
    rows, number = Type((STEPS, 3), np.dtype("float32")), Type((), np.dtype("float32"))
    task = Task("trial", (rows, number, number), (rows,), _there_and_back, ())
    factors, limit = np.arange(37 * 2 * 3, dtype=rows.dtype).reshape(37, 2, 3) % 11, np.float32(20)
    first = np.where(factors[:, 0, :1] > limit, 0, factors[:, 0] ** 2)
    last = np.where(first[:, :1] > limit, first - factors[:, 1], first * factors[:, 1])
    ending = last + last * (last > limit)
    expected = np.stack([ending + first * (first > limit), ending], 1)

    @unchecked
    def run() -> bool:
        kernel: Any = _compiled(task, ((True,), (False,), (False,)), 1, platform)
        if isinstance(kernel, str):
            raise UnsupportedError(kernel)
        call = jax.jit(lambda x, y: kernel([jax.typeof(x)], (x, y, y), 2, (len(factors),))[0])
        return np.array_equal(call(*jax.device_put((factors, limit), device)), expected)

    # Another thread is outside whatever JAX is tracing in this one.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        try:
            if pool.submit(run).result():
                return None
            fault = "a trial kernel gave a wrong answer"
        except Exception as error:
            fault = f"a trial kernel failed ({error})"
    message = f"On {platform}, {fault}. XLA runs everything, with the same results but more slowly."
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return fault
