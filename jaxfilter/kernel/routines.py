"""Make `vmap`, `grad` and `jit` reach a computation that batches itself.

A `Routine` takes arrays whose first axis holds the series, or has length 1 if all series
share the array. `call` wraps it as a JAX primitive, so that

- `vmap` lengthens that axis, and the routine still picks the layout;
- derivatives come from the routine's own rule;
- under `jit`, outputs that nobody reads are never computed. `custom_vmap` with
  `custom_jvp` would give the first two, but hides unused outputs from JAX.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxtyping import Array, PyTree

from jaxfilter.kernel import platforms
from jaxfilter.kernel.devices import lower_on_each_device, placement_of_results
from jaxfilter.kernel.modes import unchecked

Names: TypeAlias = tuple[str, ...]
Outputs: TypeAlias = dict[str, Array]


class Routine(Protocol):
    """A hashable computation with named outputs."""

    def shape(self, arguments: PyTree, name: str) -> tuple[int, ...]:
        """The shape of one series' output."""

    def evaluate(self, arguments: PyTree, names: Names) -> Outputs:
        """The outputs, with the series first."""

    def jvp(
        self, arguments: PyTree, tangents: Sequence[Array | None], names: Names
    ) -> tuple[Outputs, Outputs]:
        """The outputs, and the tangents of those that have one.

        `tangents` follows the leaves of `arguments`, with None for a constant.
        """


def call(routine: Routine, arguments: PyTree, names: Names) -> Outputs:
    leaves, tree = jax.tree.flatten(arguments)
    outputs = _primitive.bind(*leaves, routine=routine, tree=tree, names=names)
    return dict(zip(names, outputs, strict=True))


def count_series(arguments: PyTree) -> int:
    return max(leaf.shape[0] for leaf in jax.tree.leaves(arguments))


def _evaluate(*leaves: Array, routine: Routine, tree: Any, names: Names) -> list[Array]:
    outputs = routine.evaluate(tree.unflatten(leaves), names)
    return [outputs[name] for name in names]


@unchecked
def _lower(context: Any, *operands: Any, **params: Any) -> Any:
    series = count_series(context.avals_in)
    are_split = [x.shape[0] == series for x in context.avals_in]
    with platforms.lowering(context):
        return lower_on_each_device(partial(_evaluate, **params), context, operands, are_split)


def _evaluate_eagerly(*leaves: Array, **params: Any) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(partial(_primitive.bind, **params))(*leaves)


def _shapes(*leaves: ShapedArray, routine: Routine, tree: Any, names: Names) -> list[ShapedArray]:
    series, arguments = count_series(leaves), tree.unflatten(leaves)
    mapped = [(x.shape[0] == series,) for x in leaves]
    dtype, placement = leaves[0].dtype, placement_of_results(leaves, mapped, 1)
    return [
        ShapedArray((series, *routine.shape(arguments, name)), dtype, **placement) for name in names
    ]


@unchecked
def _jvp(
    leaves: Sequence[Array], tangents: Sequence[Any], *, routine: Routine, tree: Any, names: Names
) -> tuple[list[Array], list[Any]]:
    moving = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    outputs, changes = routine.jvp(tree.unflatten(leaves), moving, names)
    return [outputs[name] for name in names], [
        changes.get(name, ad.Zero(jax.typeof(outputs[name]).to_tangent_aval())) for name in names
    ]


@unchecked
def _batch(
    leaves: Sequence[Array], axes: Sequence[int | None], **params: Any
) -> tuple[list[Array], list[int]]:
    mapped = [
        None if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(leaves, axes, strict=True)
    ]
    size = next(len(x) for x in mapped if x is not None)
    inner = [len(x) if m is None else m.shape[1] for x, m in zip(leaves, mapped, strict=True)]
    series = max(inner)

    def bind(replacements: Sequence[Array | None]) -> list[Array]:
        operands = [x if r is None else r for x, r in zip(leaves, replacements, strict=True)]
        return _primitive.bind(*operands, **params)

    if size and all(n == (1 if m is None else series) for n, m in zip(inner, mapped, strict=True)):
        merged = bind(
            [None if x is None else x.reshape(size * series, *x.shape[2:]) for x in mapped]
        )
        outputs = [x.reshape(size, series, *x.shape[1:]) for x in merged]
    else:
        # Merging would copy what the inner series share, such as each of several models.
        outputs = lax.map(bind, mapped)
    return outputs, [0] * len(outputs)


def _drop_unused(used: Sequence[bool], *context: Any) -> tuple[list[bool], JaxprEqn | None]:
    equation = context[-1]  # JAX 0.12 passes the live inputs before it
    if not any(used):
        return [False] * len(equation.invars), None
    names = tuple(name for name, keep in zip(equation.params["names"], used, strict=True) if keep)
    outvars = [var for var, keep in zip(equation.outvars, used, strict=True) if keep]
    params = {**equation.params, "names": names}
    return [True] * len(equation.invars), equation.replace(outvars=outvars, params=params)


_primitive = Primitive("jaxfilter_routine")
_primitive.multiple_results = True
_primitive.def_impl(_evaluate_eagerly)
_primitive.def_abstract_eval(_shapes)
ad.primitive_jvps[_primitive] = _jvp
batching.primitive_batchers[_primitive] = _batch
partial_eval.dce_rules[_primitive] = _drop_unused
mlir.register_lowering(_primitive, _lower)
