"""Int4 and MXFP4 matmuls of awkward sizes, and the same product in NumPy."""

from dataclasses import dataclass
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.gates import Gate
from pallas_kernels.int4_matmul import (
    Int4Weights,
    Mxfp4Weights,
    codes_dtype,
    int4_grouped_matmul,
    int4_matmul,
    mxfp4_grouped_matmul,
    store_codes,
)
from pallas_kernels.int4_matmul.mxfp4 import pack_panels
from pallas_kernels.int4_matmul.tiling import Tiling
from tests.support import mxfp4
from tests.support.attention import assert_close
from tests.support.gates import CLAMPED, gated


@dataclass(frozen=True)
class Case:
    rows: int
    outputs: int
    inputs: int
    group_size: int = 128
    dtype: str = "bfloat16"
    gate: Gate | None = None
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
        return gated(self.gate, *np.split(y, 2, axis=-1)) if self.gate else y

    def check(self, backend):
        arguments, expected = self.build(backend)
        assert_close(self.multiply(backend)(*arguments), expected, self.dtype)


@dataclass(frozen=True)
class ExpertsCase(Case):
    """Tiles of `rows` rows. One expert has two, one has none, and the last tile is spare."""

    experts: int = 4
    chosen: tuple[int, ...] = (3, 0, 0, 2)
    biased: bool = False

    operation = staticmethod(int4_grouped_matmul)

    def multiply(self, backend):
        def multiply(x, weights, expert, bias):
            options = {"experts": self.experts, "gate": self.gate, "bias": bias}
            return self.operation(x, weights, expert, **options, backend=backend)[:-1]

        return jax.jit(multiply)

    def build(self, backend):
        rng, expert = np.random.default_rng(0), np.int32([*self.chosen, self.experts])
        x = rng.standard_normal((len(expert), self.rows, self.inputs), np.float32)
        x = x.astype(jnp.dtype(self.dtype))
        weights, dense = self.draw_weights(rng, self.experts * self.outputs, backend)
        by_expert = np.split(dense, self.experts, axis=1)
        products = [x[tile].astype(float) @ by_expert[e] for tile, e in enumerate(self.chosen)]
        bias = self.biased * rng.integers(-16, 17, (self.experts, 1, self.outputs)) / 16
        arguments = x, weights, expert, bias.ravel().astype(x.dtype) if self.biased else None
        return arguments, self.gated(np.stack(products) + bias[list(self.chosen)])


@dataclass(frozen=True)
class Mxfp4Case(ExpertsCase):
    exponent: int = 0  # The weights are multiplied by 2 to this power.

    operation = staticmethod(mxfp4_grouped_matmul)

    def draw_weights(self, rng, outputs, backend):
        """The padding is random too, as in dummy weights."""
        groups = -(-self.inputs // 128) * 4
        blocks = rng.integers(0, 256, (outputs, groups, 16), np.uint8)
        usual = 127 + self.exponent - round(np.log2(3 * self.inputs**0.5))
        scales = (usual + rng.integers(-2, 2, (outputs, groups))).astype(np.uint8)
        codes = np.stack([blocks % 16, blocks // 16], axis=-1).reshape(outputs, -1)
        dense = mxfp4.unpack(blocks, scales)[:, : self.inputs]
        return Mxfp4Weights(pack_panels(codes), scales.T), dense.T.astype(float)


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
    "experts with biases": ExpertsCase(16, 128, 128, gate="gelu", biased=True),
    "MXFP4, a clamped gate": Mxfp4Case(16, 256, 192, gate=CLAMPED, biased=True),
    "MXFP4, more steps than stages": Mxfp4Case(32, 64, 704, experts=2, chosen=(1,)),
    "MXFP4, blocks that overlap": Mxfp4Case(16, 960, 64, experts=2, chosen=(1,), biased=True),
    "MXFP4, gated blocks that overlap": Mxfp4Case(
        128, 1920, 64, experts=2, chosen=(1,), gate=CLAMPED, biased=True
    ),
    "MXFP4 in half precision": Mxfp4Case(16, 64, 128, dtype="float16", chosen=(1,)),
    "MXFP4 with huge scales": Mxfp4Case(16, 64, 64, chosen=(1,), exponent=40),
    "MXFP4 with tiny scales": Mxfp4Case(16, 64, 64, chosen=(1,), exponent=-40),
    "MXFP4 that no kernel takes": Mxfp4Case(3, 48, 96, gate="silu", biased=True),
}
# Only Hopper has tiles this small.
HOPPER_CASES = CASES | {
    "gated experts in the smallest tiles": ExpertsCase(8, 128, 256, gate="silu"),
    "MXFP4 in the smallest tiles": Mxfp4Case(8, 192, 192, biased=True),
}
