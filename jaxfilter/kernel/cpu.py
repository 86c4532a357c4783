"""Run a program on the CPU: as a handler for XLA's foreign calls, on XLA's own threads."""

import dataclasses
import functools
import os
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from llvmlite import ir

from jaxfilter.kernel import machine, program
from jaxfilter.kernel.emit import emit
from jaxfilter.kernel.handler import VOID, define, define_handler, item
from jaxfilter.kernel.instructions import BYTE, INT, LONG, POINTER
from jaxfilter.kernel.jaxprs import count_operations, primitives_in
from jaxfilter.kernel.memory import Frame
from jaxfilter.kernel.program import Buffer, Program
from jaxfilter.kernel.rolled import interpreter
from jaxfilter.kernel.rolled.emit import emit_rolled, tape_rows
from jaxfilter.kernel.rolled.interpreter import RolledProgram
from jaxfilter.kernel.rolled.tables import ALIGNMENT

# Unrolled code takes time to compile in proportion to its operations. It gains most on a batch.
# These are the most operations, and the mean size up to which arrays are small.
_UNROLLED, _UNROLLED_IN_A_BATCH = (10_000, 24), (50_000, 30)
# Waking a thread takes about as long as this many operations.
_LEAST_WORK = 200_000


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    lanes: int
    operations: int
    tape_bytes: int
    spare_steps: int
    scratch_bytes: int

    def __call__(self, outputs: list, arrays: list, steps: int, sizes: tuple[int, ...]) -> list:
        groups = -(-int(np.prod(sizes)) // self.lanes)
        worth = groups * steps * self.operations // _LEAST_WORK
        workers = max(min(_count_cores(), groups, worth), 1)
        rows = steps + self.spare_steps
        shape = (
            workers,
            self.scratch_bytes + (rows + -rows % ALIGNMENT) * self.tape_bytes * self.lanes,
        )
        call = jax.ffi.ffi_call(self.name, [jax.ShapeDtypeStruct(shape, np.uint8), *outputs])
        return list(call(np.array([workers, groups, steps, *sizes], np.int32), *arrays)[1:])


def compile_kernel(
    jaxpr: ClosedJaxpr, buffers: list[Buffer], levels: int, is_rare: bool, unrolls: bool
) -> Kernel:
    widest = max((x.dtype.itemsize for x in buffers if x.dtype.kind == "f"), default=4)
    width, inputs = _vector_bytes() // widest, len(jaxpr.in_avals)
    built: Program | RolledProgram
    if not (unrolls and _repays_unrolling(jaxpr, is_batch=bool(levels))):
        built, lanes = interpreter.build(jaxpr, buffers, "cpu", width), 1
    else:
        built, lanes = program.build(jaxpr, buffers, "cpu"), width if levels else 1
    sizes = lanes, built.operations, built.tape_bytes, built.spare_steps, built.scratch_bytes

    def text() -> str:
        module = ir.Module()
        define_handler(_define_group(module, built, inputs, levels, lanes), inputs, len(buffers))
        return str(module)

    if is_rare:
        return Kernel(machine.register_deferred(text, repr((buffers, sizes))), *sizes)
    return Kernel(machine.register(text()), *sizes)


def _repays_unrolling(jaxpr: ClosedJaxpr, is_batch: bool) -> bool:
    operations = count_operations(jaxpr)
    most, small = _UNROLLED_IN_A_BATCH if is_batch else _UNROLLED
    # Many small arrays leave a rolled kernel little to fill its lanes with.
    are_small = operations <= small * len([*primitives_in(jaxpr)])
    return operations <= most * (1.6 if are_small else 1)


def _vector_bytes() -> int:
    features = machine.host()[1].split(",")
    return 64 if "+avx512f" in features else 32 if "+avx" in features else 16


def _count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _define_group(
    module: ir.Module, program: Program | RolledProgram, inputs: int, levels: int, lanes: int
) -> ir.Function:
    """Of the buffers, a group and a worker. The sizes precede the inputs, and the tape the rest."""
    builder = define(module, "group", VOID, POINTER, LONG, LONG)
    buffers, group, worker = builder.function.args
    numbers, *pointers = (
        item(builder, buffers, i, POINTER) for i in range(len(program.buffers) + 2)
    )
    steps, *sizes = (
        builder.zext(item(builder, numbers, 2 + i, INT), LONG) for i in range(1 + levels)
    )
    last = builder.sub(functools.reduce(builder.mul, sizes, LONG(1)), LONG(1))
    first = builder.mul(group, LONG(lanes))
    series = [builder.add(first, LONG(lane)) for lane in range(lanes)]
    # Spare lanes repeat the last series, and write the same results again.
    series = [builder.select(builder.icmp_signed("<", x, last), x, last) for x in series]
    own = builder.mul(tape_rows(builder, program, steps), LONG(program.tape_bytes * lanes))
    start = builder.mul(worker, builder.add(own, LONG(program.scratch_bytes)))
    tape = builder.gep(pointers.pop(inputs), [start], source_etype=BYTE)
    write: Any = emit if isinstance(program, Program) else emit_rolled
    write(builder, program, Frame(pointers, steps, sizes, series, tape, LONG(lanes), LONG(0)))
    builder.ret_void()
    return builder.function
