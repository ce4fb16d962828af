"""An FP8 matrix on the devices."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxmind.layers import kernel_policy
from jaxmind.layers.formats.base import DeviceWeight, Epilogue, MatrixSpec
from jaxmind.layers.formats.fused import fused_linear
from jaxmind.layers.formats.matvec import run_matvec, suits_matvec
from jaxmind.layers.norm import Normed
from jaxmind.layers.sharding import TP, is_sharded, partition
from pallas_kernels.fp8_matmul import FP8, Fp8Weights, fp8_matmul
from pallas_kernels.gates import Gate
from pallas_kernels.grouped_matmul import fp8_grouped_matmul


class Fp8Weight(DeviceWeight):
    """`group_size` inputs share a scale, or a whole row does if that is None. Groups shrink, if
    they must, so that none spans two devices. A whole row's scale is repeated on each."""

    format_name = "fp8"

    def __init__(self, matrix: MatrixSpec, group_size: int | None) -> None:
        self.matrix, placement = matrix, matrix.placement
        (out_axis, in_axis), (outputs, inputs) = matrix.axes, matrix.shape
        self.group_size = group_size and math.gcd(group_size, matrix.local_shape[1])
        self.kernel = self._choose_kernel()
        self.values = placement.param(FP8, **{out_axis: outputs, in_axis: inputs})
        groups = inputs // self.group_size if self.group_size else 1
        self.scales = placement.param(jnp.float32, **{self._group_axis: groups, out_axis: outputs})

    def matmul(self, x: Array | Normed, dtype: DTypeLike | None, epilogue: Epilogue) -> Array:
        if suits_matvec(self, x, gated=epilogue.gate is not None):
            return run_matvec(self, x, dtype, epilogue)
        placement, (out_axis, in_axis) = self.matrix.placement, self.matrix.axes
        operands, partitions = self.operands()
        if self.kernel.backend == "hopper":
            weights = Fp8Weights(*operands), Fp8Weights(*partitions)
            return fused_linear(self.matrix, *weights, x, dtype, epilogue)
        rows = x.value() if isinstance(x, Normed) else x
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

    def for_matvec(self) -> Fp8Weights:
        return Fp8Weights(self.values[...], self.scales[...])

    def grouped_matmul(
        self,
        x: Array,
        operands: Any,
        expert: Array,
        *,
        gate: Gate = "silu",
        bias: Array | None = None,
    ) -> Array:
        shape = {"experts": self.matrix.experts, "parts": self.matrix.parts}
        weights = Fp8Weights(*operands)
        return fp8_grouped_matmul(
            x, weights, expert, **shape, gate=gate, bias=bias, backend=self.kernel.backend
        )

    @staticmethod
    def random_param(name: str, key: Array, like: jax.ShapeDtypeStruct) -> Array:
        low, high = (-448, 448) if name == "values" else (7e-5, 9e-5)
        return jax.random.uniform(key, like.shape, jnp.float32, low, high).astype(like.dtype)

    @property
    def _group_axis(self) -> str:
        return self.matrix.axes[1] if self.group_size else "one"

    def _choose_kernel(self) -> kernel_policy.KernelChoice:
        matrix, (outputs, inputs) = self.matrix, self.matrix.local_shape
        groups = inputs // (self.group_size or inputs)
        if matrix.experts:
            rows = outputs // (matrix.experts * matrix.parts)
            return kernel_policy.fp8_grouped_matmul_kernel(matrix.placement, rows, inputs, groups)
        return kernel_policy.fp8_matmul_kernel(matrix.placement, outputs, inputs, groups)

    def _multiply_locally(self, x: Array, operands: tuple[Array, Array]) -> Array:
        y = fp8_matmul(x, Fp8Weights(*operands), backend=self.matrix.placement.backend)
        return jax.lax.psum(y, TP) if is_sharded(self.matrix.axes[1]) else y
