"""Tokens that choose experts, and each choice's product in NumPy, which knows nothing of tiles."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.fp8_matmul import FP8, Fp8Weights
from pallas_kernels.gates import Gate
from pallas_kernels.grouped_matmul import fp8_grouped_matmul, grouped_matmul, plan_groups
from tests.support.attention import assert_close
from tests.support.gates import CLAMPED, gated


@dataclass(frozen=True)
class Case:
    tokens: int
    experts: int
    chosen: int
    outputs: int = 128
    inputs: int = 128
    gated: bool = False
    popular: int | None = None  # Only so many experts are ever chosen.
    dtype: str = "bfloat16"
    gate: Gate = "silu"
    biased: bool = False

    def multiply(self, backend):
        def call(x, weights, chosen):
            groups = plan_groups(chosen, self.experts, backend)
            y = grouped_matmul(x[groups.token], weights, groups.expert, **self.options(backend))
            return y.reshape(-1, self.outputs)[groups.row]

        return jax.jit(call)

    def options(self, backend):
        bias = jnp.asarray(self.bias().ravel(), self.dtype) if self.biased else None
        return {"gate": self.gate, "bias": bias, "backend": backend}

    def bias(self):
        shape = self.experts, 1 + self.gated, 1, self.outputs
        return self.biased * np.random.default_rng(1).integers(-16, 17, shape) / 16

    def build(self):
        """The arguments, with NaN for the experts that nobody chose, and the right answer."""
        rng, dtype = np.random.default_rng(0), jnp.dtype(self.dtype)
        x = rng.standard_normal((self.tokens, self.inputs)).astype(dtype)
        shape = self.experts, 1 + self.gated, self.outputs, self.inputs
        weights = np.full(shape, np.nan, dtype)
        chosen = self.choose(rng)
        expected = np.zeros((*chosen.shape, self.outputs))
        for expert in np.unique(chosen):
            weights[expert] = rng.normal(0, self.inputs**-0.5, shape[1:]).astype(dtype)
            own = x[np.nonzero(chosen == expert)[0]].astype(float)
            expected[chosen == expert] = self.product(own, weights[expert].astype(float), expert)
        return (x, weights, chosen), expected

    def choose(self, rng):
        pool = rng.permutation(self.experts)[: self.popular]
        return np.int32([rng.permutation(pool)[: self.chosen] for _ in range(self.tokens)])

    def product(self, x, parts, expert):
        y = x @ parts.swapaxes(1, 2) + self.bias()[expert]
        return gated(self.gate, *y) if self.gated else y[0]

    def check(self, backend):
        arguments, expected = self.build()
        assert_close(self.multiply(backend)(*arguments), expected, self.dtype)


@dataclass(frozen=True)
class Fp8Case(Case):
    """The activations are FP8 values times powers of two, so rounding them changes nothing. One
    answer then serves the backends that round them and those that do not."""

    groups: int = 1

    def multiply(self, backend):
        def call(x, weights, chosen):
            groups = plan_groups(chosen, self.experts, backend)
            shape = {"experts": self.experts, "parts": 1 + self.gated}
            y = fp8_grouped_matmul(
                x[groups.token], weights, groups.expert, **shape, **self.options(backend)
            )
            return y.reshape(-1, self.outputs)[groups.row]

        return jax.jit(call)

    def build(self):
        rng, rows = np.random.default_rng(0), (1 + self.gated) * self.outputs
        group_size = self.inputs // self.groups

        def draw_values(*shape):
            return np.clip(rng.normal(0, 128, (*shape, group_size)), -448, 448).astype(FP8)

        x = draw_values(self.tokens, self.groups).astype(float)
        x[..., 0] = 448
        x = (x * 2.0 ** rng.integers(-9, -5, (*x.shape[:2], 1))).reshape(self.tokens, -1)
        values = np.full((self.experts, rows, self.groups, group_size), np.nan, FP8)
        scales = np.float32(rng.uniform(0.3, 2, values.shape[:3]) * self.inputs**-0.5 / 128)
        chosen = self.choose(rng)
        expected = np.zeros((*chosen.shape, self.outputs))
        for expert in np.unique(chosen):
            values[expert] = draw_values(rows, self.groups)
            dense = values[expert].astype(float) * scales[expert, ..., None]
            own = x[np.nonzero(chosen == expert)[0]]
            expected[chosen == expert] = self.product(
                own, dense.reshape(-1, self.outputs, self.inputs), expert
            )
        weights = Fp8Weights(values.reshape(-1, self.inputs), scales.reshape(-1, self.groups).T)
        return (
            x.astype(jnp.dtype(self.dtype)),
            jax.tree.map(jnp.asarray, weights),
            chosen,
        ), expected


CASES = {
    "one token": Case(1, 16, 3, outputs=64, inputs=448, gated=True),
    "fewer choices than experts": Case(3, 20, 2, inputs=64, dtype="float16"),
    "every expert, in full tiles": Case(16, 2, 2, outputs=256),
    "crowded experts": Case(45, 8, 2, gated=True, popular=3),
    "the largest tiles": Case(150, 3, 1, inputs=256, popular=2),
    "a shape that no kernel takes": Case(5, 4, 2, outputs=24, inputs=40, gated=True),
    "two panels to a band": Case(140, 2, 1, inputs=192, gated=True),
    "a GELU gate": Case(6, 4, 2, outputs=64, gated=True, gate="gelu"),
    "a clamped gate with biases": Case(6, 4, 2, gated=True, gate=CLAMPED, biased=True),
    "an odd number of panels": Case(6, 3, 1, outputs=192, inputs=192, biased=True),
    "FP8, an odd number of panels": Fp8Case(6, 3, 1, outputs=192, inputs=192, biased=True),
    "FP8 blocks, a clamped gate with biases": Fp8Case(
        4, 2, 1, outputs=64, inputs=256, gated=True, gate=CLAMPED, biased=True, groups=2
    ),
    "FP8, one token": Fp8Case(1, 16, 3, outputs=64, inputs=448, gated=True),
    "FP8, the largest tiles": Fp8Case(150, 3, 1, outputs=256, inputs=256, popular=2),
    "FP8 blocks, few tokens": Fp8Case(9, 6, 2, inputs=512, gated=True, groups=4),
    "FP8 blocks, the largest tiles": Fp8Case(150, 3, 1, outputs=256, inputs=384, groups=3),
    "FP8 groups that no kernel takes": Fp8Case(5, 4, 2, outputs=24, inputs=40, groups=5),
}
