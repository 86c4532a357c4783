"""Arrays as rules for their entries, and the code that stores them."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from jaxfilter.kernel.graph import Node
from jaxfilter.kernel.rolled.statements import Block, Statement, row_axis
from jaxfilter.kernel.streams import STEPS, Place, one_step, step_axis

# A cache line, and more than the bytes by which a vector can overhang a block.
ALIGNMENT, GUARD = 64, 256


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """An entry is computed wherever it is read.

    Attributes:
        cost: About how many operations that takes.
        block: The memory that holds exactly this array, if any does.
        turned: The axis that is consecutive in memory, if it is not the usual one.
    """

    shape: tuple
    dtype: np.dtype
    entry: Callable[[Statement, Place], Node]
    cost: int = 0
    block: Block | None = None
    turned: int | None = None

    @property
    def along(self) -> int | None:
        return row_axis(self.shape) if self.turned is None else self.turned

    @property
    def size(self) -> int:
        """For one step."""
        return math.prod(one_step(self.shape))


def held(block: Block) -> Table:
    return Table(block.shape, block.dtype, lambda at, place: at.read(block, place), block=block)


def number(value: Any, dtype: np.dtype) -> Table:
    return Table((), dtype, lambda at, _: at.constant(value, dtype))


class Guarded(NamedTuple):
    """Code that runs if the flag is set, or if it `repeats`, while it is."""

    flag: Block
    body: list
    repeats: bool


class Code:
    """Statements in the order in which they run, and the memory that they need."""

    def __init__(self, platform: str, most_lanes: int) -> None:
        self.platform, self.most_lanes = platform, most_lanes
        self.body: list[Statement | Guarded] = []
        self.scratch_bytes, self.tape_bytes, self.spare_steps = GUARD, 0, 0

    def statement(self, row: int = 1) -> Statement:
        """For rows of this length."""
        return Statement(self.platform, self._lanes(row))

    def allocate(self, like: Any) -> Block:
        along, steps = row_axis(like.shape), step_axis(like.shape)
        padding = 0 if along is None else -like.shape[along] % self._lanes(like.shape[along])
        home, start = (
            ("scratch", self.scratch_bytes) if steps is None else ("tape", self.tape_bytes)
        )
        block = Block(like.shape, like.dtype, home, start, padding)
        size = block.width * like.dtype.itemsize
        if steps is None:
            self.scratch_bytes += size + -size % ALIGNMENT
        else:
            self.tape_bytes += size
            self.spare_steps = max(self.spare_steps, int(like.shape[steps] - STEPS))
        return block

    def stored(self, table: Table) -> Table:
        self.assign(block := self.allocate(table), table)
        return held(block)

    def assign(self, block: Block, table: Table, index: Table | None = None) -> None:
        """Into the whole block, or one `index` of its first axis."""
        if table.block is not block:
            self.body.append(self._copying(block, table, index))

    def assign_together(self, blocks: Sequence[Block], tables: Sequence[Table]) -> None:
        """The tables may read the blocks, and all see their old values."""
        pairs = [
            (x, table) for x, table in zip(blocks, tables, strict=True) if table.block is not x
        ]
        direct = [self._copying(*pair) for pair in pairs]
        waiting = []
        for i, (block, table) in enumerate(pairs):
            reads = [direct[i].stale, *(x.reads for x in direct[i + 1 :])]
            if any(source is block for source, _ in itertools.chain(*reads)):
                waiting.append((block, self.stored(table)))
            else:
                self.body.append(direct[i])
        for pair in waiting:
            self.assign(*pair)

    def filling(
        self,
        block: Block,
        entries: Callable[[Statement, list[Place]], Iterable[Node]],
        index: Table | None = None,
        in_tiles: bool = False,
    ) -> Statement:
        """`entries` gets several vectors at a time, so that they can share a loop.

        They are from one row, unless it works `in_tiles`, which may repeat an entry.
        """
        shape = block.shape[index is not None :]
        axis = row_axis(shape)
        at = self.statement(1 if axis is None else shape[axis])
        first = () if index is None else (index.entry(at, ()),)

        def write(places: list[Place]) -> list:
            for place, value in zip(places, entries(at, places), strict=True):
                at.write(block, (*first, *place), value)
            return []

        def row(place: Place, _: list) -> list:
            if axis is None:
                return write([place])
            before, after = place[:axis], place[axis + 1 :]
            return at.along(
                shape[axis], lambda xs, _: write([(*before, x, *after) for x in xs]), []
            )

        def matrix(place: Place, _: list) -> list:
            return at.tiles(shape[-2], shape[-1], lambda xs: write([(*place, *x) for x in xs]))

        if 0 in one_step(shape):
            return at
        if in_tiles and len(shape) > 1 and min(one_step(shape[-2:])) > 1:
            at.nest(shape[:-2], matrix, [])
        else:
            at.nest([1 if i == axis else length for i, length in enumerate(shape)], row, [])
        return at

    @contextmanager
    def guarded(self, flag: Block, repeats: bool) -> Iterator[None]:
        outer, self.body = self.body, []
        outer.append(Guarded(flag, self.body, repeats))
        yield
        self.body = outer

    def _copying(self, block: Block, table: Table, index: Table | None = None) -> Statement:
        return self.filling(block, lambda at, places: (table.entry(at, x) for x in places), index)

    def _lanes(self, row: int) -> int:
        return min(self.most_lanes, 1 << (row - 1).bit_length())
