"""Starts JAX's backend, and chooses the devices, the dtype and the kernels."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxmind.config import EngineConfig
from jaxmind.layers.sharding import TP, Placement, automatic, automatic_mesh, put
from jaxmind.models.families import overflows_float16
from jaxmind.models.spec import ModelSpec
from jaxmind.runtime.forks import refuse_forked_jax
from jaxmind.runtime.jax_internals import backends_are_initialized
from jaxmind.validation import brief, check_int
from pallas_kernels.backends import Backend, obstacle

logger = logging.getLogger(__name__)

_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_TENSOR_AXES = ("tp", "tensor", "model")
# The CUDA context, compiled kernels and graphs live outside JAX's allocator.
MAX_FRACTION = 0.95
_started_with: float | None = None


def start_backend(memory_fraction: float, *, preallocate: bool = True) -> None:
    """JAX fixes its share of each GPU when it starts. Unless the user has chosen one, use ours."""
    global _started_with
    refuse_forked_jax()
    if backends_are_initialized():
        return
    ours = {}
    if _chosen_fraction() is None:
        _started_with = min(memory_fraction, MAX_FRACTION)
        ours[_FRACTION_VARIABLES[0]] = str(_started_with)
        if not preallocate and _PREALLOCATE not in os.environ:
            ours[_PREALLOCATE] = "false"
    os.environ.update(ours)
    try:
        jax.devices()
    except (RuntimeError, AssertionError) as error:  # It asserts if a plugin is missing.
        cause = str(error).partition("\n")[0]
        remedy = "check JAX_PLATFORMS, or install jaxmind[cuda13]"
        detail = f" ({cause})" if cause else ""
        raise ValueError(f"JAX cannot start: {remedy}{detail}") from error
    finally:
        for name in ours:
            del os.environ[name]


def allocator_fraction(platform: str) -> float:
    """The share of each device's memory that JAX may allocate. Only a GPU's can be set."""
    if platform != "gpu":
        return 1.0
    return _started_with or _chosen_fraction() or 0.75


def allocator_bytes(stats: Mapping[str, int], platform: str) -> int:
    """JAX's share of a device, in bytes. From JAX 0.12, the default allocator reports a limit
    above its share, since it may grow. What it reserved at the start is then the share."""
    limit = stats["bytes_limit"]
    reserves = os.environ.get(_PREALLOCATE) not in ("false", "False", "0")
    is_default = not (_started_with or _chosen_fraction())
    if platform == "gpu" and jax.__version_info__ >= (0, 12) and reserves and is_default:
        return min(limit, stats.get("pool_bytes") or limit)
    return limit


def _chosen_fraction() -> float | None:
    return next((float(os.environ[x]) for x in _FRACTION_VARIABLES if os.environ.get(x)), None)


def choose_placements(
    config: EngineConfig, hf_config: Mapping[str, Any], spec: ModelSpec
) -> list[Placement]:
    """A placement for each replica."""
    if config.enable_expert_parallel and not spec.has_experts:
        raise ValueError("enable_expert_parallel needs a model with experts: leave it out")
    start_backend_for(config)
    devices = _choose_devices(config)
    own = next(device for device in devices if device.process_index == jax.process_index())
    dtype = choose_dtype(config.dtype, hf_config, own)
    if dtype == jnp.float16 and overflows_float16(hf_config):
        logger.warning("%s models overflow in float16: use bfloat16", hf_config["model_type"])
    backend = _choose_backend(config, own, dtype)
    groups = np.array(devices).reshape(config.data_parallel_size, -1)
    expert_parallel = config.enable_expert_parallel and config.tensor_parallel_size > 1
    placements = [
        Placement(Mesh(group, (TP,)), dtype, backend, config.quant_policy, expert_parallel)
        for group in groups
    ]
    if config.kernel_backend != "auto":
        for layer in spec.layers:
            if reason := layer.mixer.choose_kernel(placements[0]).obstacle:
                raise ValueError(f"kernel_backend={backend!r} cannot run: {reason}; use 'auto'")
    return placements


def spans_processes(config: EngineConfig) -> bool:
    """An engine takes this process's devices if they are enough, and otherwise those of all."""
    if not jax.distributed.is_initialized():
        return False
    start_backend_for(config)
    wanted = config.tensor_parallel_size * config.data_parallel_size
    return jax.local_device_count() < wanted == jax.device_count()


def start_backend_for(config: EngineConfig) -> None:
    start_backend(config.gpu_memory_utilization, preallocate=not config.kvcache_memory_fraction)


def on_mesh(mesh: object, settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings`, with the mesh's devices. Unless they say otherwise, the model is sharded over the
    mesh's tensor axis and replicated over the others; without such an axis, over all devices."""
    is_global = isinstance(mesh, Mesh) and mesh.size == jax.device_count()
    known = jax.devices() if is_global else jax.local_devices()
    if not isinstance(mesh, Mesh) or not set(mesh.devices.flat) <= set(known):
        raise ValueError(
            f"mesh={brief(mesh)} is invalid: use a Mesh of this process's devices, "
            "or of all devices in all processes"
        )
    if settings.get("devices") is not None:
        raise ValueError("mesh and devices clash: give one")
    axis = next((i for i, name in enumerate(mesh.axis_names) if name in _TENSOR_AXES), None)
    devices = mesh.devices.ravel() if axis is None else np.moveaxis(mesh.devices, axis, -1)
    tp, dp = (settings.get(f"{kind}_parallel_size") for kind in ("tensor", "data"))
    if tp is None and dp is None:
        tp = devices.shape[-1]
    elif tp is None:
        tp = mesh.size // check_int("data_parallel_size", dp, 1)
    if dp is None:
        dp = mesh.size // check_int("tensor_parallel_size", tp, 1)
    if tp * dp != mesh.size:
        raise ValueError(
            f"the mesh has {mesh.size} devices, which tensor_parallel_size x data_parallel_size "
            "must equal"
        )
    indexes = [known.index(device) for device in devices.flat]
    return {**settings, "tensor_parallel_size": tp, "data_parallel_size": dp, "devices": indexes}


@contextmanager
def own_jax_settings(placement: Placement) -> Iterator[None]:
    """Our callers use JAX too. Their mesh and other settings must not reach into our programs."""
    with (
        jax.set_mesh(placement.mesh),
        jax.enable_x64(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.threefry_partitionable(True),
        jax.transfer_guard("allow"),
    ):
        yield


@contextmanager
def on_own_devices(tensor: jax.Array, placement: Placement) -> Iterator[jax.Array]:
    """Our settings, on the devices of a caller's tensor. Yields it in a sharding that they take."""
    with own_jax_settings(replace(placement, mesh=automatic_mesh(tensor.sharding))):
        yield put(tensor, automatic(tensor.sharding))


@contextmanager
def allow_host_transfers() -> Iterator[None]:
    """Every step uploads its batch and reads its tokens, whatever guard the caller has set."""
    with jax.transfer_guard_host_to_device("allow"), jax.transfer_guard_device_to_host("allow"):
        yield


def choose_dtype(asked: str, hf_config: Mapping[str, Any], device: jax.Device) -> jnp.dtype:
    if asked != "auto":
        return jnp.dtype(asked)
    if device.platform == "cpu":
        return jnp.dtype("float32")
    stored = hf_config.get("dtype") or hf_config.get("torch_dtype")
    suits_float16 = stored == "float16" and not overflows_float16(hf_config)
    return jnp.dtype("float16" if suits_float16 else "bfloat16")


def _choose_devices(config: EngineConfig) -> list[jax.Device]:
    devices = jax.devices() if spans_processes(config) else jax.local_devices()
    tp, dp = config.tensor_parallel_size, config.data_parallel_size
    seen = f"JAX sees {len(devices)} ({devices[0].device_kind})"
    if tp * dp > len(devices):
        sizes = f"tensor_parallel_size={tp}"
        if dp > 1:
            sizes += f" with data_parallel_size={dp}"
        remedy = "lower it"
        if jax.process_count() > 1:
            remedy = f"use at most those of this process, or all {jax.device_count()} of all"
        raise ValueError(
            f"{config.with_aliases(sizes)} needs {tp * dp} devices, and {seen}: {remedy}"
        )
    indexes = config.devices or range(tp * dp)
    if max(indexes) >= len(devices):
        raise ValueError(f"devices={config.devices} is invalid: {seen}, counted from 0")
    return [devices[index] for index in indexes]


def _choose_backend(config: EngineConfig, device: jax.Device, dtype: jnp.dtype) -> Backend:
    """The fastest backend that the device and dtype allow, unless the user has named one."""
    asked = config.kernel_backend
    obstacles = {
        backend: obstacle(backend, device, dtype)
        for backend in get_args(Backend)
        if asked in ("auto", backend)
    }
    backend = next((backend for backend, reason in obstacles.items() if not reason), None)
    if backend is None:
        raise ValueError(f"kernel_backend={asked!r} cannot run: {obstacles[asked]}; use 'auto'")
    if asked == "auto" and backend == "xla" and device.platform != "cpu":
        logger.warning(
            "Using the slow xla kernel backend in place of portable: %s", obstacles["portable"]
        )
    else:
        logger.info("Using the %s kernel backend, in %s, on %s", backend, dtype, device.device_kind)
    return backend
