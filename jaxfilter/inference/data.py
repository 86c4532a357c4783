"""Read the observations, inputs and times of a call, as users hold them."""

import datetime
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxfilter.core.arrays import (
    as_float_array,
    as_host_array,
    as_host_floats,
    check_shape,
    is_traced,
)
from jaxfilter.core.rounding import COARSEST_SPACING


class Clock(NamedTuple):
    """What a filter needs of the times.

    Attributes:
        gaps: Since the step before; zero for the first step and for padding.
        padding: The steps at the end that have no time.
        coarse: Whether the times had been rounded by a noticeable share of a gap.
    """

    gaps: Float[Array, "*batch steps"]
    padding: Bool[Array, "*batch steps"]
    coarse: Bool[Array, "*batch"]


class Data(NamedTuple):
    ys: Float[Array, "..."]
    inputs: Float[Array, "..."] | None = None
    clock: Clock | None = None


def read_data(ys: Any, inputs: Any, times: Any) -> Data:
    return Data(as_float_array(ys, "ys"), read_inputs(inputs), read_clock(times))


def pad(series: Iterable[Any]) -> Float[np.ndarray, "series steps ..."]:
    """Stack series of unequal length as [series, steps, sensors], with NaN after each one's end.

    Examples:
        >>> import jaxfilter as jf
        >>> print(jf.pad([[1, 2], [3]])[..., 0].tolist())
        [[1.0, 2.0], [3.0, nan]]
    """
    arrays = [as_host_floats(one, "Each series") for one in series]
    if not (widths := [(*x.shape, 1, 1)[1] for x in arrays if x.size]):
        raise ValueError("There is no series with any step to pad.")
    arrays = [x.reshape(-1, 1 if x.size else widths[0]) if x.ndim == 1 else x for x in arrays]
    for array in arrays:
        check_shape("A series", array.shape, ("steps", widths[0]))
    steps = max(map(len, arrays))
    return np.array(
        [np.pad(x, [(0, steps - len(x)), (0, 0)], constant_values=np.nan) for x in arrays]
    )


def read_inputs(inputs: Any) -> Array | None:
    return None if inputs is None else as_float_array(inputs, "inputs")


def read_clock(times: Any) -> Clock | None:
    """Gaps are taken before JAX rounds anything: float32 holds a Unix time to two minutes."""
    if times is None:
        return None
    xp: Any = jnp if is_traced(times) else np
    times = jnp.asarray(times) if is_traced(times) else _host_times(times)
    if times.ndim == 0 or times.size == 0:
        raise ValueError(f"times has shape {times.shape}, but must have one entry per step.")
    absent = xp.isnan(times)
    padding = xp.flip(xp.cumsum(xp.flip(~absent, -1), -1), -1) == 0
    with np.errstate(invalid="ignore"):
        gaps = xp.where(padding, 0, xp.diff(times, prepend=times[..., :1]))
    spacing = jnp.finfo(times.dtype).eps if jnp.issubdtype(times.dtype, jnp.floating) else 0
    largest = xp.where(absent, 0, abs(times)).max(-1)
    count = (~absent).sum(-1)
    coarse = spacing * largest * (count - 1) > COARSEST_SPACING * gaps.sum(-1)
    # Equal times are coarse only if they are too large to tell whole units apart.
    coarse &= (gaps.sum(-1) > 0) | (spacing * largest > 1)
    return Clock(as_float_array(gaps, "times"), padding, coarse)


def _host_times(times: Any) -> np.ndarray:
    """Dates and durations become seconds since the first."""
    try:
        array = np.asarray(times)
        if array.size and isinstance(array.flat[0], datetime.date | datetime.timedelta):
            array = (array - array.flat[:1]).astype("timedelta64[us]")
        if array.dtype.kind in "mM" and array.ndim:
            return (array - array[..., :1]) / np.timedelta64(1, "s")
        return array.astype(np.int64) if array.dtype.kind in "iu" else as_host_array(times)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"times must hold numbers, dates or durations in rows of equal length: {error}"
        ) from error
