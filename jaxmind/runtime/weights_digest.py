"""A checksum of every weight that a model holds now. It is taken on the devices, in one pass."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt32

from jaxmind.layers.lora import base_weights
from jaxmind.models.decoder import Decoder
from jaxmind.runtime.devices import own_jax_settings


def describe_weights(model: Decoder) -> list[tuple[str, tuple[int, ...], int]]:
    """The dtype, shape and checksum of each parameter, as it is laid out for its devices.
    An MTP head is left out, since it decides no result."""
    model = jax.tree.map(lambda weight: weight, model)
    model.mtp = None
    params = base_weights(model)
    with own_jax_settings(model.placement):
        sums = jax.device_get([checksum(param) for param in params])
    return [(p.dtype.name, p.shape, int(total)) for p, total in zip(params, sums, strict=True)]


@jax.jit
def checksum(param: Array) -> UInt32[Array, ""]:
    """A sum of integers is exact in any order. Each term hashes a value with its position."""
    bits = jax.lax.bitcast_convert_type(param, jnp.dtype(f"uint{8 * param.dtype.itemsize}"))
    position = jnp.zeros((), jnp.uint32)
    for axis, size in enumerate(param.shape):
        position = position * size + jax.lax.broadcasted_iota(jnp.uint32, param.shape, axis)
    return jnp.sum(_mix(bits.astype(jnp.uint32) ^ _mix(position)), dtype=jnp.uint32)


def _mix(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finalizer: any changed bit changes about half of the result's."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
