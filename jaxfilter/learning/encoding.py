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
from jaxfilter.learning.probes import Probe, probe
from jaxfilter.learning.results import Fit
from jaxfilter.models import kinematics
from jaxfilter.models.closures import closed_over
from jaxfilter.models.continuous import Continuous
from jaxfilter.models.functions import Function
from jaxfilter.models.labelled import Labels
from jaxfilter.models.linear import Linear
from jaxfilter.models.nonlinear import Density, Nonlinear, OfState
from jaxfilter.models.parameters import PerStep, is_marked, without_marks
from jaxfilter.models.priors import Diffuse, DiffuseBelief, Gaussian, Stationary
from jaxfilter.models.state_space import StateSpaceModel
from jaxfilter.models.versions import version_of

Node: TypeAlias = dict[str, Any]

_KNOWN: dict[str, Any] = {
    known.__name__: known
    for known in (
        *(Fit, StateSpaceModel, Linear, Nonlinear, Continuous, Density, OfState, PerStep, Labels),
        *(Gaussian, Diffuse, DiffuseBelief, Stationary),
        *(Free, Positive, Bounded, Probability, Simplex, Covariance, Stable),
        *kinematics.PIECES,
    )
}
_FORMATS: dict[str, tuple[Callable, Callable]] = {}


def register(*classes: type) -> None:
    """For the layers above this one."""
    _KNOWN.update({known.__name__: known for known in classes})


def register_format(name: str, describe: Callable[[Any], list | None], restore: Callable) -> None:
    """For another library's objects, which `describe` turns into the arguments of `restore`."""
    _FORMATS[name] = describe, restore


class MismatchError(Exception):
    """The file is sound, but cannot be read as asked."""


class Encoder:
    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self.states = 1  # of the model that is being encoded

    def encode(self, value: Any, path: str = "") -> Node:
        if eqx.is_array(value):
            return self._array(value, path)
        if _is_plain(value):
            return {"plain": value}
        if _is_known(value):
            return {"function": value.__name__}
        if (children := _children(value, path)) is None:
            for name, (describe, _) in _FORMATS.items():
                if (arguments := describe(value)) is not None:
                    return {"format": name, "arguments": self.encode(arguments, path)}
            return self._foreign(value, path)
        if isinstance(value, StateSpaceModel) and isinstance(value.prior, Gaussian):
            self.states = (1, *np.shape(without_marks(value.prior.mean)))[-1]
        parts = [[self._key(key), self.encode(child, place)] for key, child, place in children]
        node = {"type": type(value).__name__, "parts": parts}
        return node | {"probes": self._probes(children)} if _has_version(value) else node

    def _key(self, key: Any) -> Node:
        """As an array, a NumPy number would come back unhashable."""
        return self.encode(jax.tree.map(lambda x: x.item() if eqx.is_array(x) else x, key))

    def _probes(self, children: list[tuple[Any, Any, str]]) -> dict[str, Node]:
        own = {key: x for key, x, path in children if callable(x) and any(_foreigners(x, path))}
        found = {key: probe(function, self.states) for key, function in own.items()}
        return {key: self.encode(tuple(x)) for key, x in found.items() if x is not None}

    def _array(self, value: Any, path: str) -> Node:
        if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.number, jnp.bool_)):
            raise TypeError(f"Cannot save {path or 'the value'}: it is an array of {value.dtype}.")
        array = np.asarray(value)
        # NumPy's format does not know types such as bfloat16.
        self.arrays.append(array.view(f"u{array.itemsize}") if array.dtype.kind == "V" else array)
        weak = getattr(value, "weak_type", False)
        node = {"array": len(self.arrays) - 1, "dtype": array.dtype.name, "weak": weak}
        if isinstance(value, np.ma.MaskedArray):
            node["mask"] = self._array(np.ma.getmaskarray(value), path)
        return node

    def _foreign(self, value: Any, path: str) -> Node:
        """Only the numbers in a user's function or module are stored."""
        is_result = type(value).__module__.startswith("jaxfilter.")
        if not callable(value) and (is_result or jax.tree_util.all_leaves([value])):
            raise TypeError(f"Cannot save {path or 'the value'}: it is a {type(value).__name__}.")
        leaves = _leaves(value)
        for name, leaf in leaves.items():
            if not (callable(value) or callable(leaf) or _is_stored(leaf)):
                place = f"{path}.{name}".lstrip(".")
                raise TypeError(f"Cannot save {place}: it is a {type(leaf).__name__}.")
        return {
            "foreign": path,
            "name": _name(value),
            "leaves": {name: self.encode(x) for name, x in leaves.items() if _is_stored(x)},
        } | {kind: [*map(self.encode, held)] for kind, held in _closures(leaves).items()}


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
        if "format" in node:
            return _FORMATS[node["format"]][1](*self.decode(node["arguments"]))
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
        for key, saved in node.get("probes", {}).items():
            sizes, x64, value = self.decode(saved)
            if not Probe(sizes, x64, np.asarray(value)).is_passed_by(parts[key]):
                raise MismatchError(
                    f"the {key} of a {kind} in like gives other values than the one that was "
                    "saved. Its code, or a variable that it reads, is not the same"
                )
        return _module(_KNOWN[kind], parts)

    def _array(self, node: Node) -> Any:
        array = self.read(node["array"])
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        array = array.view(jnp.dtype(node["dtype"]))
        if "mask" in node:
            return np.ma.masked_array(array, self.read(node["mask"]["array"]))
        if array.dtype.char in "mgG" or array.dtype != jax.dtypes.canonicalize_dtype(array.dtype):
            return array  # in NumPy, since JAX lacks the type, or as it is set would drop digits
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
        for kind, held in _closures(leaves).items():
            stored = [*map(self.decode, node[kind])] if kind in node else held
            if len(held) != len(stored) or not all(map(_are_close, held, stored)):
                raise MismatchError(
                    f"{what} closed over {stored}, but in like it closes over other values. For "
                    "a fit that had build=, pass that"
                )
        structure = jax.tree.structure(template, is_leaf=is_marked)
        return jax.tree.unflatten(structure, (leaves | saved).values())


def _module(kind: type, parts: dict[str, Any]) -> Any:
    """As a pytree is unflattened, since a constructor would refuse a batch of models.

    A field that is newer than the file takes its default, or is zero.
    """
    module: Any = object.__new__(kind)
    if issubclass(kind, Gaussian) and "excess" not in parts:
        parts = parts | {"excess": 0 * parts["packed_factor"][..., 0]}
    if kind is DiffuseBelief and "evidence" not in parts:
        return DiffuseBelief(**parts)
    if _has_version(module):
        parts = parts | {"version": version_of(*parts.values())}
    for field in dataclasses.fields(module):
        is_new = field.name not in parts and field.default is not dataclasses.MISSING
        object.__setattr__(module, field.name, field.default if is_new else parts[field.name])
    return module


def _has_version(value: Any) -> bool:
    """It stands for compiled code, so it is not saved."""
    return isinstance(value, Nonlinear | Continuous | Density)


def _children(value: Any, path: str) -> list[tuple[Any, Any, str]] | None:
    """Each part's key, value and path. A fit has the paths of its model or parameters."""
    if isinstance(value, Function):
        return [("unwrapped", value.unwrapped, path)]
    if type(value) in (list, tuple, dict):
        pairs = list(value.items() if isinstance(value, dict) else enumerate(value))
    elif _is_known(type(value)):
        names = (field.name for field in dataclasses.fields(value))
        pairs = [(name, getattr(value, name)) for name in names if name != "version"]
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


def _closures(leaves: dict[str, Any]) -> dict[str, list]:
    """The numbers that the leaves close over. Version 1 stored only those in floating point."""
    held: dict[str, list] = {"closure": [], "integers": []}
    for x in (x for leaf in leaves.values() for x in closed_over(leaf)):
        if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            x = jax.random.key_data(x)
        if _is_inexact(x) or isinstance(x, int) or x.dtype.kind in "biu":
            held["closure" if _is_inexact(x) else "integers"].append(x)
    return held


def _is_inexact(value: Any) -> bool:
    return isinstance(value, float) or eqx.is_inexact_array(value)


def _shapes(leaves: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: np.shape(without_marks(leaf)) for name, leaf in leaves.items()}


def _name(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__)


def _are_close(first: Any, second: Any) -> bool:
    """Floats to the digits of float32, since a file may be read in either precision."""
    if not _is_inexact(first):
        return np.array_equal(first, second)
    alike = np.shape(first) == np.shape(second)
    return alike and np.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True)


def _is_known(value: Any) -> bool:
    return any(value is known for known in _KNOWN.values())


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str)


def _is_stored(leaf: Any) -> bool:
    return eqx.is_array(leaf) or is_marked(leaf) or _is_plain(leaf)
