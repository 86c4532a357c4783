"""Map a function of one series over arrays whose first axis has length 1 if all share them."""

from collections.abc import Callable

import equinox as eqx
import jax
from jax import lax
from jaxtyping import Array, PyTree

from jaxfilter import kernel
from jaxfilter.core import xla


def pick(tree: PyTree, index: Array | int) -> PyTree:
    """One entry along the first axis, which has length 1 for an array that all share."""
    return jax.tree.map(lambda x: x[index if len(x) > 1 else 0], tree)


def for_each(function: Callable, *arguments: PyTree, in_turn: bool = False) -> PyTree:
    """Apply a function of one series to all of them: under `vmap`, or `in_turn`."""
    own, shared = eqx.partition(arguments, lambda x: eqx.is_array(x) and len(x) != 1)
    shared = jax.tree.map(lambda x: x[0] if eqx.is_array(x) else x, shared)

    def one(own: PyTree) -> PyTree:
        return function(*eqx.combine(own, shared))

    if not jax.tree.leaves(own):
        return jax.tree.map(lambda x: x[None], one(own))
    return lax.map(one, own) if in_turn else jax.vmap(one)(own)


def fused_if_small(function: Callable, size: int) -> Callable:
    """For a function of matrices with this many rows."""
    return kernel.fuse(function) if xla.suits_a_kernel(size) else function
