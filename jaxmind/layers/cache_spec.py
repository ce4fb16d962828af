"""What a layer keeps of a sequence from one step to the next."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxmind.layers.head_layout import padded_kv_heads
from jaxmind.layers.sharding import Placement, round_up
from pallas_kernels.paged_attention import cache_shapes

POOL_AXES = ("cells", "kv_heads", "head_dim")
# In place of a cache, for a dense batch: asks the layer for its keys and values. It is an empty
# pytree, and so passes through `jax.jit`.
RETURN_KV = ()


@dataclass(frozen=True)
class KVShape:
    """One token's keys, and likewise its values."""

    kv_heads: int
    head_dim: int

    def width(self, tp: int) -> int:
        """The elements that each of `tp` devices holds."""
        return padded_kv_heads(self.kv_heads, tp) // tp * self.head_dim

    def abstract_pool(self, cells: int, placement: Placement) -> Any:
        """A `Cache` of ShapeDtypeStructs."""
        shapes = cache_shapes(
            cells,
            padded_kv_heads(self.kv_heads, placement.tp),
            self.head_dim,
            placement.dtype,
            placement.platform,
            placement.kv_bits,
        )
        return jax.tree.map(lambda x: x.update(sharding=placement.sharding(*POOL_AXES)), shapes)


@dataclass(frozen=True)
class LatentShape(KVShape):
    """One head whose keys are also its values, and so are stored once. Every device has a copy."""

    def abstract_pool(self, cells: int, placement: Placement) -> Any:
        plain: Any = cache_shapes(cells, 1, self.head_dim, placement.dtype, placement.platform)
        return plain.update(shape=(cells, 1, self.head_dim), sharding=placement.sharding())


@dataclass(frozen=True)
class PagedCacheSpec:
    """Keys and values for each token, in pages."""

    shape: KVShape
    window: int | None  # How many of the latest tokens are read; None is all of them.
    # Whether the layer stores nothing, and reads the last earlier layer of this shape and window.
    is_shared: bool = False


class StateArray(NamedTuple):
    """One array of a sequence's recurrent state."""

    axes: tuple[tuple[str, int], ...]  # The name and size of each logical axis.
    dtype: str | None = None  # None is the model's.


@dataclass(frozen=True)
class RecurrentCacheSpec:
    """A state of fixed size for each sequence, which every token overwrites."""

    arrays: tuple[StateArray, ...]
    heads: int | None = None  # In each array's sharded axis, if devices must hold whole ones.
    window: ClassVar[None] = None

    def abstract_pool(self, entries: int, placement: Placement) -> tuple[Any, ...]:
        """A ShapeDtypeStruct for each array, with a leading axis of entries."""
        return tuple(self._abstract_array(array, entries, placement) for array in self.arrays)

    def _abstract_array(self, array: StateArray, entries: int, placement: Placement) -> Any:
        heads = self.heads or placement.tp
        sizes = {
            axis: size * round_up(heads, placement.shards(axis)) // heads
            for axis, size in array.axes
        }
        dtype = jnp.dtype(array.dtype or placement.dtype)
        # A CPU keeps 16-bit floats as raw bits: it would widen the whole pool to scatter floats.
        if placement.platform == "cpu" and dtype.itemsize == 2:
            dtype = jnp.dtype(jnp.uint16)
        return placement.param(dtype, entries=entries, **sizes).get_value()


# Every kind of cache. `CacheGroups` decides where each kind is stored.
CacheSpec = PagedCacheSpec | RecurrentCacheSpec
