"""One token times a matrix, with each operation that the kernels fuse, and the same in NumPy."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.fp8_matmul import FP8, Fp8Weights
from pallas_kernels.gates import Gate
from pallas_kernels.matvec import Choices, matvec
from tests.support import int4
from tests.support.attention import assert_close
from tests.support.fused import EPS
from tests.support.gates import CLAMPED, gated


@dataclass(frozen=True)
class Case:
    results: int
    inputs: int
    format: str = "dense"
    group_size: int | None = None
    normed: bool = False
    biased: bool = False
    gate: Gate | None = None
    added: bool = False
    dtype: str = "bfloat16"
    chosen: tuple[int, ...] = ()  # Experts. The matrix ends with the highest of them.
    mixed: bool = False

    @property
    def experts(self):
        return max(self.chosen, default=0) + 1

    def multiply(self):
        def call(x, weights, operands):
            options = {"norm_eps": EPS, "gate": self.gate, "experts": self.experts}
            return matvec(x, weights, self.dtype, **operands, **options)

        return jax.jit(call)

    def build(self):
        rng, dtype, operands = np.random.default_rng(0), jnp.dtype(self.dtype), {}
        x = rng.normal(0, 2, (len(self.chosen) if self.mixed else 1, self.inputs))
        weights, dense = self._draw_weights(rng)
        x, wide = x.astype(dtype), x.astype(dtype).astype(float)
        if self.normed:
            operands["norm_scale"] = scale = rng.normal(0, 1, self.inputs).astype(dtype)
            wide *= scale.astype(float) / np.sqrt((wide**2).mean(axis=1, keepdims=True) + EPS)
        y = wide @ dense.T
        if self.biased:
            operands["bias"] = rng.normal(size=len(dense)).astype(dtype)
            y += operands["bias"].astype(float)
        if self.chosen:
            y = y.reshape(len(y), self.experts, -1)[np.arange(len(y)), list(self.chosen)]
            shares = rng.uniform(0.2, 1, len(y)).astype(np.float32) if self.mixed else None
            operands["choices"] = Choices(np.int32(self.chosen), shares)
            y = shares[None] @ y if self.mixed else y
        if self.gate:
            y = gated(self.gate, *np.split(y, 2, axis=1))
        if self.added:
            operands["residual"] = rng.normal(size=y.shape).astype(dtype)
            y += operands["residual"].astype(float)
        return (x, weights, operands), y

    def check(self):
        arguments, expected = self.build()
        assert_close(self.multiply()(*arguments), expected, self.dtype)

    def _draw_weights(self, rng):
        """As a device holds them, and as a dense matrix."""
        shape = self.experts * self.results * (2 if self.gate else 1), self.inputs
        if self.format == "dense":
            weights = rng.normal(0, 0.02, shape).astype(jnp.dtype(self.dtype))
            return weights, weights.astype(float)
        if self.format == "fp8":
            group = self.group_size or self.inputs
            values = rng.normal(0, 64, shape).astype(FP8)
            scales = rng.uniform(1e-4, 4e-4, (self.inputs // group, len(values))).astype(np.float32)
            return Fp8Weights(values, scales), values.astype(float) * scales.T.repeat(group, axis=1)
        kind = {"int4": int4.Case, "mxfp4": int4.Mxfp4Case}[self.format]
        case = kind(1, 64, self.inputs, self.group_size or 128, self.dtype)
        weights, dense = case.draw_weights(rng, shape[0], "hopper")
        return weights, dense.T


UP = {"chosen": (2, 0, 3), "normed": True, "biased": True}
DOWN = {"chosen": (2, 0, 3), "mixed": True, "biased": True, "added": True}
CASES = {
    "bare": Case(8, 64),
    "normed, with a bias": Case(16, 896, normed=True, biased=True, dtype="float16"),
    "normed and gated, with a remainder": Case(8, 4096 + 192, normed=True, gate="silu"),
    "45 panels": Case(8, 2880, normed=True, added=True),
    "a bias before GELU": Case(16, 1024, gate="gelu", biased=True),
    "deep, with a residual": Case(8, 12288, added=True),
    "experts": Case(8, 256, gate="silu", **UP),
    "experts, mixed": Case(8, 704, **DOWN),
    "int4": Case(32, 4096, "int4", normed=True, added=True),
    "int4, gated, in a short last step": Case(16, 1152, "int4", 64, normed=True, gate="silu"),
    "int4 in wide blocks": Case(8512, 640, "int4", normed=True, gate="silu", biased=True),
    "int4 in groups of 32": Case(16, 512, "int4", 32, normed=True, biased=True, added=True),
    "int4 in half precision": Case(16, 1536, "int4", normed=True, dtype="float16"),
    "int4 experts, mixed": Case(16, 768, "int4", **DOWN),
    "int4 experts in wide blocks": Case(2880, 512, "int4", 32, chosen=(1, 0, 2), normed=True),
    "int4 experts, mixed by one warpgroup": Case(4240, 512, "int4", chosen=(1, 0), mixed=True),
    "int4, one expert": Case(16, 512, "int4", chosen=(1,), mixed=True),
    "FP8": Case(32, 2048, "fp8", normed=True, biased=True, gate="gelu"),
    "FP8 in blocks": Case(16, 896, "fp8", 128, normed=True, added=True),
    "FP8 in half precision": Case(16, 1024, "fp8", 128, dtype="float16"),
    "FP8 experts": Case(16, 512, "fp8", gate="silu", **UP),
    "FP8 experts, mixed": Case(16, 640, "fp8", **DOWN),
    "MXFP4 experts, with half a panel": Case(32, 1088, "mxfp4", gate=CLAMPED, **UP),
    "MXFP4 experts, mixed": Case(16, 704, "mxfp4", **DOWN),
    "MXFP4 in half precision": Case(16, 512, "mxfp4", chosen=(1,), dtype="float16"),
}
