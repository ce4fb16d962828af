"""Tokens that go to their experts and back, and the same in NumPy. Expert e multiplies by e + 1."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import routing
from tests.support.attention import assert_close


@dataclass(frozen=True)
class Case:
    tokens: int
    experts: int
    top_k: int
    hidden: int = 128
    normalised: bool = True
    popular: int = 0  # So many experts are preferred to all others.
    padding: int = 0  # So many of the tokens choose no expert.
    residual: bool = False
    dtype: str = "bfloat16"
    scored: bool = False  # Whether scores of their own weigh the experts, in place of a softmax.
    held: range | None = None  # Only these experts count, as on one of several devices.

    def route(self, backend):
        def call(x, logits, live, scores):
            choice = {"top_k": self.top_k, "normalised": self.normalised, "scores": scores}
            held = self.held or range(self.experts)
            if self.held:
                choice["held"] = routing.HeldExperts(jnp.int32(held.start), len(held))
            tiles, routes = routing.dispatch(x, logits, live, **choice, backend=backend)
            # As in the grouped matmul, nothing is computed from the first spare tile on.
            is_computed = jnp.cumsum(routes.expert >= len(held)) == 0
            factor = jnp.where(is_computed, held.start + routes.expert + 1, jnp.nan)
            y = (tiles * factor[:, None, None]).astype(x.dtype)
            return routing.combine(y, routes, x if self.residual else None, backend=backend)

        return jax.jit(call)

    def build(self):
        """The arguments and the right answer. Logits often tie, and some rows are all negative."""
        rng = np.random.default_rng(0)
        x = rng.standard_normal((self.tokens, self.hidden)).astype(jnp.dtype(self.dtype))
        logits = rng.integers(-12, 12, (self.tokens, self.experts)) / 4
        logits -= np.arange(self.tokens)[:, None] % 5
        logits[:, rng.permutation(self.experts)[: self.popular]] += 8
        live = rng.permutation(self.tokens) >= self.padding
        chosen = np.argsort(-logits, axis=1, kind="stable")[:, : self.top_k]
        shares = np.exp(np.take_along_axis(logits, chosen, axis=1))
        total = (shares if self.normalised else np.exp(logits)).sum(axis=1)
        scores = np.float32(rng.uniform(0, 1, logits.shape)) if self.scored else None
        if self.scored:
            shares = np.take_along_axis(scores, chosen, axis=1)
            total = shares.sum(axis=1) if self.normalised else 1
        shares = shares * np.isin(chosen, self.held or range(self.experts))
        factor = live * (shares * (chosen + 1)).sum(axis=1) / total + self.residual
        return (x, np.float32(logits), live, scores), x.astype(float) * factor[:, None]

    def check(self, backend):
        arguments, expected = self.build()
        assert_close(self.route(backend)(*arguments), expected, self.dtype)


CASES = {
    "one token": Case(1, 128, 8, hidden=2048, residual=True),
    "padding": Case(8, 32, 3, hidden=384, padding=3, residual=True),
    "crowded tiles": Case(24, 32, 8, popular=9, padding=1),
    "many experts": Case(12, 256, 6),
    "an odd number of tokens": Case(5, 32, 2, padding=2),
    "weights among all experts": Case(6, 64, 2, normalised=False, dtype="float16"),
    "scores": Case(8, 160, 8, padding=2, scored=True),
    "one token's scores as they are": Case(1, 128, 8, normalised=False, scored=True),
    "an odd number of panels": Case(8, 32, 4, hidden=320, padding=1, residual=True),
    "an odd number of panels and tokens": Case(3, 32, 4, hidden=192, padding=1),
    "only padding": Case(4, 32, 2, padding=4),
    "shapes that no kernel takes": Case(37, 6, 2, hidden=40, padding=5),
    "one token, some experts": Case(1, 32, 8, held=range(8, 24)),
    "some experts": Case(8, 32, 3, padding=2, held=range(8, 16)),
    "the last experts, an odd number of tokens": Case(5, 32, 4, padding=1, held=range(22, 33)),
    "no experts": Case(4, 32, 2, padding=1, held=range(32, 34)),
}


def choose_despite_nan(backend):
    """The experts of tokens whose logits are NaN of either sign, or infinite."""
    bits = np.uint32([0x7FC00000, 0xFFFFFFFF, 0x7F800000, 0xFF800000])
    logits = np.repeat(bits.view(np.float32)[:, None], 32, axis=1)
    x, live = jnp.ones((4, 128), jnp.bfloat16), jnp.ones(4, bool)
    tiles, routes = routing.dispatch(
        x, jnp.asarray(logits), live, top_k=4, normalised=True, backend=backend
    )
    return routes.expert[routes.row // tiles.shape[1]].tolist()
