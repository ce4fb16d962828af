"""QK-norm, RoPE and the cache write at awkward sizes, and the same with NumPy's complex numbers."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.prepare_qkv import HeadNorm, Rotation, prepare_qkv, prepare_queries
from tests.support.attention import assert_close


@dataclass(frozen=True)
class Case:
    tokens: int
    kv_heads: int
    group: int
    head_dim: int
    normed: bool = True
    dtype: str = "bfloat16"
    normed_values: bool = False
    projected: str = "qkv"  # "qk" if K's projection is also V's, and "q" if the cache is another's.

    def prepare(self, backend):
        def only_queries(q, norm, rotation, cache, cells):
            return prepare_queries(q, norm, rotation, backend=backend), cache

        if self.projected == "q":
            return jax.jit(only_queries)
        return jax.jit(partial(prepare_qkv, k_equals_v=self.projected == "qk", backend=backend))

    def build(self):
        rng, dtype, half = np.random.default_rng(0), jnp.dtype(self.dtype), self.head_dim // 2
        members = self.group + len(self.projected) - 1
        qkv = rng.normal(0, 3, (self.tokens, self.kv_heads, members, 2 * half)).astype(dtype)
        scales = rng.uniform(0.5, 2, qkv.shape[2:]).astype(dtype)
        angles = rng.uniform(0, 7, (self.tokens, half))
        cache = rng.normal(size=(self.tokens + 9, 2 * self.kv_heads, 2 * half)).astype(dtype)
        cells = rng.permutation(len(cache))[: self.tokens].astype(np.int32)

        x = qkv.astype(float)
        unit = x / np.sqrt((x**2).mean(axis=3, keepdims=True) + 0.5)
        values = (unit if self.normed_values else x)[:, :, -1]
        if self.normed:
            x = unit * scales.astype(float)
        turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)[:, None, None]
        x = np.concatenate([turned.real, turned.imag], axis=3)
        written = cache.astype(float)
        if self.projected != "q":
            written[cells, 0::2], written[cells, 1::2] = x[:, :, self.group], values

        norm = HeadNorm(scales, 0.5, self.normed_values) if self.normed else None
        rotation = Rotation(np.float32(np.cos(angles)), np.float32(np.sin(angles)))
        q = x[:, :, : self.group].reshape(self.tokens, -1, 2 * half)
        return (qkv, norm, rotation, cache, cells), (q, written)

    def check(self, backend):
        arguments, expected = self.build()
        for ours, right in zip(self.prepare(backend)(*arguments), expected, strict=True):
            assert_close(ours, right, self.dtype)


CASES = {
    "one token": Case(1, 8, 2, 128),
    "three narrow heads": Case(5, 3, 3, 64, normed=False),
    "two wide heads": Case(3, 2, 7, 256, dtype="float16"),
    "a single head": Case(4, 1, 1, 128),
    "four narrow heads": Case(2, 4, 1, 64),
    "normalised values": Case(2, 8, 2, 256, normed_values=True),
    "heads of 512, K equal to V": Case(2, 2, 8, 512, normed_values=True, projected="qk"),
    "K equal to V, without norms": Case(2, 3, 1, 64, normed=False, projected="qk"),
    "only queries, one head of 512": Case(2, 1, 4, 512, projected="q"),
}
