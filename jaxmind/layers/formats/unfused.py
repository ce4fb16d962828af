"""A matrix that stays the caller's own tensors, for a program that is differentiated.

A fused copy of each weight, and its cotangent, would take more memory than all else in a gradient.
Rules and layouts only move rows and columns, so they can rearrange the activations instead.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxmind.layers.formats.base import Epilogue, MatrixSpec
from jaxmind.layers.formats.dense import DenseWeight
from jaxmind.layers.norm import Normed
from jaxmind.layers.rules import Rule, Shape
from jaxmind.layers.shard_layout import PADDING, ShardLayout, take
from jaxmind.layers.sharding import partition


@dataclass(frozen=True, eq=False)
class Fusion:
    """How tensors make up a parameter. Layers are traced once only if they share this object."""

    rule: Rule
    layout: ShardLayout

    def apply(self, tensors: list[Array], shape: Shape, dtype: DTypeLike) -> Array:
        tensors = [x.mT for x in tensors] if self.rule.transposed else tensors
        fused = self.layout.apply(self.rule.combine(*(x.astype(dtype) for x in tensors)))
        return _pad_to(fused, shape)


class UnfusedWeight(DenseWeight):
    """For one device, as `Unplaced` has it."""

    def __init__(self, dense: DenseWeight, tensors: list[Array], fusion: Fusion) -> None:
        self.matrix: MatrixSpec = dense.matrix
        self.kernel, self.fusion, self.tensors = dense.kernel, fusion, nnx.data(tensors)

    def matmul(self, x: Array | Normed, dtype: DTypeLike | None, epilogue: Epilogue) -> Array:
        x, layout = x.value() if isinstance(x, Normed) else x, self.fusion.layout
        x = take(x, _places_of_columns(layout, self.tensors[0].shape[1]), axis=1)
        precision = "highest" if x.dtype == jnp.float32 else None
        product = partial(jnp.einsum, precision=precision, preferred_element_type=dtype)
        parts = [product("ti,oi->to", x, tensor.astype(x.dtype)).T for tensor in self.tensors]
        y = take(self.fusion.rule.combine(*parts), layout.rows, axis=0).T
        return epilogue.apply(_pad_to(y, (len(x), self.matrix.shape[0])), tp=1)

    def operands(self) -> tuple[Any, Any]:
        """Experts need one array. It is made within the layer, and so is not kept for the
        backward pass."""
        fused = self.fusion.apply(self.tensors, self.matrix.shape, self.matrix.placement.dtype)
        return fused, partition(*self.matrix.axes)

    def for_matvec(self) -> None:
        """That kernel needs one array, and has no gradient."""


def _places_of_columns(layout: ShardLayout, count: int) -> np.ndarray:
    """Where the layout puts each of a tensor's columns."""
    if layout.columns is None:
        return np.arange(count)
    places = np.flatnonzero(layout.columns != PADDING)
    return places[np.argsort(layout.columns[places])]


def _pad_to(x: Array, shape: Shape) -> Array:
    return jnp.pad(x, [(0, want - have) for want, have in zip(shape, x.shape, strict=True)])
