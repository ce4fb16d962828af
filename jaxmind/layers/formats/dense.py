"""Unquantized weights, in the model's dtype."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier as barrier
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmind.layers import kernel_policy
from jaxmind.layers.formats.base import (
    FLOATS,
    DeviceWeight,
    Epilogue,
    HostWeight,
    MatrixSpec,
    StoredWeight,
    WeightFormat,
)
from jaxmind.layers.formats.fused import fused_linear
from jaxmind.layers.formats.matvec import run_matvec, suits_matvec
from jaxmind.layers.norm import Normed, split_norm
from jaxmind.layers.rules import Rule, Shape, swap_last_axes
from jaxmind.layers.shard_layout import ShardLayout
from jaxmind.layers.sharding import Fill, fill_param, partition
from pallas_kernels.fused_matmul import fused_matmul
from pallas_kernels.gates import Gate
from pallas_kernels.grouped_matmul import grouped_matmul


class DenseWeight(DeviceWeight):
    """Always of rank 2, since XLA on a CPU would transpose a higher rank on every step."""

    format_name = "dense"

    def __init__(self, matrix: MatrixSpec) -> None:
        self.matrix, placement = matrix, matrix.placement
        self.array = placement.param(**dict(zip(matrix.axes, matrix.shape, strict=True)))
        if matrix.experts:
            outputs, inputs = matrix.local_shape
            rows = outputs // (matrix.experts * matrix.parts)
            self.kernel = kernel_policy.grouped_matmul_kernel(placement, rows, inputs)
        else:  # XLA's own matmul is fast at any shape.
            self.kernel = kernel_policy.KernelChoice(placement.backend)

    def matmul(self, x: Array | Normed, dtype: DTypeLike | None, epilogue: Epilogue) -> Array:
        placement, rows = self.matrix.placement, len(split_norm(x)[0])
        if suits_matvec(self, x, gated=epilogue.gate is not None):
            return run_matvec(self, x, dtype, epilogue)
        sizes = rows, *self.matrix.local_shape
        if kernel_policy.uses_skinny_matmul(placement, *sizes):
            return self._skinny_matmul(x, dtype, **epilogue._asdict())
        # The fused kernel rounds its results to 16 bits.
        if dtype is None and kernel_policy.fuses_dense(placement, *sizes, bool(epilogue.gate)):
            return fused_linear(self.matrix, *self.operands(), x, dtype, epilogue)
        y = self._einsum(x.value() if isinstance(x, Normed) else x, dtype)
        return epilogue.apply(y, placement.tp)

    def matmul_with(
        self, x: Array | Normed, bias: Array | None, more_weights: Array
    ) -> Float[Array, "tokens all_outputs"]:
        """In the same launch, so on one Hopper GPU only. The products of `more_weights` follow
        the outputs."""
        rows, scale, eps = split_norm(x)
        operands: dict[str, Any] = {"bias": bias, "more_weights": more_weights}
        if kernel_policy.uses_skinny_matmul(self.matrix.placement, len(rows), *self.matrix.shape):
            return self._skinny_matmul(x, None, **operands)
        return fused_matmul(rows, self.array[...], norm_scale=scale, norm_eps=eps, **operands)

    def operands(self) -> tuple[Any, Any]:
        return self.array[...], partition(*self.matrix.axes)

    def for_matvec(self) -> Array | None:
        return self.array[...]

    def grouped_matmul(
        self,
        x: Array,
        operands: Any,
        expert: Array,
        *,
        gate: Gate = "silu",
        bias: Array | None = None,
    ) -> Array:
        weights = operands.reshape(self.matrix.experts, self.matrix.parts, -1, operands.shape[1])
        return grouped_matmul(x, weights, expert, gate=gate, bias=bias, backend=self.kernel.backend)

    @staticmethod
    def random_param(name: str, key: Array, like: jax.ShapeDtypeStruct) -> Array:
        """Also serves the parameters outside matrices. A norm's is called `scale`."""
        low, high = (0.965, 1.035) if name == "scale" else (-0.035, 0.035)
        return jax.random.uniform(key, like.shape, jnp.float32, low, high).astype(like.dtype)

    def _einsum(self, x: Array, dtype: DTypeLike | None) -> Array:
        # Left alone, a GPU would multiply float32 in TF32.
        precision = "highest" if x.dtype == jnp.float32 else None
        product = partial(jnp.einsum, precision=precision, preferred_element_type=dtype)
        if kernel_policy.puts_weight_first(self.matrix.placement, len(x)):
            # The barriers stop XLA from swapping the operands back.
            return barrier(product("oi,it->ot", self.array[...], barrier(x.T))).T
        return product("ti,oi->to", x, self.array[...])

    def _skinny_matmul(self, x: Array | Normed, dtype: DTypeLike | None, **operands: Any) -> Array:
        from pallas_kernels.skinny_matmul import skinny_matmul  # Mosaic GPU is slow to import.

        if isinstance(x, Normed) and x.x.dtype == jnp.float16:  # Too narrow for the kernel's norm.
            x = x.value()
        rows, scale, eps = split_norm(x)
        operands |= {"norm_scale": scale, "norm_eps": eps}
        return skinny_matmul(rows, self.array[...], dtype or rows.dtype, **operands)


@dataclass(frozen=True)
class DenseArray(HostWeight):
    """Any unquantized parameter, be it a matrix, a bias or a norm's scales."""

    array: np.ndarray

    @property
    def shape(self) -> Shape:
        return self.array.shape

    def dequantize(self) -> np.ndarray:
        return self.array

    @classmethod
    def fuse(cls, parts: Sequence[HostWeight], combine: Callable[..., Any]) -> Self:
        """The parts may be of any format."""
        arrays = [part.dequantize() for part in parts]
        if len({array.dtype for array in arrays}) > 1:
            arrays = [array.astype(np.float32) for array in arrays]
        return cls(combine(*arrays))

    def rearrange(self, layout: ShardLayout) -> "DenseArray":
        return DenseArray(layout.apply(self.array))

    def to_device(self, matrix: MatrixSpec, fill: Fill = fill_param) -> DenseWeight:
        weight = DenseWeight(matrix)
        fill(weight.array, self.array)
        return weight

    def to_tree(self) -> np.ndarray:
        return self.array


class DenseTensor(StoredWeight):
    def __init__(self, name: str, shape: Shape) -> None:
        self.shapes, self.kinds = {name: shape}, {name: FLOATS}

    def decode(self, tensors: Mapping[str, np.ndarray]) -> DenseArray:
        [array] = tensors.values()
        return DenseArray(array)


class TransposedTensor(DenseTensor):
    """Stacked matrices that are stored inputs by outputs. `shape` is outputs by inputs."""

    def __init__(self, name: str, shape: Shape) -> None:
        super().__init__(name, swap_last_axes(shape))

    def decode(self, tensors: Mapping[str, np.ndarray]) -> DenseArray:
        [array] = tensors.values()
        # NumPy moves integers several times faster than bfloat16, which is not one of its own.
        bits = array.view(f"u{array.itemsize}")
        transposed = np.empty(bits.mT.shape, bits.dtype)
        with ThreadPoolExecutor() as pool:
            list(pool.map(np.copyto, transposed, bits.mT))
        return DenseArray(transposed.view(array.dtype))

    def decode_part(self, tensors: Mapping[str, np.ndarray], part: ShardLayout) -> DenseArray:
        [array] = tensors.values()
        assert part.rows is not None
        rows = array.mT[np.unravel_index(part.rows, array.mT.shape[:-1])]
        return DenseArray(part._replace(rows=None).apply(rows))


@dataclass(frozen=True)
class DenseFormat(WeightFormat):
    name = DenseWeight.format_name

    def declare(self, matrix: MatrixSpec, rule: Rule) -> DenseWeight:
        return DenseWeight(matrix)

    def find(self, name: str, shape: Shape, found: Mapping[str, Shape]) -> DenseTensor | None:
        return DenseTensor(name, shape) if name in found else None

    def quantize(self, path: str, weight: np.ndarray) -> DenseArray:
        return DenseArray(weight)

    def from_tree(self, tree: Any) -> DenseArray:
        return DenseArray(tree)

    def input_multiple(self, inputs: int, *, for_experts: bool = False) -> int:
        return 1

    def bytes_per_weight(self, itemsize: int) -> float:
        return float(itemsize)


DENSE = DenseFormat()
