"""Where arrays live. Parameters name logical axes, and one table maps those onto the mesh."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from pallas_kernels.backends import Backend

TP = "tp"
_MESH_AXES = {"kv_heads": TP, "mlp": TP, "vocab": TP}


def is_sharded(axis: str) -> bool:
    return axis in _MESH_AXES


def partition(*axes: str) -> PartitionSpec:
    return PartitionSpec(*(_MESH_AXES.get(axis) for axis in axes))


@dataclass(frozen=True)
class Placement:
    """The devices, number format and kernels that a model is built for."""

    mesh: Mesh
    dtype: jnp.dtype
    backend: Backend
    kv_bits: int = 0  # 0 leaves the KV cache unquantized.

    @property
    def tp(self) -> int:
        return self.mesh.shape[TP]

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform

    def sharding(self, *axes: str) -> NamedSharding:
        return NamedSharding(self.mesh, partition(*axes))

    def on_each_device(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
        """`function`, run on each device's shards of arguments that are partitioned as `inputs`."""
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

    def param(self, dtype: DTypeLike | None = None, /, **sizes: int) -> nnx.Param:
        """An abstract parameter. Sharded axes are padded, with zeros, until they divide."""
        shape = [round_up(n, self.tp) if is_sharded(axis) else n for axis, n in sizes.items()]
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


@dataclass(frozen=True)
class HeadLayout:
    """Attention heads, arranged so that every device holds whole KV heads with their queries.

    Scarce KV heads are repeated (0, 0, 1, 1) and their query heads dealt among the repeats.
    Heads of zeros fill whatever still does not divide.
    """

    kv_heads: int
    group: int  # Query heads per KV head.
    repeats: int

    @classmethod
    def fit(cls, heads: int, kv_heads: int, tp: int) -> "HeadLayout":
        repeats = max(1, tp // kv_heads)
        return cls(round_up(kv_heads * repeats, tp), -(-heads // kv_heads // repeats), repeats)


def zeros_like(abstract: Any) -> Any:
    """A tree of ShapeDtypeStructs, filled. `jnp.zeros` would make all shards on one device."""
    return jax.tree.map(lambda like: _zeros(like)(), abstract)


@lru_cache(maxsize=256)
def _zeros(like: jax.ShapeDtypeStruct) -> Any:
    return jax.jit(lambda: jnp.zeros(like.shape, like.dtype), out_shardings=like.sharding)


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple
