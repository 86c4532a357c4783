"""Describe a pytree as JSON and a list of arrays, and put it together again.

The names of the known classes and of their fields are part of the saved format.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxfilter.core.arrays import dotted
from jaxfilter.learning.marks import Bounded, Free, Positive, Probability, Simplex
from jaxfilter.learning.matrix_marks import Covariance, Stable
from jaxfilter.learning.results import Fit
from jaxfilter.models import kinematics
from jaxfilter.models.captures import closed_over
from jaxfilter.models.continuous import Continuous
from jaxfilter.models.functions import Function
from jaxfilter.models.linear import Linear
from jaxfilter.models.nonlinear import Density, Nonlinear
from jaxfilter.models.parameters import PerStep, is_marked, without_marks
from jaxfilter.models.priors import Diffuse, DiffuseBelief, Gaussian, Stationary
from jaxfilter.models.state_space import StateSpaceModel

Node: TypeAlias = dict[str, Any]

_KNOWN: dict[str, Any] = {
    known.__name__: known
    for known in (
        *(Fit, StateSpaceModel, Linear, Nonlinear, Continuous, Density, PerStep),
        *(Gaussian, Diffuse, DiffuseBelief, Stationary),
        *(Free, Positive, Bounded, Probability, Simplex, Covariance, Stable),
        *kinematics.PIECES,
    )
}


def register(*classes: type) -> None:
    """For the layers above this one."""
    _KNOWN.update({known.__name__: known for known in classes})


class MismatchError(Exception):
    """The file is sound, but cannot be read as asked."""


class Encoder:
    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []

    def encode(self, value: Any, path: str = "") -> Node:
        if eqx.is_array(value):
            return self._array(value, path)
        if _is_plain(value):
            return {"plain": value}
        if _is_known(value):
            return {"function": value.__name__}
        if (children := _children(value, path)) is None:
            return self._foreign(value, path)
        parts = [[self.encode(key), self.encode(child, place)] for key, child, place in children]
        return {"type": type(value).__name__, "parts": parts}

    def _array(self, value: Any, path: str) -> Node:
        if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.number, jnp.bool_)):
            raise TypeError(f"Cannot save {path or 'the value'}: it is an array of {value.dtype}.")
        array = np.asarray(value)
        # NumPy's format does not know types such as bfloat16.
        self.arrays.append(array.view(f"u{array.itemsize}") if array.dtype.kind == "V" else array)
        weak = getattr(value, "weak_type", False)
        return {"array": len(self.arrays) - 1, "dtype": array.dtype.name, "weak": weak}

    def _foreign(self, value: Any, path: str) -> Node:
        """Only the numbers in a user's function or module are stored."""
        is_result = type(value).__module__.startswith("jaxfilter.")
        if not callable(value) and (is_result or jax.tree_util.all_leaves([value])):
            raise TypeError(f"Cannot save {path or 'the value'}: it is a {type(value).__name__}.")
        leaves = _leaves(value)
        return {
            "foreign": path,
            "name": _name(value),
            "leaves": {name: self.encode(x) for name, x in leaves.items() if _is_stored(x)},
            "closure": [self.encode(x) for leaf in leaves.values() for x in closed_over(leaf)],
        }


class Decoder:
    """If it `rebuilds`, a fit's model is left out."""

    def __init__(self, read: Callable[[int], np.ndarray], like: PyTree, rebuilds: bool) -> None:
        self.read, self.templates, self.rebuilds = read, dict(_foreigners(like, "")), rebuilds

    def decode(self, node: Node) -> Any:
        if "plain" in node:
            return node["plain"]
        if "array" in node:
            return self._array(node)
        if "function" in node:
            return _KNOWN[node["function"]]
        if "foreign" in node:
            return self._foreign(node)
        kind = node["type"]
        parts: dict = {}
        for key, child in ((self.decode(key), child) for key, child in node["parts"]):
            skipped = self.rebuilds and (kind, key) == ("Fit", "_built")
            parts[key] = None if skipped else self.decode(child)
        if kind in ("list", "tuple", "dict"):
            return parts if kind == "dict" else {"list": list, "tuple": tuple}[kind](parts.values())
        if kind == "Function":
            return Function(parts["unwrapped"])
        # As a pytree is unflattened, since a constructor would refuse a batch of models.
        module = object.__new__(_KNOWN[kind])
        for field in dataclasses.fields(module):
            object.__setattr__(module, field.name, parts[field.name])
        return module

    def _array(self, node: Node) -> Any:
        array = self.read(node["array"]).view(jnp.dtype(node["dtype"]))
        if array.dtype != jax.dtypes.canonicalize_dtype(array.dtype):
            return array  # in NumPy, since JAX as it is set would drop digits
        return jnp.asarray(array.item() if node["weak"] and not array.ndim else array)

    def _foreign(self, node: Node) -> Any:
        path, what = node["foreign"], f"{node['foreign'] or 'the value'} ({node['name']})"
        if path not in self.templates:
            raise MismatchError(
                f"{what} is code, which a file does not hold. Pass like=, with a model that has "
                "it in the same place; for a fit that had build=, pass that and like=params"
            )
        template = self.templates[path]
        leaves, saved = _leaves(template), {k: self.decode(x) for k, x in node["leaves"].items()}
        if _name(template) != node["name"]:
            raise MismatchError(f"it holds {what}, but like has {_name(template)} there")
        ours, theirs = _shapes(saved), _shapes({k: x for k, x in leaves.items() if _is_stored(x)})
        # A batch of fits has more axes in front.
        if ours.keys() != theirs.keys() or any(
            ours[k][len(ours[k]) - len(theirs[k]) :] != theirs[k] for k in ours
        ):
            raise MismatchError(
                f"{what} has arrays of shapes {ours}, but in like they are {theirs}"
            )
        closure = [x for leaf in leaves.values() for x in closed_over(leaf)]
        stored = [self.decode(x) for x in node["closure"]]
        if len(closure) != len(stored) or not all(map(_are_close, closure, stored)):
            raise MismatchError(
                f"{what} closed over {stored}, but in like it closes over other values. For a "
                "fit that had build=, pass that"
            )
        structure = jax.tree.structure(template, is_leaf=is_marked)
        return jax.tree.unflatten(structure, (leaves | saved).values())


def _children(value: Any, path: str) -> list[tuple[Any, Any, str]] | None:
    """Each part's key, value and path. A fit has the paths of its model or parameters."""
    if isinstance(value, Function):
        return [("unwrapped", value.unwrapped, path)]
    if type(value) in (list, tuple, dict):
        pairs = list(value.items() if isinstance(value, dict) else enumerate(value))
    elif _is_known(type(value)):
        pairs = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    else:
        return None
    return [(k, x, path if isinstance(value, Fit) else f"{path}.{k}".lstrip(".")) for k, x in pairs]


def _foreigners(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if (children := _children(value, path)) is not None:
        for _, child, place in children:
            yield from _foreigners(child, place)
    elif not (eqx.is_array(value) or _is_plain(value)):
        yield path, value


def _leaves(value: Any) -> dict[str, Any]:
    return {dotted(path): x for path, x in jax.tree.leaves_with_path(value, is_leaf=is_marked)}


def _shapes(leaves: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: np.shape(without_marks(leaf)) for name, leaf in leaves.items()}


def _name(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__)


def _are_close(first: Any, second: Any) -> bool:
    """To the digits of float32, since a file may be read in either precision."""
    alike = np.shape(first) == np.shape(second)
    return alike and np.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True)


def _is_known(value: Any) -> bool:
    return any(value is known for known in _KNOWN.values())


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str)


def _is_stored(leaf: Any) -> bool:
    return eqx.is_array(leaf) or is_marked(leaf) or _is_plain(leaf)
