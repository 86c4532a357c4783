"""A jaxpr as a graph that reads its arguments from memory, and writes its results there."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.interpreters import partial_eval

from jaxfilter.kernel import platforms
from jaxfilter.kernel.graph import INDEX, Graph, Loop, Node, Region, UnsupportedError, clip
from jaxfilter.kernel.jaxprs import checked
from jaxfilter.kernel.streams import STEPS, Stream, Value, boxed, evaluated, one_step, step_axis
from jaxfilter.kernel.tasks import Mask, Task
from jaxfilter.kernel.unroll import Slot, evaluate


class Buffer(NamedTuple):
    """An array of [*series, *shape], in which any steps come first.

    Attributes:
        mapped: For each level of `vmap`, whether the array has an axis for it.
    """

    number: int
    shape: tuple
    dtype: np.dtype
    mapped: tuple[bool, ...]

    @property
    def width(self) -> int:
        return math.prod(one_step(self.shape))


@dataclasses.dataclass
class Program:
    """Only what is `live` needs code.

    Attributes:
        live: Nodes, loops, slots, and each live variable as its loop and position.
        places: For each slot, the bytes per step of the earlier tapes, of its own, and before it.
        tape_bytes: For each step and series.
        spare_steps: By how many the longest tape exceeds the steps.
    """

    graph: Graph
    buffers: list[Buffer]
    live: set
    places: dict[Slot, tuple[int, int, int]] = dataclasses.field(default_factory=dict)
    tape_bytes: int = 0
    spare_steps: int = 0
    scratch_bytes: int = 0

    @property
    def operations(self) -> int:
        return sum(isinstance(x, Node) for x in self.live)


def traced(task: Task, mapped: Sequence[Mask], levels: int) -> tuple[ClosedJaxpr, list[Buffer]]:
    """The task's jaxpr, and the buffers of its arguments and then its results."""
    with platforms.in_a_kernel():
        closed = jax.make_jaxpr(task)(*(x.struct for x in task.inputs))
    jaxpr, _ = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(task.outputs), instantiate=True)
    types, patterns = task.inputs + task.outputs, [*mapped, *[(True,) * levels] * len(task.outputs)]
    buffers = [
        Buffer(number, checked(x).shape, x.dtype, pattern)
        for number, (x, pattern) in enumerate(zip(types, patterns, strict=True))
    ]
    if any(step_axis(buffer.shape) for buffer in buffers):
        raise UnsupportedError("a result has the steps on another axis than its first")
    return ClosedJaxpr(jaxpr, closed.consts), buffers


def build(jaxpr: ClosedJaxpr, buffers: list[Buffer], platform: str) -> Program:
    graph, inputs = Graph(platform), len(jaxpr.in_avals)
    results = evaluate(graph, jaxpr, [_loaded(graph, x) for x in buffers[:inputs]])
    for buffer, result in zip(buffers[inputs:], results, strict=True):
        _store(graph, buffer, result)
    program = Program(graph, buffers, needed(graph.root))
    _lay_out_tapes(program, graph.root)
    return program


def _loaded(graph: Graph, buffer: Buffer) -> Value:
    def row(*step: Node) -> np.ndarray:
        # Clamping every step is what keeps any index, however wrong, inside the buffer.
        step = tuple(clip(x, 0, evaluated(buffer.shape[0] - 1, graph.steps)) for x in step)
        loads = [
            graph.node("load", step, buffer.dtype, (buffer, entry), any(buffer.mapped))
            for entry in range(buffer.width)
        ]
        return boxed(loads, one_step(buffer.shape))

    return row() if step_axis(buffer.shape) is None else Stream(buffer.shape, row)


def _store(graph: Graph, buffer: Buffer, value: Value) -> None:
    def copy(step: Node, _: list) -> list:
        assert isinstance(value, Stream)
        graph.region.stores.append((buffer, step, [*value.at(step).flat]))
        return []

    if not isinstance(value, Stream):
        graph.root.stores.append((buffer, None, [*value.flat]))
    elif found := _source(graph, value):
        slot, row = found
        slot.loop.body.stores.append((buffer, slot.step, row))
    else:
        graph.repeat(evaluated(buffer.shape[0], graph.steps), copy, [])


def _source(graph: Graph, stream: Stream) -> tuple[Slot, list[Node]] | None:
    """A slot of the loop that gives each step of the stream, and the values there, if one does.

    That loop can then write the result as it goes, with no tape.
    """
    step = Node("variable", (), INDEX, None, graph.root, varies=False)
    row, place = [*stream.at(step).flat], clip(step, 0, evaluated(stream.shape[0] - 1, graph.steps))
    recalled = [x for x in row if x.op != "constant"]
    if not recalled or any(x.op != "recall" or x.args[0] is not place for x in recalled):
        return None
    slot = recalled[0].detail
    if slot.length != stream.shape[0] or any(x.detail.loop is not slot.loop for x in recalled):
        return None
    return slot, [x.detail.value if x.op == "recall" else x for x in row]


def _written(region: Region) -> Iterator:
    """What its stores read, and the loops that lead to any."""
    yield from (x for _, step, row in region.stores for x in (step, *row))
    for loop in region.loops:
        if inner := [*_written(loop.body)]:
            yield from (loop, *inner)


def needed(root: Region) -> set:
    waiting, live = [*_written(root)], {None}
    while waiting:
        if (item := waiting.pop()) in live:
            continue
        live.add(item)
        if isinstance(item, Node):
            waiting += (item.detail, *item.args) if item.op in ("variable", "recall") else item.args
        elif isinstance(item, Slot):
            waiting += item.loop, item.step, item.value
        elif isinstance(item, Loop):
            waiting.append((item, 0))
        else:
            loop, i = item
            waiting += loop, loop.initial[i], loop.following[i]
    return live


def _lay_out_tapes(program: Program, region: Region) -> None:
    for loop in region.loops:
        slots = [slot for slot in loop.slots.values() if slot in program.live]
        slots.sort(key=lambda slot: -slot.value.dtype.itemsize)
        *starts, size = np.cumsum([0, *(slot.value.dtype.itemsize for slot in slots)]).tolist()
        for slot, start in zip(slots, starts, strict=True):
            program.places[slot] = program.tape_bytes, size, start
            program.spare_steps = max(program.spare_steps, int(slot.length - STEPS))
        program.tape_bytes += size
        _lay_out_tapes(program, loop.body)
