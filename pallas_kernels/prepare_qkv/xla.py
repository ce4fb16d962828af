"""In plain jax.numpy: the path of every backend but hopper, and of every quantized cache."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.paged_attention import Cache, write_cache
from pallas_kernels.prepare_qkv.operands import HeadNorm, Rotation


def prepare_qkv(
    qkv: Array,
    norm: HeadNorm | None,
    rotation: Rotation,
    cache: Cache,
    cells: Array,
    k_equals_v: bool,
) -> tuple[Array, Cache]:
    qkv = norm_and_rotate(qkv, norm, rotation, k_equals_v=k_equals_v)
    kv = qkv[:, :, -2:].reshape(len(qkv), -1, qkv.shape[3])
    return qkv[:, :, :-2], write_cache(cache, kv, cells)


def prepare_queries(q: Array, norm: HeadNorm | None, rotation: Rotation) -> Array:
    return _transform(q, norm, rotation)[0].astype(q.dtype)


def norm_and_rotate(
    qkv: Array, norm: HeadNorm | None, rotation: Rotation, *, k_equals_v: bool = False
) -> Array:
    """Each KV head's queries, K and V, as attention takes them. See `prepare_qkv`."""
    qkv_heads = qkv.shape[2]
    turned, unscaled = _transform(qkv, norm, rotation)
    values = unscaled.astype(qkv.dtype) if norm is not None and norm.values else qkv
    if k_equals_v:
        return jnp.concatenate([turned.astype(qkv.dtype), values[:, :, -1:]], axis=2)
    # Turning V as well, and then putting it back, spares a kernel that would slice it off.
    is_turned = jnp.arange(qkv_heads)[:, None] < qkv_heads - 1
    return jnp.where(is_turned, turned.astype(qkv.dtype), values)


def _transform(heads: Array, norm: HeadNorm | None, rotation: Rotation) -> tuple[Array, Array]:
    """Every head in float32: normalised, scaled and turned, and then only normalised."""
    wide = unscaled = heads.astype(jnp.float32)
    if norm is not None:
        unscaled = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + norm.eps)
        wide = unscaled * norm.scales
    rotation = Rotation(*(table[:, None, None] for table in rotation))
    return jnp.concatenate(rotation.turn(*jnp.split(wide, 2, axis=-1)), axis=-1), unscaled
