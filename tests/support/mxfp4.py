"""MXFP4 as checkpoints store it, in NumPy and with none of the product's code."""

import copy

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.support.checkpoints import Checkpoint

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


def pack_checkpoint(source, folder):
    """`source` with its experts in MXFP4 in `folder`, and transformers' model with the same
    weights, dense."""
    import torch

    source.copy(folder, quantization_config={"quant_method": "mxfp4"})
    model, tensors = copy.deepcopy(source.model), {}
    for name, weight in model.state_dict().items():
        if name.endswith((".experts.gate_up_proj", ".experts.down_proj")):
            if model.config.model_type == "gpt_oss":  # Dense, they are inputs by outputs.
                weight = weight.mT
            blocks, scales = pack(weight.contiguous().numpy())
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            weight.copy_(torch.tensor(unpack(blocks, scales)))
        else:
            tensors[name] = weight.numpy()
    save_file(tensors, folder / "model.safetensors")
    return Checkpoint(folder, model)
