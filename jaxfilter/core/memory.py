"""Refuse a result that cannot fit in memory, before anything is compiled."""

import functools
import math
import os
from pathlib import Path

import jax


def check_fits(size: int, what: str, cheaper: str) -> None:
    """`size` is in bytes, on one device."""
    if size > (most := _capacity()):
        raise ValueError(
            f"{what} would take {size / 1e9:,.1f} GB, but the device has {most / 1e9:,.1f} GB. "
            f"{cheaper}"
        )


@functools.cache
def _capacity() -> float:
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    if not hasattr(os, "sysconf"):
        return math.inf
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    container = Path("/sys/fs/cgroup/memory.max")
    share = container.read_text().strip() if container.exists() else ""
    return min(machine, int(share)) if share.isdigit() else machine
