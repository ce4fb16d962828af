"""QK-norm, RoPE and the cache write at awkward sizes, and the same with NumPy's complex numbers."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.prepare_qkv import HeadNorm, Rotation, prepare_qkv
from tests.support.attention import assert_close


@dataclass(frozen=True)
class Case:
    tokens: int
    kv_heads: int
    group: int
    head_dim: int
    normed: bool = True
    dtype: str = "bfloat16"

    def prepare(self, backend):
        return jax.jit(partial(prepare_qkv, backend=backend))

    def build(self):
        rng, dtype, half = np.random.default_rng(0), jnp.dtype(self.dtype), self.head_dim // 2
        qkv = rng.normal(0, 3, (self.tokens, self.kv_heads, self.group + 2, 2 * half)).astype(dtype)
        scales = rng.uniform(0.5, 2, qkv.shape[2:]).astype(dtype)
        angles = rng.uniform(0, 7, (self.tokens, half))
        cache = rng.normal(size=(self.tokens + 9, 2 * self.kv_heads, 2 * half)).astype(dtype)
        cells = rng.permutation(len(cache))[: self.tokens].astype(np.int32)

        x = qkv.astype(float)
        if self.normed:
            x = x / np.sqrt((x**2).mean(axis=3, keepdims=True) + 0.5) * scales.astype(float)
        turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)[:, None, None]
        x = np.concatenate([turned.real, turned.imag], axis=3)
        written = cache.astype(float)
        written[cells, 0::2], written[cells, 1::2] = x[:, :, -2], qkv[:, :, -1]

        norm = HeadNorm(scales, 0.5) if self.normed else None
        rotation = Rotation(np.float32(np.cos(angles)), np.float32(np.sin(angles)))
        q = x[:, :, :-2].reshape(self.tokens, -1, 2 * half)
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
}
