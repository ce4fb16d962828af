"""Starts JAX's backend, and chooses the devices, the dtype and the kernels."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.xla_bridge import backends_are_initialized  # Has no public twin.
from jax.sharding import Mesh

from jaxmind.config import EngineConfig
from jaxmind.layers.sharding import TP, Placement
from pallas_kernels.paged_attention import Backend, hopper_obstacle

logger = logging.getLogger(__name__)

_FRACTION_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
# The CUDA context, compiled kernels and graphs live outside JAX's allocator.
MAX_FRACTION = 0.95
_started_with: float | None = None


def start_backend(memory_fraction: float) -> None:
    """JAX fixes its share of each GPU when it starts. Unless the user has chosen one, use ours."""
    global _started_with
    if backends_are_initialized() or any(name in os.environ for name in _FRACTION_VARIABLES):
        return
    _started_with = min(memory_fraction, MAX_FRACTION)
    os.environ[_FRACTION_VARIABLES[0]] = str(_started_with)
    try:
        jax.devices()
    finally:
        del os.environ[_FRACTION_VARIABLES[0]]


def allocator_fraction() -> float:
    """The share of each GPU's memory that JAX may allocate."""
    chosen = [os.environ[name] for name in _FRACTION_VARIABLES if name in os.environ]
    return _started_with or float(chosen[0] if chosen else 0.75)


def choose_placement(
    config: EngineConfig, hf_config: Mapping[str, Any], head_dim: int
) -> Placement:
    start_backend(config.gpu_memory_utilization)
    devices, tp = jax.local_devices(), config.tensor_parallel_size
    if tp > len(devices):
        raise ValueError(
            f"tensor_parallel_size={tp} needs {tp} devices, and JAX sees {len(devices)} "
            f"({devices[0].device_kind}): lower it"
        )
    dtype = choose_dtype(config.dtype, hf_config, devices[0])
    backend = _choose_backend(config.kernel_backend, devices[0], dtype, head_dim)
    return Placement(Mesh(np.array(devices[:tp]), (TP,)), dtype, backend)


@contextmanager
def own_jax_settings(on: Placement) -> Iterator[None]:
    """Our callers use JAX too. Their mesh and type rules must not reach into our programs."""
    with (
        jax.set_mesh(on.mesh),
        jax.enable_x64(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def choose_dtype(asked: str, hf_config: Mapping[str, Any], device: jax.Device) -> jnp.dtype:
    if asked != "auto":
        return jnp.dtype(asked)
    if device.platform == "cpu":
        return jnp.dtype("float32")
    stored = hf_config.get("dtype") or hf_config.get("torch_dtype")
    return jnp.dtype("float16" if stored == "float16" else "bfloat16")


def _choose_backend(asked: str, device: jax.Device, dtype: jnp.dtype, head_dim: int) -> Backend:
    obstacle = hopper_obstacle(device, dtype, head_dim)
    if asked == "hopper" and obstacle:
        raise ValueError(f"kernel_backend='hopper' cannot run: {obstacle}; use 'auto' or 'xla'")
    backend: Backend = "xla" if asked == "xla" or obstacle else "hopper"
    if asked == "auto" and obstacle and device.platform != "cpu":
        logger.warning("Using the slow xla kernel backend in place of hopper: %s", obstacle)
    else:
        logger.info("Using the %s kernel backend, in %s, on %s", backend, dtype, device.device_kind)
    return backend
