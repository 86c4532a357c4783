"""One vector of coordinates for all the marks in a pytree."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxfilter.core.arrays import dotted
from jaxfilter.learning.marks import Mark
from jaxfilter.models.parameters import is_marked

Position: TypeAlias = Float[Array, " count"]


def marks_in(tree: PyTree) -> list[Mark]:
    return list(filter(is_marked, jax.tree.leaves(tree, is_leaf=is_marked)))


def names_in(tree: PyTree) -> list[str]:
    """Of the marks, as a user would reach them, such as "transition.cov"."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=is_marked)
    wrapper = jax.tree_util.GetAttrKey("arrays")  # `Function` passes attributes through
    return [
        dotted(tuple(key for key in path if key != wrapper)) or "params"
        for path, node in nodes
        if is_marked(node)
    ]


def replace_marks(tree: PyTree, replacements: Iterable) -> PyTree:
    queue = iter(replacements)
    return jax.tree.map(lambda x: next(queue) if is_marked(x) else x, tree, is_leaf=is_marked)


def with_values(tree: PyTree, values: Sequence[Array]) -> PyTree:
    """The same marks, starting from other values."""
    pairs = zip(marks_in(tree), values, strict=True)
    return replace_marks(tree, (eqx.tree_at(lambda x: x.value, *pair) for pair in pairs))


class Coordinates(eqx.Module):
    """Those with no units come first, since a survey of a large model covers only the first."""

    marks: list[Mark]

    @property
    def strides(self) -> Float[np.ndarray, " count"]:
        return self.join([mark.strides() for mark in self.marks])

    def join(self, shares: Sequence) -> Any:
        xp = np if all(isinstance(share, np.ndarray) for share in shares) else jnp
        return xp.concatenate([shares[i] for i in self._order()])

    def split(self, position: Position) -> list[Array]:
        order = self._order()
        ends = np.cumsum([len(self.marks[i].strides()) for i in order])
        shares = jnp.split(position, ends[:-1])
        return [shares[i] for i in np.argsort(order)]

    def locate(self, values: Sequence[Array]) -> Position:
        return self.join([mark.locate(x) for mark, x in zip(self.marks, values, strict=True)])

    def values_at(self, position: Position) -> list[Array]:
        return [mark.at(x) for mark, x in zip(self.marks, self.split(position), strict=True)]

    def _order(self) -> list[int]:
        return sorted(range(len(self.marks)), key=lambda i: np.isinf(self.marks[i].stride))
