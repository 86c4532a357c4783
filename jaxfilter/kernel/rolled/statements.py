"""A statement is one nest of loops, which reads some blocks of memory and fills another."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfilter.kernel.graph import INDEX, Graph, Node, clip, where
from jaxfilter.kernel.streams import Coordinate, Place, evaluated, is_long, one_step

_MOST_UNROLLED_VECTORS = 10
# So many sums at once hide the latency of an addition, and still fit the registers.
_SUMS_AT_ONCE, _WIDEST_TILE = 8, 5


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """An array in memory. Any axis of steps is outermost, whichever its position.

    Attributes:
        home: A buffer of the call, the bytes of a constant, "scratch" or "tape".
        start: In bytes. On the tape, it counts once for each step.
        padding: How many entries follow each row. Only the kernel's own memory has any, and
            there a vector may also overhang a row.
    """

    shape: tuple
    dtype: np.dtype
    home: Any
    start: int = 0
    padding: int = 0

    @functools.cached_property
    def strides(self) -> list[int]:
        strides, along = [1], row_axis(self.shape)
        for axis, length in reversed([*enumerate(self.shape)]):
            length = 1 if is_long(length) else length + self.padding * (axis == along)
            strides.insert(0, strides[0] * length)
        return strides

    @property
    def width(self) -> int:
        """The entries of one step."""
        return self.strides[0]


class Access(NamedTuple):
    """So many consecutive `entries`, or a scalar for None."""

    block: Block
    entries: int | None


def row_axis(shape: Sequence) -> int | None:
    """The axis along which vectors lie."""
    axes = [axis for axis, length in enumerate(shape) if not is_long(length) and length > 1]
    return axes[-1] if axes else None


def _even_share(count: int, most: int) -> int:
    """The size of the fewest equal parts that cover the count."""
    return math.ceil(count / math.ceil(count / most))


class Statement(Graph):
    """Its nodes vary if they depend on the lane. Every coordinate is clamped before it is used."""

    def __init__(self, platform: str, lanes: int) -> None:
        super().__init__(platform)
        self.lanes, self.in_use = lanes, lanes
        self.ranges: dict[Node, tuple[float, float]] = {}
        self.reads: set[tuple[Block, tuple[Node, ...]]] = set()
        self.writes: set[tuple[Block, tuple[Node, ...]]] = set()
        self.rereads: set[tuple[Block, tuple[Node, ...]]] = set()

    @property
    def stale(self) -> set[tuple[Block, tuple[Node, ...]]]:
        """The entries that it reads, other than just before it overwrites them."""
        return (self.reads - self.writes) | self.rereads

    def node(
        self,
        op: str,
        args: tuple[Node, ...],
        dtype: np.dtype,
        detail: Hashable = None,
        varies: bool = False,
    ) -> Node:
        """Most clamps, and most choices between the parts of an array, are decided here."""
        if op in ("lt", "le") and args[0].dtype == INDEX:
            (least, most), (low, high), is_strict = *map(self.bounds, args), op == "lt"
            if most + is_strict <= low or least + is_strict > high:
                return self.constant(most + is_strict <= low, dtype)
        return super().node(op, args, dtype, detail, varies)

    def bounds(self, node: Node) -> tuple[float, float]:
        """Of an integer."""
        if node.op == "constant":
            return int(node.detail), int(node.detail)
        if node.op == "lane":
            return 0, node.detail - 1
        if node.op not in ("add", "sub", "neg", "convert") or node.args[0].dtype.kind != "i":
            return self.ranges.get(node, (-math.inf, math.inf))
        (least, most), (low, high) = self.bounds(node.args[0]), self.bounds(node.args[-1])
        found = {"add": (least + low, most + high), "sub": (least - high, most - low)}
        least, most = (found | {"neg": (-most, -least), "convert": (least, most)})[node.op]
        limits = np.iinfo(node.dtype)
        return (least, most) if limits.min <= least <= most <= limits.max else (-math.inf, math.inf)

    def over(self, length: Any, body: Callable[[Coordinate, list], list], values: list) -> list:
        """`body(index, values)` gives the next values, for each index of an axis."""
        if not is_long(length) and length < 2:
            return body(0, values) if length else values

        def turn(index: Node, values: list) -> list:
            self.ranges[index] = 0, math.inf if is_long(length) else length - 1
            return body(index, values)

        count = self.steps.like(evaluated(length, self.steps))
        return self.repeat(count, turn, values).results[2:]

    def nest(self, shape: Sequence, body: Callable[[Place, list], list], values: list) -> list:
        """Likewise for each place in an array."""
        if not shape:
            return body((), values)

        def inner(index: Coordinate, values: list) -> list:
            return self.nest(shape[1:], lambda place, x: body((index, *place), x), values)

        return self.over(shape[0], inner, values)

    def along(
        self,
        length: int,
        body: Callable[[list[Node], list], list],
        values: list,
        most: int = _MOST_UNROLLED_VECTORS,
    ) -> list:
        """Likewise for a row, of which `body` gets the coordinates of several vectors at a time."""

        def vectors(start: Coordinate, count: int) -> list[Node]:
            sizes = {i: min(self.lanes, count - i) for i in range(0, count, self.lanes)}
            return [self.node("lane", (), INDEX, n, True) + (start + i) for i, n in sizes.items()]

        def whole(index: Coordinate, values: list) -> list:
            start = self.steps.like(index) * piece
            self.ranges[start] = 0, length - piece
            return body(vectors(start, piece), values)

        piece = self.lanes * most
        rest = length if length <= piece else length % piece
        values = self.over((length - rest) // piece, whole, values)
        return body(vectors(length - rest, rest), values) if rest else values

    def tiles(self, rows: int, length: int, body: Callable[[list[tuple]], list]) -> list:
        """`body` gets the coordinates of a few vectors in each of a few rows. Tiles may overlap."""
        width = _even_share(-(-length // self.lanes), _WIDEST_TILE)
        height = _even_share(rows, -(-_SUMS_AT_ONCE // width))

        def band(index: Coordinate, _: list) -> list:
            top = clip(self.steps.like(index) * height, 0, rows - height)
            self.ranges[top] = 0, rows - height

            def tile(vectors: list[Node], _: list) -> list:
                return body([(top + i, x) for i in range(height) for x in vectors])

            return self.along(length, tile, [], width)

        return self.over(-(-rows // height), band, [])

    def across(self, vector: Node, combine: Callable[[Node, Node], Node]) -> Node:
        """All the lanes combined, in each of them."""
        for level in reversed(range(self.lanes.bit_length() - 1)):
            swapped = self.node("swap", (vector,), vector.dtype, 1 << level, True)
            vector = combine(vector, swapped if vector.varies else vector)
        return vector

    def masked(self, vector: Node, coordinate: Node, filler: Node) -> Node:
        """With `filler` in the lanes that lie beyond the row."""
        lanes = self.node("lane", (), INDEX, self.lanes, True)
        return where(lanes < self._count(coordinate), vector, filler)

    def read(self, block: Block, place: Place) -> Node:
        """Outside the array it is any value."""
        if 0 in one_step(block.shape):
            return self.constant(0, block.dtype)
        nodes = [*map(self.steps.like, place)]
        varying = [axis for axis, at in enumerate(nodes) if at.varies]
        if not varying or self.lanes == 1:
            return self._read(Access(block, None), self._address(block, nodes))
        (axis, *others), count = varying, max(self._count(nodes[axis]) for axis in varying)
        if not others and axis == row_axis(block.shape) and self._is_consecutive(nodes[axis]):
            first = [self._in_lane(at, 0) for at in nodes]
            if isinstance(block.home, str):
                return self._read(Access(block, self.lanes), self._address(block, first, True))
            least, most = self.bounds(nodes[axis])
            if least >= 0 and most < block.shape[axis]:
                return self._read(Access(block, count), self._address(block, first))
        entries = (self.read(block, [self._in_lane(x, i) for x in nodes]) for i in range(count))
        return self.node("pack", tuple(entries), block.dtype, varies=True)

    def write(self, block: Block, place: Place, value: Node) -> None:
        """A coordinate that varies must come from `along`."""
        nodes, count = [*map(self.steps.like, place)], None
        if varying := [at for at in nodes if at.varies]:
            count = self.lanes if isinstance(block.home, str) else self._count(*varying)
        address = self._address(block, [self._in_lane(at, 0) for at in nodes])
        self.writes.add((block, address))
        self.region.stores.append((Access(block, count), None, [value, *address]))

    def _read(self, access: Access, address: tuple[Node, ...]) -> Node:
        self.reads.add(entry := (access.block, address))
        if entry in self.writes:
            self.rereads.add(entry)
        return self.node("read", address, access.block.dtype, access, access.entries is not None)

    def _address(self, block: Block, place: list[Node], overhangs: bool = False) -> tuple:
        """The entry within a step, and any step."""
        entry, fixed, step = self.steps.like(0), 0, ()
        for axis, (at, length) in enumerate(zip(place, block.shape, strict=True)):
            if is_long(length):
                step = (clip(at, at.like(0), evaluated(length - 1, self.steps)),)  # type: ignore[assignment]
                continue
            least = -self.lanes if overhangs and axis == row_axis(block.shape) else 0
            if at.op == "constant":
                fixed += min(max(int(at.detail), least), length - 1) * block.strides[axis + 1]
                continue
            if (bounds := self.bounds(at))[0] < least or bounds[1] >= length:
                at = clip(at, at.like(least), at.like(length - 1))
            entry += at * block.strides[axis + 1]
        return entry + fixed, *step

    def _count(self, coordinate: Node) -> int:
        """How many lanes are inside the row."""
        if coordinate.op == "lane":
            return coordinate.detail
        counts = [self._count(x) for x in coordinate.args if x.varies and x.dtype == INDEX]
        return max(counts, default=self.lanes)

    def _is_consecutive(self, node: Node) -> bool:
        varying = [x for x in node.args if x.varies]
        if node.op == "add" or (node.op == "sub" and node.args[0].varies):
            return len(varying) == 1 and self._is_consecutive(*varying)
        return node.op == "lane"

    def _in_lane(self, node: Node, lane: int) -> Node:
        if not node.varies or node.op == "lane":
            return node.like(lane) if node.varies else node
        if node.op in ("add", "sub", "mul"):
            first, second = (self._in_lane(x, lane) for x in node.args)
            return getattr(first, f"__{node.op}__")(second)
        found = self.node("extract", (node,), node.dtype, lane)
        found.varies = False
        return found
