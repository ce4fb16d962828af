"""Int4 matmuls of awkward sizes, and the same product in NumPy."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.int4_matmul import Int4Weights, codes_dtype, int4_matmul, store_codes
from tests.support.attention import assert_close


@dataclass(frozen=True)
class Case:
    rows: int
    outputs: int
    inputs: int
    group_size: int = 128
    dtype: str = "bfloat16"

    def multiply(self, backend):
        return jax.jit(partial(int4_matmul, backend=backend))

    def build(self, backend):
        rng, dtype = np.random.default_rng(0), jnp.dtype(self.dtype)
        x = rng.standard_normal((self.rows, self.inputs), np.float32).astype(dtype)
        codes = rng.integers(0, 16, (self.outputs, self.inputs), np.uint8)
        zeros = rng.integers(0, 16, (self.inputs // self.group_size, self.outputs))
        scales = rng.uniform(0.002, 0.02, zeros.shape).astype(dtype)
        dense = (codes.T - zeros.repeat(self.group_size, 0)) * scales.astype(float).repeat(
            self.group_size, 0
        )
        stored = store_codes(
            codes[:, 0::2] + 16 * codes[:, 1::2],
            codes_dtype(backend, *codes.shape, self.group_size),
        )
        return (x, Int4Weights(stored, scales, zeros.astype(dtype))), x.astype(float) @ dense

    def check(self, backend):
        arguments, expected = self.build(backend)
        assert_close(self.multiply(backend)(*arguments), expected, self.dtype)


CASES = {
    "one row in splits": Case(1, 64, 1024),
    "more steps than stages, and a short split": Case(12, 128, 128 * 19, group_size=64),
    "groups of 64": Case(16, 64, 512, group_size=64),
    "groups of 32": Case(40, 64, 384, group_size=32),
    "half precision": Case(9, 64, 256, dtype="float16"),
    "the most rows": Case(256, 64, 256),
    "past the kernels' rows": Case(257, 128, 256, group_size=64),
    "a shape that no kernel takes": Case(2, 40, 96, group_size=16),
}
