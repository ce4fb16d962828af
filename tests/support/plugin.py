"""Prepares the process before any conftest imports JAX or jaxmind. pyproject.toml loads it."""

import gc
import os
from importlib import metadata

import pytest

from tests.support import shapes

# Most test programs take far longer to optimise than to run. Each of XLA's options has the value
# that compiles soonest, and then the value that users get.
_COMPILER_OPTIONS = {
    "xla_backend_optimization_level": (0, 3),
    "xla_llvm_disable_expensive_passes": (True, False),
}
if metadata.version("jax").startswith("0.10."):
    _COMPILER_OPTIONS["xla_cpu_use_fusion_emitters"] = False, True

OPTIMISED = {name: usual for name, (_, usual) in _COMPILER_OPTIONS.items()}
# The fusions and buffers that users get. The other options only tune the code of each kernel.
FUSED = {name: usual for name, usual in OPTIMISED.items() if "fusion" in name}
ONE_THREAD = "--xla_cpu_parallel_codegen_split_count=1"  # The other cores have tests to run.


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config):
    os.environ.setdefault("TQDM_DISABLE", "1")
    for library in ("OMP", "OPENBLAS"):  # Their idle threads spin, and starve XLA's.
        os.environ.setdefault(f"{library}_NUM_THREADS", "1")
    # Ray reads this once, and any test of the stage imports it. With it off, Ray keeps to loopback.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    # Tracing allocates fast, and each full collection walks all of JAX, PyTorch and transformers.
    gc.set_threshold(100_000, 10, 100)
    if early_config.known_args_namespace.markexpr != "gpu":
        _compile_quickly()
    shapes.check_on_import()


def _compile_quickly():
    """Through the environment, so that the processes that tests start do so too."""
    flags = [f"--{name}={str(quick).lower()}" for name, (quick, _) in _COMPILER_OPTIONS.items()]
    flags.append(ONE_THREAD)
    os.environ["XLA_FLAGS"] = " ".join(dict.fromkeys(flags + os.getenv("XLA_FLAGS", "").split()))
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
