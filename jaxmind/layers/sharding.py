"""Where arrays live. Parameters name logical axes, and one table maps those onto the mesh."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding
from jax.typing import DTypeLike

from pallas_kernels.backends import Backend

TP = "tp"
_MESH_AXES = {"kv_heads": TP, "mlp": TP, "vocab": TP, "whole_experts": TP}


def is_sharded(axis: str) -> bool:
    return axis in _MESH_AXES


def partition(*axes: str) -> PartitionSpec:
    return PartitionSpec(*(_MESH_AXES.get(axis) for axis in axes))


def automatic_mesh(sharding: jax.sharding.Sharding) -> Mesh:
    """The mesh of a caller's array, with no explicit axes, so that any reshape works on it."""
    if not isinstance(sharding, NamedSharding):
        return Mesh(np.array(list(sharding.device_set)), ("all",))
    return sharding.mesh.update(axis_types=(AxisType.Auto,) * len(sharding.mesh.axis_names))


def automatic(sharding: jax.sharding.Sharding) -> NamedSharding:
    spec = sharding.spec if isinstance(sharding, NamedSharding) else PartitionSpec()
    return NamedSharding(automatic_mesh(sharding), spec)


@dataclass(frozen=True)
class Placement:
    """The devices, number format and kernels that a model is built for."""

    mesh: Mesh
    dtype: jnp.dtype
    backend: Backend  # The best for this device and dtype. A layer's shape may rule it out.
    kv_bits: int = 0  # 0 leaves the KV cache unquantized.
    expert_parallel: bool = False  # Whether each device has whole experts, or a slice of every one.

    @property
    def tp(self) -> int:
        return self.mesh.shape[TP]

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform

    @property
    def processes(self) -> list[int]:
        """Those that have its devices, in the devices' order."""
        return list(dict.fromkeys(device.process_index for device in self.mesh.devices.flat))

    def shards(self, axis: str) -> int:
        """Into how many pieces a logical axis is cut."""
        return self.tp if is_sharded(axis) else 1

    def padded_shape(self, **sizes: int) -> tuple[int, ...]:
        """Sharded axes grow until the devices can share them evenly."""
        return tuple(round_up(size, self.shards(axis)) for axis, size in sizes.items())

    def sharding(self, *axes: str) -> NamedSharding:
        return NamedSharding(self.mesh, partition(*axes))

    def on_each_device(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
        """`function`, run on each device's shards of arguments that are partitioned as `inputs`."""
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

    def param(self, dtype: DTypeLike | None = None, /, **sizes: int) -> nnx.Param:
        """An abstract parameter, with the sizes of its logical axes."""
        shape = self.padded_shape(**sizes)
        return nnx.Param(
            jax.ShapeDtypeStruct(shape, dtype or self.dtype, sharding=self.sharding(*sizes))
        )


class Unplaced(Placement):
    """For code that is traced into a caller's program, whose shardings XLA then follows."""

    tp, platform = 1, "any"

    def __init__(self, dtype: jnp.dtype) -> None:
        super().__init__(Mesh(np.empty((), object), ()), dtype, "xla")

    def sharding(self, *axes: str) -> Any:
        return None

    def on_each_device(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
        return function


Fill = Callable[[nnx.Param, np.ndarray], None]


def fill_param(param: nnx.Param, array: np.ndarray) -> None:
    """Give an abstract parameter its values. Zeros pad the end of each axis."""
    abstract = param.get_value()
    array = array.astype(abstract.dtype, copy=False)
    if array.shape != abstract.shape:
        padded = np.zeros(abstract.shape, abstract.dtype)
        padded[tuple(map(slice, array.shape))] = array
        array = padded
    param.set_value(upload(array, abstract.sharding))


def fill_own_shards(param: nnx.Param, array: np.ndarray) -> None:
    """`fill_param`, from only the shards of this process's devices, in order and padded."""
    abstract = param.get_value()
    # On a CPU, a device may keep the memory that it is given, which must not be a file's.
    own = np.require(array, abstract.dtype, "W")
    param.set_value(jax.make_array_from_process_local_data(abstract.sharding, own, abstract.shape))


def upload(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """Across processes, `device_put` would wait for all of them, and compare their arrays."""
    if sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def put(array: Any, sharding: NamedSharding) -> jax.Array:
    """`device_put`, but it involves no other process. So across processes, a JAX array must be
    replicated, or have the same shards already."""
    if not isinstance(array, jax.Array):
        return upload(array, sharding)
    if array.is_fully_addressable and sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    held = {shard.device: shard.data for shard in array.addressable_shards}
    spare = next(iter(held.values()))
    shards = [
        jax.device_put(
            held.get(device, spare), SingleDeviceSharding(device, memory_kind=sharding.memory_kind)
        )
        for device in sharding.addressable_devices
    ]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)


def replicated(array: Any, mesh: Mesh) -> jax.Array:
    """On each device of the mesh. Every process that has a shard of the array must call this."""
    if isinstance(array, jax.Array) and not array.is_fully_replicated:
        with jax.set_mesh(automatic_mesh(array.sharding)):
            array = _gathered(put(array, automatic(array.sharding)))
    return put(array, NamedSharding(mesh, PartitionSpec()))


@partial(jax.jit, out_shardings=PartitionSpec())
def _gathered(array: jax.Array) -> jax.Array:
    return array


def check_reachable(name: str, array: Any) -> None:
    """Raise for an array that `put` cannot take."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        processes = {device.process_index for device in automatic_mesh(array.sharding).devices.flat}
        if not isinstance(array.sharding, NamedSharding) or len(processes) < jax.process_count():
            raise ValueError(
                f"{name} lies on devices of other processes: give it a NamedSharding whose mesh "
                "has devices of every process, or of this one only"
            )


def shard_bytes(array: jax.Array | jax.ShapeDtypeStruct) -> int:
    """What one device holds of an array."""
    elements = math.prod(array.sharding.shard_shape(array.shape))
    return elements * jax.dtypes.itemsize_bits(array.dtype) // 8


def zeros_like(abstract: Any) -> Any:
    """A tree of ShapeDtypeStructs, filled. `jnp.zeros` would make all shards on one device."""
    return jax.tree.map(lambda like: _zeros(like)(), abstract)


@lru_cache(maxsize=256)
def _zeros(like: jax.ShapeDtypeStruct) -> Any:
    return jax.jit(lambda: jnp.zeros(like.shape, like.dtype), out_shardings=like.sharding)


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple
