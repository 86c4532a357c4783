"""Move rows between memory, where each series lies apart, and vectors with a lane for each."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from jaxfilter.kernel.instructions import BYTE, INT, LONG, in_lanes, scalar_type, shuffle
from jaxfilter.kernel.program import Buffer
from jaxfilter.kernel.streams import evaluated, step_axis
from jaxfilter.kernel.unroll import Slot


class Frame(NamedTuple):
    """What a launcher gives to the code for one group of series.

    Attributes:
        sizes: Of each level of `vmap`.
        series: The number of the series in each lane.
        tape: Its start. The series that share it lie side by side.
        tape_width: How many those are.
        tape_lane: The place among them of this group's first.
        series_last: Whether the buffers have the series on their last axes, not their first.
    """

    pointers: list[ir.Value]
    steps: ir.Value
    sizes: list[ir.Value]
    series: list[ir.Value]
    tape: ir.Value
    tape_width: ir.Value
    tape_lane: ir.Value
    series_last: bool = False


def chunks(width: int, lanes: int) -> Iterator[range]:
    """A row in pieces whose lengths are powers of two, which transpose in a few shuffles."""
    start = 0
    while start < width:
        length = min(lanes, 1 << (width - start).bit_length() - 1)
        yield range(start, start := start + length)


class Memory:
    def __init__(self, builder: ir.IRBuilder, program: Any, frame: Frame) -> None:
        self.program, self.frame, self.lanes = program, frame, len(frame.series)
        patterns = dict.fromkeys(buffer.mapped for buffer in program.buffers)
        rows = {x: [self._row(builder, x, series) for series in frame.series] for x in patterns}
        self.starts, self.pitches = {}, {}
        self.tape_rows: dict[tuple, tuple[ir.Value, ir.Value]] = {}
        for buffer, pointer in zip(program.buffers, frame.pointers, strict=True):
            size = LONG(buffer.width * buffer.dtype.itemsize)
            if frame.series_last and any(buffer.mapped):
                size = LONG(buffer.dtype.itemsize)
                own_sizes = itertools.compress(frame.sizes, buffer.mapped)
                self.pitches[buffer] = functools.reduce(builder.mul, own_sizes, size)
            elif step_axis(buffer.shape) is not None:
                size = builder.mul(
                    size, builder.add(frame.steps, LONG(evaluated(buffer.shape[0], 0)))
                )
            own = rows[buffer.mapped][: None if any(buffer.mapped) else 1]
            self.starts[buffer] = [offset(builder, pointer, builder.mul(x, size)) for x in own]

    def _row(self, builder: ir.IRBuilder, mapped: tuple[bool, ...], series: ir.Value) -> ir.Value:
        if len(set(mapped)) < 2:
            return series if any(mapped) else LONG(0)
        row, stride = LONG(0), LONG(1)
        for is_mapped, size in reversed([*zip(mapped, self.frame.sizes, strict=True)]):
            if is_mapped:
                row = builder.add(row, builder.mul(builder.urem(series, size), stride))
                stride = builder.mul(stride, size)
            series = builder.udiv(series, size)
        return row

    def load(
        self, builder: ir.IRBuilder, buffer: Buffer, step: ir.Value | None, entries: range
    ) -> list[ir.Value]:
        """A value for each entry: a scalar, if all series read the same place."""
        addresses, scalar = (
            self._addresses(builder, buffer, step, entries),
            stored_type(buffer.dtype),
        )
        if len(addresses) == 1:
            values = [builder.load(addresses[0], typ=scalar, align=buffer.dtype.itemsize)]
        else:
            piece = ir.VectorType(scalar, len(entries))
            values = [builder.load(x, typ=piece, align=buffer.dtype.itemsize) for x in addresses]
            while len(values) > len(entries):
                both = range(2 * values[0].type.count)
                values = [shuffle(builder, *pair, both) for pair in _pairs(values)]
            for _ in range(len(entries).bit_length() - 1):
                halves = (range(start, 2 * self.lanes, 2) for start in (0, 1))
                values = [shuffle(builder, *pair, x) for x in halves for pair in _pairs(values)]
        return [from_memory(builder, value, buffer.dtype) for value in values]

    def store(
        self, builder: ir.IRBuilder, buffer: Buffer, step: ir.Value | None, row: list[ir.Value]
    ) -> None:
        interleaved = np.arange(2 * self.lanes).reshape(2, -1).T.reshape(2, -1)
        for entries in chunks(len(row), self.lanes):
            values, count = (
                [to_memory(builder, row[i], buffer.dtype) for i in entries],
                len(entries),
            )
            for _ in range(count.bit_length() - 1):
                pairs = zip(values[: count // 2], values[count // 2 :], strict=True)
                values = [shuffle(builder, *pair, x) for pair in pairs for x in interleaved]
            if self.lanes > 1:
                pieces = np.arange(self.lanes).reshape(-1, count)
                values = [shuffle(builder, x, x, piece) for x in values for piece in pieces]
            for pair in zip(values, self._addresses(builder, buffer, step, entries), strict=True):
                builder.store(*pair, align=buffer.dtype.itemsize)

    def _addresses(
        self, builder: ir.IRBuilder, buffer: Buffer, step: ir.Value | None, entries: range
    ) -> list[ir.Value]:
        def distance(step: ir.Value) -> ir.Value:
            before = builder.mul(step, LONG(buffer.width * buffer.dtype.itemsize))
            return builder.add(before, LONG(entries.start * buffer.dtype.itemsize))

        starts = self.starts[buffer]
        if (pitch := self.pitches.get(buffer)) is not None:
            before = builder.mul(LONG(0) if step is None else step, LONG(buffer.width))
            row = builder.add(before, LONG(entries.start))
            return [offset(builder, starts[0], builder.mul(row, pitch))]
        if step is None or not isinstance(step.type, ir.VectorType):
            same = LONG(entries.start * buffer.dtype.itemsize) if step is None else distance(step)
            return [offset(builder, start, same) for start in starts]
        distances = [*map(distance, _each_lane(builder, step))]
        return [offset(builder, starts[i % len(starts)], x) for i, x in enumerate(distances)]

    def record(self, builder: ir.IRBuilder, slot: Slot, step: ir.Value, value: ir.Value) -> None:
        dtype, address = slot.value.dtype, self._on_tape(builder, slot, step)
        builder.store(to_memory(builder, value, dtype), address, self._alignment(dtype))

    def recall(self, builder: ir.IRBuilder, slot: Slot, step: ir.Value) -> ir.Value:
        dtype = slot.value.dtype

        def at(step: ir.Value) -> ir.Value:
            kind, address = (
                in_lanes(stored_type(dtype), self.lanes),
                self._on_tape(builder, slot, step),
            )
            return builder.load(address, typ=kind, align=self._alignment(dtype))

        value, *others = map(at, _each_lane(builder, step))
        for lane, other in enumerate(others, 1):
            places = [i + self.lanes * (i == lane) for i in range(self.lanes)]
            value = shuffle(builder, value, other, places)
        return from_memory(builder, value, dtype)

    def _alignment(self, dtype: np.dtype) -> int:
        """A slot starts at a multiple of the tape's width."""
        return math.gcd(dtype.itemsize, getattr(self.frame.tape_width, "constant", 8))

    def _on_tape(self, builder: ir.IRBuilder, slot: Slot, step: ir.Value) -> ir.Value:
        frame, (earlier, pitch, start) = self.frame, self.program.places[slot]
        if (key := (builder.block, id(step), earlier)) not in self.tape_rows:
            rows = builder.add(frame.steps, LONG(self.program.spare_steps))
            row = builder.add(builder.mul(rows, LONG(earlier)), builder.mul(step, LONG(pitch)))
            self.tape_rows[key] = (
                step,
                offset(builder, frame.tape, builder.mul(row, frame.tape_width)),
            )
        address, size = self.tape_rows[key][1], slot.value.dtype.itemsize
        if isinstance(frame.tape_width, ir.Constant):
            return offset(builder, address, LONG(frame.tape_width.constant * start))
        address = offset(builder, address, builder.mul(frame.tape_lane, LONG(size)))
        return offset(builder, address, builder.mul(frame.tape_width, LONG(start)))


def _each_lane(builder: ir.IRBuilder, value: ir.Value) -> list[ir.Value]:
    if not isinstance(value.type, ir.VectorType):
        return [value]
    return [builder.extract_element(value, INT(lane)) for lane in range(value.type.count)]


def _pairs(values: Sequence[ir.Value]) -> Iterator[tuple[ir.Value, ir.Value]]:
    return zip(values[::2], values[1::2], strict=True)


def offset(builder: ir.IRBuilder, pointer: ir.Value, distance: ir.Value) -> ir.Value:
    return builder.gep(pointer, [distance], source_etype=BYTE)


def stored_type(dtype: np.dtype) -> ir.Type:
    return BYTE if dtype.kind == "b" else scalar_type(dtype)


def _with_element(value: ir.Value, element: ir.Type) -> ir.Type:
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if is_vector else element


def to_memory(builder: ir.IRBuilder, value: ir.Value, dtype: np.dtype) -> ir.Value:
    return builder.zext(value, _with_element(value, BYTE)) if dtype.kind == "b" else value


def from_memory(builder: ir.IRBuilder, value: ir.Value, dtype: np.dtype) -> ir.Value:
    return builder.trunc(value, _with_element(value, ir.IntType(1))) if dtype.kind == "b" else value
