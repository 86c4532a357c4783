"""Time the filtered means as each size grows in turn, with and without gaps, and draw that."""

import argparse
import dataclasses
from pathlib import Path

import jax
from matplotlib.figure import Figure

from benchmarks.contenders import with_dynamax, with_jaxfilter, with_statsmodels
from benchmarks.timing import time_once, time_warm
from benchmarks.workloads import Workload

SWEEPS = {
    "states": [
        Workload("", "means", 1000 if n < 100 else 200, states=n, sensors=max(n // 4, 1))
        for n in (1, 4, 8, 16, 17, 32, 64, 256)
    ],
    "sensors": [
        Workload("", "means", 1000 if m < 200 else 100, sensors=m, diagonal=True)
        for m in (1, 4, 16, 17, 100, 1000)
    ],
    "steps": [Workload("", "means", 10**power) for power in range(1, 7)],
    "series": [Workload("", "means", 100, series=10**power) for power in range(6)],
}
LIBRARIES = {"jaxfilter": with_jaxfilter, "dynamax": with_dynamax, "statsmodels": with_statsmodels}
MOST_LOOPED_SERIES = 100


def measure(work: Workload) -> tuple[dict[str, float], float]:
    """Nanoseconds per series and step, and jaxfilter's working memory in megabytes."""
    (p, ys), times = work.generate("float64"), {}
    for name, make in LIBRARIES.items():
        if (run := make(work)) is None:
            continue
        if name == "statsmodels":
            arguments = p, ys[:MOST_LOOPED_SERIES] if work.series else ys
        else:
            arguments = jax.device_put((p, ys))
            run = run.lower(*arguments).compile()
        if name == "jaxfilter":
            memory = run.memory_analysis().temp_size_in_bytes / 1e6
        first = time_once(run, *arguments)[0]
        seconds = first if first > 1 else time_warm(run, *arguments, budget=0.2)
        times[name] = seconds * 1e9 / arguments[1][..., 0].size
    jax.clear_caches()
    return times, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SWEEPS, default=list(SWEEPS))
    parser.add_argument("--plot", type=Path, default=Path("sweep.png"))
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    figure = Figure(figsize=(8, 6), layout="constrained")
    print(f"| size | gaps | {' | '.join(LIBRARIES)} | speed-up | our MB |\n|---|---|{'--:|' * 5}")
    for size, axes in zip(options.only, figure.subplots(2, 2).flat, strict=False):
        for missing, line in (0, ".-"), (0.1, ".:"):
            curves: dict[str, list] = {}
            for work in SWEEPS[size]:
                times, memory = measure(dataclasses.replace(work, missing=missing))
                for name, time in times.items():
                    curves.setdefault(name, []).append((getattr(work, size), time))
                ours, *peers = times.values()
                cells = [f"{times[x]:,.0f}" if x in times else "–" for x in LIBRARIES]
                cells += [f"{min(peers) / ours:.1f}×", f"{memory:.1f}"]
                print(
                    f"| {getattr(work, size):,} {size} | {missing:.0%} | {' | '.join(cells)} |",
                    flush=True,
                )
            for name, points in curves.items():
                colour, label = (
                    f"C{[*LIBRARIES].index(name)}",
                    name + ", 10% missing" * bool(missing),
                )
                axes.loglog(*zip(*points, strict=True), line, color=colour, label=label)
        axes.set(xlabel=size, ylabel="ns per series and step")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    figure.savefig(options.plot, dpi=120)


if __name__ == "__main__":
    main()
