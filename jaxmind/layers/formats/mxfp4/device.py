"""MXFP4 experts on the devices. They stay packed, and are dequantized as they are multiplied."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxmind.layers.formats.base import DeviceWeight, Epilogue, MatrixSpec
from jaxmind.layers.kernel_policy import choose_kernel
from jaxmind.layers.norm import Normed
from jaxmind.layers.sharding import partition, round_up
from pallas_kernels.gates import Gate
from pallas_kernels.int4_matmul import Mxfp4Weights, kernels_take_mxfp4, mxfp4_grouped_matmul
from pallas_kernels.int4_matmul.mxfp4 import GROUP, SCALE_BIAS, pack_panels
from pallas_kernels.int4_matmul.weights import PANEL
from pallas_kernels.nibbles import Codes


class Mxfp4Weight(DeviceWeight):
    """Each device's share of the inputs is padded to whole panels."""

    format_name = "mxfp4"

    def __init__(self, matrix: MatrixSpec) -> None:
        self.matrix, placement = matrix, matrix.placement
        (out_axis, in_axis), (rows, inputs) = matrix.axes, matrix.local_shape
        local = {"outputs": rows // (matrix.experts * matrix.parts), "inputs": inputs}
        self.kernel = choose_kernel(placement, "MXFP4 matmul", kernels_take_mxfp4, **local)
        outputs, padded = matrix.shape[0], round_up(inputs, PANEL) * placement.shards(in_axis)
        self.codes = placement.param(jnp.uint16, **{out_axis: outputs, in_axis: padded // 4})
        self.scales = placement.param(jnp.uint8, **{in_axis: padded // GROUP, out_axis: outputs})

    def matmul(self, x: Array | Normed, dtype: DTypeLike | None, epilogue: Epilogue) -> Array:
        raise TypeError("only experts are held in MXFP4, and never a linear layer")

    def operands(self) -> tuple[Any, Any]:
        out_axis, in_axis = self.matrix.axes
        partitions = partition(out_axis, in_axis), partition(in_axis, out_axis)
        return (self.codes[...], self.scales[...]), partitions

    def for_matvec(self) -> Mxfp4Weights:
        return Mxfp4Weights(self.codes[...], self.scales[...])

    def grouped_matmul(
        self,
        x: Array,
        operands: Any,
        expert: Array,
        *,
        gate: Gate = "silu",
        bias: Array | None = None,
    ) -> Array:
        return mxfp4_grouped_matmul(
            x,
            Mxfp4Weights(*operands),
            expert,
            experts=self.matrix.experts,
            gate=gate if self.matrix.parts == 2 else None,
            bias=bias,
            backend=self.kernel.backend,
        )

    @staticmethod
    def random_param(name: str, key: Array, like: jax.ShapeDtypeStruct) -> Array:
        if name == "codes":
            return jax.random.bits(key, like.shape, like.dtype)
        exponents = jax.random.randint(key, like.shape, -8, -6)
        return (SCALE_BIAS + exponents).astype(like.dtype)


def as_stored(codes: Codes, scales: Codes, share: int) -> tuple[Codes, Codes]:
    """Rows of codes, a byte each, and of their scales, as the parameters hold them. Each device
    has a `share` of the inputs."""

    def pad(table: Codes, run: int) -> Codes:
        library: Any = table.__array_namespace__()
        whole = library.pad(table, ((0, 0), (0, -table.shape[1] % (share // run))))
        by_device = whole.reshape(len(table), -1, share // run)
        padding = (0, 0), (0, 0), (0, -share % PANEL // run)
        return library.pad(by_device, padding).reshape(len(table), -1)

    return pack_panels(pad(codes, 1)), pad(scales, GROUP).T
