"""The cases of `fused.py`, for the kernel that takes a few rows."""

import jax

from tests.support import fused


class Case(fused.Case):
    def multiply(self):
        from pallas_kernels.skinny_matmul import skinny_matmul

        def call(x, weights, scale, bias, residual):
            around = {"bias": bias, "gate": self.gate, "residual": residual}
            return skinny_matmul(
                x, weights, x.dtype, norm_scale=scale, norm_eps=fused.EPS, **around
            )

        return jax.jit(call)


CASES = {
    "bare": Case(8, 32, 256),
    "normed, with a bias": Case(2, 96, 1024, normed=True, biased=True),
    "gated, with a bias": Case(4, 64, 768, normed=True, biased=True, gate="silu"),
    "gated by GELU": Case(16, 128, 512, normed=True, gate="gelu"),
    "odd rows, with a residual": Case(5, 32, 1280, biased=True, added=True, dtype="float16"),
    "a ring that wraps": Case(16, 32, 7168, normed=True, added=True),
}
