"""Tokens that choose experts, and each choice's product in NumPy, which knows nothing of tiles."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.grouped_matmul import grouped_matmul, plan_groups
from tests.support.attention import assert_close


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

    def multiply(self, backend):
        def call(x, weights, chosen):
            groups = plan_groups(chosen, self.experts, backend)
            y = grouped_matmul(x[groups.token], weights, groups.expert, backend=backend)
            return y.reshape(-1, self.outputs)[groups.row]

        return jax.jit(call)

    def build(self):
        """The arguments, with NaN for the experts that nobody chose, and the right answer."""
        rng, dtype = np.random.default_rng(0), jnp.dtype(self.dtype)
        x = rng.standard_normal((self.tokens, self.inputs)).astype(dtype)
        shape = self.experts, 1 + self.gated, self.outputs, self.inputs
        weights = np.full(shape, np.nan, dtype)
        pool = rng.permutation(self.experts)[: self.popular]
        chosen = np.int32([rng.permutation(pool)[: self.chosen] for _ in x])
        expected = np.zeros((*chosen.shape, self.outputs))
        for expert in np.unique(chosen):
            weights[expert] = rng.normal(0, self.inputs**-0.5, shape[1:]).astype(dtype)
            own = x[np.nonzero(chosen == expert)[0]].astype(float)
            y = own @ weights[expert].astype(float).swapaxes(1, 2)
            expected[chosen == expert] = y[0] / (1 + np.exp(-y[0])) * y[1] if self.gated else y[0]
        return (x, weights, chosen), expected

    def check(self, backend):
        arguments, expected = self.build()
        assert_close(self.multiply(backend)(*arguments), expected, self.dtype)


CASES = {
    "one token": Case(1, 16, 3, outputs=64, inputs=448, gated=True),
    "fewer choices than experts": Case(3, 20, 2, inputs=64, dtype="float16"),
    "every expert, in full tiles": Case(16, 2, 2, outputs=256),
    "crowded experts": Case(45, 8, 2, gated=True, popular=3),
    "the largest tiles": Case(150, 3, 1, inputs=256, popular=2),
    "a shape that no kernel takes": Case(5, 4, 2, outputs=24, inputs=40, gated=True),
}
