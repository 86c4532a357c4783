"""Operations that exist for their derivatives."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

# What a cotangent passes through with no product, or with none that can be infinite.
_HARMLESS = {
    *"add add_any sub neg slice squeeze reshape transpose concatenate broadcast_in_dim".split(),  # noqa: SIM905
    *"stack unstack split pad reduce_sum convert_element_type select_n dynamic_slice".split(),  # noqa: SIM905
}
# Each series or particle gets its own copy of these. A wide layer could not afford it.
_MOST_FORGIVEN = 512


def scaled(change: Array, slope: Array) -> Array:
    """`change * slope`, but zero where the change is, whatever the slope. So is its transpose."""
    return _scaled.bind(*jnp.broadcast_arrays(change, slope.astype(change.dtype)))


def tangent_only(tree: PyTree) -> PyTree:
    """Zeros that have the derivatives of the arrays. A kernel knows them for zeros."""
    return jax.tree.map(_tangent_only.bind, tree)


def forgiving(tree: PyTree, when: Array) -> PyTree:
    """The same values. `when` it is set, a cotangent that is NaN, as 0·∞ is, counts as zero."""
    return jax.tree.map(lambda x: jnp.where(when, _forgiving.bind(x), x) if _moves(x) else x, tree)


def forgiving_throughout(closed: ClosedJaxpr, *arguments: Array) -> list[Array]:
    """Evaluate a jaxpr so that a result with no cotangent spoils no other's gradient."""
    jaxpr = closed.jaxpr
    variables, given = [*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments]
    values = dict(zip(variables, given, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        inputs, primitive = [*map(read, equation.invars)], equation.primitive
        if primitive.name == "jit":
            found = forgiving_throughout(equation.params["jaxpr"], *inputs)
        else:
            if primitive.name not in {*_HARMLESS, "conv_general_dilated"}:
                ties = [x for x in inputs if isinstance(x, jax.core.Tracer)]
                inputs = [
                    _forgiving.bind(x, *ties) if _moves(x) and x.size <= _MOST_FORGIVEN else x
                    for x in inputs
                ]
            found = _evaluate(jaxpr, equation, inputs)
        values.update(zip(equation.outvars, found, strict=True))
    return [*map(read, jaxpr.outvars)]


def _evaluate(jaxpr: Any, equation: JaxprEqn, inputs: list) -> list[Array]:
    pairs = zip(equation.invars, inputs, strict=True)
    known = {atom: x for atom, x in pairs if not isinstance(atom, Literal)}
    alone = Jaxpr([], [*known], equation.outvars, [equation], equation.effects, jaxpr.debug_info)
    return jax.core.eval_jaxpr(alone, (), *known.values())


def _moves(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and jnp.issubdtype(jax.typeof(x).dtype, jnp.floating)


def _product(change: Array, slope: Array) -> Array:
    return jnp.where(change == 0, 0, change * slope)


def _transpose_scaled(cotangent: Any, change: Any, slope: Any) -> list:
    return [None if isinstance(cotangent, ad.Zero) else scaled(cotangent, slope), None]


def _batch_scaled(arrays: list[Array], axes: list) -> tuple[Array, int]:
    pairs = zip(arrays, axes, strict=True)
    return scaled(*(x[None] if i is None else jnp.moveaxis(x, i, 0) for x, i in pairs)), 0


def _jvp_forgiving(values: tuple, tangents: tuple) -> tuple:
    change = tangents[0]
    is_zero = isinstance(change, ad.Zero)
    return _forgiving.bind(*values), change if is_zero else _forgiving.bind(change, *values[1:])


def _transpose_forgiving(cotangent: Any, _: Any, *ties: Any) -> list:
    is_zero = isinstance(cotangent, ad.Zero)
    return [None if is_zero else jnp.where(jnp.isnan(cotangent), 0, cotangent), *[None] * len(ties)]


def _batch_forgiving(arrays: list[Array], axes: list) -> tuple[Array, int]:
    """A value is batched with its ties, so that one series' NaN goes before it joins a sum."""
    (x, *ties), axis = arrays, axes[0]
    if axis is None:
        size = next(y.shape[i] for y, i in zip(arrays, axes, strict=True) if i is not None)
        x, axis = jax.lax.broadcast(x, (size,)), 0
    return _forgiving.bind(x, *ties), axis


def _define(name: str, function: Callable, transpose: Callable, batch: Callable) -> Primitive:
    """Its result has the type of its first argument, in which it is linear."""
    primitive = Primitive(name)
    primitive.def_impl(function)
    primitive.def_abstract_eval(lambda first, *_: first)
    ad.primitive_transposes[primitive], batching.primitive_batchers[primitive] = transpose, batch
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    return primitive


_scaled = _define("jaxfilter_scaled", _product, _transpose_scaled, _batch_scaled)
ad.defjvp(_scaled, lambda t, _, slope: scaled(t, slope), lambda t, change, _: change * t)
_forgiving = _define("jaxfilter_forgiving", lambda x, *_: x, _transpose_forgiving, _batch_forgiving)
ad.primitive_jvps[_forgiving] = _jvp_forgiving
_tangent_only = Primitive("jaxfilter_tangent_only")
_tangent_only.def_impl(jnp.zeros_like)
_tangent_only.def_abstract_eval(lambda array: array)
ad.defjvp(_tangent_only, lambda change, _: change)
batching.defvectorized(_tangent_only)
mlir.register_lowering(_tangent_only, mlir.lower_fun(jnp.zeros_like, multiple_results=False))
WRITTEN_OUT: dict[str, Callable] = {_scaled.name: _product, _tangent_only.name: jnp.zeros_like}
