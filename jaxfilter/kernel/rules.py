"""A rule for each primitive without a jaxpr of its own: `rule(graph, result's type, *values)`."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxfilter.kernel import elementwise, indexing
from jaxfilter.kernel.graph import (
    MOST_NODES,
    Graph,
    Node,
    UnsupportedError,
    is_nan,
    maximum,
    minimum,
    where,
)
from jaxfilter.kernel.streams import (
    Stream,
    Value,
    at_step,
    boxed,
    each,
    evaluated,
    one_step,
    step_axis,
    stepwise,
    tabulate,
)

Combine = Callable[[Node, Node], Node]


def _elementwise(name: str, graph: Graph, out: Any, *values: Value, **params: Any) -> Value:
    entry = functools.partial(elementwise.apply, name, out.dtype, params)
    return stepwise(out.shape, functools.partial(each, entry), values)


def _indexing(name: str, graph: Graph, out: Any, *values: Value, **params: Any) -> Value:
    if name == "concatenate" and step_axis(out.shape) is None:
        return np.concatenate(values, params["dimension"])  # type: ignore[arg-type]
    return tabulate(out.shape, indexing.ENTRIES[name](graph, out, *values, **params))


def _rearranging(function: Callable[..., np.ndarray]) -> Callable:
    """For a function of the result's shape and the arrays, which leaves the steps apart."""

    def rule(graph: Graph, out: Any, *values: Value, **params: Any) -> Value:
        return stepwise(out.shape, lambda *x: function(one_step(out.shape), *x, **params), values)

    return rule


def _broadcast(shape: tuple, x: np.ndarray, /, *, broadcast_dimensions: Any, **_: Any) -> Any:
    new = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    return np.broadcast_to(
        np.expand_dims(x.transpose(np.argsort(broadcast_dimensions)), new), shape
    )


def _reshape(graph: Graph, out: Any, x: Value, *, dimensions: Any = None, **_: Any) -> Value:
    order = range(len(x.shape)) if dimensions is None else dimensions
    check_reshape(tuple(x.shape[axis] for axis in order), out.shape)
    return stepwise(out.shape, lambda x: x.transpose(order).reshape(one_step(out.shape)), [x])


def check_reshape(before: tuple, after: tuple) -> None:
    if len({math.prod(shape[: step_axis(shape)]) for shape in (before, after)}) > 1:
        raise UnsupportedError(f"it reshapes the steps of {before} into {after}")


def check_short(shape: tuple, axis: int) -> None:
    if axis == step_axis(shape):
        raise UnsupportedError("it has a cumulative sum or an argmax over the steps")


def _unstack(graph: Graph, outs: Any, x: Value, *, axis: int) -> list[Value]:
    return [
        stepwise(out.shape, lambda x, i=i: np.take(x, i, axis), [x]) for i, out in enumerate(outs)
    ]


def _folded(terms: np.ndarray, axes: Sequence[int], combine: Combine, empty: Node) -> np.ndarray:
    terms = np.moveaxis(terms, tuple(axes), tuple(range(len(axes))))
    rows = terms.reshape(math.prod(terms.shape[: len(axes)]), *terms.shape[len(axes) :])
    if not len(rows):
        return np.full(rows.shape[1:], empty, object)
    return boxed(np.frompyfunc(combine, 2, 1).reduce(rows, 0))


def _reduced(
    graph: Graph, out: Any, values: Sequence[Value], part: Callable, combine: Combine, empty: Node
) -> Value:
    """`part` gives the result for one step, and a loop combines those if the steps are summed."""
    streams = [x for x in values if isinstance(x, Stream)]
    if not streams or step_axis(out.shape) is not None:
        return stepwise(out.shape, part, values)
    # A float32 total would lose the later terms of a long series.
    wide = np.dtype("float64") if out.dtype.kind == "f" else out.dtype

    def accumulate(step: Node, totals: list[Node]) -> list[Node]:
        terms = part(*(at_step(x, step) for x in values)).flat
        return [combine(total, x.astype(wide)) for total, x in zip(totals, terms, strict=True)]

    count = evaluated(streams[0].shape[streams[0].axis or 0], graph.steps)
    totals = graph.repeat(count, accumulate, [empty.astype(wide)] * out.size).results[2:]
    return boxed([total.astype(out.dtype) for total in totals], out.shape)


def _reduction(combine: Combine, neutral: Callable[[np.dtype], Any]) -> Callable:
    def rule(graph: Graph, out: Any, x: Value, *, axes: Any, **_: Any) -> Value:
        empty = graph.constant(neutral(out.dtype), out.dtype)
        return _reduced(graph, out, [x], lambda x: _folded(x, axes, combine, empty), combine, empty)

    return rule


def _extremes(dtype: np.dtype) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-math.inf, math.inf)


def _dot_general(
    graph: Graph, out: Any, *factors: Value, dimension_numbers: Any, **_: Any
) -> Value:
    summed, batch = dimension_numbers
    zero = graph.constant(0, out.dtype)
    add, multiply = (
        (operator.or_, operator.and_) if out.dtype.kind == "b" else (operator.add, operator.mul)
    )

    def arranged(x: np.ndarray, side: int) -> np.ndarray:
        """As [batch, free, summed]."""
        free = [axis for axis in range(x.ndim) if axis not in (*summed[side], *batch[side])]
        groups = batch[side], free, summed[side]
        x = each(lambda node: node.astype(out.dtype), x)
        shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.transpose([axis for group in groups for axis in group]).reshape(shape)

    def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        left, right = arranged(left, 0), arranged(right, 1)
        if left.size * right.shape[1] > MOST_NODES:
            raise UnsupportedError(f"it has a product of {left.size * right.shape[1]:,} terms")
        terms = each(multiply, left[:, :, None], right[:, None])
        return _folded(terms, [3], add, zero).reshape(one_step(out.shape))

    return _reduced(graph, out, factors, product, add, zero)


def _along_a_short_axis(function: Callable[..., np.ndarray]) -> Callable:
    """For a function of the graph, the result's type and an array with that axis first."""

    def rule(graph: Graph, out: Any, x: Value, **params: Any) -> Value:
        axis = params["axis"] if "axis" in params else params["axes"][0]
        check_short(x.shape, axis)
        return stepwise(out.shape, lambda x: function(graph, out, x, axis, params), [x])

    return rule


def _cumulative(combine: Combine) -> Callable:
    def accumulate(graph: Graph, out: Any, x: np.ndarray, axis: int, params: dict) -> np.ndarray:
        order = (*[slice(None)] * axis, slice(None, None, -1 if params["reverse"] else 1))
        return np.frompyfunc(combine, 2, 1).accumulate(x[order], axis)[order]

    return _along_a_short_axis(accumulate)


def _position(beats: Combine) -> Callable:
    """Of the first entry that none beats. NaN beats any number."""

    def find(graph: Graph, out: Any, x: np.ndarray, axis: int, params: dict) -> np.ndarray:
        def among(best: Node, *others: Node) -> Node:
            found = graph.constant(0, out.dtype)
            for i, other in enumerate(others, 1):
                wins = beats(other, best) | (is_nan(other) & best.equals(best))
                best, found = where(wins, other, best), where(wins, i, found)
            return found

        rows = np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis])
        return boxed([among(*row) for row in rows], one_step(out.shape))

    return _along_a_short_axis(find)


def _unchanged(_: Any, out: Any, *values: Any, **__: Any) -> Any:
    return list(values) if isinstance(out, list) else values[0]


def _same_precision(_: Any, out: Any, x: Any, **bits: int) -> Any:
    """`jax.checkpoint` rounds to the type's own precision, only to keep XLA from merging."""
    limits = np.finfo(out.dtype)
    if bits["mantissa_bits"] < limits.nmant or bits["exponent_bits"] < limits.nexp:
        raise UnsupportedError("it rounds to a lower precision")
    return x


def _tile(graph: Graph, out: Any, x: Value, *, reps: Any) -> Value:
    return stepwise(out.shape, lambda x: np.tile(x, one_step(reps)), [x])


REDUCTIONS: dict[str, tuple[Combine, Callable[[np.dtype], Any]]] = {
    "reduce_sum": (operator.add, lambda _: 0),
    "reduce_prod": (operator.mul, lambda _: 1),
    "reduce_max": (maximum, lambda dtype: _extremes(dtype)[0]),
    "reduce_min": (minimum, lambda dtype: _extremes(dtype)[1]),
    "reduce_and": (operator.and_, lambda dtype: ~dtype.type(0)),
    "reduce_or": (operator.or_, lambda _: 0),
}
CUMULATIVE = {f"cum{name}": f"reduce_{name}" for name in ("sum", "prod", "max", "min")}
UNCHANGED: dict[str, Callable] = {
    **dict.fromkeys(
        ["copy", "copy_p", "stop_gradient", "name", "optimization_barrier", "jaxfilter_barrier"],
        _unchanged,
    ),
    "jaxfilter_forgiving": lambda _, __, x, *ties: x,
    "reduce_precision": _same_precision,
}
RULES: dict[str, Callable] = {
    **{name: functools.partial(_elementwise, name) for name in elementwise.FUNCTIONS},
    **{name: functools.partial(_indexing, name) for name in indexing.ENTRIES},
    **{name: _reduction(*parts) for name, parts in REDUCTIONS.items()},
    **{name: _cumulative(REDUCTIONS[x][0]) for name, x in CUMULATIVE.items()},
    **UNCHANGED,
    "split": indexing.splitting(functools.partial(_indexing, "slice")),
    "broadcast_in_dim": _rearranging(_broadcast),
    "squeeze": _rearranging(lambda shape, x, /, **_: x.reshape(shape)),
    "transpose": _rearranging(lambda _, x, permutation: x.transpose(permutation)),
    "stack": _rearranging(lambda _, *parts, axis: np.stack(parts, axis)),
    "unstack": _unstack,
    "tile": _tile,
    "reshape": _reshape,
    "dot_general": _dot_general,
    "argmax": _position(operator.gt),
    "argmin": _position(operator.lt),
}
