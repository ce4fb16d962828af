"""All that lies between the QKV matmul and attention: QK-norm, RoPE and the cache write."""

import importlib

import chex
import jax
from jaxtyping import Array, Float, Int32

from pallas_kernels.backends import Backend
from pallas_kernels.paged_attention import Cache, QuantizedCache
from pallas_kernels.prepare_qkv.operands import HeadNorm, Rotation
from pallas_kernels.prepare_qkv.xla import norm_and_rotate

__all__ = ["HeadNorm", "Rotation", "norm_and_rotate", "prepare_qkv"]


def prepare_qkv(
    qkv: Float[Array, "tokens kv_heads qkv_heads head_dim"],
    norm: HeadNorm | None,
    rotation: Rotation,
    cache: Cache,
    cells: Int32[Array, " tokens"],
    *,
    backend: Backend = "xla",
) -> tuple[Float[Array, "tokens heads head_dim"], Cache]:
    """`qkv_heads` holds a KV head's query heads, then K and V. Returns the queries, and the cache
    with each token's keys and values at its cell."""
    tokens, kv_heads, qkv_heads, head_dim = qkv.shape
    chex.assert_shape(list(rotation), (tokens, head_dim // 2))
    chex.assert_shape(cells, (tokens,))
    if norm is not None:
        chex.assert_shape(norm.scales, (qkv_heads, head_dim))
    fused = backend == "hopper" and not isinstance(cache, QuantizedCache)
    if kv_heads == 1 and jax.__version_info__ < (0, 11, 1):
        fused = False  # That Mosaic GPU cannot load a slice with a single row.
    module = importlib.import_module(f"{__name__}.{backend if fused else 'xla'}")
    q, cache = module.prepare_qkv(qkv, norm, rotation, cache, cells)
    return q.reshape(tokens, -1, head_dim), cache
