"""Refuse a result that cannot fit in memory, before anything is compiled."""

import functools
import math
import os
from pathlib import Path

import jax

_ALWAYS_FITS = 1 << 20


def check_fits(size: int, what: str, cheaper: str) -> None:
    """`size` is in bytes, on one device."""
    # Asking the device starts JAX's back end, after which its settings cannot be changed.
    if size > _ALWAYS_FITS and size > (most := capacity()):
        raise ValueError(
            f"{what} would take {size / 1e9:,.1f} GB, but the device has {most / 1e9:,.1f} GB. "
            f"{cheaper}"
        )


def check_room(name: str, count: int, numbers: int = 1) -> None:
    """For `count` of something, each of which takes so many floating-point numbers."""
    check_fits(count * numbers * float_size(), f"{name}={count:,}", "Ask for fewer.")


def float_size() -> int:
    return jax.dtypes.canonicalize_dtype(float).itemsize


@functools.cache
def capacity() -> float:
    """Of the first device, in bytes."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    if not hasattr(os, "sysconf"):
        return math.inf
    import resource  # Windows lacks it, as it does sysconf

    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if (process := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        machine = min(machine, process)
    container = Path("/sys/fs/cgroup/memory.max")
    share = container.read_text().strip() if container.exists() else ""
    return min(machine, int(share)) if share.isdigit() else machine
