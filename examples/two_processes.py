"""Filter and fit a batch that is spread over two processes, which talk over loopback.

Run it with no arguments. On a cluster, start `work` once on each machine, with the address of
the first.
"""

import socket
import subprocess
import sys

import jax
import numpy as np

import jaxfilter as jf

PROCESSES, SERIES, STEPS = 2, 32, 100


def own_series(process: int) -> np.ndarray:
    walks, noise = np.random.default_rng(process).normal(size=(2, SERIES, STEPS, 1))
    return (0.5 * walks.cumsum(1) + noise).astype(np.float32)


def work(address: str, process: int) -> None:
    jax.distributed.initialize(address, PROCESSES, process, coordinator_bind_address=address)
    mesh = jax.sharding.Mesh(jax.devices(), ("series",))
    ys = jax.make_array_from_process_local_data(
        jax.NamedSharding(mesh, jax.P("series")), own_series(process)
    )

    wander, noise = jf.Linear(1, jf.Positive(1)), jf.Linear(1, jf.Positive(1))
    fit = jf.fit(jf.StateSpaceModel(jf.Diffuse(1), wander, noise), ys, progress=False)
    levels = jf.smooth(fit.model, ys).mean.addressable_data(0)  # this process's own
    variances = f"{fit.model.transition.cov:.4f} and {fit.model.observation.cov:.4f}"
    print(f"process {process}: variances {variances}, last level {levels[0, -1, 0]:.4f}")


def launch() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [
        subprocess.Popen([sys.executable, __file__, address, str(i)]) for i in range(PROCESSES)
    ]
    try:
        sys.exit(max(abs(worker.wait(timeout=600)) for worker in workers))
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2])) if len(sys.argv) > 1 else launch()
