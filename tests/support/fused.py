"""A linear layer with each operation that the kernels fuse, and the same in NumPy."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.fp8_matmul import Fp8Weights
from pallas_kernels.fused_matmul import fused_matmul
from tests.support.attention import assert_close
from tests.support.gates import gated

E4M3 = jnp.float8_e4m3fn
EPS = 0.5


@dataclass(frozen=True)
class Case:
    rows: int
    outputs: int
    inputs: int
    scales: str | None = None  # "row" or "block", for FP8 weights.
    normed: bool = False
    biased: bool = False
    gate: str | None = None
    added: bool = False
    dtype: str = "bfloat16"

    def multiply(self):
        def call(x, weights, scale, bias, residual):
            fused = {"bias": bias, "gate": self.gate, "residual": residual}
            return fused_matmul(x, weights, norm_scale=scale, norm_eps=EPS, **fused)

        return jax.jit(call)

    def build(self):
        rng, dtype = np.random.default_rng(0), jnp.dtype(self.dtype)
        groups = self.inputs // 128 if self.scales == "block" else 1
        x, scale, wide = self._activations(rng, groups)
        weights = rng.standard_normal((self.outputs, self.inputs), np.float32)
        if self.scales:
            scales = rng.uniform(0.5, 2, (groups, self.outputs)) / 64 / np.sqrt(self.inputs)
            weights = Fp8Weights((64 * weights).astype(E4M3), scales.astype(np.float32))
            dense = weights.values.astype(float) * scales.T.repeat(self.inputs // groups, axis=1)
        else:
            weights = (weights / self.inputs**0.5).astype(dtype)
            dense = weights.astype(float)

        y, bias, residual = wide @ dense.T, None, None
        if self.biased:
            bias = rng.normal(size=self.outputs).astype(dtype)
            y += bias.astype(float)
        if self.gate:
            gate, up = np.split(y, 2, axis=1)
            y = gated(self.gate, gate, up)
        if self.added:
            residual = rng.normal(size=y.shape).astype(dtype)
            y += residual.astype(float)
        return (x, weights, scale, bias, residual), y

    def check(self):
        arguments, expected = self.build()
        assert_close(self.multiply()(*arguments), expected, self.dtype)

    def _activations(self, rng, groups):
        """x, the norm's scales, and what the weights should meet.

        For FP8, each group is within 2% of its own multiple of FP8 values, the largest of which is
        448. So the right rounding is known, and is far from any tie.
        """
        shape, dtype = (self.rows, groups, self.inputs // groups), jnp.dtype(self.dtype)
        exact = near = rng.normal(size=shape)
        if self.scales:
            codes = (64 * exact).clip(-400, 400).astype(E4M3).astype(float)
            noise = rng.uniform(0.98, 1.02, shape)
            largest = rng.integers(shape[2], size=(*shape[:2], 1))
            np.put_along_axis(codes, largest, rng.choice([-448, 448], largest.shape), axis=2)
            np.put_along_axis(noise, largest, 1, axis=2)
            exact = codes * rng.choice([1, 1.5, 2, 3, 4], largest.shape) / 128
            near = exact * noise
        exact, near = exact.reshape(self.rows, -1), near.reshape(self.rows, -1)
        exact[1::7] = near[1::7] = 0  # As in padding.

        scale = rng.choice([-1, 0.5, 1, 2], self.inputs) if self.normed else 1
        x = (near / scale).astype(dtype)
        wide = exact if self.scales else x.astype(float) * scale
        if not self.normed:
            return x, None, wide
        squares = (x.astype(float) ** 2).mean(axis=1, keepdims=True)
        return x, scale.astype(dtype), wide / np.sqrt(squares + EPS)


CASES = {
    "bare": Case(8, 32, 128),
    "normed and gated": Case(136, 256, 256, normed=True, gate="silu"),
    "odd rows, with a residual": Case(70, 96, 384, biased=True, added=True, dtype="float16"),
    "row scales, one row": Case(1, 96, 256, "row", added=True),
    "row scales, normed and biased": Case(96, 192, 384, "row", normed=True, biased=True),
    "row scales, gated": Case(20, 192, 256, "row", normed=True, biased=True, gate="gelu"),
    "row scales, half steps": Case(12, 96, 320, "row", normed=True, biased=True),
    "an odd number of steps, gated": Case(16, 64, 192, normed=True, gate="gelu"),
    "block scales, with a residual": Case(72, 96, 1024, "block", added=True),
    "block scales, normed and gated": Case(4, 192, 384, "block", normed=True, gate="silu"),
    "block scales, ten groups": Case(16, 64, 1280, "block", normed=True, biased=True),
}
