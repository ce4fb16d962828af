"""Packs a checkpoint into each int4 format, word by word from the formats' definitions."""

import copy
import json

import numpy as np
from safetensors.numpy import load_file, save_file

from jaxmind.checkpoint.finding import find_model
from jaxmind.checkpoint.loader import open_checkpoint
from jaxmind.config import EngineConfig
from jaxmind.models.families import read_spec
from tests.support.checkpoints import Checkpoint, random_prompts
from tests.support.turbomind import run, runner, start

# Widths that hold whole groups, with heads that four devices must repeat and pad.
SHAPE = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "spread": 0.1}
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
[PROMPT] = random_prompts(12)


def words(values, axis, order=range(8)):
    """Eight values along `axis` become an int32, whose nibble i holds value `order[i]`."""
    values = np.moveaxis(np.asarray(values, np.int64), axis, -1)
    values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % 8)])
    packed = sum(values[..., element::8] * 16**nibble for nibble, element in enumerate(order))
    return np.ascontiguousarray(np.moveaxis(packed.astype(np.uint32).view(np.int32), -1, axis))


def awq(q, zeros, scales, _):
    return {
        "qweight": words(q.T, 1, AWQ_ORDER),
        "qzeros": words(zeros.T, 1, AWQ_ORDER),
        "scales": scales.T,
    }


def gptq_v2(q, zeros, scales, groups):
    return {
        "qweight": words(q.T, 0),
        "qzeros": words(zeros.T, 1),
        "scales": scales.T,
        "g_idx": groups,
    }


def gptq(*arguments):
    tensors = gptq_v2(*arguments)
    return tensors | {"qzeros": tensors["qzeros"] - np.int32(0x11111111)}


def compressed(q, zeros, scales, groups):
    tensors = {
        "weight_packed": words(q, 1),
        "weight_scale": scales,
        "weight_shape": np.int64(q.shape),
    }
    if (zeros != 8).any():
        tensors["weight_zero_point"] = words(zeros, 0)
    if (np.diff(groups) < 0).any():
        tensors["weight_g_idx"] = groups
    return tensors


def declaration(pack, group, symmetric, shuffled):
    if pack is awq:
        return {
            "quant_method": "awq",
            "bits": 4,
            "group_size": group,
            "zero_point": True,
            "version": "GEMM",
        }
    if pack is compressed:
        scheme = {
            "num_bits": 4,
            "type": "int",
            "symmetric": symmetric,
            "actorder": "group" if shuffled else None,
        }
        scheme |= (
            {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
        )
        groups = {"group_0": {"targets": ["Linear"], "weights": scheme}}
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": groups,
        }
    layout = {"checkpoint_format": "gptq_v2"} if pack is gptq_v2 else {}
    return {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": group,
        "sym": symmetric,
        "desc_act": bool(shuffled),
        **layout,
    }


def matrices(model):
    """Each matrix of transformers' model: its name in a checkpoint, its weights and its expert."""
    import torch

    is_mixtral = model.config.model_type == "mixtral"
    parts = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            if name == "lm_head" and model.config.tie_word_embeddings:
                layer.weight = torch.nn.Parameter(layer.weight.detach().clone())
            yield name, layer.weight.data, 0
        elif name.endswith(".experts"):
            name = name.replace("mlp", "block_sparse_moe") if is_mixtral else name
            for expert, down in enumerate(layer.down_proj.data):
                weights = *layer.gate_up_proj.data[expert].chunk(2), down
                for part, weight in zip(parts, weights, strict=True):
                    yield f"{name}.{expert}.{part}", weight, expert


def pack_checkpoint(source, folder, pack, group, *, symmetric=False, shuffled=False, wanted=None):
    """Random int4 layers in `folder`, and transformers' model with the same weights, dense.

    Layers with one input share their order, as under real act-order, unless `shuffled` is "apart".
    """
    import torch

    source.copy(folder, quantization_config=declaration(pack, group, symmetric, shuffled))
    tensors, model = load_file(folder / "model.safetensors"), copy.deepcopy(source.model)
    rng = np.random.default_rng(0)
    for name, weight, expert in matrices(model):
        if not (wanted(name) if wanted else name.endswith(("_proj", ".w1", ".w2", ".w3"))):
            continue
        outputs, inputs = weight.shape
        groups = (np.arange(inputs) // (group if group > 0 else inputs)).astype(np.int32)
        if shuffled:
            shuffler = rng if shuffled == "apart" else np.random.default_rng(inputs + expert)
            groups = shuffler.permutation(groups)
        table = outputs, groups.max() + 1
        q, scales = (
            rng.integers(0, 16, (outputs, inputs)),
            rng.uniform(0.004, 0.008, table).astype(np.float16),
        )
        zeros = np.full(table, 8) if symmetric else rng.integers(0, 16, table)
        weight.copy_(torch.tensor((q - zeros[:, groups]) * scales[:, groups]))
        tensors.pop(f"{name}.weight", None)
        packed = pack(q, zeros, scales, groups)
        tensors |= {f"{name}.{key}": np.ascontiguousarray(value) for key, value in packed.items()}
    save_file(tensors, folder / "model.safetensors")
    return Checkpoint(folder, model)


def redeclare(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))


def assert_same_logits(reference, **config):
    """Returns how many matrices stayed packed."""
    with start(reference.folder, **config) as engine:
        output = run(engine, PROMPT, 1, output_logits="all")
        packed = sum(weight.dtype == np.uint8 for weight in runner(engine)._weights)
    np.testing.assert_allclose(output.tensors["logits"], reference.logits(PROMPT), atol=3e-4)
    return packed


def opened(folder, **settings):
    source, config = find_model(folder, EngineConfig(**settings))
    return open_checkpoint(source, read_spec(config))
