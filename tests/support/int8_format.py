"""A made-up weight format, as an example of the interface: int8, with a scale for each output."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxmind.layers.formats.base import (
    FLOATS,
    DeviceWeight,
    HostWeight,
    QuantizedFormat,
    StoredWeight,
    TensorKind,
)
from jaxmind.layers.kernel_policy import KernelChoice
from jaxmind.layers.norm import Normed
from jaxmind.layers.shard_layout import take
from jaxmind.layers.sharding import fill_param, partition
from pallas_kernels.grouped_matmul import grouped_matmul


@dataclass(frozen=True)
class Int8Format(QuantizedFormat):
    name = "int8"
    quant_methods = ("int8",)
    tensor_suffixes = (".codes",)

    @classmethod
    def from_config(cls, config):
        return cls() if config["quant_method"] == "int8" else None

    @classmethod
    def own_config(cls, group_size):
        return {"quant_method": "int8"}

    def declare(self, matrix, rule):
        return Int8Weight(matrix)

    def find(self, name, shape, found):
        return Int8Tensors(name, shape) if f"{name}.codes" in found else None

    def quantize(self, path, weight):
        scales = abs(weight).max(axis=1, keepdims=True) / 127
        return Int8Matrix(np.round(weight / scales).astype(np.int8), scales)

    def from_tree(self, tree):
        return Int8Matrix(**tree)

    def input_multiple(self, inputs, *, for_experts=False):
        return 1

    def bytes_per_weight(self, itemsize):
        return 1.0


class Int8Tensors(StoredWeight):
    def __init__(self, name, shape):
        self.shapes = {f"{name}.codes": shape, f"{name}.scales": (shape[0], 1)}
        self.kinds = {f"{name}.codes": TensorKind("bytes", ("I8",)), f"{name}.scales": FLOATS}

    def decode(self, tensors):
        return Int8Matrix(*(tensors[name] for name in self.shapes))


@dataclass(frozen=True)
class Int8Matrix(HostWeight):
    codes: np.ndarray
    scales: np.ndarray

    @property
    def shape(self):
        return self.codes.shape

    def dequantize(self):
        return self.codes * self.scales

    @classmethod
    def fuse(cls, parts, combine):
        return cls(combine(*(x.codes for x in parts)), combine(*(x.scales for x in parts)))

    def rearrange(self, layout):
        return Int8Matrix(layout.apply(self.codes), take(self.scales, layout.rows, axis=0))

    def to_device(self, matrix, fill=fill_param):
        weight = Int8Weight(matrix)
        fill(weight.codes, self.codes)
        fill(weight.scales, self.scales)
        return weight

    def to_tree(self):
        return vars(self)


class Int8Weight(DeviceWeight):
    format_name = "int8"

    def __init__(self, matrix):
        (out_axis, in_axis), (outputs, inputs) = matrix.axes, matrix.shape
        self.matrix, self.kernel = matrix, KernelChoice("xla")
        self.codes = matrix.placement.param(jnp.int8, **{out_axis: outputs, in_axis: inputs})
        self.scales = matrix.placement.param(**{out_axis: outputs, "one": 1})

    def matmul(self, x, dtype, epilogue):
        rows = x.value() if isinstance(x, Normed) else x
        y = rows @ (self.codes[...] * self.scales[...]).T
        return epilogue.apply(y.astype(dtype or rows.dtype), self.matrix.placement.tp)

    def operands(self):
        axes = self.matrix.axes
        return (self.codes[...], self.scales[...]), (partition(*axes), partition(axes[0]))

    def grouped_matmul(self, x, operands, expert, **gate_and_bias):
        codes, scales = operands
        weights = (codes * scales).reshape(self.matrix.experts, self.matrix.parts, -1, x.shape[2])
        return grouped_matmul(x, weights, expert, **gate_and_bias)

    @staticmethod
    def random_param(name, key, like):
        if name == "scales":
            return jnp.full(like.shape, 3e-4, like.dtype)
        return jax.random.randint(key, like.shape, -127, 128, like.dtype)
