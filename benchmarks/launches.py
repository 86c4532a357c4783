"""Compile for an H100 that need not be there: `python -m benchmarks.launches`.

It counts the kernels that a call launches, and has ptxas report their registers and spills. It
needs `pip install --no-deps jax-cuda12-plugin jax-cuda12-pjrt nvidia-cuda-nvcc-cu12`.
"""

import argparse
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache, partial
from importlib import resources
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"  # which would need the chip

import jax
from jax.experimental import topologies

from benchmarks import contenders, radar, training
from benchmarks.radar import RadarWorkload
from benchmarks.workloads import Workload
from jaxfilter.core import xla
from jaxfilter.kernel import gpu, graph, routes

SIZES = {"steps": 150, "series": 600}
NO_LAUNCH = (
    "parameter|constant|tuple|get-tuple-element|bitcast|after-all|add-dependency|opt-barrier"
)


@cache
def h100() -> Any:
    """XLA's plugin holds a description of each chip, as text."""
    (library,) = Path(str(resources.files("jax_plugins.xla_cuda12"))).glob("*.so")
    before, name, after = library.read_bytes().partition(
        b'device_description_str: "NVIDIA H100 80GB HBM3"'
    )
    text = before[before.rindex(b"gpu_device_info {") :] + name + after[: after.index(0)]
    chip = topologies.get_topology_desc("", "cuda", target_config=text.decode(), topology="1x1x1")
    return jax.sharding.make_single_device_sharding(chip.devices[0])


def lowered(function: Callable, arguments: tuple) -> Any:
    types = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=h100()), arguments
    )
    return jax.jit(function).lower(*types)


def count_launches(text: str) -> int:
    """A loop of unknown length counts once, and a conditional as its cheapest branch."""
    parts = re.split(r"^(ENTRY )?(%\S+) .*\{$", text, flags=re.MULTILINE)
    bodies = dict(zip(parts[2::3], parts[3::3], strict=True))

    def in_line(line: str) -> int:
        found = re.search(r" = .*?[\]})] ([a-z-]+)\(", line)
        if not found or re.fullmatch(NO_LAUNCH, found[1]):
            return 0
        callees = [
            x for x in re.findall(r"%[\w.-]+", re.sub(r"condition=\S+", "", line)) if x in bodies
        ]
        if found[1] not in ("while", "conditional", "call"):
            return 1
        turns = re.search(r'"known_trip_count":\{"n":"(\d+)', line)
        return min(map(in_body, callees)) * (int(turns[1]) if turns else 1)

    @cache
    def in_body(name: str) -> int:
        return sum(map(in_line, bodies[name].splitlines()))

    return in_body(parts[parts.index("ENTRY ") + 1])


def linear(job: Any, dtype: str, **sizes: Any) -> tuple:
    work = Workload("", job, **({"own_models": True} | SIZES | sizes))
    return {name: make(work) for name, make in contenders.JAX_CONTENDERS.items()}, work.generate(
        dtype
    )


def tracking(unscented: bool, dtype: str) -> tuple:
    work = RadarWorkload("", "means", unscented=unscented, **SIZES)
    return {name: make(work) for name, make in radar.CONTENDERS.items()}, work.generate(dtype)


ROWS = {
    "filter": partial(linear, "filter"),
    "smoother": partial(linear, "smooth"),
    "likelihood gradient": partial(linear, "gradient"),
    "loss on means": training.linear(**SIZES),
    "loss on means, one model": training.linear(**SIZES, own_models=False),
    "EKF": partial(tracking, False),
    "UKF": partial(tracking, True),
    "network-12 gradient": partial(training.with_a_network, 12, **SIZES),
    "network-64 gradient": partial(training.with_a_network, 64, **SIZES),
    "filter, 32 states": partial(linear, "filter", states=32, sensors=8),
}


def launches(names: list[str], dtype: str) -> None:
    print("| launches | jaxfilter | dynamax |\n|---|--:|--:|")
    for name in names:
        functions, arguments = ROWS[name](dtype)
        texts = (
            lowered(functions[x], arguments).compile().as_text() for x in ("jaxfilter", "dynamax")
        )
        print(f"| {name} |", *(f"{count_launches(text):,} |" for text in texts), flush=True)


def assembled(ptx: str, chip: str) -> str:
    """The registers and the spilled bytes of a thread."""
    ptxas = str(resources.files("nvidia.cuda_nvcc") / "bin/ptxas")
    with tempfile.TemporaryDirectory() as folder:
        command = [ptxas, "-v", f"-arch={chip}", "-o", f"{folder}/kernel.cubin", "-"]
        report = subprocess.run(
            command, input=ptx, text=True, capture_output=True, check=True
        ).stderr
    spilled, used = re.findall(r"(\d+) (?:bytes stack frame|registers)", report)
    return f"{used} / {int(spilled):,}"


def registers(sizes: list[int], dtype: str) -> None:
    print("| registers / spilled bytes | sm_80 | sm_90 |\n|---|--:|--:|")
    compile_kernel, kernels = gpu.compile_kernel, []
    gpu.compile_kernel = lambda *x: kernels.append(compile_kernel(*x)) or kernels[-1]
    xla._LARGEST_IN_A_THREAD, graph.MOST_NODES = max(sizes), 10**6  # to look past the limits
    for states in sizes:
        for job in "filter", "gradient":
            functions, arguments = linear(job, dtype, states=states, sensors=max(2, states // 3))
            kernels.clear(), routes._compiled_in.cache_clear(), jax.clear_caches()
            lowered(functions["jaxfilter"], arguments)
            ptx = max((kernel.code for kernel in kernels), key=len)
            reports = (f"{assembled(ptx, chip)} |" for chip in ("sm_80", "sm_90"))
            print(f"| {job}, {states} states |", *reports, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=ROWS, default=[*ROWS])
    parser.add_argument("--states", nargs="+", type=int, default=[4, 8])
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", options.dtype == "float64")
    print(f"jax {jax.__version__}, {options.dtype}, on {jax.devices()[0]}\n")
    launches(options.only, options.dtype)
    print()
    registers(options.states, options.dtype)


if __name__ == "__main__":
    main()
