"""One row times a matrix, with each operation that the kernel fuses, and the same in NumPy."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.attention import assert_close

GATES = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
}


@dataclass(frozen=True)
class Case:
    outputs: int
    inputs: int
    normed: bool = False
    gate: str | None = None
    added: bool = False
    dtype: str = "bfloat16"

    def multiply(self):
        from pallas_kernels.matvec import matvec

        def call(x, weights, scale, addend):
            fused = {"norm_scale": scale, "norm_eps": 0.5, "gate": self.gate, "addend": addend}
            return matvec(x, weights, self.dtype, **fused)

        return jax.jit(call)

    def build(self):
        rng, dtype = np.random.default_rng(0), jnp.dtype(self.dtype)
        x, scale = rng.normal(0, 2, (2, self.inputs)).astype(dtype)
        weights = rng.normal(0, 0.02, (2 if self.gate else 1, self.outputs, self.inputs)).astype(
            dtype
        )
        addend = rng.normal(size=self.outputs).astype(dtype)
        wide = x.astype(float)
        if self.normed:
            wide *= scale.astype(float) / np.sqrt((wide**2).mean() + 0.5)
        y = weights.astype(float) @ wide
        y = GATES[self.gate](y[0]) * y[1] if self.gate else y[0]
        arguments = x, weights, scale if self.normed else None, addend if self.added else None
        return arguments, y + self.added * addend.astype(float)

    def check(self):
        arguments, expected = self.build()
        assert_close(self.multiply()(*arguments), expected, self.dtype)


CASES = {
    "bare": Case(8, 64),
    "normed, with a bias": Case(12, 896, normed=True, added=True, dtype="float16"),
    "normed and gated, with a remainder": Case(8, 4096 + 192, normed=True, gate="silu"),
    "45 panels": Case(4, 2880, normed=True, added=True),
    "gated by GELU": Case(16, 1024, gate="gelu"),
    "deep, with a residual": Case(4, 12288, added=True),
}
