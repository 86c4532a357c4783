"""Bound the memory that compiled calls take."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jaxfilter.inference.data import Data
from jaxfilter.kernel import modes

_MOST_SHAPES = 512


def jit_for_recent_shapes(
    function: Callable, static_argnames: Sequence[str] | str = ()
) -> Callable:
    """`jax.jit` for a function that takes `Data`, of which it remembers only so many shapes.

    JAX would keep a megabyte for each of thousands, as when series of every length pass by.
    """

    @functools.lru_cache(_MOST_SHAPES)
    def jitted(shape: tuple) -> Callable:
        own = functools.wraps(function)(lambda *x, **options: function(*x, **options))
        return modes.jit(own, static_argnames=static_argnames)

    def call(*arguments: Any, **options: Any) -> Any:
        shape = next(x.ys.shape for x in arguments if isinstance(x, Data))
        return jitted(shape)(*arguments, **options)

    return call
