"""What a jaxpr holds, whichever version of JAX made it."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jaxfilter.kernel import cotangents, linalg, tasks
from jaxfilter.kernel.elementwise import FUNCTIONS
from jaxfilter.kernel.graph import UnsupportedError
from jaxfilter.kernel.streams import evaluated, is_long, one_step

_MOST_ENTRIES = 16_384
_TYPES = {np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()}  # noqa: SIM905
_CALLS = {"jit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call"}
_PRODUCTS = {"mul", "square", "pow", "integer_pow", "dot_general", "reduce_prod", "cumprod"}
_MOST_UNROLLED_TURNS = 2
_WRITTEN_OUT: dict[str, Callable] = {
    **linalg.WRITTEN_OUT,
    **cotangents.WRITTEN_OUT,
    tasks.PRIMITIVE: lambda *arrays, **params: tasks.plain(**params)(*arrays),
}


def checked(array: Any) -> Any:
    if getattr(array, "dtype", None) not in _TYPES:
        raise UnsupportedError(f"it has a value of type {getattr(array, 'dtype', array)}")
    for length in array.shape:
        evaluated(length, 0)
    if (size := _size(array)) > _MOST_ENTRIES:
        raise UnsupportedError(f"it has an array of {size:,} entries")
    return array


def called(equation: JaxprEqn) -> Any:
    """The jaxpr, if the equation calls one or can be written out as one."""
    name, params = equation.primitive.name, equation.params
    # Newer versions of JAX keep some functions whole until they lower them.
    function = (
        equation.primitive.to_lojax if name == "call_hi_primitive" else _WRITTEN_OUT.get(name)
    )
    if function is not None:
        return jax.make_jaxpr(partial(function, **params))(*(x.aval for x in equation.invars))
    if name == "custom_vmap_call":
        return params["call"]
    return (params.get("jaxpr") or params["call_jaxpr"]) if name in _CALLS else None


def opened(closed: ClosedJaxpr) -> Jaxpr:
    """With its constants as its first arguments. Newer versions of JAX would hold on to them."""
    jaxpr, info = closed.jaxpr, closed.jaxpr.debug_info.with_unknown_names()
    variables = [*jaxpr.constvars, *jaxpr.invars]
    return Jaxpr([], variables, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, info)


def rule_for(equation: JaxprEqn, rules: dict) -> Any:
    if (name := equation.primitive.name) not in rules:
        raise UnsupportedError(f"it uses {name}, for which kernels have no rule")
    return rules[name]


def scan_arguments(inputs: Sequence, params: dict) -> tuple[Sequence, Sequence, Sequence]:
    """Its constants, its carry and its rows."""
    if "ft_in" in params:  # as newer versions of JAX describe them
        fixed, carried, _ = map(len, params["ft_in"].unpack())
    else:
        fixed, carried = params["num_consts"], params["num_carry"]
    return inputs[:fixed], inputs[fixed:][:carried], inputs[fixed + carried :]


def is_written_out(inputs: Sequence, outputs: Sequence, params: dict) -> bool:
    """Whether unrolling repeats the body of a scan, as it must for rows of a fixed number."""
    _, carry, rows = scan_arguments(inputs, params)
    has_rows, length = bool(rows or outputs[len(carry) :]), params["length"]
    return not is_long(length) and (has_rows or length <= _MOST_UNROLLED_TURNS)


def count_operations(jaxpr: Any) -> int:
    """On scalars, once it is unrolled and before anything is folded."""

    def count(equation: JaxprEqn) -> int:
        name, params, inputs = equation.primitive.name, equation.params, equation.invars
        if name == "dot_general":
            summed = [inputs[0].aval.shape[axis] for axis in params["dimension_numbers"][0][0]]  # type: ignore[attr-defined]
            return 2 * _size(equation.outvars[0].aval) * math.prod(one_step(summed))
        if name in FUNCTIONS or name.startswith("reduce"):
            return max(_size(x.aval) for x in inputs)
        if (whole := called(equation)) is not None:
            return count_operations(whole)
        repeats = name == "scan" and is_written_out(inputs, equation.outvars, params)
        inner = sum(map(count_operations, _jaxprs_in(tuple(params.values()))))
        return inner * (params["length"] if repeats else 1)

    return sum(map(count, jaxpr.eqns))


def primitives_in(jaxpr: Any) -> Iterator[str]:
    """The names of all its operations."""
    return (equation.primitive.name for equation in _equations_in(jaxpr))


def largest_array(equation: JaxprEqn) -> int:
    """The entries of any that it reads or makes, also on the way."""
    inner = (
        x for jaxpr in _jaxprs_in(tuple(equation.params.values())) for x in _equations_in(jaxpr)
    )
    return max(
        (_size(x.aval) for own in (equation, *inner) for x in (*own.invars, *own.outvars)),
        default=0,
    )


def may_spoil_integers(jaxpr: Any) -> bool:
    """Whether it multiplies integers, which may overflow, or rounds a float to one."""

    def spoils(equation: Any) -> bool:
        kinds = [getattr(x.aval.dtype, "kind", "") for x in (*equation.outvars, *equation.invars)]
        is_cast = equation.primitive.name == "convert_element_type"
        return kinds[0] in ("i", "u") and (not is_cast or kinds[1] == "f")

    names = {*_PRODUCTS, "convert_element_type"}
    return any(spoils(x) for x in _equations_in(jaxpr) if x.primitive.name in names)


def _equations_in(jaxpr: Any) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in _jaxprs_in(tuple(equation.params.values())):
            yield from _equations_in(inner)


def _jaxprs_in(holder: Any) -> list:
    if isinstance(holder, tuple):
        return [jaxpr for part in holder for jaxpr in _jaxprs_in(part)]
    return [holder] if isinstance(holder, Jaxpr | ClosedJaxpr) else []


def _size(array: Any) -> int:
    return math.prod(one_step(array.shape))
