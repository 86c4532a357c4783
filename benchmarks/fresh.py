"""Time one SARIMAX fit and its forecast in a new process, with that process's peak memory."""

import resource
import subprocess
import sys
import time

import numpy as np
from scipy.signal import lfilter

# The orders, the steps, and whether statsmodels can finish within minutes.
CASES = {
    "airline": ((0, 1, 1), (0, 1, 1, 12), 144, True),
    "weekly": ((1, 0, 1), (0, 1, 1, 52), 520, True),
    "daily": ((1, 0, 1), (0, 1, 0, 365), 1000, False),
    "daily-long": ((1, 0, 1), (1, 1, 1, 365), 3650, False),
}


def simulate(order: tuple, seasonal: tuple, series: int, steps: int) -> np.ndarray:
    ys = np.random.default_rng(0).normal(size=(series, 2 * steps))
    for (p, d, q), lag in (order, 1), (seasonal[:3], seasonal[3]):
        for root in [0.6, -0.3][:p] + [1] * d:
            ys = lfilter([1], np.r_[1, np.zeros(lag - 1), -root], ys)
        for _ in range(q):
            ys = lfilter(np.r_[1, np.zeros(lag - 1), -0.5 if d else 0.4], [1], ys)
    return ys[:, steps:].copy()


def measure(name: str, library: str) -> None:
    order, seasonal, steps, _ = CASES[name]
    (y,) = simulate(order, seasonal, 1, steps)
    if library == "jaxfilter":
        from jaxfilter import SARIMAX

        start = time.perf_counter()
        fit = SARIMAX(order, seasonal).fit(y, progress=False)
    else:
        from statsmodels.tsa.statespace.sarimax import SARIMAX

        start = time.perf_counter()
        fit = SARIMAX(y, None, order, seasonal).fit(disp=False)
    middle = time.perf_counter()
    fit.forecast(seasonal[3])
    times = f"{middle - start:.2f} | {time.perf_counter() - middle:.2f}"
    # Kilobytes, but on macOS bytes.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (
        20 if sys.platform == "darwin" else 10
    )
    print(f"| {order}{seasonal} | {steps:,} | {library} | {times} | {peak:,} |", flush=True)


def main() -> None:
    print("| orders | steps | library | fit, s | forecast of a season, s | MB |")
    print("|---|--:|---|--:|--:|--:|", flush=True)
    for name, (*_, with_peer) in CASES.items():
        for library in ["jaxfilter"] + ["statsmodels"] * with_peer:
            subprocess.run([sys.executable, "-m", "benchmarks.fresh", name, library], check=True)


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
