"""A linear layer whose weights stay packed in four bits."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxmind.layers.linear import Linear
from jaxmind.layers.projection import Projection
from jaxmind.layers.sharding import TP, Placement, is_sharded, partition, round_up
from pallas_kernels.int4_matmul import Int4Weights, codes_dtype, int4_matmul, kernels_take


class Int4Linear(Projection):
    """Takes the place of `dense`. Blocks shrink, if they must, so that none spans two devices.

    If the checkpoint has `reordered` its inputs, the columns are sorted by group, and `order`
    gathers the activations to match.
    """

    def __init__(self, dense: Linear, placement: Placement, block: int, *, reordered: bool) -> None:
        self.placement, self.axes, self.bias = placement, dense.axes, dense.bias
        (out_axis, in_axis), (outputs, inputs) = dense.axes, dense.weight.shape
        shards = placement.tp if is_sharded(in_axis) else 1
        if reordered:
            inputs = round_up(inputs, block * shards)
        self.group_size = block = math.gcd(block, inputs // shards)
        local = outputs // (placement.tp if is_sharded(out_axis) else 1), inputs // shards
        self.has_kernel = kernels_take(*local, block)
        dtype = codes_dtype(placement.backend, *local, block)
        stored = inputs // (2 * dtype.itemsize)
        self.codes = placement.param(dtype, **{out_axis: outputs, in_axis: stored})
        self.scales = placement.param(**{in_axis: inputs // block, out_axis: outputs})
        self.zeros = placement.param(**{in_axis: inputs // block, out_axis: outputs})
        self.order = placement.param(jnp.int32, columns=inputs) if reordered else None

    def multiply(self, x: Array, dtype: DTypeLike | None) -> Array:
        if self.order is not None:
            x = x.at[:, self.order[...]].get(mode="promise_in_bounds")
        outputs, inputs = self.axes
        by_block = partition(inputs, outputs)
        return self.placement.on_each_device(
            self._multiply_locally,
            (partition("tokens", inputs), partition(outputs, inputs), by_block, by_block),
            partition("tokens", outputs),
        )(x, self.codes[...], self.scales[...], self.zeros[...]).astype(dtype or x.dtype)

    def _multiply_locally(self, x: Array, *weights: Array) -> Array:
        y = int4_matmul(x, Int4Weights(*weights), backend=self.placement.backend)
        return jax.lax.psum(y, TP) if is_sharded(self.axes[1]) else y
