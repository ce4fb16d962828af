"""Published FP8 checkpoints, against transformers on their dequantized weights."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmind import LLM
from jaxmind.checkpoint.dummy import declared_decoder
from jaxmind.checkpoint.finding import find_model
from jaxmind.checkpoint.loader import open_checkpoint
from jaxmind.config import EngineConfig
from jaxmind.jobs.convert import convert
from jaxmind.layers.sharding import Placement, shard_bytes
from jaxmind.models.families import read_spec
from tests.support.checkpoints import (
    GLM4_MOE,
    MINISTRAL3,
    MIXTRAL,
    PHI3,
    QWEN2_MOE,
    random_prompts,
    shipped_spec,
)
from tests.support.fp8_checkpoints import (
    SCHEMES,
    SHAPE,
    VALUES,
    compressed,
    pack_checkpoint,
    write_config,
)
from tests.support.turbomind import run, runner, start

pytestmark = pytest.mark.cpu_defaults

[PROMPT] = random_prompts(12)
DOWN = "model.layers.0.mlp.down_proj"
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
BLOCK, DYNAMIC = SCHEMES["block"], SCHEMES["FP8_DYNAMIC"]


@pytest.fixture
def dense(tiny):
    return tiny("qwen2", **SHAPE)


def count_fp8(params):
    return sum(param.dtype == jnp.float8_e4m3fn for param in jax.tree.leaves(params))


def assert_same_logits(reference, **config):
    """Returns the number of matrices that the engine holds in FP8."""
    with start(reference.folder, **config) as engine:
        output = run(engine, PROMPT, 1, output_logits="all")
        count = count_fp8(runner(engine).model)
    np.testing.assert_allclose(output.tensors["logits"], reference.logits(PROMPT), atol=3e-4)
    return count


def read_down(folder, **settings):
    source, config = find_model(folder, EngineConfig(**settings))
    return open_checkpoint(source, read_spec(config)).read("blocks.0.mlp.down.weight").dequantize()


def assert_same_weights(reference, **settings):
    expected = reference.model.get_submodule(DOWN).weight.detach()
    np.testing.assert_array_equal(read_down(reference.folder, **settings), expected)


def edit_tensors(folder, change):
    from safetensors.torch import load_file, save_file

    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_the_worked_bytes():
    """The limits that the OCP 8-bit floating point specification gives for E4M3."""
    assert VALUES[[0x7E, 0x08, 0x07, 0x01, 0xB8]].tolist() == [448, 2**-6, 0.875 / 64, 2**-9, -1]
    assert np.flatnonzero(np.isnan(VALUES)).tolist() == [0x7F, 0xFF]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_decodes_exactly(dense, tmp_path, scheme):
    assert_same_weights(pack_checkpoint(dense, tmp_path, SCHEMES[scheme]))


@pytest.mark.parametrize(
    ("scheme", "tp"), [("block", 1), ("ue8m0", 4), ("FP8", 2), ("FP8_DYNAMIC", 8), ("FP8_BLOCK", 3)]
)
def test_logits_equal_transformers_on_the_dequantized_weights(dense, tmp_path, scheme, tp):
    assert assert_same_logits(pack_checkpoint(dense, tmp_path, SCHEMES[scheme]), tp=tp) == 8


def test_fused_tensors_and_heads_that_padding_moves_across_blocks(tiny, tmp_path):
    phi3 = tiny(PHI3[0], **PHI3[1])
    assert assert_same_logits(pack_checkpoint(phi3, tmp_path, BLOCK), tp=2) == 8


@pytest.mark.parametrize(
    ("family", "scheme", "stacked", "tp", "count"),
    [
        (("qwen3_moe", SHAPE | EXPERTS), "block", False, 4, 8),
        (("qwen3_moe", SHAPE | EXPERTS), "block", True, 2, 8),
        (QWEN2_MOE, "tensor", True, 1, 16),
        (MIXTRAL, "FP8_DYNAMIC", False, 2, 8),
        pytest.param(GLM4_MOE, "FP8_DYNAMIC", False, 2, 10, marks=pytest.mark.integration),
    ],
)
def test_experts(tiny, tmp_path, family, scheme, stacked, tp, count):
    source = tiny(family[0], **family[1])
    reference = pack_checkpoint(source, tmp_path, SCHEMES[scheme], stacked=stacked)
    assert assert_same_logits(reference, tp=tp) == count


@pytest.mark.integration
def test_ministral3_as_published_with_static_scales(tiny, tmp_path):
    source = tiny(MINISTRAL3[0], **MINISTRAL3[1])
    assert assert_same_logits(pack_checkpoint(source, tmp_path, SCHEMES["tensor"])) == 8


def test_layers_left_dense_a_quantized_head_and_parts_that_differ(dense, tmp_path, caplog):
    def wanted(name):
        spared = any(part in name for part in ("0.mlp.down", "1.self_attn.k"))
        return name == "lm_head" or (name.endswith("_proj") and not spared)

    reference = pack_checkpoint(dense, tmp_path, BLOCK, wanted=wanted)
    assert assert_same_logits(reference, tp=2) == 7
    assert caplog.text.count("not quantized alike") == 1


def test_parts_of_one_matmul_with_block_and_channel_scales(dense, tmp_path):
    from safetensors.torch import load_file

    other = pack_checkpoint(dense, tmp_path / "other", DYNAMIC)
    groups = {
        name: SCHEMES[name].config["config_groups"]["group_0"] for name in SCHEMES if "_" in name
    }
    mixed = replace(SCHEMES["FP8_BLOCK"], config=DYNAMIC.config | {"config_groups": groups})
    reference = pack_checkpoint(dense, tmp_path / "mixed", mixed)
    key, theirs = "model.layers.0.self_attn.k_proj", load_file(other.folder / "model.safetensors")
    edit_tensors(reference.folder, lambda t: t.update({n: theirs[n] for n in t if key in n}))
    reference.model.get_submodule(key).weight = other.model.get_submodule(key).weight
    assert assert_same_logits(reference) == 8


@pytest.mark.parametrize("scheme", ["block", "FP8"])
def test_converting_keeps_the_values_and_scales(dense, tmp_path, scheme):
    reference = pack_checkpoint(dense, tmp_path / "source", SCHEMES[scheme])
    convert(reference.folder, tmp_path / "out", EngineConfig())
    assert_same_weights(replace(reference, folder=tmp_path / "out"))
    with pytest.raises(ValueError, match="is quantized already"):
        convert(reference.folder, tmp_path / "again", EngineConfig(), quantize="fp8")


def test_the_format_from_a_side_file_or_by_name(dense, tmp_path):
    reference = pack_checkpoint(dense, tmp_path, SCHEMES["ModelOpt"])
    (tmp_path / "config.json").write_text(json.dumps(dense.config))
    for settings in ({}, {"quantization": "fp8"}):
        with pytest.raises(ValueError, match="does not say how: set model_format"):
            read_down(tmp_path, **settings)
    assert_same_weights(reference, model_format="fp8")
    settings = {"quant_algo": "FP8", "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert_same_weights(reference)
    assert_same_weights(reference, quantization="fp8")


def with_group(**changes):
    group = DYNAMIC.config["config_groups"]["group_0"]
    merged = {key: change and (group[key] or {}) | change for key, change in changes.items()}
    return DYNAMIC.config | {"config_groups": {"group_0": group, "group_1": group | merged}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (BLOCK.config | {"fmt": "e5m2"}, "fmt='e5m2' is not supported"),
        (BLOCK.config | {"weight_block_size": [1, 32]}, r"weight_block_size=\[1, 32\] is not"),
        (BLOCK.config | {"expert_dtype": "fp4"}, "expert_dtype='fp4'"),
        (BLOCK.config | {"scale_fmt": "ue4m3"}, "scale_fmt='ue4m3'"),
        (BLOCK.config | {"activation_scheme": "none"}, "activation_scheme='none'"),
        (BLOCK.config | {"modules_to_not_convert": [3]}, "modules_to_not_convert holds 3"),
        ({"quant_method": "fbgemm_fp8"}, "'fbgemm_fp8' is not supported"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_algo='nvfp4'"),
        (compressed("group", {}), "strategy='group' is not supported"),
        (DYNAMIC.config | {"format": "mxfp8-quantized"}, "'mxfp8-quantized' is not supported"),
        (DYNAMIC.config | {"ignore": ["re:("]}, "pattern"),
        (DYNAMIC.config | {"transform_config": {"a": 1}}, "transform_config"),
        (DYNAMIC.config | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (with_group(weights={"num_bits": 4}), "num_bits=4"),
        (with_group(weights={"symmetric": False}), "symmetric=False"),
        (with_group(weights={"strategy": "block", "block_structure": [64, 64]}), "block_structure"),
        (with_group(input_activations={"type": "int"}), "type='int'"),
        (with_group(input_activations=None), "without input_activations"),
        (with_group(output_activations={"num_bits": 8}), "output_activations"),
    ],
)
def test_other_layouts_are_refused_by_name_without_any_weights(dense, tmp_path, config, message):
    with pytest.raises(ValueError, match=message):
        LLM(write_config(dense, tmp_path, config))


def test_tensors_that_contradict_the_config(dense, tmp_path):
    import torch

    values, scales = f"{DOWN}.weight", f"{DOWN}.weight_scale_inv"
    faults = {
        r"has shape \(3, 2\), but config.json implies \(2, 3\)": {scales: torch.ones(3, 2)},
        r"has shape \(\), but": {scales: torch.tensor(1.0)},
        "weight_scale_inv has values that are not finite": {scales: torch.full((2, 3), np.inf)},
        "is I32; only floats and UE8M0": {scales: torch.ones(2, 3, dtype=torch.int32)},
        "is F8_E5M2; only 8-bit floats": {values: torch.ones(256, 320).to(torch.float8_e5m2)},
        "is F32; only 8-bit floats": {values: torch.ones(256, 320)},
        "weight_zero_point, which config.json": {f"{values}_zero_point": torch.ones(2, 3)},
    }
    for message, changes in faults.items():
        pack_checkpoint(dense, tmp_path, BLOCK)
        edit_tensors(tmp_path, lambda tensors, changes=changes: tensors.update(changes))
        with pytest.raises(ValueError, match=message):
            read_down(tmp_path)
    edit_tensors(tmp_path, lambda t: [t.pop(name) for name in (scales, f"{values}_zero_point")])
    with pytest.raises(ValueError, match=r"down_proj\.weight is F8_E4M3"):
        read_down(tmp_path)
    with pytest.raises(
        ValueError, match="no layer of it is: to quantize it, set only quantization"
    ):
        read_down(dense.folder, model_format="fp8")


@pytest.mark.parametrize(
    ("config", "count"),
    [
        (BLOCK.config | {"modules_to_not_convert": ["mlp.gate", "model.layers.1"]}, 140),
        (BLOCK.config | {"ignored_layers": ["down_proj"]}, 108),
        (DYNAMIC.config | {"ignore": ["re:.*self_attn", "model.layers.0.mlp.down_proj"]}, 71),
        (SCHEMES["ModelOpt"].config | {"ignore": ["model.layers.3*"]}, 116),
    ],
)
def test_random_weights_honour_exclusions(config, count):
    """Of 36 layers with four matrices each."""
    placement = Placement(jax.make_mesh((1,), ("tp",)), jnp.dtype("bfloat16"), "xla")
    spec = shipped_spec("8b", quantization_config=config)
    assert count_fp8(declared_decoder(spec, placement)) == count


@pytest.mark.parametrize("scheme", [BLOCK, DYNAMIC])
def test_layers_take_the_bytes_that_the_roofline_counts(scheme):
    placement = Placement(jax.make_mesh((1,), ("tp",)), jnp.dtype("bfloat16"), "hopper")
    specs = shipped_spec("8b"), shipped_spec("8b", quantization_config=scheme.config)
    sizes = [
        sum(map(shard_bytes, jax.tree.leaves(declared_decoder(spec, placement).blocks)))
        for spec in specs
    ]
    counted = specs[1].weight_format.bytes_per_weight(2)
    assert 2 * sizes[1] / sizes[0] == pytest.approx(counted, rel=0.002)
    assert counted < 1.04
