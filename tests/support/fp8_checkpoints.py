"""Packs a checkpoint into each FP8 format, byte by byte from the formats' definitions."""

import copy
import itertools
import json
import re
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
from safetensors.numpy import load_file

from tests.support.checkpoints import Checkpoint

# Several blocks in each direction, a last block that is short, and heads that four devices repeat.
SHAPE = {"hidden_size": 256, "intermediate_size": 320, "head_dim": 32, "spread": 0.08}


def e4m3(byte):
    """A sign, four bits of exponent with a bias of 7, and three of mantissa."""
    sign, exponent, mantissa = (-1) ** (byte >> 7), byte >> 3 & 15, byte & 7
    if (exponent, mantissa) == (15, 7):
        return np.nan
    return sign * (2 ** (exponent - 7) * (1 + mantissa / 8) if exponent else 2**-6 * mantissa / 8)


VALUES = np.array([e4m3(byte) for byte in range(256)])
FINITE_BYTES = np.flatnonzero(~np.isnan(VALUES)).astype(np.uint8)


def compressed(strategy, activations, **extra):
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    blocks = {"block_structure": [128, 128] if strategy == "block" else None}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": strategy, "dynamic": False} | blocks,
        "input_activations": fp8 | activations,
        "output_activations": None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        **extra,
    }


@dataclass(frozen=True)
class Scheme:
    config: dict
    scale_suffix: str
    tile: tuple  # The outputs and inputs that share a scale. None is all of them.
    scale_dtype: str = "float32"
    scalar_shape: tuple = ()
    activation_scale: str | None = None


_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
_STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
_WHOLE, _ROW, _BLOCK = (None, None), (1, None), (128, 128)
SCHEMES = {
    "block": Scheme(_BLOCKS | {"activation_scheme": "dynamic"}, "_scale_inv", _BLOCK),
    "ue8m0": Scheme(_BLOCKS | {"scale_fmt": "ue8m0"}, "_scale_inv", _BLOCK, "float8_e8m0fnu"),
    "ue8m0 as bytes": Scheme(_BLOCKS | {"scale_fmt": "ue8m0"}, "_scale_inv", _BLOCK, "uint8"),
    "tensor": Scheme(
        _STATIC | {"weight_block_size": None},
        "_scale_inv",
        _WHOLE,
        "bfloat16",
        activation_scale="activation_scale",
    ),
    "AutoFP8": Scheme(_STATIC, "_scale", _WHOLE, activation_scale="input_scale"),
    "FP8": Scheme(
        compressed(
            "tensor",
            {"strategy": "tensor", "dynamic": False},
            kv_cache_scheme={"num_bits": 8, "type": "float", "strategy": "tensor"},
        ),
        "_scale",
        _WHOLE,
        "bfloat16",
        (1,),
        "input_scale",
    ),
    "FP8_DYNAMIC": Scheme(
        compressed("channel", {"strategy": "token", "dynamic": True}), "_scale", _ROW, "bfloat16"
    ),
    "FP8_BLOCK": Scheme(
        compressed("block", {"strategy": "group", "group_size": 128, "dynamic": True}),
        "_scale",
        _BLOCK,
        "float16",
    ),
    "ModelOpt": Scheme(
        {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]},
        "_scale",
        _WHOLE,
        activation_scale="input_scale",
    ),
}


def random_matrix(scheme, shape, rng):
    """Random values and scales as a file holds them, and the weights that they stand for."""
    import torch

    steps = [size or whole for size, whole in zip(scheme.tile, shape, strict=True)]
    starts = [range(0, whole, step) for whole, step in zip(shape, steps, strict=True)]
    table = tuple(map(len, starts))
    if scheme.scale_dtype in ("float8_e8m0fnu", "uint8"):
        exponents = rng.integers(115, 118, table, np.uint8)
        stored = torch.tensor(exponents).view(getattr(torch, scheme.scale_dtype))
        scales = 2.0 ** (exponents.astype(int) - 127)
    else:
        stored = torch.tensor(rng.uniform(2e-4, 1e-3, table)).to(getattr(torch, scheme.scale_dtype))
        scales = stored.double().numpy()
    raw = rng.choice(FINITE_BYTES, shape)
    dense = VALUES[raw]
    for (i, row), (j, column) in itertools.product(*map(enumerate, starts)):
        dense[row : row + steps[0], column : column + steps[1]] *= scales[i, j]
    return torch.tensor(raw).view(torch.float8_e4m3fn), stored, dense.astype(np.float32)


def pack_checkpoint(source, folder, scheme, *, stacked=False, wanted=None):
    """Random FP8 layers in `folder`, and transformers' model with the same weights, dense."""
    import torch
    from safetensors.torch import save_file

    source.copy(folder, quantization_config=scheme.config)
    dense, rng = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    tensors = {name: torch.tensor(array) for name, array in dense.items()}
    for name in sorted(dense):
        layer = name.removesuffix(".weight")
        if layer == name or not (wanted(layer) if wanted else re.search(r"(_proj|\.w\d)$", layer)):
            continue
        tensors[name], scales, dense[name] = random_matrix(scheme, dense[name].shape, rng)
        if scheme.tile == _WHOLE:
            scales = scales.reshape(scheme.scalar_shape)
        tensors[name + scheme.scale_suffix] = scales
        if scheme.activation_scale:
            tensors[f"{layer}.{scheme.activation_scale}"] = torch.tensor(0.01)
        if scheme.config.get("kv_cache_scheme") and layer.endswith(("k_proj", "v_proj")):
            tensors[layer.replace("_proj", "_scale")] = torch.tensor(0.02)
    model = _with_weights(source, folder, dense)
    save_file(_stack_experts(tensors) if stacked else tensors, folder / "model.safetensors")
    return Checkpoint(folder, model)


def _with_weights(source, folder, dense):
    """Through a file, since transformers renames and stacks some tensors as it loads them."""
    from safetensors.numpy import save_file

    save_file(dense, folder / "model.safetensors")
    kernels = {"attn_implementation": "eager", "experts_implementation": "eager"}
    config = copy.deepcopy(source.model.config)
    return type(source.model).from_pretrained(folder, config=config, **kernels).eval()


def _stack_experts(tensors):
    """As transformers' FP8Experts holds them: each gate's rows, and scales, above those of up."""
    import torch

    stacked = {name: x for name, x in tensors.items() if ".experts." not in name}
    for experts in {name.split(".0.down_proj")[0] for name in tensors if ".0.down_proj" in name}:
        count = sum(
            name.startswith(experts) and name.endswith("up_proj.weight") for name in tensors
        )
        for parts in (("gate", "up"), ("down",)):
            name = f"{experts}.{'_'.join(parts)}_proj"
            for suffix in ("", "_scale_inv"):
                rows = [
                    torch.atleast_2d(tensors[f"{experts}.{i}.{part}_proj.weight{suffix}"])
                    for i in range(count)
                    for part in parts
                ]
                stacked[name + suffix] = torch.cat(rows).reshape(count, -1, rows[0].shape[1])
            if f"{experts}.0.down_proj.activation_scale" in tensors:
                stacked[f"{name}_activation_scale"] = torch.ones(count)
    return stacked


def round_rows(weight, group=None):
    """Scales each run of a row so that its largest weight is 448, and takes the nearest values."""
    import torch

    runs = torch.as_tensor(weight).split(group or weight.shape[-1], dim=-1)
    scales = [run.abs().amax(dim=-1, keepdim=True) / 448 for run in runs]
    pairs = zip(runs, scales, strict=True)
    return torch.cat([(run / s).to(torch.float8_e4m3fn).float() * s for run, s in pairs], dim=-1)


def rounded(checkpoint, group=None):
    """transformers' model, with the projections of its layers and experts rounded by torch."""
    model = copy.deepcopy(checkpoint.model)
    for name, weight in model.named_parameters():
        if name.removesuffix(".weight").endswith("_proj"):
            weight.data = round_rows(weight.data, group)
    return Checkpoint(checkpoint.folder, model)


def write_config(source, folder, quantization_config):
    """A folder without any weights."""
    config = source.config | {"quantization_config": quantization_config}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def logits_with_rounded_activations(checkpoint, tokens, group=None):
    """transformers' logits when the input of every projection is rounded to FP8 too."""
    import torch

    linear, parameters = torch.nn.functional.linear, checkpoint.model.named_parameters()
    # An expert's weight is a view of the stacked tensor, so the storage identifies it.
    projections = {w.untyped_storage().data_ptr() for name, w in parameters if "_proj" in name}

    def rounding_linear(x, weight, bias=None):
        is_fp8 = weight.untyped_storage().data_ptr() in projections
        return linear(round_rows(x, group) if is_fp8 else x, weight, bias)

    with patch("torch.nn.functional.linear", rounding_linear):
        return checkpoint.logits(tokens)
