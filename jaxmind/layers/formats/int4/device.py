"""An int4 matrix on the devices. It stays packed, and is dequantized as it is multiplied."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxmind.layers.formats.base import DeviceWeight, Epilogue, MatrixSpec
from jaxmind.layers.formats.matvec import run_matvec, suits_matvec
from jaxmind.layers.kernel_policy import choose_kernel
from jaxmind.layers.norm import Normed
from jaxmind.layers.sharding import TP, is_sharded, partition, round_up
from pallas_kernels.gates import Gate
from pallas_kernels.int4_matmul import (
    Int4Weights,
    codes_dtype,
    int4_grouped_matmul,
    int4_matmul,
    kernels_take,
)


class Int4Weight(DeviceWeight):
    """Groups shrink, if they must, so that none spans two devices.

    If the checkpoint has `reordered` its inputs, the columns are sorted by group, and `order`
    gathers the activations to match. Experts have an order each.
    """

    format_name = "int4"

    def __init__(self, matrix: MatrixSpec, group_size: int, *, reordered: bool) -> None:
        self.matrix, placement = matrix, matrix.placement
        (out_axis, in_axis), (outputs, inputs) = matrix.axes, matrix.shape
        shards = placement.shards(in_axis)
        if reordered:
            inputs = round_up(inputs, group_size * shards)
        self.group_size = group_size = math.gcd(group_size, inputs // shards)
        local = {
            "outputs": matrix.local_shape[0] // (max(matrix.experts, 1) * matrix.parts),
            "inputs": inputs // shards,
            "group_size": group_size,
        }
        self.kernel = choose_kernel(placement, "int4 matmul", kernels_take, **local)
        dtype = codes_dtype(self.kernel.backend, **local)
        words, groups = inputs // (2 * dtype.itemsize), inputs // group_size
        self.codes = placement.param(dtype, **{out_axis: outputs, in_axis: words})
        self.scales = placement.param(**{in_axis: groups, out_axis: outputs})
        self.zeros = placement.param(**{in_axis: groups, out_axis: outputs})
        axes = {"columns": inputs}
        if matrix.experts:
            axis = self._expert_axis
            axes = {axis: matrix.experts * placement.shards(axis), in_axis: inputs}
        self.order = placement.param(jnp.int32, **axes) if reordered else None

    def matmul(self, x: Array | Normed, dtype: DTypeLike | None, epilogue: Epilogue) -> Array:
        if suits_matvec(self, x, gated=epilogue.gate is not None):
            return run_matvec(self, x, dtype, epilogue)
        placement, (out_axis, in_axis) = self.matrix.placement, self.matrix.axes
        rows = x.value() if isinstance(x, Normed) else x
        if self.order is not None:
            rows = rows.at[:, self.order[...]].get(mode="promise_in_bounds")
        operands, partitions = self.operands()
        gate = None
        if epilogue.bias is None and dtype is None and not is_sharded(in_axis):
            gate, epilogue = epilogue.gate, epilogue._replace(gate=None)
        y = placement.on_each_device(
            partial(self._multiply_locally, gate),
            (partition("tokens", in_axis), partitions),
            partition("tokens", out_axis),
        )(rows, operands)
        return epilogue.apply(y.astype(dtype or rows.dtype), placement.tp)

    def operands(self) -> tuple[Any, Any]:
        out_axis, in_axis = self.matrix.axes
        by_group = partition(in_axis, out_axis)
        arrays = [self.codes[...], self.scales[...], self.zeros[...]]
        partitions = [partition(out_axis, in_axis), by_group, by_group]
        if self.matrix.experts and self.order is not None:
            arrays.append(self.order[...])
            partitions.append(partition(self._expert_axis, in_axis))
        return arrays, partitions

    def for_matvec(self) -> Int4Weights | None:
        return Int4Weights(*self.operands()[0]) if self.order is None else None

    def grouped_matmul(
        self,
        x: Array,
        operands: Any,
        expert: Array,
        *,
        gate: Gate = "silu",
        bias: Array | None = None,
    ) -> Array:
        matrix, weights = self.matrix, Int4Weights(*operands[:3])
        if self.order is not None:
            if is_sharded(matrix.axes[1]):
                x = jax.lax.all_gather(x, TP, axis=2, tiled=True)
            order = operands[3].at[expert, None].get(mode="clip")
            x = jnp.take_along_axis(x, order, axis=2, mode="promise_in_bounds")
        return int4_grouped_matmul(
            x,
            weights,
            expert,
            experts=matrix.experts,
            gate=gate if matrix.parts == 2 else None,
            bias=bias,
            backend=self.kernel.backend,
        )

    @staticmethod
    def random_param(name: str, key: Array, like: jax.ShapeDtypeStruct) -> Array:
        match name:
            case "codes":
                return jax.random.bits(key, like.shape, like.dtype)
            case "zeros":
                return jax.random.randint(key, like.shape, 7, 9).astype(like.dtype)
            case "order":
                return jnp.broadcast_to(
                    jnp.arange(like.shape[-1], dtype=like.dtype)[::-1], like.shape
                )
        return jax.random.uniform(key, like.shape, jnp.float32, 0.003, 0.005).astype(like.dtype)

    @property
    def _expert_axis(self) -> str:
        return "whole_experts" if self.matrix.placement.expert_parallel else "experts"

    def _multiply_locally(self, gate: Gate | None, x: Array, operands: list[Array]) -> Array:
        y = int4_matmul(x, Int4Weights(*operands), gate=gate, backend=self.kernel.backend)
        return jax.lax.psum(y, TP) if is_sharded(self.matrix.axes[1]) else y
