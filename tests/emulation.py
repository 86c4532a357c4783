"""Take a GPU's routes, and run its kernels on the CPU a thread at a time."""

import contextlib
import ctypes
import functools
import itertools

import jax
import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite import ir

from jaxfilter.inference import changes
from jaxfilter.kernel import gpu, machine, platforms, routes

_GUARD = 4096


def _for_the_host(module):
    """The same code, which reads the numbers of its block and thread from memory."""
    text = str(module).replace("ptx_kernel", "").replace(module.triple, llvm.get_default_triple())
    for name in "ctaid", "tid":
        text = text.replace(f"llvm.nvvm.read.ptx.sreg.{name}.x", f"read_{name}")
    return text


@functools.cache
def _loaded(text):
    registers = ir.Module()
    for name in "ctaid", "tid":
        (value := ir.GlobalVariable(registers, gpu.INT, name)).initializer = gpu.INT(0)
        read = ir.Function(registers, ir.FunctionType(gpu.INT, []), f"read_{name}")
        (builder := ir.IRBuilder(read.append_basic_block())).ret(builder.load(value))
    (whole := llvm.parse_assembly(text)).link_in(llvm.parse_assembly(str(registers)))
    return machine._compiled(str(whole))


def _launch(kernel, blocks, outputs, arrays):
    engine = _loaded(kernel.code)
    block, thread = (
        ctypes.c_int32.from_address(engine.get_global_value_address(x)) for x in ("ctaid", "tid")
    )

    def run(*arrays):
        sizes = [x.size * x.dtype.itemsize for x in outputs]
        # Memory starts as NaN, and what follows a buffer must stay so.
        memory = [np.full(size + _GUARD, 255, np.uint8) for size in sizes]
        buffers = [*map(np.ascontiguousarray, arrays), *memory]
        kind = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(buffers))
        function = kind(engine.get_function_address("kernel"))
        for block.value, thread.value in itertools.product(range(blocks), range(gpu.BLOCK)):
            function(*(x.ctypes.data for x in buffers))
        assert all((x[-_GUARD:] == 255).all() for x in memory)
        pairs = zip(memory, outputs, strict=True)
        return [x[:-_GUARD].view(np.uint8 if y.dtype.itemsize == 8 else y.dtype) for x, y in pairs]

    # A callback's thread does not know whether float64 is enabled, so those pass as bytes.
    def raw(x):
        return jax.lax.bitcast_convert_type(x, np.uint8) if x.dtype.itemsize == 8 else x

    flat = [
        jax.ShapeDtypeStruct((x.size * 8,), np.uint8)
        if x.dtype.itemsize == 8
        else jax.ShapeDtypeStruct((x.size,), x.dtype)
        for x in outputs
    ]
    found = jax.pure_callback(run, flat, *map(raw, arrays))
    return [
        jax.lax.bitcast_convert_type(x.reshape(*y.shape, 8), y.dtype)
        if y.dtype.itemsize == 8
        else x.reshape(y.shape)
        for x, y in zip(found, outputs, strict=True)
    ]


@contextlib.contextmanager
def emulated_gpu():
    def for_a_gpu(task, mapped, levels, _):
        return routes._compiled(task, mapped, levels, "cuda")

    with pytest.MonkeyPatch.context() as patch, jax.default_device(jax.devices("cpu")[0]):
        patch.setattr(gpu, "assembly", _for_the_host)
        patch.setattr(gpu.Kernel, "launch", _launch)
        patch.setattr(routes, "_for_platform", for_a_gpu)
        patch.setattr(routes, "_compiled_in", functools.cache(routes._compiled_in.__wrapped__))
        patch.setattr(platforms, "lowering", lambda _: platforms.assuming(cpu=False))
        patch.setattr(changes, "by_platform", lambda choose, run: run(choose()))
        with platforms.assuming(cpu=False):
            yield
