"""A linear layer, together with the small operations around it, so that a kernel can fuse them."""

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from jaxmind.layers.formats.base import DeviceWeight, Epilogue, MatrixSpec
from jaxmind.layers.formats.dense import DenseWeight
from jaxmind.layers.lora import LoRA
from jaxmind.layers.norm import Normed
from jaxmind.layers.sharding import Placement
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
        # The delta comes before the gate and the residual, so the matmul cannot take those over.
        y = self.weight.matmul(x, dtype, Epilogue(bias, None, None))
        rows = x.value() if isinstance(x, Normed) else x
        y = self.lora.add_to(y, rows, has_epilogue=gate is not None or residual is not None)
        return Epilogue(None, gate, residual).apply(y, self.weight.matrix.placement.tp)


class Embedding(Linear):
    """A table of token embeddings, which can also serve as the head. It is never quantized."""

    weight: DenseWeight

    def look_up(self, tokens: Int32[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        return self.weight.array[...].at[tokens].get(mode="clip")
