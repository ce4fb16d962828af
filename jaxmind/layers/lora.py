"""The low-rank delta that adapters add to a linear layer.

The factors of all adapters lie side by side in two matrices. Every token is multiplied by all of
them, and a mask in between keeps its own adapter's ranks. So any mix of adapters costs two plain
matmuls, with no sorting of tokens.
"""

from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

Tree = TypeVar("Tree")


class AdapterArray(nnx.Param):
    """State that serves adapters, and is no weight of the model."""


class LoRA(nnx.Module):
    """`a` is [bands x places x width, inputs], and `b` is [outputs, places x width].

    A linear layer may fuse several projections, each with its own factors. If each device's
    outputs are one equal run for each, as for gate and up, those runs are `bands`, which meet only
    their own ranks. Otherwise there is one band, whose width spans the ranks of all projections,
    and `b` is zero where an output meets those of another.
    """

    def __init__(
        self,
        a: Any,
        b: Any,
        *,
        bands: int,
        shards: int = 1,
        num_places: int = 1,
        places: Int32[Array, " tokens"] | None = None,
    ) -> None:
        """`places` has each token's adapter, or -1 for none. Without it, all take the only one."""
        self.a, self.b, self.places = nnx.data(a), nnx.data(b), nnx.data(places)
        self.bands, self.shards, self.num_places = bands, shards, num_places

    def __call__(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        # Left alone, a GPU would multiply float32 in TF32.
        product = partial(jnp.einsum, precision="highest" if x.dtype == jnp.float32 else None)
        a, b = self.a[...], self.b[...]
        ranks = b.shape[1]
        low = product("ti,ri->tr", x, a).reshape(len(x), self.bands, ranks)
        if self.places is not None:
            owner = jnp.arange(ranks) // (ranks // self.num_places)
            low = jnp.where(self.places[:, None, None] == owner, low, 0)
        if self.bands == 1:
            return product("tr,or->to", low[:, 0], b)
        by_band = b.reshape(self.shards, self.bands, -1, ranks)
        return product("tbr,sbor->tsbo", low, by_band).reshape(len(x), -1)


def with_places(model: Tree, places: Int32[Array, " tokens"]) -> Tree:
    """A copy whose linear layers know each token's adapter, so no layer has to pass that on."""

    def bind(node: Any) -> Any:
        if not isinstance(node, LoRA):
            return node
        sizes = {"bands": node.bands, "shards": node.shards, "num_places": node.num_places}
        return LoRA(node.a, node.b, places=places, **sizes)

    return jax.tree.map(bind, model, is_leaf=lambda node: isinstance(node, LoRA))


def base_weights(model: Any) -> list[jax.Array]:
    """The model's arrays, without those that serve adapters."""
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, AdapterArray))
    return [node for node in nodes if not isinstance(node, AdapterArray)]
