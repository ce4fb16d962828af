"""Awkward ragged batches for latent attention, and the answers from dense NumPy attention."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.latent_attention import latent_attention, tile_size
from pallas_kernels.paged_attention import plan_decode, plan_ragged
from pallas_kernels.prepare_qkv import Rotation
from tests.support.attention import assert_close

ROPE_DIM = 64


@dataclass(frozen=True)
class Case:
    kv_lens: tuple[int, ...]
    query_lens: tuple[int, ...] | None = None  # None decodes.
    padding: int = 0
    heads: int = 20
    rank: int = 128
    page_size: int = 32
    dtype: str = "bfloat16"
    max_query_len: int | None = None
    scale: float = 0.07

    def attend(self, backend):
        def call(q_latent, q_rope, cache, query_lens, kv_lens, table):
            if self.query_lens is None:
                tiles = plan_decode(kv_lens, table, page_size=self.page_size)
            else:
                shape = {"page_size": self.page_size, "tokens": len(q_latent)}
                shape |= {"size": tile_size(self.heads), "max_query_len": self.max_query_len}
                tiles = plan_ragged(query_lens, kv_lens, table, **shape)
            options = {"scale": self.scale, "backend": backend}
            return latent_attention(q_latent, q_rope, cache, tiles, **options)

        return jax.jit(call)

    def build(self):
        """The arguments, with NaN in every cell that no sequence owns, and the right answer."""
        rng, page, width = np.random.default_rng(0), self.page_size, self.rank + ROPE_DIM
        query_lens = self.query_lens or (1,) * len(self.kv_lens)

        def normal(*shape):
            return rng.standard_normal(shape, np.float32).astype(jnp.dtype(self.dtype))

        most = -(-max(self.kv_lens) // page)
        table = rng.permutation(len(self.kv_lens) * most).reshape(-1, most).astype(np.int32) + 1
        q = normal(sum(query_lens) + self.padding, self.heads, width)
        cache = np.full(((table.size + 1) * page, 1, width), np.nan, q.dtype)
        expected, at = np.zeros((len(q), self.heads, self.rank)), 0
        for pages, queries, keys in zip(table, query_lens, self.kv_lens, strict=True):
            cells, positions = normal(keys, width), np.arange(keys)
            cache[pages[positions // page] * page + positions % page, 0] = cells
            pages[-(-keys // page) :] = 0
            if keys:
                expected[at : at + queries] = self._dense(q[at : at + queries], cells)
            at += queries
        lens = np.int32(query_lens), np.int32(self.kv_lens)
        return (*np.split(q, [self.rank], axis=2), cache, *lens, table), expected

    def check(self, backend):
        arguments, expected = self.build()
        assert_close(self.attend(backend)(*arguments), expected, self.dtype)

    def _dense(self, q, cells):
        """`q` holds the last tokens of the sequence that has these cells."""
        q, cells, keys = q.astype(np.float64), cells.astype(np.float64), np.arange(len(cells))
        visible = keys <= keys[-len(q) :, None, None]
        weights = np.where(visible, np.exp(q @ cells.T * self.scale), 0)
        return weights @ cells[:, : self.rank] / weights.sum(axis=2, keepdims=True)


@dataclass(frozen=True)
class RowCase:
    """For the kernel that prepares a single token."""

    heads: int
    rank: int
    nope_dim: int
    query_rank: int
    dtype: str = "bfloat16"

    def prepare(self):
        from pallas_kernels.latent_attention.single_row import prepare_row

        return jax.jit(partial(prepare_row, norm_eps=0.1))

    def build(self):
        rng, heads, rank = np.random.default_rng(0), self.heads, self.rank

        def normal(*shape):
            return rng.standard_normal(shape, np.float32).astype(jnp.dtype(self.dtype))

        angles = rng.uniform(0, 6, (1, ROPE_DIM // 2)).astype(np.float32)

        def rotated(x):
            pairs = (x[..., :32] + 1j * x[..., 32:]) * np.exp(1j * angles[0])
            return np.concatenate([pairs.real, pairs.imag], axis=-1)

        q, cache = normal(heads, self.nope_dim + ROPE_DIM), normal(16, 1, rank + ROPE_DIM)
        latents, scale = normal(self.query_rank + rank + ROPE_DIM), normal(rank)
        expansion = normal(heads * (self.nope_dim + 8), rank)
        rotation = Rotation(np.cos(angles), np.sin(angles))
        arguments = q, latents, expansion, scale, rotation, cache, np.int32([5])

        q, latents, expansion, scale, cache = map(np.float64, (q, latents, expansion, scale, cache))
        latent, key = np.split(latents[self.query_rank :], [rank])
        cache[5, 0] = np.append(latent / np.sqrt(np.mean(latent**2) + 0.1) * scale, rotated(key))
        keys = expansion[: heads * self.nope_dim].reshape(heads, -1, rank)
        parts = np.einsum("hk,hkl->hl", q[:, :-ROPE_DIM], keys), rotated(q[:, -ROPE_DIM:])
        return arguments, (*(np.pad(x, ((0, -heads % 8), (0, 0)), "edge") for x in parts), cache)


ROW_CASES = {
    "three heads": RowCase(3, 128, 128, 64),
    "no latent for queries, half precision": RowCase(8, 128, 64, 0, "float16"),
}
PUBLISHED_ROWS = {"GLM": RowCase(20, 512, 192, 768), "Moonlight": RowCase(16, 512, 128, 0)}
CASES = {
    "decode as GLM-4.7-Flash, with padding": Case((130, 0, 64), rank=512),
    "one token, three heads, half precision": Case((70,), heads=3, page_size=16, dtype="float16"),
    # The ring of two stages wraps around only if a split has three blocks.
    "decode in long splits": Case((1100,), heads=16, page_size=256),
    "decode, heads in two tiles": Case((66, 5), heads=128, page_size=48),
    "heads that leave no room to align": Case((20, 7), (2, 1), heads=62, rank=256),
    "mixed, five heads": Case((70, 90, 3, 0), (1, 25, 3, 0), padding=3, heads=5, page_size=64),
    "a prompt across blocks, in whole tiles": Case((67,), (7,), padding=2),
    "drafts": Case((130, 65), (4, 2), padding=2, max_query_len=4),
    "too many tiles to split": Case((200, 3), (1, 2), padding=30, heads=96),
}
