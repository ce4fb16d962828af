"""A linear layer, together with the small operations around it, so that a kernel can fuse them."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from jaxmind.layers.formats.base import DeviceWeight, Epilogue, MatrixSpec
from jaxmind.layers.formats.dense import DenseWeight
from jaxmind.layers.lora import LoRA
from jaxmind.layers.norm import Normed
from jaxmind.layers.sharding import TP, Placement, partition
from pallas_kernels.gates import Gate


class Linear(nnx.Module):
    """Its weight starts out dense. A loader may put one of another format in its place."""

    lora: LoRA | None = None  # Set from outside, where there are adapters.

    def __init__(
        self, placement: Placement, *, bias: bool = False, **outputs_then_inputs: int
    ) -> None:
        matrix = MatrixSpec.of(placement, **outputs_then_inputs)
        self.weight: DeviceWeight = DenseWeight(matrix)
        self.bias = placement.param(**{matrix.axes[0]: matrix.shape[0]}) if bias else None

    def __call__(
        self,
        x: Float[Array, "tokens inputs"] | Normed,
        dtype: DTypeLike | None = None,
        *,
        gate: Gate | None = None,
        residual: Float[Array, "tokens results"] | None = None,
    ) -> Float[Array, "tokens results"]:
        bias = None if self.bias is None else self.bias[...]
        if self.lora is None:
            return self.weight.matmul(x, dtype, Epilogue(bias, gate, residual))
        return self.lora.multiply(self.weight, x, dtype, Epilogue(bias, gate, residual))


class Embedding(Linear):
    """A table of token embeddings, which can also serve as the head. It is never quantized."""

    weight: DenseWeight

    def look_up(self, tokens: Int32[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        table, placement = self.weight.array[...], self.weight.matrix.placement
        if placement.tp == 1:
            return table.at[tokens].get(mode="clip")
        # Left to itself, XLA gathers the whole table to look up a single token.
        inputs = partition("vocab", "hidden"), partition()
        return placement.on_each_device(_look_up_in_shard, inputs, partition())(table, tokens)


def _look_up_in_shard(
    shard: Float[Array, "rows hidden"], tokens: Int32[Array, " tokens"]
) -> Float[Array, "tokens hidden"]:
    index = tokens - lax.axis_index(TP) * len(shard)
    is_own = (index >= 0) & (index < len(shard))
    return lax.psum(jnp.where(is_own[:, None], shard.at[index].get(mode="clip"), 0), TP)
