"""All that lies between the QKV matmul and attention: QK-norm, RoPE and the cache write."""

import importlib
from types import ModuleType

import chex
import jax
from jaxtyping import Array, Float, Int32

from pallas_kernels.backends import Backend
from pallas_kernels.paged_attention import Cache, QuantizedCache
from pallas_kernels.prepare_qkv.operands import HeadNorm, Rotation
from pallas_kernels.prepare_qkv.xla import norm_and_rotate

__all__ = ["HeadNorm", "Rotation", "norm_and_rotate", "prepare_qkv", "prepare_queries"]


def prepare_qkv(
    qkv: Float[Array, "tokens kv_heads qkv_heads head_dim"],
    norm: HeadNorm | None,
    rotation: Rotation,
    cache: Cache,
    cells: Int32[Array, " tokens"],
    *,
    k_equals_v: bool = False,
    backend: Backend = "xla",
) -> tuple[Float[Array, "tokens heads head_dim"], Cache]:
    """`qkv_heads` holds a KV head's query heads, then K and V. Returns the queries, and the cache
    with each token's keys and values at its cell.

    With `k_equals_v` it ends at K, whose projection also serves as V's.
    """
    _check_shapes(qkv, norm, rotation)
    chex.assert_shape(cells, (len(qkv),))
    module = _module("xla" if isinstance(cache, QuantizedCache) else backend, qkv.shape[1])
    q, cache = module.prepare_qkv(qkv, norm, rotation, cache, cells, k_equals_v)
    return q.reshape(len(q), -1, q.shape[3]), cache


def prepare_queries(
    q: Float[Array, "tokens kv_heads group head_dim"],
    norm: HeadNorm | None,
    rotation: Rotation,
    *,
    backend: Backend = "xla",
) -> Float[Array, "tokens heads head_dim"]:
    """For a layer that attends to another layer's keys and values."""
    _check_shapes(q, norm, rotation)
    q = _module(backend, q.shape[1]).prepare_queries(q, norm, rotation)
    return q.reshape(len(q), -1, q.shape[3])


def _check_shapes(heads: Array, norm: HeadNorm | None, rotation: Rotation) -> None:
    chex.assert_shape(list(rotation), (len(heads), heads.shape[3] // 2))
    if norm is not None:
        chex.assert_shape(norm.scales, heads.shape[2:])


def _module(backend: Backend, kv_heads: int) -> ModuleType:
    fused = backend == "hopper"
    if kv_heads == 1 and jax.__version_info__ < (0, 11, 1):
        fused = False  # That Mosaic GPU cannot load a slice with a single row.
    return importlib.import_module(f"{__name__}.{backend if fused else 'xla'}")
