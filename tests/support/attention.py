"""Awkward ragged batches, and dense NumPy attention that knows nothing of pages or tiles."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.paged_attention import (
    NO_PART,
    QuantizedCache,
    SharedPrefixes,
    paged_attention,
    plan_decode,
    plan_ragged,
    plan_shared,
    tile_rows,
    tokens_per_tile,
    unravel,
)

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
    sinks: bool = False
    double_tiles: bool = False
    max_query_len: int | None = None
    # The sequences, first key and end of each shared tile. Earlier keys come first.
    shared: tuple[tuple[tuple[int, ...], int, int], ...] | None = None

    @property
    def tile_tokens(self):
        return tokens_per_tile(self.group, tile_rows(self.head_dim))

    def sink_logits(self):
        """From one that takes most of the weight to one that takes none."""
        if not self.sinks:
            return None
        logits = np.random.default_rng(1).uniform(1, 7, self.kv_heads * self.group)
        logits[-1] = -np.inf
        return logits.astype(jnp.dtype(self.dtype))

    def attend(self, backend):
        def call(q, cache, query_lens, kv_lens, table):
            if self.query_lens is None:
                tiles = plan_decode(kv_lens, table, page_size=self.page_size)
            else:
                size = self.tile_tokens * (1 + (self.double_tiles and backend == "hopper"))
                shape = {"page_size": self.page_size, "tokens": len(q), "size": size}
                tiles = plan_ragged(
                    query_lens, kv_lens, table, **shape, max_query_len=self.max_query_len
                )
            if self.shared is not None:
                seq, offset = unravel(query_lens, jnp.arange(len(q)))
                position = (kv_lens - query_lens)[seq] + offset
                tiles = replace(tiles, shared=plan_shared(self.prefixes(), position, seq))
            sinks = jnp.asarray(self.sink_logits()) if self.sinks else None
            return paged_attention(
                q, cache, tiles, window=self.window, scale=self.scale, sinks=sinks, backend=backend
            )

        return jax.jit(call)

    def prefixes(self):
        lens = self.query_lens or (1,) * len(self.kv_lens)
        starts, size = np.cumsum((0, *lens)), self.tile_tokens
        token = np.zeros((len(self.shared) + 2, size), np.int32)  # Two tiles are spare.
        first_key, end_key = np.zeros((2, len(token)), np.int32)
        shared_len, places = np.zeros(len(lens), np.int32), np.full((len(lens), 4), NO_PART)
        for tile, (seqs, first, end) in enumerate(self.shared):
            members = []
            for seq in seqs:
                assert shared_len[seq] == first
                places[seq, list(places[seq]).index(NO_PART)] = tile * size + len(members)
                members += range(starts[seq], starts[seq + 1])
                shared_len[seq] = end
            token[tile] = members + members[-1:] * (size - len(members))
            first_key[tile], end_key[tile] = first, end
        return SharedPrefixes(*map(jnp.int32, (token, first_key, end_key, shared_len, places)))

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
        kvs = [normal(keys, *cache.shape[1:]) for keys in self.kv_lens]
        for (leader, *others), first, end in self.shared or ():
            for seq in others:
                kvs[seq][first:end] = kvs[leader][first:end]
                table[seq, first // page : end // page] = table[leader, first // page : end // page]
        for pages, queries, kv in zip(table, query_lens, kvs, strict=True):
            keys, positions = len(kv), np.arange(len(kv))
            cache[pages[positions // page] * page + positions % page] = kv
            pages[-(-keys // page) :] = 0
            if self.window:
                pages[: max(keys - queries + 1 - self.window, 0) // page] = 0
            if keys:
                kv = quantize(kv, self.bits)[1] if self.bits else kv
                expected[at : at + queries] = dense_attention(
                    q[at : at + queries], kv, self.window, self.scale, self.sink_logits()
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


def dense_attention(q, kv, window=None, scale=None, sinks=None):
    """`q` holds the last tokens of the sequence whose keys and values are `kv`."""
    q, kv = q.astype(np.float64).swapaxes(0, 1), kv.astype(np.float64).swapaxes(0, 1)
    k, v = (kv[part::2].repeat(2 * len(q) // len(kv), axis=0) for part in (0, 1))
    keys = np.arange(k.shape[1])
    distance = keys[-q.shape[1] :, None] - keys
    visible = (distance >= 0) & (distance < (window or np.inf))
    weights = np.where(visible, np.exp(q @ k.swapaxes(1, 2) * (scale or q.shape[2] ** -0.5)), 0)
    total = weights.sum(axis=2, keepdims=True)
    if sinks is not None:
        total += np.exp(sinks.astype(np.float64))[:, None, None]
    return (weights @ v / total).swapaxes(0, 1)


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
    "double tiles": Case(
        (300, 70, 129, 0), (41, 1, 32, 0), padding=6, group=4, page_size=32, double_tiles=True
    ),
    "double tiles, six heads": Case(
        (200, 30), (19, 30), kv_heads=2, group=6, head_dim=128, page_size=256, double_tiles=True
    ),
    "nothing shared": Case((70, 3), shared=()),
    "groups under an instruction": Case(
        (200, 50, 161, 97, 170, 0),
        group=3,
        page_size=32,
        shared=(((0, 2, 3, 4), 0, 96), ((4, 0, 2), 96, 160)),
    ),
    "a prefix in splits": Case(
        (400, 385),
        kv_heads=2,
        group=4,
        head_dim=128,
        page_size=64,
        shared=(((0, 1), 0, 128), ((0, 1), 128, 256), ((0, 1), 256, 384)),
    ),
    "shared in a window": Case(
        (260, 150, 190, 131), window=70, shared=(((0, 1, 2, 3), 0, 48), ((0, 1, 2, 3), 48, 128))
    ),
    "shared beside a prompt": Case(
        (100, 90, 85, 140), (3, 40, 5, 1), padding=3, group=7, shared=(((0, 2, 3), 0, 80),)
    ),
    "shared chunks in a window": Case(
        (100, 140), (4, 3), group=8, head_dim=256, window=60, shared=(((1, 0), 0, 96),)
    ),
    "shared beside double tiles": Case(
        (100, 90, 140), (3, 40, 1), group=4, double_tiles=True, shared=(((0, 2), 0, 80),)
    ),
    "sinks, decode in splits": Case((300, 0, 3), kv_heads=2, group=8, window=128, sinks=True),
    "sinks, shared beside a prompt": Case(
        (100, 90, 85), (3, 12, 1), padding=3, group=7, sinks=True, shared=(((0, 2), 0, 80),)
    ),
    "sinks, double tiles of an odd size": Case(
        (150, 3), (11, 3), group=8, sinks=True, double_tiles=True, max_query_len=11
    ),
    "drafts in splits": Case(
        (200, 66, 0), (4, 3, 0), padding=5, kv_heads=2, group=3, sinks=True, max_query_len=4
    ),
    "drafts, shared in a window": Case(
        (100, 130), (2, 3), padding=1, window=60, max_query_len=3, shared=(((1, 0), 0, 96),)
    ),
    "drafts that overflow a tile": Case((130, 6), (6, 5), padding=1, group=16, max_query_len=6),
    "heads of 512, decode": Case((130, 0, 5), kv_heads=2, group=8, head_dim=512, page_size=32),
    "heads of 512, prompt": Case((70, 5), (7, 2), padding=1, group=8, head_dim=512, scale=0.03),
    "heads of 512, shared": Case(
        (100, 140), (3, 1), group=3, head_dim=512, window=60, sinks=True, shared=(((1, 0), 0, 96),)
    ),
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
        ("groups under an instruction", 8),
        ("shared chunks in a window", 4),
        ("sinks, decode in splits", 8),
        ("heads of 512, decode", 8),
        ("heads of 512, shared", 4),
    )
} | {"a prompt on many heads, int8": Case((70,), (70,), kv_heads=5, group=1, page_size=64, bits=8)}
