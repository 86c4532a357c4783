"""Everything that depends on how XLA compiles.

Nothing here changes what is computed. The limits were measured with `benchmarks/`.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Later versions also export this from `xla_metadata`; JAX 0.10 has it only here.
from jax.experimental.scheduling_groups import xla_metadata_call
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from jaxfilter.core.memory import capacity, float_size
from jaxfilter.core.repetition import anywhere
from jaxfilter.kernel.platforms import on_cpu

Result = TypeVar("Result")

# JAX 0.12.2 compiles a kernel of several fusions quite differently from earlier versions.
_RECENT = jax.__version_info__ >= (0, 12, 2)
_LARGEST_SMALL_SIDE = 16
# Beyond the second, a warp's spilled registers outgrow a GPU's nearest cache.
_LARGEST_IN_A_CPU_KERNEL, _LARGEST_IN_A_THREAD = 32, 8
_MOST_SUMMED_TERMS = 4095
_LANES = 4
_WIDE_LANES = 32
# A larger buffer comes fresh from the operating system on each call, page by page.
_MOST_STORED_ENTRIES = 3 << 20
_MOST_FITS_ON_A_GPU = 4096  # to bound the memory; not measured
_ENTRIES_IN_CACHE = 24_576
_ENTRIES_PER_PRODUCT = 384_000
_WIDEST_SPLIT_PRODUCT = 512
_ENTRIES_ON_A_GPU = 1 << 26  # to bound the memory; not measured
_ALIGNMENT = 64


def shortcut(needed: Array, general: Callable[[], Result], quick: Callable[[], Result]) -> Result:
    """`general()`, which is always right. A GPU would stop at every step to ask which to run."""
    return lax.cond(anywhere(needed), general, quick) if on_cpu() else general()


def computed_once(arrays: Result) -> Result:
    """Keep XLA from recomputing arrays, or their derivatives, inside each operation on them."""
    return jax.tree.map(lambda array: _barrier.bind(array) if array.size else array, arrays)


# Earlier versions drop an optimisation barrier before they fuse.
_fence = lax.optimization_barrier if _RECENT else xla_metadata_call(lambda x: x, inlineable="false")
_barrier = Primitive("jaxfilter_barrier")
_barrier.def_impl(lambda array: array)
_barrier.def_abstract_eval(lambda aval: aval)
ad.deflinear2(_barrier, lambda cotangent, _: [computed_once(ad.instantiate_zeros(cotangent))])
batching.defvectorized(_barrier)
mlir.register_lowering(_barrier, lambda _, array: [array])
mlir.register_lowering(_barrier, mlir.lower_fun(_fence, multiple_results=False), platform="cpu")


def matmul(left: Any, right: Any) -> Array:
    """`left @ right`, in full precision and clear of a fault in JAX 0.12.2.

    XLA turns the product of a long row and a column into a sum over both axes of a 1×n array,
    which it hands to YNNPACK. If every term got its axis of length 1 from a reshape in that same
    call, YNNPACK adds to whatever its output held before. Fences keep the reshapes outside, and
    so they do in the derivative of a product with a 1×1 factor.
    """
    left, right = jnp.asarray(left), jnp.asarray(right)
    sides = (1, *left.shape)[-2], left.shape[-1], right.shape[-1] if right.ndim > 1 else 1
    is_at_risk = _RECENT and math.prod(sides) == max(sides) > _MOST_SUMMED_TERMS
    fence: Callable = computed_once if is_at_risk else lambda x: x
    return fence(jnp.matmul(fence(left), fence(right), precision="highest"))


def is_small(side: int) -> bool:
    """Whether plain loops beat a library, for a product whose shortest side is this."""
    return side <= _LARGEST_SMALL_SIDE


def suits_a_kernel(size: int) -> bool:
    """Whether a kernel beats XLA's products and LAPACK, for so many states or sensors."""
    return size <= (_LARGEST_IN_A_CPU_KERNEL if on_cpu() else _LARGEST_IN_A_THREAD)


def fits_side_by_side(count: int, has_lanes: bool) -> int:
    """More lanes share the cost of a turn, but a last slow fit has to pay for all of them.

    A likelihood with no lanes of its own is slower under `vmap` than on its own.
    """
    if not on_cpu():
        return min(count, _MOST_FITS_ON_A_GPU)
    if not has_lanes:
        return 1
    if count >= (64 if _RECENT else 8) * _WIDE_LANES:
        return _WIDE_LANES
    return _LANES if count >= 16 * _LANES else 1


def count_segments(steps: int, entries: int) -> int:
    """Into how many segments to cut a series that stores `entries` numbers per step."""
    most = _MOST_STORED_ENTRIES if on_cpu() else most_taped_on_a_gpu()
    return min(math.ceil(steps * entries / most) or 1, math.isqrt(steps))


def most_taped_on_a_gpu() -> float:
    """The numbers that fill a quarter of its memory."""
    return capacity() / (4 * float_size())


def rows_per_block(width: int) -> int:
    """For several operations on each row of a table, which take `width` numbers in all."""
    return max((_ENTRIES_IN_CACHE if on_cpu() else _ENTRIES_ON_A_GPU) // width, 512)


def rows_per_product(columns: int) -> int:
    """For `sum_and_square`. More would need a buffer fresh from the operating system."""
    entries = _ENTRIES_PER_PRODUCT if on_cpu() else _ENTRIES_ON_A_GPU
    return 32 * max(entries // (32 * columns), columns // 8, 1)


def sum_and_square(rows: Array) -> tuple[Array, Array]:
    """The sum of the rows, and rowsᵀ·rows.

    A small product gets a second thread only as one of a batch, and fills the processor's
    vectors only if short rows are laid side by side.
    """
    count, size = rows.shape
    parts = 2 - count % 2 if size <= _WIDEST_SPLIT_PRODUCT else 1
    abreast = math.gcd(count // parts, 8) if size <= 4 else 1
    rows = rows.reshape(parts, -1, abreast * size)
    squares = jnp.einsum("bni,bnj->bij", rows, rows, precision="highest").sum(0)
    squares = jnp.trace(squares.reshape(abreast, size, abreast, size), axis1=0, axis2=2)
    return rows.sum(1).reshape(-1, size).sum(0), squares


def host_buffer(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty NumPy array, aligned so that the CPU takes it without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
