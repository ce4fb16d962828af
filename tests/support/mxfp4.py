"""MXFP4 as checkpoints store it, in NumPy and with none of the product's code."""

import ml_dtypes
import numpy as np

E2M1 = ml_dtypes.float4_e2m1fn


def pack(dense):
    """[..., outputs, inputs] to the tensors `*_blocks` and `*_scales`."""
    groups = np.asarray(dense, float).reshape(*dense.shape[:-1], -1, 32)
    exponents = np.ceil(np.log2(abs(groups).max(axis=-1).clip(min=2.0**-100) / 6))
    codes = (groups / 2 ** exponents[..., None]).astype(E2M1).view(np.uint8)
    return codes[..., 0::2] + 16 * codes[..., 1::2], (exponents + 127).astype(np.uint8)


def unpack(blocks, scales):
    """To float32, [..., outputs, inputs]."""
    codes = np.stack([blocks % 16, blocks // 16], axis=-1).reshape(*scales.shape, 32)
    groups = codes.view(E2M1).astype(float) * 2 ** (scales[..., None] - 127.0)
    return groups.reshape(*scales.shape[:-1], -1).astype(np.float32)


def decode_plane(words, plane):
    """What the kernels' PTX makes of a plane, times 2 ** 126."""
    return (words >> 4 * plane & 15).astype(np.uint8).view(E2M1).astype(np.float32)
