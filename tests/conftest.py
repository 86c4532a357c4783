import gc
import os
from pathlib import Path

import jax
import pytest

os.environ["MPLBACKEND"] = "agg"

# Each of these saves time in tracing or compiling, and changes no compiled code.
flags = "--xla_cpu_parallel_codegen_split_count=1"
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000)
if jax.__version_info__ < (0, 11):
    # This does change it, and halves the time. The test of two processes keeps the default.
    flags += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", flags)

# What passes in JAX's strictest modes passes in its default ones.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 2)  # for the tests of sharding


@pytest.fixture(autouse=True)
def float64_by_default():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["float64", "float32"])
def dtype(request, float64_by_default):
    """Run the test in each of JAX's two modes."""
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture
def default_promotions():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def float32(float64_by_default):
    """Run a costly test only in the harder mode."""
    with jax.enable_x64(False):
        yield


@pytest.fixture(autouse=True)
def release_compiled_code():
    """Each kernel takes memory mappings, of which a process may have 65,530 on Linux."""
    yield
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Compiling is most of the suite's time. Tests of rounding and memory keep the default."""
    quick = request.node.get_closest_marker("quick_compilation") is not None
    jax.config.update("jax_disable_most_optimizations", quick)
