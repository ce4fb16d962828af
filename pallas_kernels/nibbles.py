"""Four-bit codes, two to a byte along the last axis, the earlier one in the low half."""

from typing import TypeVar

import numpy as np
from jax import Array

Codes = TypeVar("Codes", Array, np.ndarray)


def pack_nibbles(codes: Codes) -> Codes:
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack_nibbles(packed: Codes) -> Codes:
    pairs = packed.__array_namespace__().stack([packed & 15, packed >> 4], axis=-1)
    return pairs.reshape(*packed.shape[:-1], -1)
