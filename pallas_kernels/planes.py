"""The packing that kernels read: a vector is cut into equal runs, its *planes*, which lie side by
side in 16-bit words, the first in the lowest bits.

A shift and a mask then turn consecutive words into consecutive elements, and words reach the
tensor cores by the same path as floats. Neighbours in one word would have to change threads.
"""

import operator
from functools import reduce

from pallas_kernels.nibbles import Codes


def pack_planes(codes: Codes, bits: int) -> Codes:
    """Along the last axis, for unsigned codes of 4 or 8 bits."""
    planes = codes.reshape(*codes.shape[:-1], 16 // bits, -1)
    shifted = (planes[..., p, :].astype("uint16") << p * bits for p in range(16 // bits))
    return reduce(operator.or_, shifted)


def unpack_planes(words: Codes, bits: int) -> Codes:
    shifts = words.__array_namespace__().arange(0, 16, bits, dtype=words.dtype)
    return (words[..., None, :] >> shifts[:, None] & 2**bits - 1).reshape(*words.shape[:-1], -1)
