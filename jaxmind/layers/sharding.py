"""Where arrays live. Parameters name logical axes, and one table maps those onto the mesh."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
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

    def param(self, dtype: DTypeLike | None = None, /, **sizes: int) -> nnx.Param:
        """An abstract parameter. Sharded axes are padded, with zeros, until they divide."""
        shape = [round_up(n, self.tp) if is_sharded(axis) else n for axis, n in sizes.items()]
        return nnx.Param(
            jax.ShapeDtypeStruct(shape, dtype or self.dtype, sharding=self.sharding(*sizes))
        )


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


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple
