"""What a layer keeps of a sequence from one step to the next."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax

from jaxmind.layers.head_layout import padded_kv_heads
from jaxmind.layers.sharding import Placement
from pallas_kernels.paged_attention import cache_shapes

POOL_AXES = ("cells", "kv_heads", "head_dim")


@dataclass(frozen=True)
class KVShape:
    """One token's keys, and likewise its values."""

    kv_heads: int
    head_dim: int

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
class PagedCacheSpec:
    """Keys and values for each token, in pages."""

    shape: KVShape
    window: int | None  # How many of the latest tokens are read; None is all of them.


class StateArray(NamedTuple):
    """One array of a sequence's recurrent state."""

    axes: tuple[tuple[str, int], ...]  # The name and size of each logical axis.
    dtype: str | None = None  # None is the model's.


@dataclass(frozen=True)
class RecurrentCacheSpec:
    """A state of fixed size for each sequence, which every token overwrites."""

    arrays: tuple[StateArray, ...]
    window: ClassVar[None] = None

    def abstract_pool(self, entries: int, placement: Placement) -> tuple[Any, ...]:
        """A ShapeDtypeStruct for each array, with a leading axis of entries."""
        return tuple(
            placement.param(dtype, entries=entries, **dict(axes)).get_value()
            for axes, dtype in self.arrays
        )


# Every kind of cache. `CacheGroups` decides where each kind is stored.
CacheSpec = PagedCacheSpec | RecurrentCacheSpec
