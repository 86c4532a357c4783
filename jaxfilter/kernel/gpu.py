"""Run a program on an NVIDIA GPU, in one launch with a thread for each series."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.extend.mlir import ir as mlir
from llvmlite import ir

from jaxfilter.kernel.emit import emit
from jaxfilter.kernel.instructions import INT, LONG, POINTER, declare
from jaxfilter.kernel.memory import Frame
from jaxfilter.kernel.program import Buffer, Program, build

# One warp, so that a batch of a few thousand series reaches every multiprocessor.
BLOCK = 32
# The driver translates code for this chip to any later one.
_TRIPLE, _CHIP = "nvptx64-nvidia-cuda", "sm_70"


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Its arrays have the series last, so that neighbouring threads read neighbouring memory."""

    code: str
    levels: tuple[int, ...]
    tape_bytes: int
    spare_steps: int

    def __call__(self, outputs: list, arrays: list, steps: int, sizes: tuple[int, ...]) -> list:
        blocks, levels = -(-math.prod(sizes) // BLOCK), len(sizes)
        # No buffer may be empty, or it would have no address.
        tape = (
            (steps + self.spare_steps, self.tape_bytes, blocks * BLOCK) if self.tape_bytes else (1,)
        )
        types = [jax.ShapeDtypeStruct((*x.shape[levels:], *sizes), x.dtype) for x in outputs]
        numbers = np.array([blocks * BLOCK, steps, *sizes], np.int32)
        _, *results = self.launch(
            blocks,
            [jax.ShapeDtypeStruct(tape, np.uint8), *types],
            [numbers, *map(_rotated, arrays, self.levels)],
        )
        return [_rotated(x, -levels) for x in results]

    def launch(self, blocks: int, outputs: list, arrays: list) -> list:
        text = {"name": "kernel", "kernel_type": "ptx", "kernel_data": self.code}
        numbers = {"grid_x": blocks, "block_x": BLOCK, "shared_mem_bytes": 0}
        numbers |= dict.fromkeys(["grid_y", "grid_z", "block_y", "block_z"], 1)
        with mlir.Context():
            integer = functools.partial(mlir.IntegerAttr.get, mlir.IntegerType.get_signless(32))
            settings = {name: mlir.StringAttr.get(x) for name, x in text.items()}
            config = str(mlir.DictAttr.get(settings | {k: integer(x) for k, x in numbers.items()}))
        call = jax.ffi.ffi_call(
            "__gpu$xla.gpu.ptx", outputs, custom_call_api_version=2, legacy_backend_config=config
        )
        return list(call(*arrays))


def _rotated(array: jax.Array, count: int) -> jax.Array:
    """With so many of its first axes at the end."""
    return jnp.transpose(array, np.roll(range(array.ndim), -count).tolist())


def compile_kernel(jaxpr: ClosedJaxpr, buffers: list[Buffer], levels: int) -> Kernel:
    program, inputs = build(jaxpr, buffers, "cuda"), len(jaxpr.in_avals)
    code, own_levels = assembly(_module(program, inputs, levels)), [sum(x.mapped) for x in buffers]
    return Kernel(code, tuple(own_levels[:inputs]), program.tape_bytes, program.spare_steps)


def _module(program: Program, inputs: int, levels: int) -> ir.Module:
    """The sizes precede the inputs, and the tape the results."""
    module = ir.Module()
    module.triple = _TRIPLE
    function = declare(module, "kernel", ir.VoidType(), *[POINTER] * (len(program.buffers) + 2))
    function.calling_convention = "ptx_kernel"
    builder, (numbers, *pointers) = ir.IRBuilder(function.append_basic_block()), function.args

    def number(index: int) -> ir.Value:
        address = builder.gep(numbers, [LONG(index)], source_etype=INT)
        return builder.zext(builder.load(address, typ=INT), LONG)

    def register(name: str) -> ir.Value:
        read = declare(module, f"llvm.nvvm.read.ptx.sreg.{name}.x", INT)
        return builder.zext(builder.call(read, []), LONG)

    threads, steps, *sizes = map(number, range(2 + levels))
    series = builder.add(builder.mul(register("ctaid"), LONG(BLOCK)), register("tid"))
    with builder.if_then(
        builder.icmp_signed(">=", series, functools.reduce(builder.mul, sizes, LONG(1)))
    ):
        builder.ret_void()
    for pointer in function.args:
        pointer.add_attribute("noalias")
    tape = pointers.pop(inputs)
    emit(builder, program, Frame(pointers, steps, sizes, [series], tape, threads, series, True))
    builder.ret_void()
    return module


def assembly(module: ir.Module) -> str:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    return (
        llvm.Target.from_triple(_TRIPLE).create_target_machine(_CHIP, opt=2).emit_assembly(parsed)
    )
