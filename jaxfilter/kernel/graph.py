"""A computation as a graph of scalars, in which equal nodes are one node and constants fold."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

BOOL, INDEX = np.dtype(bool), np.dtype("int64")
# Compiling takes time in proportion to the nodes, and beyond this XLA's products win anyway.
MOST_NODES = 120_000


class UnsupportedError(Exception):
    """The computation cannot be a kernel. The message says why."""


class Node:
    """One scalar of one series. Python's operators make further nodes, but `==` is identity.

    Attributes:
        detail: What the operation needs besides its arguments, such as a constant's value.
        region: The outermost one in which it can be computed.
        varies: Whether it may differ between series.
    """

    __slots__ = ("args", "detail", "dtype", "graph", "op", "region", "varies")

    def __init__(
        self,
        op: str,
        args: tuple["Node", ...],
        dtype: np.dtype,
        detail: Any,
        region: "Region",
        varies: bool,
    ) -> None:
        self.op, self.args, self.dtype, self.detail = op, args, dtype, detail
        self.region, self.varies = region, varies
        self.graph: Graph = region.graph

    def like(self, value: Any) -> "Node":
        return value if isinstance(value, Node) else self.graph.constant(value, self.dtype)

    def is_constant(self, value: Any) -> bool:
        return self.op == "constant" and self.detail == value

    def apply(self, op: str, *others: Any, dtype: np.dtype | None = None) -> "Node":
        return self.graph.node(op, (self, *map(self.like, others)), dtype or self.dtype)

    def astype(self, dtype: Any) -> "Node":
        return self if self.dtype == dtype else self.apply("convert", dtype=np.dtype(dtype))

    def view(self, dtype: Any) -> "Node":
        return self if self.dtype == dtype else self.apply("bitcast", dtype=np.dtype(dtype))

    def equals(self, other: Any) -> "Node":
        return self.apply("eq", other, dtype=BOOL)

    def __add__(self, other: Any) -> "Node":
        if (other := self.like(other)).is_constant(0):
            return self
        return other if self.is_constant(0) else self._commuting("add", other)

    def __sub__(self, other: Any) -> "Node":
        if (other := self.like(other)).is_constant(0):
            return self
        return -other if self.is_constant(0) else self.apply("sub", other)

    def __mul__(self, other: Any) -> "Node":
        """A zero that is known while compiling is structure, and absorbs even NaN."""
        if (other := self.like(other)).is_constant(0) or self.is_constant(1):
            return other
        if self.is_constant(0) or other.is_constant(1):
            return self
        return self._commuting("mul", other)

    def __truediv__(self, other: Any) -> "Node":
        other = self.like(other)
        return self if other.is_constant(1) else self.apply("div", other)

    def __and__(self, other: Any) -> "Node":
        return self._logical("and", self.like(other), absorbing=False)

    def __or__(self, other: Any) -> "Node":
        return self._logical("or", self.like(other), absorbing=True)

    def __xor__(self, other: Any) -> "Node":
        return self._commuting("xor", self.like(other))

    def __invert__(self) -> "Node":
        return self.args[0] if self.op == "not" else self.apply("not")

    def __neg__(self) -> "Node":
        return self.args[0] if self.op == "neg" else self.apply("neg")

    def __abs__(self) -> "Node":
        return self.apply("abs") if self.dtype.kind == "f" else where(self < 0, -self, self)

    def __lt__(self, other: Any) -> "Node":
        return self.apply("lt", other, dtype=BOOL)

    def __le__(self, other: Any) -> "Node":
        return self.apply("le", other, dtype=BOOL)

    def __gt__(self, other: Any) -> "Node":
        return self.like(other) < self

    def __ge__(self, other: Any) -> "Node":
        return self.like(other) <= self

    def __rsub__(self, other: Any) -> "Node":
        return self.like(other) - self

    def __rtruediv__(self, other: Any) -> "Node":
        return self.like(other) / self

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __bool__(self) -> bool:
        raise TypeError("A node has no value while it is being compiled.")

    def _commuting(self, op: str, other: "Node") -> "Node":
        swapped = self.graph.find((op, (other, self), self.dtype, None))
        return self.apply(op, other) if swapped is None else swapped

    def _logical(self, op: str, other: "Node", absorbing: bool) -> "Node":
        for one, rest in (self, other), (other, self):
            if self.dtype == BOOL and one.op == "constant":
                return one if one.detail == absorbing else rest
        return self if self is other else self._commuting(op, other)


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """The condition may be a plain Boolean, and one of the values a plain number."""
    if isinstance(condition, Node) and condition.op == "constant":
        condition = condition.detail
    if isinstance(chosen, Node) or isinstance(otherwise, Node):
        like = chosen.like if isinstance(chosen, Node) else otherwise.like
        chosen, otherwise = like(chosen), like(otherwise)
    if not isinstance(condition, Node) or chosen is otherwise:
        return chosen if chosen is otherwise or condition else otherwise
    if condition.op == "not":
        return where(condition.args[0], otherwise, chosen)
    return condition.graph.node("select", (condition, chosen, otherwise), chosen.dtype)


def maximum(first: Any, second: Any) -> Any:
    """NaN if either is."""
    return where((first > second) | is_nan(first), first, second)


def minimum(first: Any, second: Any) -> Any:
    return where((first < second) | is_nan(first), first, second)


def clip(value: Any, least: Any, most: Any) -> Any:
    return minimum(most, maximum(least, value))


def is_nan(value: Any) -> Any:
    return ~value.equals(value) if isinstance(value, Node) and value.dtype.kind == "f" else False


@dataclasses.dataclass(eq=False)
class Region:
    """The whole computation, or the body of a loop or a branch.

    Attributes:
        floor: Nodes move outwards as far as their arguments allow, but not beyond this region.
        active: Whether a series takes part. The others may compute anything, but must stop.
        stores: Each is a destination in memory, a step, and the values for it.
    """

    graph: "Graph"
    depth: int
    floor: "Region | None" = None
    active: Node | bool = True
    is_open: bool = True
    loops: list["Loop"] = dataclasses.field(default_factory=list)
    stores: list[tuple[Any, Node | None, list[Node]]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class Loop:
    """Its body turns `variables` into `following`, while the first is true for any series."""

    body: Region
    initial: list[Node]
    variables: list[Node] = dataclasses.field(default_factory=list)
    following: list[Node] = dataclasses.field(default_factory=list)
    results: list[Node] = dataclasses.field(default_factory=list)
    slots: dict[Node, Any] = dataclasses.field(default_factory=dict)


class Graph:
    def __init__(self, platform: str) -> None:
        self.platform = platform
        self.root = self.region = Region(self, 0)
        self.known: dict[Hashable, Node] = {}
        self.steps = Node("steps", (), INDEX, None, self.root, varies=False)

    def constant(self, value: Any, dtype: np.dtype) -> Node:
        if (is_plain := type(value) is int) and (
            node := self.known.get((dtype, value))
        ) is not None:
            return node
        typed = dtype.type(value)
        if (node := self.known.get(key := (dtype, typed.tobytes()))) is None:
            node = self.known[key] = Node("constant", (), dtype, typed, self.root, varies=False)
        if is_plain:
            self.known[dtype, value] = node
        return node

    def find(self, key: Hashable) -> Node | None:
        node = self.known.get(key)
        return node if node is not None and node.region.is_open else None

    def node(
        self,
        op: str,
        args: tuple[Node, ...],
        dtype: np.dtype,
        detail: Hashable = None,
        varies: bool = False,
    ) -> Node:
        if (node := self.find(key := (op, args, dtype, detail))) is not None:
            return node
        region, is_known = self.region.floor or self.root, op in _FOLDS
        for arg in args:
            region = arg.region if arg.region.depth > region.depth else region
            varies, is_known = varies or arg.varies, is_known and arg.op == "constant"
        if is_known:
            return self.constant(_FOLDS[op](dtype, *(arg.detail for arg in args)), dtype)
        if len(self.known) > MOST_NODES:
            raise UnsupportedError(f"it has more than {MOST_NODES:,} operations on scalars")
        node = self.known[key] = Node(op, args, dtype, detail, region, varies)
        return node

    def repeat(
        self, count: Node, body: Callable[[Node, list[Node]], Sequence[Node]], initial: Sequence
    ) -> Loop:
        """`body(turn, values)` so many times. The results start with a flag and the turn."""
        with self._loop([count > 0, count.like(0), *initial], uniform=2) as loop:
            _, turn, *values = loop.variables
            loop.following = [turn + 1 < count, turn + 1, *body(turn, values)]
        return loop

    def until_done(
        self,
        goes_on: Callable[[list[Node]], Node],
        body: Callable[[list[Node]], Sequence[Node]],
        initial: Sequence[Node],
    ) -> list[Node]:
        """A series that is done keeps its values while the others go on."""
        with self._loop([goes_on(list(initial)) & self.region.active, *initial]) as loop:
            active, *values = loop.variables
            loop.body.active = active
            values = [where(active, *pair) for pair in zip(body(values), values, strict=True)]
            loop.following = [active & goes_on(values), *values]
        return loop.results[1:]

    def when(
        self, needed: Node, branch: Callable[[], Sequence[Node]], otherwise: Sequence[Node] = ()
    ) -> list[Node]:
        """The values of a branch, which runs only if a series needs it.

        The other series get `otherwise`, or without that any values.
        """
        active = needed & self.region.active
        with self._loop([active], uniform=int(not active.varies)) as loop:
            loop.body.floor, loop.body.active = loop.body, active
            values = branch()
            if otherwise:
                values = [where(needed, *pair) for pair in zip(values, otherwise, strict=True)]
            pairs = [*zip(values, otherwise or [x.like(0) for x in values], strict=True)]
            inner = [*dict.fromkeys(x for x in pairs if x[0].region is loop.body)]
            loop.initial += [old for _, old in inner]
            loop.following = [active.like(False), *(new for new, _ in inner)]
        results = dict(zip(inner, loop.results[1:], strict=True))
        return [results.get(pair, pair[0]) for pair in pairs]

    @contextlib.contextmanager
    def _loop(self, initial: list[Node], uniform: int = 0) -> Iterator[Loop]:
        """The first `uniform` variables are the same for all series."""
        outer = self.region
        loop = Loop(Region(self, outer.depth + 1, outer.floor, outer.active), initial)

        def variables(region: Region) -> list[Node]:
            return [
                Node("variable", (), x.dtype, (loop, i), region, varies=i >= uniform)
                for i, x in enumerate(loop.initial)
            ]

        self.region, loop.variables = loop.body, variables(loop.body)
        yield loop
        self.region, loop.body.is_open, loop.results = outer, False, variables(outer)
        outer.loops.append(loop)


def _fused_multiply_add(dtype: np.dtype, *values: Any) -> Any:
    a, b, c = map(float, values)
    return float(Fraction(a) * Fraction(b) + Fraction(c)) if math.isfinite(a * b + c) else a * b + c


def _convert(dtype: np.dtype, value: Any) -> Any:
    if dtype.kind in "iu" and value.dtype.kind == "f":
        limits = np.iinfo(dtype)
        return 0 if np.isnan(value) else int(min(max(float(value), limits.min), limits.max))
    return value.astype(dtype)


def _divide(dtype: np.dtype, a: Any, b: Any) -> Any:
    return a / b if dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _shift_right(kind: str) -> Callable:
    def shift(dtype: np.dtype, value: Any, bits: Any) -> Any:
        return (value.view(f"{kind}{dtype.itemsize}") >> int(bits)).view(dtype)

    return shift


_UFUNCS = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "rem": np.fmod, "neg": np.negative},
    **{"abs": np.abs, "sqrt": np.sqrt, "copysign": np.copysign, "shl": np.left_shift},
    **{"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "rint": np.rint},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"eq": np.equal, "lt": np.less, "le": np.less_equal},
}
_FOLDS: dict[str, Callable] = {
    **{op: lambda _, *x, f=f: f(*x) for op, f in _UFUNCS.items()},
    "div": _divide,
    "fma": _fused_multiply_add,
    "convert": _convert,
    "bitcast": lambda dtype, value: value.view(dtype),
    "lshr": _shift_right("u"),
    "ashr": _shift_right("i"),
}
