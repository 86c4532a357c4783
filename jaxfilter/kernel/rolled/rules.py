"""A rule for each primitive without a jaxpr of its own: `rule(code, result's type, *tables)`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxfilter.kernel import elementwise, indexing, rules
from jaxfilter.kernel.graph import Node, is_nan, where
from jaxfilter.kernel.rolled.statements import Statement, row_axis
from jaxfilter.kernel.rolled.tables import Code, Table, held
from jaxfilter.kernel.streams import Place, is_long, one_step, step_axis

# An array whose entries cost more than this is stored, rather than computed again.
CHEAP = 2
_SIMPLE = {*"add add_any sub mul neg abs select_n and or not lt le gt ge eq ne".split()}  # noqa: SIM905
_FEWEST_USES_TO_TURN, _FEWEST_TERMS_IN_TILES = 3, 8


def _is_one(length: Any) -> bool:
    return not is_long(length) and length == 1


def _view(x: Table, shape: tuple, source: Callable[[Place], Place]) -> Table:
    return Table(shape, x.dtype, lambda at, place: x.entry(at, source(place)), x.cost)


def _spread(code: Code, x: Table, shape: tuple, axes: Sequence[int]) -> Table:
    """Broadcast. `axes` are the places of its own in the new shape."""
    if x.shape == shape and [*axes] == sorted(axes):
        return x
    if x.cost > 2 * CHEAP and 1 < x.size < math.prod(one_step(shape)):
        x = code.stored(x)
    pairs = [*zip(axes, x.shape, strict=True)]
    return _view(x, shape, lambda place: [0 if _is_one(n) else place[axis] for axis, n in pairs])


def _elementwise(name: str, code: Code, out: Any, *tables: Table, **params: Any) -> Table:
    if name == "select_n" and len({*tables[1:]}) == 1:  # they differ only in their derivatives
        return tables[1]
    tables = tuple(_spread(code, x, out.shape, range(len(x.shape))) for x in tables)

    def entry(at: Statement, place: Place) -> Node:
        return elementwise.apply(name, out.dtype, params, *(x.entry(at, place) for x in tables))

    cost = sum(x.cost for x in tables) + (1 if name in _SIMPLE else CHEAP + 1)
    return Table(out.shape, out.dtype, entry, cost)


def _indexing(name: str, code: Code, out: Any, *tables: Table, **params: Any) -> Table:
    def entry(at: Statement, place: Place) -> Node:
        return indexing.ENTRIES[name](at, out, *tables, **params)(place)

    # A loop that stores its dynamic slices can overwrite their source.
    own = 0 if name == "slice" or not tables else CHEAP + 1
    return Table(out.shape, out.dtype, entry, own + sum(x.cost for x in tables))


def _transpose(code: Code, out: Any, x: Table, *, permutation: Any) -> Table:
    found = _view(x, tuple(x.shape[i] for i in permutation), _chosen(np.argsort(permutation)))
    turned = None if x.along is None else [*permutation].index(x.along)
    return dataclasses.replace(found, turned=turned)


def _chosen(axes: Any) -> Callable[[Place], Place]:
    return lambda place: [place[axis] for axis in axes]


def _reshape(code: Code, out: Any, x: Table, **params: Any) -> Table:
    if params.get("new_sizes") is not None and params["dimensions"] is not None:
        x = _transpose(code, None, x, permutation=params["dimensions"])
    rules.check_reshape(x.shape, out.shape)
    old, new = ([i for i, n in enumerate(y.shape) if not _is_one(n)] for y in (x, out))
    if [x.shape[i] for i in old] == [out.shape[i] for i in new]:
        axes = dict(zip(old, new, strict=True))
        return _view(
            x, out.shape, lambda at: [at[axes[i]] if i in axes else 0 for i in range(len(x.shape))]
        )

    def entry(at: Statement, place: Place) -> Node:
        flat, source = at.steps.like(0), []
        for index, length in zip(place, out.shape, strict=True):
            flat = flat if is_long(length) else flat * length + index
        for length in x.shape[::-1]:
            if is_long(length):
                source.append(place[step_axis(out.shape) or 0])
            else:
                source.append(flat.apply("rem", max(length, 1)))
                flat /= max(length, 1)
        return x.entry(at, source[::-1])

    return Table(out.shape, x.dtype, entry, x.cost + CHEAP + 1)


def _stack(code: Code, out: Any, *parts: Table, axis: int) -> Table:
    shape, axes = (*out.shape[:axis], 1, *out.shape[axis + 1 :]), np.delete(range(out.ndim), axis)
    parts = tuple(_view(x, shape, _chosen(axes)) for x in parts)
    return _indexing("concatenate", code, out, *parts, dimension=axis)


def _unstack(code: Code, outs: list, x: Table, *, axis: int) -> list[Table]:
    return [
        _view(x, out.shape, lambda place, i=i: (*place[:axis], i, *place[axis:]))  # type: ignore[misc]
        for i, out in enumerate(outs)
    ]


def _tile(code: Code, out: Any, x: Table, **_: Any) -> Table:
    def entry(at: Statement, place: Place) -> Node:
        pairs = zip(map(at.steps.like, place), x.shape, strict=True)
        return x.entry(at, [i if is_long(n) else i.apply("rem", n) for i, n in pairs])

    return Table(out.shape, x.dtype, entry, x.cost + CHEAP + 1)


def _reduced(
    code: Code,
    out: Any,
    term: Callable[[Statement, Place, Place], Node],
    lengths: Sequence,
    along: int | None,
    name: str,
) -> Table:
    """Combine `term(at, place, inner)` over all `inner` places in an array of these `lengths`.

    Vectors lie `along` one of those axes, or else along the result's rows.
    """
    (combine, neutral), block = rules.REDUCTIONS[name], code.allocate(out)
    # A float32 total would lose the later terms of a long series.
    is_wide = out.dtype.kind == "f" and any(map(is_long, lengths))
    dtype = np.dtype("float64") if is_wide else out.dtype

    def side_by_side(at: Statement, places: list[Place]) -> list[Node]:
        def add(inner: Place, totals: list[Node]) -> list[Node]:
            terms = (term(at, place, inner).astype(dtype) for place in places)
            return [*map(combine, totals, terms)]

        empty = at.constant(neutral(dtype), dtype)
        return [x.astype(out.dtype) for x in at.nest(lengths, add, [empty] * len(places))]

    if along is None:
        in_tiles = math.prod(one_step(lengths)) >= _FEWEST_TERMS_IN_TILES
        code.body.append(code.filling(block, side_by_side, in_tiles=in_tiles))
        return held(block)
    at = code.statement(lengths[along])
    empty, others = at.constant(neutral(dtype), dtype), [*lengths[:along], 1, *lengths[along + 1 :]]

    def one(place: Place, _: list) -> list:
        def add(inner: Place, vectors: list[Node], totals: list[Node]) -> list[Node]:
            for x in vectors:
                found = term(at, place, (*inner[:along], x, *inner[along + 1 :])).astype(dtype)
                totals = [combine(totals[0], at.masked(found, x, empty))]
            return totals

        def row(inner: Place, totals: list[Node]) -> list[Node]:
            return at.along(lengths[along], functools.partial(add, inner), totals)

        at.write(
            block, place, at.across(at.nest(others, row, [empty])[0], combine).astype(out.dtype)
        )
        return []

    at.nest(out.shape, one, [])
    code.body.append(at)
    return held(block)


def _placing(*groups: Sequence[int]) -> Callable[..., Place]:
    """From the coordinates along each group of axes to a place."""
    order = np.argsort([axis for group in groups for axis in group])
    return lambda *parts: _chosen(order)([index for part in parts for index in part])


def _reduction(name: str, code: Code, out: Any, x: Table, *, axes: Any, **_: Any) -> Table:
    place = _placing([axis for axis in range(len(x.shape)) if axis not in axes], axes)
    along, lengths = axes.index(x.along) if x.along in axes else None, _chosen(axes)(x.shape)
    return _reduced(code, out, lambda at, *both: x.entry(at, place(*both)), lengths, along, name)


def _dot_general(code: Code, out: Any, *factors: Table, dimension_numbers: Any, **_: Any) -> Table:
    """Each factor is seen as [batch, free, summed], and moved only if its rows lie crosswise."""
    (summed, batch), axis, along = dimension_numbers, row_axis(out.shape), None
    split, lengths = len(factors[0].shape) - len(summed[0]), _chosen(summed[0])(factors[0].shape)
    axes, sides = [[*range(split)], [*range(len(batch[0])), *range(split, out.ndim)]], []
    for x, own, inner, shared in zip(factors, axes, summed, batch, strict=True):
        uses = math.prod(one_step([n for i, n in enumerate(out.shape) if i not in own]))
        order = [*shared, *(i for i in range(len(x.shape)) if i not in (*inner, *shared)), *inner]
        if x.along in inner and axis in own and uses >= _FEWEST_USES_TO_TURN:
            turned = np.roll(order, len(inner))
            x = code.stored(_transpose(code, None, x, permutation=turned))
            order = [*np.roll(range(len(order)), -len(inner))]
        else:
            x = code.stored(x) if x.cost and uses > 1 else x
            if x.along in inner and (axis is None or axis in own):
                along = inner.index(x.along)
        sides.append(_transpose(code, None, x, permutation=order))
    is_logical = out.dtype.kind == "b"

    def term(at: Statement, place: Place, inner: Place) -> Node:
        pairs = zip(sides, axes, strict=True)
        a, b = (x.entry(at, [*_chosen(own)(place), *inner]).astype(out.dtype) for x, own in pairs)
        return a & b if is_logical else a * b

    if not lengths:
        return Table(out.shape, out.dtype, lambda at, place: term(at, place, ()), CHEAP)
    return _reduced(code, out, term, lengths, along, "reduce_or" if is_logical else "reduce_sum")


def _cumulative(name: str, code: Code, out: Any, x: Table, *, axis: int, reverse: bool) -> Table:
    rules.check_short(x.shape, axis)

    def term(at: Statement, place: Place, inner: Place) -> Node:
        value, index = (
            x.entry(at, (*place[:axis], *inner, *place[axis + 1 :])),
            at.steps.like(*inner),
        )
        counts = index >= place[axis] if reverse else index <= place[axis]
        return where(counts, value, rules.REDUCTIONS[name][1](out.dtype))

    return _reduced(code, out, term, [x.shape[axis]], None, name)


def _position(name: str, code: Code, out: Any, x: Table, *, axes: Any, **_: Any) -> Table:
    """Of the first entry that is the extreme, which is NaN if any is."""
    best, (axis,) = _reduction(name, code, out.update(dtype=x.dtype), x, axes=axes), axes

    def term(at: Statement, place: Place, inner: Place) -> Node:
        value, index = x.entry(at, (*place[:axis], *inner, *place[axis:])), at.steps.like(*inner)
        wins = value.equals(best.entry(at, place)) | is_nan(value)
        return where(wins, index.astype(out.dtype), np.iinfo(out.dtype).max)

    return _reduced(code, out, term, [x.shape[axis]], 0 if x.along == axis else None, "reduce_min")


RULES: dict[str, Callable] = {
    **{name: functools.partial(_elementwise, name) for name in elementwise.FUNCTIONS},
    **{name: functools.partial(_indexing, name) for name in indexing.ENTRIES},
    **{name: functools.partial(_reduction, name) for name in rules.REDUCTIONS},
    **{name: functools.partial(_cumulative, x) for name, x in rules.CUMULATIVE.items()},
    **rules.UNCHANGED,
    "argmax": functools.partial(_position, "reduce_max"),
    "argmin": functools.partial(_position, "reduce_min"),
    "broadcast_in_dim": lambda code, out, x, broadcast_dimensions, **_: _spread(
        code, x, out.shape, broadcast_dimensions
    ),
    "split": indexing.splitting(functools.partial(_indexing, "slice")),
    "squeeze": _reshape,
    "reshape": _reshape,
    "transpose": _transpose,
    "stack": _stack,
    "unstack": _unstack,
    "tile": _tile,
    "dot_general": _dot_general,
}
