"""Pick single series, or minibatches, out of a batch of data."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxfilter.core.arrays import as_real_array, check_shape
from jaxfilter.core.labels import check_order, follow, follow_steps, labels_of
from jaxfilter.inference.data import Data, Origin, read_data, read_observations
from jaxfilter.inference.inputs import InputTree


def read_separate_series(model: Any, ys: Any, inputs: Any, times: Any) -> Data:
    """With a sensor axis, which [series, steps] lacks."""
    if labels_of(ys, 1) is not None:
        if hasattr(ys.index, "year"):
            raise ValueError("Each row of ys must be a series, but its rows are dates. Pass ys.T.")
        check_order(ys, "ys", axis=1)
        inputs, times = _follow_table(inputs, ys, "inputs"), _follow_table(times, ys, "times")
        ys = as_real_array(ys, "ys")
    if (ys := read_observations(model, ys)).ndim > 2:
        return read_data(model, ys, inputs, times)
    if ys.ndim < 2 or ys.shape[1] == 1:
        raise ValueError(
            f"ys has shape {ys.shape}, but must be [series, steps] or [..., steps, sensors]. "
            "For one series, use fit."
        )
    data = read_data(model, ys[..., None], inputs, times)
    has_no_columns = getattr(data.inputs, "shape", None) == ys.shape
    return data._replace(inputs=data.inputs[..., None]) if has_no_columns else data


def _follow_table(value: Any, ys: Any, name: str) -> Any:
    """For a DataFrame with a row for each series: `value` has that layout, or a row per step."""
    if isinstance(value, dict):
        return {key: _follow_table(x, ys, name) for key, x in value.items()}
    if labels_of(value, 1) is None or value.shape != ys.shape:
        return follow_steps(value, ys.columns, name, "ys")
    value = follow(follow(value, ys.index, name, "ys"), ys.columns, name, "ys", axis=1)
    return value.to_numpy()


def split_series(data: Data) -> tuple[Data, Data]:
    """The arrays that have the axes of the batch, and those that all series share."""
    (*batch, steps, _), (_, inputs, clock, origin) = data.ys.shape, data
    origin = origin or Origin(jnp.arange(math.prod(batch)).reshape(batch), tuple(batch))
    own_inputs: Any = getattr(inputs, "ndim", 0) > 2
    own_times = clock is not None and clock.gaps.ndim > 1
    if own_inputs:
        check_shape("inputs", inputs.shape, (*batch, steps, "inputs"), (steps, "inputs"))
    if isinstance(inputs, InputTree):
        own_inputs = InputTree(own=True, shared=False)
    if clock is not None and own_times:
        check_shape("times", clock.gaps.shape, (*batch, steps), (steps,))
    return eqx.partition(
        data._replace(origin=origin), Data._make([True, own_inputs, own_times, True])
    )


class Series(eqx.Module):
    """The arrays that have a row for each series, along one axis, and those that are shared."""

    own: Data
    shared: Data
    batch: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, data: Data) -> None:
        self.batch, (own, self.shared) = data.ys.shape[:-2], split_series(data)
        self.own = jax.tree.map(lambda x: x.reshape(len(self), *x.shape[len(self.batch) :]), own)

    def __len__(self) -> int:
        return math.prod(self.batch)

    def pick(self, index: Int[Array, "..."]) -> Data:
        return eqx.combine(jax.tree.map(lambda x: x[index], self.own), self.shared)
