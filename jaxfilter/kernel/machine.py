"""Turn a handler's text into machine code for this processor, and give it to XLA by name."""

import atexit
import ctypes
import functools
import hashlib
import itertools
import threading
from collections.abc import Callable
from typing import Any

import jax
import llvmlite.binding as llvm
from llvmlite import ir

from jaxfilter.kernel.handler import define_stand_in

_FUNCTION = ctypes.CFUNCTYPE(None)
_kept: dict[str, Any] = {}  # XLA cannot forget a handler, so its code has to stay
_lock = threading.RLock()


def register(text: str) -> str:
    """JAX's persistent cache knows a call by its name, so that follows from the code."""
    name = f"jaxfilter_{_digest(text)}"
    with _lock:
        if name not in _kept:
            _kept[name] = _published(name, _compiled(text))
    return name


def register_deferred(text: Callable[[], str], signature: str) -> str:
    """Likewise, but the text is asked for and compiled by the first call that runs."""
    pending = [text]

    @_FUNCTION
    def generate() -> None:
        with _lock:
            if pending:
                _kept[f"{name}_code"] = code = _compiled(pending[0]())
                target = ctypes.c_void_p.from_address(stand_in.get_global_value_address("target"))
                target.value = code.get_function_address("handler")
                pending.clear()

    define_stand_in(module := ir.Module(), ctypes.cast(generate, ctypes.c_void_p).value or 0)
    with _lock:
        names = (f"jaxfilter_{_digest(signature)}_{i}" for i in itertools.count())
        name = next(x for x in names if x not in _kept)
        stand_in = _published(name, _compiled(str(module)))
        _kept[name] = stand_in, generate
    _finish_before_exit()
    return name


@functools.cache
def host() -> tuple[str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@functools.cache
def _finish_before_exit() -> None:
    """A call that is still running may need Python."""
    atexit.register(lambda: jax.block_until_ready(jax.live_arrays("cpu")))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _compiled(text: str) -> Any:
    # The graph is already simplified, so LLVM's optimiser would only add time. At level 0, its
    # code generator aborts on some shuffles.
    chip = host()
    machine = llvm.Target.from_default_triple().create_target_machine(*chip, opt=1, jit=True)
    parsed = llvm.parse_assembly(text)
    parsed.verify()
    engine = llvm.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    engine.remove_module(parsed)  # only its machine code need stay
    return engine


def _published(name: str, engine: Any) -> Any:
    handler = _FUNCTION(engine.get_function_address("handler"))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return engine
