"""Set out the result of a fit as plain text."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from jaxfilter.learning.loop import Stop
from jaxfilter.learning.marks import Mark
from jaxfilter.learning.survey import MOST_SURVEYED, Caveat

REASONS = {
    Stop.CONVERGED: "at a maximum",
    Stop.MAX_STEPS: "at max_steps",
    Stop.BLOCKED: "at an edge, towards which the likelihood still rises",
    Stop.FAILED: "where the likelihood or its gradient is not finite",
}
_NOTES = {
    Caveat.NONE: "",
    Caveat.SINGULAR: "not identified",
    Caveat.BOUNDARY: "on a boundary",
    Caveat.NOT_CONVERGED: "not converged",
    Caveat.TOO_MANY_PARAMETERS: f"over {MOST_SURVEYED} parameters",
    Caveat.NOT_COMPUTED: "",
}
_MOST_LISTED_ENTRIES = 64
_MOST_LISTED_NAMES = 4


class Estimate(NamedTuple):
    name: str
    mark: Mark
    error: Array
    lower: Array
    upper: Array
    caveat: Array
    labels: Sequence | None = None  # of a vector's entries


def describe_one(facts: dict[str, Any], estimates: Sequence[Estimate], level: float) -> str:
    rows = [["", "estimate", "std. error", f"{50 - 50 * level:g}%", f"{50 + 50 * level:g}%", ""]]
    for name, mark, *arrays, caveat, labels in estimates:
        columns = [np.asarray(x) for x in (mark.value, *arrays)]
        for label, index in _entries(name, mark, labels, 0):
            cells = [""] * 5
            if index is not None:
                numbers = ["" if np.isnan(x[index]) else f"{x[index]:.6g}" for x in columns]
                cells = [*numbers, _NOTES[Caveat(np.asarray(caveat)[index])]]
            rows.append([label, *cells])
    return f"{_align([[name, str(x)] for name, x in facts.items()])}\n\n{_align(rows)}"


def describe_many(stops: Array, estimates: Sequence[Estimate]) -> str:
    codes, counts = np.unique(stops, return_counts=True)
    facts = [[str(n), f"stopped {REASONS[Stop(x)]}"] for x, n in zip(codes, counts, strict=True)]
    converged = np.asarray(stops) == Stop.CONVERGED
    rows = [["of those that converged", "least", "25%", "median", "75%", "greatest", ""]]
    for name, mark, *_, labels in estimates if converged.any() else []:
        quartiles = np.quantile(np.asarray(mark.value)[converged], np.linspace(0, 1, 5), axis=0)
        for label, index in _entries(name, mark, labels, stops.ndim):
            cells = [""] * 5 if index is None else [f"{x[index]:.6g}" for x in quartiles]
            rows.append([label, *cells, ""])
    return f"{_align(facts)}\n\n{_align(rows)}"


def listing(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED_NAMES
    return ", ".join(map(_printable, names[:_MOST_LISTED_NAMES])) + f" and {more} more" * (more > 0)


def _entries(
    name: str, mark: Mark, labels: Sequence | None, batch_axes: int
) -> Iterator[tuple[str, tuple | None]]:
    """A label and an index for each learned entry, or one label for a large array."""
    shape, name = mark.value.shape[batch_axes:], _printable(name)
    free = ~np.isin(np.arange(np.prod(shape)), mark.fixed).reshape(shape)
    free = np.tril(free) if getattr(mark, "is_matrix", False) else free
    if free.sum() > _MOST_LISTED_ENTRIES:
        yield f"{name} ({free.sum()} numbers)", None
        return
    for index in np.argwhere(free).tolist():
        label = f"{name}{index}" if free.size > 1 else name
        yield f"{name}[{labels[index[0]]!r}]" if labels else label, tuple(index)


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _align(rows: Sequence[Sequence[str]]) -> str:
    """Text in the first and the last column, and numbers between them."""
    first, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths), note]).rstrip()
        for label, *cells, note in rows
    )
