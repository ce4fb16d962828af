"""What a weight format provides. A matrix has three forms:

    StoredWeight --decode--> HostWeight --to_device--> DeviceWeight

A `WeightFormat` holds what the config declares, and can make each of them. Every matrix is outputs
by inputs, and the experts of a layer lie one below another in one matrix.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from jaxmind.layers.kernel_policy import KernelChoice
from jaxmind.layers.norm import Normed
from jaxmind.layers.rules import Rule, Shape, stack_rows
from jaxmind.layers.shard_layout import ShardLayout
from jaxmind.layers.sharding import Fill, Placement, fill_param
from pallas_kernels.gates import Gate, apply_gate
from pallas_kernels.matvec import Weights


@dataclass(frozen=True)
class MatrixSpec:
    """The matrix that a layer needs, in any format."""

    placement: Placement
    axes: tuple[str, str]  # The logical axes of the outputs and of the inputs.
    shape: tuple[int, int]  # Padded, so that the devices can share it evenly.
    experts: int = 0  # On each device. 0 for a linear layer.
    parts: int = 1  # Of each expert: 2 for a gate and what it gates.

    @classmethod
    def of(cls, placement: Placement, **outputs_then_inputs: int) -> Self:
        out_axis, in_axis = outputs_then_inputs
        outputs, inputs = placement.padded_shape(**outputs_then_inputs)
        return cls(placement, (out_axis, in_axis), (outputs, inputs))

    @property
    def local_shape(self) -> tuple[int, int]:
        """What one device holds."""
        (out_axis, in_axis), (outputs, inputs) = self.axes, self.shape
        return outputs // self.placement.shards(out_axis), inputs // self.placement.shards(in_axis)


class Epilogue(NamedTuple):
    """The small operations after a matmul, in their order. A kernel may take them over."""

    bias: Float[Array, " outputs"] | None
    gate: Gate | None  # Each device's outputs are its share of the gate, then of what that gates.
    residual: Float[Array, "tokens results"] | None

    def apply(self, y: Float[Array, "tokens outputs"], tp: int) -> Float[Array, "tokens results"]:
        if self.bias is not None:
            y += self.bias
        if self.gate:
            parts = jnp.split(y.reshape(len(y), tp, -1), 2, axis=2)
            y = apply_gate(self.gate, *parts).reshape(len(y), -1)
        return y if self.residual is None else self.residual + y


class DeviceWeight(nnx.Module):
    """A matrix as parameters on the devices. They are abstract until they are filled."""

    format_name: ClassVar[str]
    matrix: MatrixSpec
    kernel: KernelChoice

    @abstractmethod
    def matmul(
        self, x: Float[Array, "tokens inputs"] | Normed, dtype: DTypeLike | None, epilogue: Epilogue
    ) -> Float[Array, "tokens results"]:
        """A linear layer, over all devices. The result is in `dtype`, or else in that of `x`."""

    @abstractmethod
    def operands(self) -> tuple[Any, Any]:
        """The arrays that a kernel reads, and a tree of their PartitionSpecs, for `shard_map`."""

    def for_matvec(self) -> Weights | None:
        """The whole matrix as `matvec` reads it. None if that kernel does not know the format."""
        return None

    @abstractmethod
    def grouped_matmul(
        self,
        x: Float[Array, "tiles size inputs"],
        operands: Any,
        expert: Int32[Array, " tiles"],
        *,
        gate: Gate = "silu",
        bias: Float[Array, " rows"] | None = None,
    ) -> Float[Array, "tiles size outputs"]:
        """Each tile times its expert, on one device, given that device's shards of `operands`.
        A `bias` has a value for each of the device's rows. The `gate` then joins two parts."""

    @staticmethod
    @abstractmethod
    def random_param(name: str, key: Array, like: jax.ShapeDtypeStruct) -> Array:
        """Plausible values for the parameter of this name."""


class HostWeight(ABC):
    """A matrix in NumPy, in one form for its format, however the checkpoint packed it."""

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def dequantize(self) -> np.ndarray: ...

    @classmethod
    @abstractmethod
    def fuse(cls, parts: Sequence[Any], combine: Callable[..., Any]) -> Self | None:
        """Apply a rule to parts of this class. None if they cannot share one matrix."""

    @classmethod
    def fuse_experts(cls, parts: Sequence[Any], experts: int) -> Self | None:
        """`fuse`, for the parts of one expert after another."""
        return cls.fuse(parts, stack_rows)

    @abstractmethod
    def rearrange(self, layout: ShardLayout) -> Self: ...

    def select(self, part: ShardLayout) -> Self | None:
        """`rearrange`, for a layout that leaves rows or columns out. None if the format cannot."""
        return self.rearrange(part)

    @abstractmethod
    def to_device(self, matrix: MatrixSpec, fill: Fill = fill_param) -> DeviceWeight: ...

    @abstractmethod
    def to_tree(self) -> np.ndarray | dict[str, np.ndarray]:
        """What a converted checkpoint stores."""


class TensorKind(NamedTuple):
    """The safetensors dtypes that a tensor may have, and a word for them in messages."""

    name: str
    dtypes: tuple[str, ...]


FLOATS = TensorKind("floats of 16 bits or more", ("F64", "F32", "F16", "BF16"))


class StoredWeight(ABC):
    """The tensors of a checkpoint that hold one matrix, known before any of them is read."""

    shapes: dict[str, Shape]
    kinds: dict[str, TensorKind]

    @abstractmethod
    def decode(self, tensors: Mapping[str, np.ndarray]) -> HostWeight: ...

    def decode_part(
        self, tensors: Mapping[str, np.ndarray], part: ShardLayout
    ) -> HostWeight | None:
        """`decode` and `select`. The tensors are maps of files, and only what is used of them is
        read. So a format whose `decode` copies its tensors should override this."""
        whole = self.decode(tensors)
        matrix = whole.fuse([whole], lambda stacked: stacked.reshape(-1, stacked.shape[-1]))
        return matrix and matrix.select(part)


@dataclass(frozen=True)
class WeightFormat(ABC):
    """The format that a config declares. A checkpoint may leave any of its matrices dense."""

    name: ClassVar[str]
    experts_only: ClassVar[bool] = False  # Whether all but the routed experts stay dense.
    unused_suffixes: ClassVar[tuple[str, ...]] = ()  # Of tensors that a checkpoint may also have.

    @property
    def quantizes_at_load(self) -> bool:
        """Whether dense weights are quantized as they are loaded. Only an `OnlineFormat` can."""
        return False

    @abstractmethod
    def declare(self, matrix: MatrixSpec, rule: Rule) -> DeviceWeight:
        """The abstract weight that the config implies, for when no checkpoint has been read."""

    @abstractmethod
    def find(self, name: str, shape: Shape, found: Mapping[str, Shape]) -> StoredWeight | None:
        """Which of the `found` tensors hold, in this format, the matrix of this name and shape."""

    @abstractmethod
    def quantize(self, path: str, weight: np.ndarray) -> HostWeight:
        """`path` names the parameter in messages."""

    @abstractmethod
    def from_tree(self, tree: Any) -> HostWeight:
        """The inverse of `HostWeight.to_tree`."""

    @abstractmethod
    def input_multiple(self, inputs: int, *, for_experts: bool = False) -> int:
        """Each device's share of a matrix's `inputs` should be a multiple of this."""

    @abstractmethod
    def bytes_per_weight(self, itemsize: int) -> float:
        """Scales included, in a model whose floats take `itemsize` bytes."""


@dataclass(frozen=True)
class QuantizedFormat(WeightFormat):
    """A format that a quantization_config, or a user, can ask for."""

    quant_methods: ClassVar[tuple[str, ...]]
    tensor_suffixes: ClassVar[tuple[str, ...]]  # Tensors with such names give the format away.

    @classmethod
    @abstractmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self | None:
        """Read a quantization_config. None if it describes another format."""

    @classmethod
    @abstractmethod
    def own_config(cls, group_size: int | None) -> dict[str, Any]:
        """The quantization_config of weights that we quantize ourselves."""


@dataclass(frozen=True)
class OnlineFormat(QuantizedFormat):
    """A format that the devices can quantize to, row by row. So a dense model can be loaded into
    it, and dense tensors can update it."""

    @abstractmethod
    def write_rows(
        self,
        weight: DeviceWeight,
        indexes: Int32[np.ndarray, " rows"],
        rows: Float[Array, "rows inputs"],
    ) -> None:
        """Quantize `rows`, which are arranged and padded, and put them into the weight in place."""
