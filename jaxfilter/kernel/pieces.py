"""Kernels for the small operations of a function that also has large ones."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.interpreters import partial_eval

from jaxfilter.kernel import platforms
from jaxfilter.kernel.fusion import fuse
from jaxfilter.kernel.jaxprs import largest_array, opened

_MOST_ENTRIES, _FEWEST_EQUATIONS = 1024, 8


def in_pieces(function: Callable) -> Callable:
    """`function`, with one kernel for each run of operations on small arrays."""

    def run(*arguments: Any) -> Any:
        with platforms.in_a_kernel():
            closed, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
        jaxpr = partial_eval.dce_jaxpr(opened(closed), True, instantiate=True)[0]
        values = dict(zip(jaxpr.invars, [*closed.consts, *jax.tree.leaves(arguments)], strict=True))
        groups = [(key, [*group]) for key, group in itertools.groupby(jaxpr.eqns, _is_small)]
        for i, (is_small, group) in enumerate(groups):
            read = {x for _, later in groups[i + 1 :] for x in _inputs(later)}
            read |= {x for x in jaxpr.outvars if not isinstance(x, Literal)}
            outputs = [x for equation in group for x in equation.outvars if x in read]
            part = Jaxpr([], _inputs(group), outputs, group, jaxpr.effects, jaxpr.debug_info)
            evaluate = fuse(piece) if is_small and len(group) >= _FEWEST_EQUATIONS else piece
            values.update(zip(outputs, evaluate(part, *map(values.get, part.invars)), strict=True))
        found = [x.val if isinstance(x, Literal) else values[x] for x in jaxpr.outvars]
        return jax.tree.unflatten(jax.tree.structure(results), found)

    return run


def piece(jaxpr: Jaxpr, *arrays: Any) -> list:
    return jax.core.eval_jaxpr(jaxpr, (), *arrays)


def _is_small(equation: JaxprEqn) -> bool:
    return largest_array(equation) <= _MOST_ENTRIES


def _inputs(equations: Sequence[JaxprEqn]) -> list:
    own = {x for equation in equations for x in equation.outvars}
    read = (x for equation in equations for x in equation.invars if not isinstance(x, Literal))
    return [x for x in dict.fromkeys(read) if x not in own]
