"""The low-rank delta that adapters add to a linear layer.

The factors of all adapters lie side by side in two matrices. Every token is multiplied by all of
them, and a mask in between keeps its own adapter's ranks. So any mix of adapters costs two plain
matmuls, with no sorting of tokens. With few rows on Hopper, the first joins the layer's own matmul.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.lax import optimization_barrier as barrier
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from jaxmind.layers import kernel_policy
from jaxmind.layers.formats.base import DeviceWeight, Epilogue
from jaxmind.layers.formats.dense import DenseWeight
from jaxmind.layers.norm import Normed, split_norm
from jaxmind.layers.sharding import Placement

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

    def multiply(
        self,
        weight: DeviceWeight,
        x: Float[Array, "tokens inputs"] | Normed,
        dtype: DTypeLike | None,
        epilogue: Epilogue,
    ) -> Float[Array, "tokens results"]:
        """The whole layer. The delta comes before the gate and the residual, so the weight's own
        matmul cannot take those over."""
        (bias, gate, residual), placement = epilogue, weight.matrix.placement
        tokens, b = len(split_norm(x)[0]), self.b[...]
        sizes = tokens, *weight.matrix.shape, b.shape[1], self.bands, gate is not None
        fits = dtype is None and kernel_policy.fuses_adapters(placement, *sizes)
        if fits and isinstance(weight, DenseWeight) and self.places is not None:
            from pallas_kernels.lora_expand import lora_expand  # Mosaic GPU is slow to import.

            products = weight.matmul_with(x, bias, self.a[...])
            layout = {"num_places": self.num_places, "bands": self.bands}
            return lora_expand(products, b, self.places, gate=gate, residual=residual, **layout)
        y = weight.matmul(x, dtype, Epilogue(bias, None, None))
        low = self._shrink(x.value() if isinstance(x, Normed) else x, placement)
        y = self._add_to(y, low, has_epilogue=gate is not None or residual is not None)
        return Epilogue(None, gate, residual).apply(y, placement.tp)

    def _shrink(
        self, x: Float[Array, "tokens inputs"], placement: Placement
    ) -> Float[Array, "tokens bands ranks"]:
        # XLA would merge this with the layer's own matmul, and so copy its weight on every step.
        x, a = barrier(x), self.a[...]
        if (splits := kernel_policy.shrink_splits(placement, *x.shape)) == 1:
            return _einsum("ti,ri->tr", x, a).reshape(len(x), self.bands, -1)
        x, a = x.reshape(len(x), splits, -1), a.reshape(len(a), splits, -1)
        parts = jnp.einsum("tsi,rsi->str", x, a, preferred_element_type=jnp.float32)
        return barrier(parts).sum(axis=0).astype(x.dtype).reshape(len(x), self.bands, -1)

    def _add_to(
        self,
        y: Float[Array, "tokens outputs"],
        low: Float[Array, "tokens bands ranks"],
        *,
        has_epilogue: bool,
    ) -> Float[Array, "tokens outputs"]:
        """`has_epilogue` says that an elementwise pass over the result follows."""
        if self.places is None:
            return y + self._expand(low)
        if self.num_places == 1 and has_epilogue:
            # The mask and the sum join that pass, which saves a launch, unless XLA moves the sum
            # into the layer's matmul.
            return barrier(y) + jnp.where(self.places[:, None] == 0, self._expand(low), 0)
        if self.bands > 1:  # A sum inside the matmul would need a pass that lays them side by side.
            y = barrier(y)
        return y + self._expand(self.keep_own(low))

    def keep_own(
        self, low: Float[Array, "tokens bands ranks"]
    ) -> Float[Array, "tokens bands ranks"]:
        """Zeros in the ranks of all adapters but each token's own."""
        if self.places is None:
            return low
        ranks = low.shape[2]
        owner = jnp.arange(ranks) // (ranks // self.num_places)
        return jnp.where(self.places[:, None, None] == owner, low, 0)

    def _expand(self, low: Float[Array, "tokens bands ranks"]) -> Float[Array, "tokens outputs"]:
        if self.bands == 1:
            return _einsum("tr,or->to", low[:, 0], self.b[...])
        by_band = self.b[...].reshape(self.shards, self.bands, -1, low.shape[2])
        # In the order in which a matmul makes them, or XLA would transpose every element.
        deltas = _einsum("tbr,sbor->btso", low, by_band)
        return deltas.transpose(1, 2, 0, 3).reshape(len(low), -1)


def _einsum(subscripts: str, x: Array, factor: Array) -> Array:
    # Left alone, a GPU would multiply float32 in TF32.
    return jnp.einsum(
        subscripts, x, factor, precision="highest" if x.dtype == jnp.float32 else None
    )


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
