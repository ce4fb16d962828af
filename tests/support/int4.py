"""Int4 matmuls of awkward sizes, and the same product in NumPy."""

from dataclasses import dataclass
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.int4_matmul import (
    Int4Weights,
    codes_dtype,
    int4_grouped_matmul,
    int4_matmul,
    store_codes,
)
from pallas_kernels.int4_matmul.tiling import Tiling
from tests.support.attention import assert_close


@dataclass(frozen=True)
class Case:
    rows: int
    outputs: int
    inputs: int
    group_size: int = 128
    dtype: str = "bfloat16"
    gate: str | None = None
    tiling: Tiling | None = None  # One that only a much larger layer would get on Hopper.

    def multiply(self, backend):
        multiply = partial(int4_matmul, gate=self.gate, backend=backend)
        if self.tiling is None or backend != "hopper":
            return jax.jit(multiply)

        def with_tiling(x, weights):
            with mock.patch(
                "pallas_kernels.int4_matmul.hopper.tile_linear", lambda *_: self.tiling
            ):
                return multiply(x, weights)

        return jax.jit(with_tiling)

    def build(self, backend):
        rng = np.random.default_rng(0)
        x = rng.standard_normal((self.rows, self.inputs), np.float32).astype(jnp.dtype(self.dtype))
        weights, dense = self.draw_weights(rng, self.outputs, backend)
        return (x, weights), self.gated(x.astype(float) @ dense)

    def draw_weights(self, rng, outputs, backend):
        """As a device holds them, and as a dense matrix of inputs by outputs."""
        dtype, group = jnp.dtype(self.dtype), self.group_size
        codes = rng.integers(0, 16, (outputs, self.inputs), np.uint8)
        zeros = rng.integers(0, 16, (self.inputs // group, outputs))
        scales = rng.uniform(0.002, 0.02, zeros.shape).astype(dtype)
        dense = (codes.T - zeros.repeat(group, 0)) * scales.astype(float).repeat(group, 0)
        stored = store_codes(
            codes[:, 0::2] + 16 * codes[:, 1::2],
            codes_dtype(backend, self.outputs, self.inputs, group),
        )
        return Int4Weights(stored, scales, zeros.astype(dtype)), dense

    def gated(self, y):
        if not self.gate:
            return y
        gate, up = np.split(y, 2, axis=-1)
        if self.gate == "silu":
            return gate / (1 + np.exp(-gate)) * up
        return gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up

    def check(self, backend):
        arguments, expected = self.build(backend)
        assert_close(self.multiply(backend)(*arguments), expected, self.dtype)


@dataclass(frozen=True)
class ExpertsCase(Case):
    """Tiles of `rows` rows. One expert has two, one has none, and the last tile is spare."""

    experts: int = 4
    chosen: tuple[int, ...] = (3, 0, 0, 2)

    def multiply(self, backend):
        def multiply(x, weights, expert):
            y = int4_grouped_matmul(
                x, weights, expert, experts=self.experts, gate=self.gate, backend=backend
            )
            return y[:-1]

        return jax.jit(multiply)

    def build(self, backend):
        rng, expert = np.random.default_rng(0), np.int32([*self.chosen, self.experts])
        x = rng.standard_normal((len(expert), self.rows, self.inputs), np.float32)
        x = x.astype(jnp.dtype(self.dtype))
        weights, dense = self.draw_weights(rng, self.experts * self.outputs, backend)
        by_expert = np.split(dense, self.experts, axis=1)
        products = [x[tile].astype(float) @ by_expert[e] for tile, e in enumerate(self.chosen)]
        return (x, weights, expert), self.gated(np.stack(products))


def tiled(size, warpgroups, *, splits=1, width=128, stages=3, producer=True, gates=False):
    return Tiling(size, warpgroups, splits, width, stages, producer, gates)


CASES = {
    "one row in splits": Case(1, 64, 1024),
    "more steps than stages, and a short split": Case(
        12, 128, 128 * 9, group_size=64, tiling=tiled(16, 2, splits=2)
    ),
    "two panels in a step": Case(16, 192, 1024, group_size=64, tiling=tiled(16, 3, width=256)),
    "groups of 32": Case(40, 64, 384, group_size=32),
    "half precision": Case(9, 64, 256, dtype="float16"),
    "a gate after the splits": Case(5, 256, 512, gate="silu"),
    "a gate in the kernel": Case(190, 256, 512, gate="gelu", tiling=tiled(96, 2, gates=True)),
    "the largest tiles": Case(256, 512, 256, gate="silu", tiling=tiled(256, 2, gates=True)),
    "no producer": Case(192, 192, 640, tiling=tiled(192, 3, producer=False)),
    "more rows than the portable kernel takes": Case(257, 128, 256, group_size=64),
    "a shape that no kernel takes": Case(2, 40, 96, group_size=16, gate="silu"),
    "experts": ExpertsCase(16, 192, 128, group_size=32),
    "gated experts": ExpertsCase(32, 256, 768, dtype="float16", gate="silu"),
    "experts in the largest tiles": ExpertsCase(128, 256, 640, group_size=64, gate="silu"),
    "experts that no kernel takes": ExpertsCase(3, 48, 96, group_size=16, gate="silu"),
}
# Only Hopper has tiles this small.
HOPPER_CASES = CASES | {
    "gated experts in the smallest tiles": ExpertsCase(8, 128, 256, gate="silu")
}
