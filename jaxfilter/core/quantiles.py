"""The quantiles that JAX lacks, from SciPy, under any transformation."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxfilter.core.arrays import chi_square_limit
from jaxfilter.kernel import modes
from jaxfilter.kernel.modes import unchecked


@partial(modes.jit, static_argnames=("tail", "dtype"))
def chi_square_quantile(degrees: Int[Array, "..."], tail: float, dtype: np.dtype) -> Array:
    """The value that is exceeded with the probability `tail`."""

    def limits(degrees: np.ndarray) -> np.ndarray:
        distinct, index = np.unique(degrees, return_inverse=True)
        return chi_square_limit(distinct, tail)[index]

    return _on_host(limits, degrees.astype(dtype))


@jax.custom_jvp
def student_quantile(degrees: Float[Array, "..."], tail: Float[Array, ""]) -> Float[Array, "..."]:
    """Likewise for Student's t."""
    from scipy.special import stdtrit  # it would double the time that importing takes

    return -_on_host(stdtrit, degrees, tail)


@student_quantile.defjvp
@unchecked
def _student_quantile_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    from scipy.special import beta

    degrees, quantile = lax.stop_gradient(primals[0]), student_quantile(*primals)
    width = _on_host(lambda degrees: degrees**0.5 * beta(0.5, degrees / 2), degrees)
    fall = jnp.exp((degrees + 1) / 2 * jnp.log1p(quantile * quantile / degrees))
    return quantile, -width * fall * tangents[1]


def _on_host(function: Callable, *arrays: Array) -> Array:
    """An elementwise function of NumPy's float64, on arrays of one type."""
    table, dtype = jnp.stack(jnp.broadcast_arrays(*arrays), -1), arrays[0].dtype

    # As bytes, since the callback's thread may not share the caller's float64 setting.
    def call(data: np.ndarray) -> np.ndarray:
        values = np.ascontiguousarray(data).view(dtype)[..., 0].astype(np.float64)
        return np.array(function(*np.moveaxis(values, -1, 0)), dtype)[..., None].view(np.uint8)

    like = jax.ShapeDtypeStruct((*table.shape[:-1], dtype.itemsize), np.uint8)
    data = lax.bitcast_convert_type(table, np.uint8)
    return lax.bitcast_convert_type(
        jax.pure_callback(call, like, data, vmap_method="expand_dims"), dtype
    )
