"""Awkward ragged batches, and dense NumPy attention that knows nothing of pages or tiles."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.paged_attention import QuantizedCache, paged_attention, plan_decode, plan_ragged

TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}


@dataclass(frozen=True)
class Case:
    kv_lens: tuple[int, ...]
    query_lens: tuple[int, ...] | None = None  # None decodes.
    padding: int = 0
    kv_heads: int = 1
    group: int = 2
    head_dim: int = 64
    page_size: int = 16
    window: int | None = None
    dtype: str = "bfloat16"
    bits: int = 0
    scale: float | None = None

    def attend(self, backend):
        def call(q, cache, query_lens, kv_lens, table):
            if self.query_lens is None:
                tiles = plan_decode(kv_lens, table, page_size=self.page_size)
            else:
                shape = {"page_size": self.page_size, "tokens": len(q), "group": self.group}
                tiles = plan_ragged(query_lens, kv_lens, table, **shape)
            return paged_attention(
                q, cache, tiles, window=self.window, scale=self.scale, backend=backend
            )

        return jax.jit(call)

    def build(self):
        """The arguments, with NaN in every cell that no sequence owns, and the right answer."""
        rng, page = np.random.default_rng(0), self.page_size
        query_lens = self.query_lens or (1,) * len(self.kv_lens)

        def normal(*shape):
            return rng.standard_normal(shape, np.float32).astype(jnp.dtype(self.dtype))

        width = -(-max(self.kv_lens) // page)
        table = rng.permutation(len(self.kv_lens) * width).reshape(-1, width).astype(np.int32) + 1
        q = normal(sum(query_lens) + self.padding, self.kv_heads * self.group, self.head_dim)
        cache = np.full(
            ((table.size + 1) * page, 2 * self.kv_heads, self.head_dim), np.nan, q.dtype
        )
        expected, at = np.zeros(q.shape), 0
        for pages, queries, keys in zip(table, query_lens, self.kv_lens, strict=True):
            kv, positions = normal(keys, *cache.shape[1:]), np.arange(keys)
            cache[pages[positions // page] * page + positions % page] = kv
            pages[-(-keys // page) :] = 0
            if self.window:
                pages[: max(keys - queries + 1 - self.window, 0) // page] = 0
            if keys:
                kv = quantize(kv, self.bits)[1] if self.bits else kv
                expected[at : at + queries] = dense_attention(
                    q[at : at + queries], kv, self.window, self.scale
                )
            at += queries
        cache = quantize(cache, self.bits)[0] if self.bits else cache
        return (q, cache, np.int32(query_lens), np.int32(self.kv_lens), table), expected

    def check(self, backend):
        arguments, expected = self.build()
        assert_close(self.attend(backend)(*arguments), expected, self.dtype)


def quantize(kv, bits):
    """By TurboMind's formulas: what is stored, and the values that it stands for."""
    wide, top = kv.astype(np.float32), 2**bits - 1
    zero = wide.min(axis=-1, keepdims=True)
    scale = (
        (np.ptp(wide, axis=-1, keepdims=True) / np.float32(top)).astype(kv.dtype).astype(np.float32)
    )
    with np.errstate(invalid="ignore"):
        codes = np.nan_to_num(np.rint((wide - zero) / scale)).clip(0, top).astype(np.uint8)
    planes = np.split(codes.astype(np.uint16), 16 // bits, axis=-1)
    stored = sum(plane << bits * index for index, plane in enumerate(planes))
    ranges = np.concatenate([scale, zero], axis=-1).astype(kv.dtype)
    return QuantizedCache(stored, ranges), codes * scale + zero


def dense_attention(q, kv, window=None, scale=None):
    """`q` holds the last tokens of the sequence whose keys and values are `kv`."""
    q, kv = q.astype(np.float64).swapaxes(0, 1), kv.astype(np.float64).swapaxes(0, 1)
    k, v = (kv[part::2].repeat(2 * len(q) // len(kv), axis=0) for part in (0, 1))
    keys = np.arange(k.shape[1])
    distance = keys[-q.shape[1] :, None] - keys
    visible = (distance >= 0) & (distance < (window or np.inf))
    weights = np.where(visible, np.exp(q @ k.swapaxes(1, 2) * (scale or q.shape[2] ** -0.5)), 0)
    return (weights @ v / weights.sum(axis=2, keepdims=True)).swapaxes(0, 1)


def assert_close(actual, expected, dtype):
    """Head by head and token by token, so that one wrong row cannot hide among many."""
    error = np.linalg.norm(np.asarray(actual, np.float64) - expected, axis=-1)
    np.testing.assert_array_less(
        error, TOLERANCE[dtype] * np.linalg.norm(expected, axis=-1) + 1e-30
    )


CASES = {
    "decode with padding": Case((130, 0, 5, 64), head_dim=128, page_size=256),
    "decode in splits": Case((700,), kv_heads=2, group=4, page_size=64),
    "decode in a window": Case((200, 7), group=4, page_size=32, window=70),
    "decode behind freed pages": Case((120, 250), window=20, scale=0.2),
    "decode in half precision": Case((65, 1), group=1, page_size=128, dtype="float16"),
    "decode, twenty heads": Case((70, 3), kv_heads=2, group=20, head_dim=256, page_size=48),
    "prompt, a token to a tile": Case((20, 5), (3, 2), padding=1, group=40),
    "group wider than a tile": Case((200, 7), group=66, page_size=32, window=70),
    "whole prompt": Case((70,), (70,), padding=58, group=1, head_dim=128, page_size=64),
    "mixed, seven heads": Case((70, 90, 3, 0), (1, 20, 3, 0), padding=8, group=7),
    "chunk in a window": Case(
        (150, 100), (40, 1), group=3, head_dim=256, page_size=48, window=50, scale=0.05
    ),
    "window of one": Case((20, 9), (20, 2), kv_heads=2, window=1),
    "short chunk, long context": Case((600,), (3,), padding=1, group=8, page_size=256),
}
QUANTIZED_CASES = {
    f"{name}, int{bits}": replace(CASES[name], bits=bits)
    for name, bits in (
        ("decode with padding", 8),
        ("decode in splits", 4),
        ("decode behind freed pages", 8),
        ("decode in half precision", 4),
        ("mixed, seven heads", 8),
        ("chunk in a window", 4),
    )
} | {"a prompt on many heads, int8": Case((70,), (70,), kv_heads=5, group=1, page_size=64, bits=8)}
