"""Notice when a variable that a function reads from outside has changed.

JAX knows a function by its identity alone. A model that is built again after `dt = 0.2`
would otherwise get the code that was compiled for `dt = 0.1`, and a wrong answer.
"""

import contextlib
import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import equinox as eqx
import jax
import numpy as np


class _Identity:
    """Compares by identity, and keeps its object alive so that no other can take its place."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

    # The value may be a module, which can be neither copied nor pickled.
    def __deepcopy__(self, memo: dict) -> "_Identity":
        return self

    def __reduce__(self) -> tuple:
        return object, ()


def captures(function: Any) -> tuple:
    """A key that changes with what a function reads, also through helpers in its module."""
    function = function.func if isinstance(function, functools.partial) else function
    if not isinstance(function, FunctionType):
        return ()
    return tuple(_contents(function, function.__globals__, set()))


def closed_over(function: Any, seen: frozenset[int] = frozenset()) -> Iterator:
    """The numbers and arrays that a function holds in its closure or its arguments."""
    if isinstance(function, functools.partial):
        held = [function.func, function.args, function.keywords]
    elif isinstance(function, FunctionType):
        held = [function.__defaults__, *_cells(function)]
    else:
        return
    for leaf in jax.tree.leaves(held):
        if isinstance(leaf, float) or eqx.is_inexact_array(leaf):
            yield leaf
        elif id(leaf) not in seen:
            yield from closed_over(leaf, seen | {id(function)})


def _cells(function: FunctionType) -> Iterator:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that is not assigned yet
            yield cell.cell_contents


def _contents(value: Any, module: dict, seen: set[int]) -> Iterator:
    if isinstance(value, int | float | str | np.generic):
        yield repr(value)
    elif isinstance(value, np.ndarray):
        yield value.shape, hash(value.tobytes())
    elif not (parts := _parts(value, module)) or id(value) in seen:
        yield _Identity(value)
    else:
        seen.add(id(value))
        for part in parts:
            yield from _contents(part, module, seen)


def _parts(value: Any, module: dict) -> list:
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, FunctionType) and value.__globals__ is module:
        named = map(module.get, _globals(value.__code__))
        return [value.__code__, value.__defaults__, *named, *_cells(value)]
    is_record = type(value).__module__ in (module.get("__name__"), "types", "argparse")
    return [type(value), *getattr(value, "__dict__", {}).values()] if is_record else []


@functools.lru_cache
def _globals(code: CodeType) -> tuple[str, ...]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    nested = [
        name for part in code.co_consts if isinstance(part, CodeType) for name in _globals(part)
    ]
    return tuple(dict.fromkeys(own + nested))
