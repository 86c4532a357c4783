"""Read numbers as users hold them, and refuse the wrong shape."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Array, Float


def as_float_array(value: Any, name: str) -> Float[Array, "..."]:
    """A floating-point array from a number, list, NumPy, pandas or JAX object.

    None, `pandas.NA` and masked entries become NaN.
    """
    array = _real(_convert, value, name)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


def as_host_floats(value: Any, name: str) -> Float[np.ndarray, "..."]:
    """Likewise, but a copy in NumPy's float64."""
    if is_traced(value):
        raise TypeError(
            f"{name} is traced, but this call needs its values. Under jit, vmap or grad, use the "
            "model's log_likelihood, or its build with jaxfilter.fit."
        )
    return _real(as_host_array, value, name).astype(np.float64)


def as_real_array(value: Any, name: str) -> Any:
    """Likewise, but what is not in JAX stays in NumPy, with its digits and without a copy."""
    if isinstance(value, jax.Array) or is_traced(value):
        return as_float_array(value, name)
    return _real(as_host_array, value, name)


def _real(convert: Callable, value: Any, name: str) -> Any:
    try:
        if (array := convert(value)).dtype.kind == "c":
            raise TypeError("they are complex")
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must hold real numbers in rows of equal length: {error}"
        ) from error
    return array


def _convert(value: Any) -> Array:
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, int | float):
        return jnp.asarray(float(value))
    return jnp.asarray(value if is_traced(value) else as_host_array(value))


def as_host_array(value: Any) -> np.ndarray:
    """Floating-point numbers in NumPy, with all their digits."""
    array = np.asarray(value)
    if array.dtype.kind in "mM":
        raise TypeError("they are dates or durations")
    if hasattr(value, "to_numpy") and array.dtype.kind == "O":
        array = value.to_numpy(dtype=object, na_value=np.nan)
    if array.dtype.kind not in "fc":
        array = array.astype(float)
    if np.ma.is_masked(value):
        array = np.where(value.mask, np.nan, array)
    return array


def product(left: Any, right: Any) -> Array:
    """`left @ right`. GPUs round the factors to ten bits unless asked for full precision."""
    return jnp.matmul(left, right, precision="highest")


def is_traced(tree: Any) -> bool:
    """Whether any of the values is unknown, because a transformation is tracing it."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def dotted(path: tuple) -> str:
    """The name of a node in a pytree, such as "transition.cov"."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def check_shape(
    name: str, shape: tuple[int, ...], *expected: tuple[int | str, ...], reason: str = ""
) -> None:
    """Raise unless `shape` is one of those expected, where text stands for any length."""
    for option in expected:
        if len(option) == len(shape) and all(
            isinstance(want, str) or want == got for want, got in zip(option, shape, strict=True)
        ):
            return
    options = " or ".join(str(option).replace("'", "") for option in expected)
    raise ValueError(f"{name} has shape {shape}, but must have shape {options}{reason}.")


def check_level(name: str, level: Any) -> None:
    if not is_traced(level) and not 0 < level < 1:
        raise ValueError(f"{name} must lie between 0 and 1, such as 0.95, but is {level}.")


def normal_quantile(level: Any) -> Array:
    """Half the width of a standard normal's central interval."""
    check_level("level", level)
    return -ndtri((1 - level) / 2)


def central_interval(mean: Array, std: Array, level: Any) -> tuple[Array, Array]:
    half_width = normal_quantile(level).astype(mean.dtype) * std
    return mean - half_width, mean + half_width


def chi_square_limit(degrees: Any, tail: Any) -> np.ndarray:
    """The value that a χ² variable exceeds with the probability `tail`."""
    from scipy.special import chdtri  # it would double the time that importing takes

    return chdtri(degrees, tail)


def check_count(name: str, count: Any) -> int:
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 1:
        raise ValueError(
            f"{name} must be a positive integer (and static under jit), but is {count!r}."
        )
    return int(count)
