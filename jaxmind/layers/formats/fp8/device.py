"""An FP8 matrix on the devices."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxmind.layers.formats.base import DeviceWeight, Epilogue, MatrixSpec
from jaxmind.layers.kernel_policy import KernelChoice
from jaxmind.layers.norm import Normed
from jaxmind.layers.sharding import TP, is_sharded, partition
from pallas_kernels.fp8_matmul import FP8, Fp8Weights, fp8_matmul
from pallas_kernels.grouped_matmul import grouped_matmul


class Fp8Weight(DeviceWeight):
    """`group_size` inputs share a scale, or a whole row does if that is None. Groups shrink, if
    they must, so that none spans two devices. A whole row's scale is repeated on each."""

    format_name = "fp8"

    def __init__(self, matrix: MatrixSpec, group_size: int | None) -> None:
        self.matrix, placement = matrix, matrix.placement
        (out_axis, in_axis), (outputs, inputs) = matrix.axes, matrix.shape
        self.group_size = group_size and math.gcd(group_size, matrix.local_shape[1])
        self.kernel = KernelChoice(placement.backend)
        self.values = placement.param(FP8, **{out_axis: outputs, in_axis: inputs})
        groups = inputs // self.group_size if self.group_size else 1
        self.scales = placement.param(jnp.float32, **{self._group_axis: groups, out_axis: outputs})

    def matmul(self, x: Array | Normed, dtype: DTypeLike | None, epilogue: Epilogue) -> Array:
        placement, (out_axis, in_axis) = self.matrix.placement, self.matrix.axes
        rows = x.value() if isinstance(x, Normed) else x
        operands, partitions = self.operands()
        y = placement.on_each_device(
            self._multiply_locally,
            (partition("tokens", in_axis), partitions),
            partition("tokens", out_axis),
        )(rows, operands)
        return epilogue.apply(y.astype(dtype or rows.dtype), placement.tp)

    def operands(self) -> tuple[Any, Any]:
        out_axis, in_axis = self.matrix.axes
        partitions = partition(out_axis, in_axis), partition(self._group_axis, out_axis)
        return (self.values[...], self.scales[...]), partitions

    def grouped_matmul(self, x: Array, operands: Any, expert: Array) -> Array:
        # Without the barrier, XLA might dequantize every layer up front.
        x, operands = jax.lax.optimization_barrier((x, operands))
        dense = Fp8Weights(*operands).dequantize(x.dtype)
        weights = dense.reshape(self.matrix.experts, self.matrix.parts, -1, x.shape[2])
        return grouped_matmul(x, weights, expert, backend=self.kernel.backend)

    @staticmethod
    def random_param(name: str, key: Array, like: jax.ShapeDtypeStruct) -> Array:
        low, high = (-448, 448) if name == "values" else (7e-5, 9e-5)
        return jax.random.uniform(key, like.shape, jnp.float32, low, high).astype(like.dtype)

    @property
    def _group_axis(self) -> str:
        return self.matrix.axes[1] if self.group_size else "one"

    def _multiply_locally(self, x: Array, operands: tuple[Array, Array]) -> Array:
        y = fp8_matmul(x, Fp8Weights(*operands), backend=self.kernel.backend)
        return jax.lax.psum(y, TP) if is_sharded(self.matrix.axes[1]) else y
