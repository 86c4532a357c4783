"""A saved function's values at some points, by which to tell whether `like` has the same one."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfilter.kernel import modes
from jaxfilter.models.functions import accepts
from jaxfilter.models.parameters import without_marks

# Another device, or arrays that were made in another precision, may round differently.
_SLACK = 1e-4
_SCALES, _POINTS = (0.1, 2, 30), 8


class Probe(NamedTuple):
    """`sizes` are those of the function's arguments."""

    sizes: Sequence[int]
    x64: bool
    value: Float[np.ndarray, "..."]

    def is_passed_by(self, function: Callable) -> bool:
        try:
            with jax.enable_x64(self.x64):
                found = _value(function, self.sizes)
        except Exception:  # it does not even take the same arguments
            return False
        # Each output is judged by its own size among the points of one scale.
        sizes = np.max(abs(self.value), 1, keepdims=True, initial=0, where=np.isfinite(self.value))
        alike = found.shape == self.value.shape
        return alike and np.allclose(found, self.value, 0, _SLACK * sizes, equal_nan=True)


def probe(function: Callable, states: int) -> Probe | None:
    """A model does not say how many inputs it takes, so the first sizes that work are used."""
    options = dict.fromkeys([states, 1, 2, 3, 4])
    counts = (count for count in range(4) if accepts(function, count))
    for sizes in itertools.product(options, repeat=next(counts, 0)):
        with contextlib.suppress(Exception):
            return Probe(sizes, bool(jax.enable_x64.value), _value(function, sizes))
    return None


def _value(function: Callable, sizes: Sequence[int]) -> Float[np.ndarray, "..."]:
    """As [scales, points, ...]. Half the points are positive, for a function that needs that."""
    shifts = np.arange(_POINTS)[:, None]
    points = [
        np.multiply.outer(
            _SCALES, (np.arange(size) + i + 1 + 7 * shifts) * 0.618034 % 1 - shifts % 2 / 2
        )
        for i, size in enumerate(sizes)
    ]

    @modes.filter_jit
    def call(function: Callable, points: list) -> jax.Array:
        rows = [x.reshape(len(_SCALES) * _POINTS, -1) for x in points]
        values = jax.lax.map(lambda x: jnp.asarray(function(*x), float), rows)
        return values.reshape(len(_SCALES), _POINTS, *values.shape[1:])

    with jax.default_matmul_precision("highest"):
        return np.asarray(call(without_marks(function), points))
