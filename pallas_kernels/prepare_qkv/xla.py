"""In plain jax.numpy: the path of every backend but hopper, and of every quantized cache."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.paged_attention import Cache, write_cache
from pallas_kernels.prepare_qkv.operands import HeadNorm, Rotation


def prepare_qkv(
    qkv: Array, norm: HeadNorm | None, rotation: Rotation, cache: Cache, cells: Array
) -> tuple[Array, Cache]:
    qkv = norm_and_rotate(qkv, norm, rotation)
    kv = qkv[:, :, -2:].reshape(len(qkv), -1, qkv.shape[3])
    return qkv[:, :, :-2], write_cache(cache, kv, cells)


def norm_and_rotate(qkv: Array, norm: HeadNorm | None, rotation: Rotation) -> Array:
    qkv_heads, wide = qkv.shape[2], qkv.astype(jnp.float32)
    if norm is not None:
        wide *= lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + norm.eps)
        wide *= norm.scales
    rotation = Rotation(*(table[:, None, None] for table in rotation))
    turned = jnp.concatenate(rotation.turn(*jnp.split(wide, 2, axis=-1)), axis=-1)
    # Turning V as well, and then putting it back, spares a kernel that would slice it off.
    return jnp.where(jnp.arange(qkv_heads)[:, None] < qkv_heads - 1, turned.astype(qkv.dtype), qkv)
