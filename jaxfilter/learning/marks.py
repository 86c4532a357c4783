"""Marks, which say what a fit may change and within what range.

Each maps unconstrained coordinates to a value. Those here treat an array entry by entry.
"""

import abc
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxfilter.core.arrays import as_float_array, check_shape, is_traced
from jaxfilter.core.labels import axes_of, follow, hold_labels
from jaxfilter.core.rounding import epsilon
from jaxfilter.kernel.modes import unchecked
from jaxfilter.models.parameters import Marked

# How far a logarithm and an angle may move in one step.
LOG_STRIDE, ANGLE_STRIDE = 4.0, 0.5


class Mark(Marked):
    """An array to be learned, but for the entries whose flat indices are in `fixed`."""

    value: Float[Array, "..."]
    fixed: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, value: Any, *, fixed: Any = None) -> None:
        name = type(self).__name__
        self.value = as_float_array(value, f"The value in {name}")
        for axis, labels in enumerate(axes_of(value)):
            fixed = follow(fixed, labels, "fixed", "the value", axis)
        self.fixed = () if fixed is None else _read_mask(fixed, self.value.shape, name)
        hold_labels(self, axes_of(value))

    @property
    def stride(self) -> float:
        """The longest sensible step in a coordinate. Infinite for one that has units."""
        return LOG_STRIDE

    @property
    def held(self) -> Bool[np.ndarray, "..."]:
        mask = np.zeros(self.value.shape, bool)
        mask.put(self.fixed, True)
        return mask

    def strides(self) -> Float[np.ndarray, " count"]:
        return np.full(len(self._cells()), self.stride)

    def limits(self) -> tuple[Any, Any]:
        """The range of each entry, whatever the others are."""
        return -math.inf, math.inf

    @unchecked
    def locate(self, value: Array) -> Float[Array, " count"]:
        """The coordinates of a value."""
        cells, grid = self._cells(), self._to_grid(value).ravel()
        return grid if np.array_equal(cells, np.arange(grid.size)) else grid[cells]

    @unchecked
    def at(self, coordinates: Float[Array, " count"]) -> Float[Array, "..."]:
        """The value at these coordinates."""
        cells, sources = self._cells(), np.zeros(self.value.size, int)
        if not np.array_equal(cells, np.arange(len(sources))):
            sources[cells] = 1 + np.arange(len(cells))
            coordinates = jnp.pad(coordinates, (1, 0))[sources]
        value = self._from_grid(coordinates.reshape(self.value.shape))
        return jnp.where(self.held, self.value, value) if self.fixed else value

    def on_edge(self, coordinates: Array, errors: Array) -> Bool[Array, " count"]:
        """Whether an end of the range is within a tenth of a standard error."""
        strides = self.strides()
        room = jnp.where(strides == ANGLE_STRIDE, abs(jnp.cos(coordinates)), 1)
        return (errors > 10 * room) & np.isfinite(strides)

    def _cells(self) -> Int[np.ndarray, " count"]:
        """Where the coordinates lie in a grid of the value's shape, which is 0 elsewhere."""
        return np.flatnonzero(~self.held)

    @abc.abstractmethod
    def _to_grid(self, value: Array) -> Array: ...

    @abc.abstractmethod
    def _from_grid(self, grid: Array) -> Array: ...

    def _check_inside(self, wording: str, advice: str = "") -> None:
        if is_traced(self):
            return
        value, (low, high) = np.asarray(self.value), map(np.asarray, self.limits())
        if not ((low < value) & (value < high) | self.held).all():
            raise ValueError(
                f"Every entry in {type(self).__name__} must start {wording}, unless it is fixed, "
                f"but it holds {value}.{advice}"
            )


class _MarksModules(type(eqx.Module)):  # type: ignore[misc]
    def __call__(cls, value: Any, **options: Any) -> Any:
        if isinstance(value, list | tuple) or jax.tree_util.all_leaves([value]):
            return super().__call__(value, **options)
        if options or not any(map(eqx.is_inexact_array, jax.tree.leaves(value))):
            raise ValueError(
                "Free marks every floating-point array in a module, so it takes no options, and "
                f"needs at least one such array. It was given a {type(value).__name__}."
            )

        def mark(node: Any) -> Any:
            return cls(node) if eqx.is_inexact_array(node) else node

        return jax.tree.map(mark, value, is_leaf=lambda node: isinstance(node, Marked))


class Free(Mark, metaclass=_MarksModules):
    """Learn an array whose entries may be any real numbers.

    Given a module or another pytree, it returns that with each floating-point array marked.

    Args:
        value: Where the fit starts.
        fixed: True for each entry that keeps its value. Every mark takes this.

    Examples:
        >>> import jaxfilter as jf
        >>> companion = jf.Free([[0.5, 0], [1, 0]], fixed=[[False, False], [True, True]])
    """

    __init__ = Mark.__init__

    @property
    def stride(self) -> float:
        return math.inf

    def _to_grid(self, value: Array) -> Array:
        return value

    def _from_grid(self, grid: Array) -> Array:
        return grid


class Positive(Mark):
    """Learn an array whose entries stay positive, such as a variance or a diagonal."""

    __init__ = Mark.__init__  # or type checkers would make one from the fields

    def __check_init__(self) -> None:
        advice = " Give a diagonal covariance as a vector, or mark a full one with Covariance."
        self._check_inside("above zero", advice)

    def limits(self) -> tuple[Any, Any]:
        return 0.0, math.inf

    def _to_grid(self, value: Array) -> Array:
        return jnp.log(value / self.value)

    def _from_grid(self, grid: Array) -> Array:
        return grown(self.value, grid)


class Bounded(Mark):
    """Learn an array whose entries stay between `low` and `high`, of which one may be infinite.

    Examples:
        >>> import jaxfilter as jf
        >>> damping = jf.Bounded(0.9, 0.8, 0.98)
    """

    low: Float[Array, "..."]
    high: Float[Array, "..."]

    def __init__(self, value: Any, low: Any, high: Any, *, fixed: Any = None) -> None:
        super().__init__(value, fixed=fixed)
        self.low, self.high = self._read_limit(low, "low"), self._read_limit(high, "high")

    def __check_init__(self) -> None:
        self._check_inside("strictly between its limits")
        if not is_traced(self) and (np.isinf(np.array(self.limits())).all(0) & ~self.held).any():
            raise ValueError("Bounded needs a finite limit for each entry. Without one, use Free.")

    def limits(self) -> tuple[Any, Any]:
        return self.low, self.high

    def _read_limit(self, limit: Any, name: str) -> Array:
        array = as_float_array(limit, name)
        check_shape(f"{name} in Bounded", array.shape, *dict.fromkeys([self.value.shape, ()]))
        return jnp.full_like(self.value, array)

    def _to_grid(self, value: Array) -> Array:
        return odds_shift(self.value, *self.limits(), value)

    def _from_grid(self, grid: Array) -> Array:
        return shift_odds(self.value, *self.limits(), grid)


class Probability(Bounded):
    """Learn an array whose entries each stay between 0 and 1. See also `Simplex`."""

    def __init__(self, value: Any, *, fixed: Any = None) -> None:
        super().__init__(value, 0, 1, fixed=fixed)


class Simplex(Mark):
    """Learn probabilities that sum to one along the last axis."""

    __init__ = Mark.__init__

    def __check_init__(self) -> None:
        self._check_inside("between 0 and 1")
        if not self.value.ndim or not (
            is_traced(self) or np.allclose(np.asarray(self.value).sum(-1), 1)
        ):
            raise ValueError(f"Each row in Simplex must sum to one, but it holds {self.value}.")

    def limits(self) -> tuple[Any, Any]:
        return 0.0, 1.0

    def _pivots(self) -> Bool[np.ndarray, "..."]:
        """The first entry in each row that is not fixed, which the others are relative to."""
        return ~self.held & ((~self.held).cumsum(-1) == 1)

    def _cells(self) -> Int[np.ndarray, " count"]:
        return np.flatnonzero(~self.held & ~self._pivots())

    def _to_grid(self, value: Array) -> Array:
        logs = jnp.log(value / self.value)
        return logs - jnp.where(self._pivots(), logs, 0).sum(-1, keepdims=True)

    def _from_grid(self, grid: Array) -> Array:
        free = jnp.where(self.held, 0, self.value)
        shares = jax.nn.softmax(jnp.log(jnp.where(self.held, 1, free)) + grid, where=~self.held)
        return free.sum(-1, keepdims=True) * shares


def grown(start: Array, logs: Array) -> Array:
    """NaN in place of a number that has underflowed, so that no fit can end on a zero."""
    value = start * jnp.exp(logs)
    return jnp.where((value < jnp.finfo(value.dtype).tiny) & (start > 0), jnp.nan, value)


def room(value: Array, low: Any, high: Any) -> tuple[Array, Array]:
    """The distances to the limits, with 1 for a limit that is infinite."""
    return jnp.where(jnp.isinf(low), 1, value - low), jnp.where(jnp.isinf(high), 1, high - value)


def shift_odds(value: Array, low: Any, high: Any, shift: Array) -> Array:
    """Add `shift` to the logarithm of the ratio of the distances to the limits."""
    below, above = room(value, low, high)
    has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
    low, high = jnp.where(has_low, low, 0), jnp.where(has_high, high, 0)
    odds = jnp.log(below / above) + shift
    # Measured from the nearer limit, where the digits are.
    from_low = has_low & (~has_high | (odds < 0))
    sign = jnp.where(from_low, 1, -1)
    distance = jnp.where(
        has_low & has_high,
        (high - low) * jax.nn.sigmoid(sign * odds),
        jnp.where(from_low, below, above) * jnp.exp(sign * jnp.where(has_low & has_high, 0, shift)),
    )
    limit = jnp.where(from_low, low, high)
    # Rounding must not put it on the limit, from where no other fit could start.
    least = jnp.maximum(epsilon(value) * abs(limit), jnp.finfo(value.dtype).tiny)
    return limit + sign * (distance + lax.stop_gradient(jnp.maximum(least - distance, 0)))


def odds_shift(start: Array, low: Any, high: Any, value: Array) -> Array:
    """The inverse of `shift_odds`."""
    (below, above), (was_below, was_above) = room(value, low, high), room(start, low, high)
    return jnp.log(below / was_below) - jnp.log(above / was_above)


def _read_mask(fixed: Any, shape: tuple[int, ...], name: str) -> tuple[int, ...]:
    if is_traced(fixed) or (mask := np.asarray(fixed)).dtype != bool:
        raise ValueError(
            f"fixed in {name} must hold True or False for each entry, and be known before jit."
        )
    check_shape(f"fixed in {name}", mask.shape, *dict.fromkeys([shape, ()]))
    return tuple(np.flatnonzero(np.broadcast_to(mask, shape)).tolist())
