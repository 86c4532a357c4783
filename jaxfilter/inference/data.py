"""Read the observations, inputs and times of a call, as users hold them."""

import datetime
from collections.abc import Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxfilter.core.arrays import (
    as_float_array,
    as_host_array,
    as_host_floats,
    check_shape,
    in_seconds,
    is_traced,
    with_gaps,
)
from jaxfilter.core.labels import (
    check_held_steps,
    check_order,
    follow,
    follow_steps,
    labels_of,
    like_first,
)
from jaxfilter.core.rounding import COARSEST_SPACING
from jaxfilter.inference.inputs import Inputs, read_inputs
from jaxfilter.kernel.modes import unchecked
from jaxfilter.models.parameters import is_per_step
from jaxfilter.models.state_space import sensor_names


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


class Origin(eqx.Module):
    """Where series stood in the batch that they were picked from, counted along one axis."""

    index: Int[Array, "*picked"]
    batch: tuple[int, ...] = eqx.field(static=True)


class Data(NamedTuple):
    ys: Float[Array, "..."]
    inputs: Any = None
    clock: Clock | None = None
    origin: Origin | None = None


@unchecked
def read_data(
    model: Any, ys: Any, inputs: Any, times: Any, *, resumed: bool = False, future: int = 0
) -> Data:
    """Rows follow the labels of `ys`, and columns any names that the model has.

    `inputs` and `times` go on for `future` steps. If `resumed`, `times` starts a step early.
    """
    steps = labels_of(ys)
    # Times with the same labels say what the order is, as in a table that was sorted by them.
    if steps is None or not steps.equals(labels_of(times)):
        check_order(ys, "ys")
    values = read_observations(model, ys)
    *batch, past = values.shape[:-1] or values.shape or (0,)
    axes = *batch, past + future
    if steps is None:
        return Data(values, *read_schedule(model, inputs, times, axes))
    for part in jax.tree.leaves(model, is_leaf=is_per_step):
        check_held_steps(part, steps, "A PerStep", "ys")
    inputs = read_inputs(
        model, inputs, axes, lambda x: follow_steps(x, steps, "inputs", "ys", after=future)
    )
    times = follow_steps(times, steps, "times", "ys", before=int(resumed), after=future)
    return Data(values, inputs, read_clock(times))


def read_schedule(
    model: Any, inputs: Any, times: Any, axes: tuple[int, ...]
) -> tuple[Inputs, Clock | None]:
    """The inputs and the times of steps that have no labels otherwise."""
    inputs = read_inputs(
        model, inputs, axes, lambda x: follow_steps(x, labels_of(times), "inputs", "times")
    )
    return inputs, read_clock(times)


def read_observations(model: Any, ys: Any) -> Array:
    return as_float_array(follow(ys, sensor_names(model), "ys", "the model", axis=1), "ys")


def pad(series: Iterable[Any]) -> Float[np.ndarray, "series steps ..."]:
    """Stack series of unequal length as [series, steps, sensors], with NaN after each one's end.

    Examples:
        >>> import jaxfilter as jf
        >>> print(jf.pad([[1, 2], [3]])[..., 0].tolist())
        [[1.0, 2.0], [3.0, nan]]
    """
    arrays, series = [], list(series)
    for one in series:
        check_order(one, "a series")
        arrays.append(as_host_floats(like_first(one, labels_of(series[0], 1), 1), "Each series"))
    if not (widths := [(*x.shape, 1, 1)[1] for x in arrays if x.size]):
        raise ValueError("There is no series with any step to pad.")
    arrays = [x.reshape(-1, 1 if x.size else widths[0]) if x.ndim == 1 else x for x in arrays]
    for array in arrays:
        check_shape("A series", array.shape, ("steps", widths[0]))
    steps = max(map(len, arrays))
    return np.array(
        [np.pad(x, [(0, steps - len(x)), (0, 0)], constant_values=np.nan) for x in arrays]
    )


def read_clock(times: Any) -> Clock | None:
    """Gaps are taken before JAX rounds anything: float32 holds a Unix time to two minutes."""
    if times is None:
        return None
    xp: Any = jnp if is_traced(times) else np
    times = jnp.asarray(with_gaps(times)) if is_traced(times) else _host_times(times)
    if times.ndim == 0 or times.size == 0:
        raise ValueError(f"times has shape {times.shape}, but must have one entry per step.")
    absent = xp.isnan(times)
    padding = xp.flip(xp.cumsum(xp.flip(~absent, -1), -1), -1) == 0
    with np.errstate(invalid="ignore"):
        gaps = xp.where(padding, 0, _gaps(times, xp))
    spacing = jnp.finfo(times.dtype).eps if jnp.issubdtype(times.dtype, jnp.floating) else 0
    largest = xp.where(absent, 0, abs(times)).max(-1)
    count = (~absent).sum(-1)
    coarse = spacing * largest * (count - 1) > COARSEST_SPACING * gaps.sum(-1)
    # Equal times are coarse only if they are too large to tell whole units apart.
    coarse &= (gaps.sum(-1) > 0) | (spacing * largest > 1)
    return Clock(as_float_array(gaps, "times"), padding, coarse)


def _gaps(times: Any, xp: Any) -> Any:
    earlier = xp.concatenate([times[..., :1], times[..., :-1]], -1)
    if not jnp.issubdtype(times.dtype, jnp.integer):
        return times - earlier
    # Integers wrap around, but the distance between any two fits their unsigned type.
    distance = xp.maximum(times, earlier) - xp.minimum(times, earlier)
    distance = distance.astype(f"uint{8 * times.dtype.itemsize}").astype(float)
    return xp.where(times < earlier, -distance, distance)


def _host_times(times: Any) -> np.ndarray:
    """Dates and durations become seconds since the first."""
    try:
        if str(getattr(times, "dtype", "")).startswith("period"):
            raise TypeError("they are periods. Convert them with to_timestamp()")
        if getattr(getattr(times, "dtype", None), "tz", None) is not None:
            times = getattr(times, "dt", times).tz_convert(None)
        array = np.asarray(with_gaps(times))
        if array.dtype.kind == "M" and array.ndim:
            array = array.astype(np.promote_types(array.dtype, "datetime64[s]"))
        if array.dtype.kind in "mM" and array.ndim:
            return in_seconds(array - array[..., :1])
        if array.dtype == object:
            known = [_in_utc(time) for time in array[array == array]]
            array[array == array] = [in_seconds(time - known[0]) for time in known]
        return array if array.dtype.kind in "iu" else as_host_array(array)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"times must hold numbers, dates or durations in rows of equal length: {error}"
        ) from error


def _in_utc(time: Any) -> Any:
    """Python subtracts two times of one zone by the wall clock, which misses a clock change."""
    return time.astimezone(datetime.UTC) if getattr(time, "tzinfo", None) else time
