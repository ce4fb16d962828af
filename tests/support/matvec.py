"""One row times a matrix, with each operation that the kernel fuses, and the same in NumPy."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.attention import assert_close


@dataclass(frozen=True)
class Case:
    outputs: int
    inputs: int
    normed: bool = False
    gated: bool = False
    added: bool = False
    dtype: str = "bfloat16"

    def multiply(self):
        from pallas_kernels.matvec import matvec

        def call(x, weights, scale, addend):
            return matvec(x, weights, self.dtype, norm_scale=scale, norm_eps=0.5, addend=addend)

        return jax.jit(call)

    def build(self):
        rng, dtype = np.random.default_rng(0), jnp.dtype(self.dtype)
        x, scale = rng.normal(0, 2, (2, self.inputs)).astype(dtype)
        weights = rng.normal(0, 0.02, (1 + self.gated, self.outputs, self.inputs)).astype(dtype)
        addend = rng.normal(size=self.outputs).astype(dtype)
        wide = x.astype(float)
        if self.normed:
            wide *= scale.astype(float) / np.sqrt((wide**2).mean() + 0.5)
        y = weights.astype(float) @ wide
        y = y[0] / (1 + np.exp(-y[0])) * y[1] if self.gated else y[0]
        arguments = x, weights, scale if self.normed else None, addend if self.added else None
        return arguments, y + self.added * addend.astype(float)

    def check(self):
        arguments, expected = self.build()
        assert_close(self.multiply()(*arguments), expected, self.dtype)


CASES = {
    "bare": Case(8, 64),
    "normed, with a bias": Case(12, 896, normed=True, added=True, dtype="float16"),
    "normed and gated, with a remainder": Case(8, 4096 + 192, normed=True, gated=True),
    "deep, with a residual": Case(4, 12288, added=True),
}
