"""Time whole fits from several libraries, and print the likelihood that each reaches."""

import argparse
import warnings
from collections.abc import Callable
from importlib.metadata import version
from typing import NamedTuple

import jax

from benchmarks.timing import time_once, time_warm

# A contender runs a fit and returns its log-likelihood, summed over the series.
Contenders = dict[str, Callable[[], float]]


class Race(NamedTuple):
    contenders: Callable[[str], Contenders]
    targets: dict[str, float]


def report(name: str, race: Race, dtype: str) -> None:
    ours = None
    for library, run in race.contenders(dtype).items():
        jax.clear_caches()
        first, likelihood = time_once(run)
        # These two compile nothing, and take seconds.
        warm = first if library in ("pykalman", "statsmodels") else time_warm(run)
        ours = ours or warm
        target, speed_up = race.targets.get(library), warm / ours
        cells = [name, library, f"{likelihood:,.2f}", f"{first:.2f}", f"{warm * 1e3:,.1f}"]
        cells.append("" if library == "jaxfilter" else f"{speed_up:,.1f}×")
        cells.append("" if target is None else f"{target}×{' missed' * (speed_up < target)}")
        print(f"| {' | '.join(cells)} |", flush=True)


def run_races(races: dict[str, Race], peers: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=races, default=list(races))
    parser.add_argument("--dtype", choices=["float64", "float32"], default="float64")
    options = parser.parse_args()
    versions = ", ".join(f"{name} {version(name)}" for name in ["jax", *peers])
    print(f"{versions}, on {jax.devices()[0].device_kind}\n")
    print("| fit | library | log-likelihood | first call, s | warm, ms | speed-up | target |")
    print(f"|---|---|{'--:|' * 5}")
    warnings.filterwarnings("ignore", module="statsmodels")
    warnings.filterwarnings("ignore", "near-cancellation")
    with jax.enable_x64(options.dtype == "float64"), jax.default_matmul_precision("highest"):
        for name in options.only:
            report(name, races[name], options.dtype)
