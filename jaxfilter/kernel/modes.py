"""Keep JAX's checking modes to the user's own code.

The library broadcasts as NumPy does, and marks a missing value with NaN.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax

from jaxfilter.kernel.platforms import following

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def unchecked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function` with JAX's default promotions, and with no error for NaN or infinity."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        config: Any = jax.config
        promotions = config.jax_numpy_dtype_promotion, config.jax_numpy_rank_promotion
        if promotions == ("standard", "allow") and not (
            config.jax_debug_nans or config.jax_debug_infs
        ):
            return function(*arguments, **keywords)
        with (
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
            jax.debug_nans(False),
            jax.debug_infs(False),
        ):
            return function(*arguments, **keywords)

    return call


def jit(function: Callable, **options: Any) -> Callable:
    return unchecked(following(jax.jit(function, **options)))


def filter_jit(function: Callable, **options: Any) -> Callable:
    return unchecked(following(eqx.filter_jit(function, **options)))
