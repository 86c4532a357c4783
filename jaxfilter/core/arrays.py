"""Read numbers as users hold them, and refuse the wrong shape."""

import datetime
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Array, Float

from jaxfilter.core import xla
from jaxfilter.core.labels import labels_of, like_first
from jaxfilter.core.memory import check_room
from jaxfilter.kernel.modes import unchecked

_MISSING = {"NoneType", "NAType", "NaTType"}  # by name, since pandas is optional
_PLAIN = {bool, int, float, np.float32, np.float64}


@unchecked
def as_float_array(value: Any, name: str) -> Float[Array, "..."]:
    """A floating-point array from a number, list, NumPy, pandas or JAX object.

    None, `pandas.NA` and masked entries become NaN, wherever they sit.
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
    return jnp.asarray(with_gaps(value) if is_traced(value) else as_host_array(value))


def as_host_array(value: Any) -> np.ndarray:
    """Floating-point numbers in NumPy, with all the digits that JAX can take."""
    array = np.asarray(with_gaps(value))
    kinds = set(map(type, array.flat)) if array.dtype == object else {array.dtype.type}
    times = datetime.date, datetime.timedelta, np.datetime64, np.timedelta64
    if any(issubclass(kind, times) for kind in kinds):
        raise TypeError("they are dates or durations")
    if array.dtype.kind == "c":
        return array
    if array.dtype.kind != "f" or array.itemsize > 8:
        return array.astype(float)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def with_gaps(value: Any) -> Any:
    """`value` with NaN for whatever marks a missing entry. NumPy would read through a mask."""
    if isinstance(value, np.ma.MaskedArray):
        if value.dtype.kind in "mM":
            return value.filled(value.dtype.type("NaT"))
        data = value.data if value.dtype.kind in "biufc" else value.data.astype(object)
        return with_gaps(np.where(value.mask, np.nan, data) if value.mask.any() else data)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        if set(map(type, value)) <= _PLAIN:
            return value
        first = labels_of(value[0], -1)
        return [with_gaps(like_first(part, first, -1)) for part in value]
    if isinstance(value, np.ndarray) or hasattr(value, "to_numpy"):
        array = np.asarray(value)
        if array.dtype != object:
            return array
        if array.ndim:
            return with_gaps(array.tolist())
        value = array.item()
    return np.nan if type(value).__name__ in _MISSING else value


def in_seconds(value: Any) -> Any:
    """A duration as a number. Anything else stays as it is."""
    if hasattr(value, "freqstr") and hasattr(value, "kwds"):  # an offset, such as `index.freq`
        return value.nanos / 1e9
    if isinstance(value, datetime.timedelta):
        return value / datetime.timedelta(seconds=1)
    if isinstance(value, np.ndarray | np.timedelta64) and value.dtype.kind == "m":
        if np.datetime_data(value.dtype)[0] in ("Y", "M"):
            raise ValueError("A duration in months or years has no fixed number of seconds.")
        return value / np.timedelta64(1, "s")
    return value


def product(*factors: Any) -> Array:
    """`a @ b @ ...`. GPUs round the factors to ten bits unless asked for full precision."""
    return functools.reduce(xla.matmul, factors)


def in_full_precision(function: Callable) -> Callable:
    """For a user's function, whose products a GPU would otherwise round."""

    def call(*arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments)

    return call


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


@unchecked
def central_interval(mean: Array, std: Array, level: Any) -> tuple[Array, Array]:
    half_width = normal_quantile(level).astype(mean.dtype) * std
    return mean - half_width, mean + half_width


def chi_square_limit(degrees: Any, tail: Any) -> np.ndarray:
    """The value that a χ² variable exceeds with the probability `tail`."""
    from scipy.special import chdtri  # it would double the time that importing takes

    return chdtri(degrees, tail)


def check_count(name: str, count: Any, numbers: int = 1) -> int:
    """Each of what is counted takes at least so many `numbers` in memory."""
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 1:
        raise ValueError(
            f"{name} must be a positive integer (and static under jit), but is {count!r}."
        )
    check_room(name, int(count), numbers)
    if numbers and count >= 2**31:
        raise ValueError(f"{name} is {count:,}, but must be less than 2³¹.")
    return int(count)
