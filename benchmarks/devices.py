"""Time a device beside its peers, in parallel in time, and beside the CPU and its cores.

JAX's first device is the one that is timed, so on a machine with no GPU that is the CPU.
"""

import argparse
import dataclasses
import os
import subprocess
import sys

import jax

import jaxfilter as jf
from benchmarks.contenders import with_jaxfilter
from benchmarks.filters import COLUMNS, TOLERANCES, disagreement, measure
from benchmarks.radar import RadarWorkload
from benchmarks.timing import time_warm
from benchmarks.workloads import Workload

BATCH = Workload("", "gradient", 200, series=1000, own_models=True)
SMALL = {"steps": 150, "series": 600, "target": 20}
WORKLOADS = [
    *(Workload(job, job, own_models=True, **SMALL) for job in ("filter", "smooth", "gradient")),
    Workload("gradient, 10,000 models", "gradient", 150, series=10_000, own_models=True, target=20),
    RadarWorkload("EKF", "means", **SMALL),
    RadarWorkload("UKF", "means", unscented=True, **SMALL),
    Workload(
        "filter, 32 states",
        "filter",
        150,
        series=64,
        own_models=True,
        states=32,
        sensors=8,
        target=2,
    ),
]
BATCH_SIZES = 1, 4, 16, 64, 256, 1024, 4096, 16_384


def verdict(speed_up: float, target: float) -> str:
    aim = f" (target on an H100: {target}×)" if jax.default_backend() != "cpu" else ""
    return f"{speed_up:.2f}×{aim}"


def beside_peers(dtype: str) -> None:
    """Each answer is first checked against NumPy's in float64."""
    print(f"| ns per series and step | {' | '.join(COLUMNS)} | over dynamax |")
    print(f"|---|{'--:|' * (len(COLUMNS) + 1)}")
    for work in WORKLOADS:
        times, _, wrong = measure(work, dtype)
        cells = (
            f"{times[x]:,.1f}{' (wrong)' * (x in wrong)}" if x in times else "–" for x in COLUMNS
        )
        speed_up = verdict(times["dynamax"] / times["jaxfilter"], work.target)
        print(f"| {work.name} | {' | '.join(cells)} | {speed_up} |", flush=True)


def in_parallel(dtype: str) -> None:
    for missing in 0, 0.1:
        p, ys = jax.device_put(Workload("", "filter", 10**6, missing=missing).generate(dtype))
        model = jf.StateSpaceModel(
            jf.Gaussian(p.mean, p.cov), jf.Linear(p.F, p.Q), jf.Linear(p.H, p.R)
        )
        runs = [
            jax.jit(lambda *a, p=parallel: jf.filter(*a, parallel=p).mean)
            for parallel in (True, False)
        ]
        error = disagreement(*(run(model, ys) for run in runs))
        parallel, sequential = (time_warm(run, model, ys) for run in runs)
        print(f"1e6 steps, {missing:.0%} missing: {parallel:.3f} s, or {sequential:.3f} s in turn")
        print(f"  speed-up {verdict(sequential / parallel, 20)}, difference {error:.0e}")


def batch_seconds(dtype: str, series: int, placement: object = None) -> float:
    work = dataclasses.replace(BATCH, series=series)
    run, arguments = with_jaxfilter(work), jax.device_put(work.generate(dtype), placement)
    jax.block_until_ready(run(*arguments))
    return time_warm(run, *arguments)


def on_the_cpu(dtype: str, job: str, devices: int | None = 1) -> str:
    """In a process that has no GPU, so that it takes the route that is tuned for the CPU."""
    command = [sys.executable, "-m", "benchmarks.devices", "--dtype", dtype, "--only", job]
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    return subprocess.check_output(command, env=os.environ | settings, text=True)


def batches(dtype: str) -> None:
    print(*(batch_seconds(dtype, series) for series in BATCH_SIZES))


def crossover(dtype: str) -> None:
    printed = on_the_cpu(dtype, "batches")
    wins = []
    for series, cpu in zip(BATCH_SIZES, map(float, printed.split()), strict=True):
        gpu = batch_seconds(dtype, series)
        print(f"{series:6,} models: CPU {cpu * 1e3:9.2f} ms, GPU {gpu * 1e3:9.2f} ms")
        wins = [*wins, series] if gpu < cpu else []
    print(f"The GPU is faster from {wins[0]:,} models on." if wins else "The CPU is faster.")


def all_cores(dtype: str) -> None:
    devices = jax.devices("cpu")
    cores = jax.NamedSharding(jax.sharding.Mesh(devices, ("series",)), jax.P("series"))
    one, all = (batch_seconds(dtype, 2000 * len(devices), x) for x in (devices[0], cores))
    print(f"The same gradient, sharded over {len(devices)} cores: {one / all:.2f}× one device")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", nargs="+", choices=TOLERANCES, default=sorted(TOLERANCES))
    jobs = {"peers": beside_peers, "batches": batches, "cores": all_cores, "crossover": crossover}
    parser.add_argument("--only", choices=jobs)
    options = parser.parse_args()
    jax.config.update("jax_default_matmul_precision", "highest")
    for dtype in options.dtype:
        jax.config.update("jax_enable_x64", dtype == "float64")
        if options.only:
            jobs[options.only](dtype)
            continue
        print(f"jax {jax.__version__}, {dtype}, on {jax.devices()[0].device_kind}\n")
        beside_peers(dtype)
        in_parallel(dtype)
        print(on_the_cpu(dtype, "cores", os.cpu_count()), end="")
        if jax.default_backend() != "cpu":
            crossover(dtype)


if __name__ == "__main__":
    main()
