import json
from fnmatch import fnmatch

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxmind import LLM, Engine
from jaxmind.checkpoint.dummy import declared_decoder
from jaxmind.layers.formats.int4.config import Int4Config
from jaxmind.layers.formats.int4.packed import PackedLayer
from jaxmind.layers.sharding import Placement, shard_bytes
from tests.support.checkpoints import SMALL, shipped_spec
from tests.support.quantized import (
    AWQ_ORDER,
    PROMPT,
    SHAPE,
    assert_same_logits,
    awq,
    compressed,
    declaration,
    gptq,
    gptq_v2,
    opened,
    pack_checkpoint,
    redeclare,
    words,
)
from tests.support.turbomind import run, runner, small

DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture
def dense(tiny):
    return tiny("qwen2", **SHAPE)


def assert_same_weights(reference, **settings):
    ours = opened(reference.folder, **settings).read("blocks.0.mlp.down.weight").dequantize()
    np.testing.assert_array_equal(ours, reference.model.get_submodule(DOWN).weight.detach())


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_the_worked_words():
    """These come from the packing code of AutoAWQ, GPTQModel and compressed-tensors."""
    ramp, borrowing, signed = range(1, 9), [0, *[5] * 7], np.array([-8, -4, -1, 0, 1, 2, 3, 7])
    assert words(ramp, 0, AWQ_ORDER) == -2042464975
    assert words(ramp, 0) == -2023406815
    assert words(signed + 8, 0) == -72775872

    def decode(declared, **tensors):
        named = {f"x.{name}": tensor for name, tensor in tensors.items()}
        layer = PackedLayer(declared, "x", (8, 8), {name: x.shape for name, x in named.items()})
        return layer.decode(named).dequantize()

    def full(shape, word):
        return np.full(shape, word, np.int32)

    ones = np.ones((1, 8), np.float16)
    found = decode(
        Int4Config("awq"), qweight=full((8, 1), -2042464975), qzeros=full((1, 1), 0), scales=ones
    )
    assert found[:, 0].tolist() == list(ramp)
    for word, zeros in ((2004318071, [8] * 8), (1145324607, borrowing)):
        v1 = Int4Config("gptq", zeros_less_one=True)
        found = decode(
            v1, qweight=full((1, 8), -2023406815), qzeros=full((1, 1), word), scales=ones
        )
        assert found.tolist() == [[value - zero for value in ramp] for zero in zeros]
    found = decode(
        Int4Config("compressed-tensors"),
        weight_packed=full((8, 1), -72775872),
        weight_scale=ones.T,
    )
    assert found[0].tolist() == signed.tolist()


@pytest.mark.parametrize(
    ("pack", "group", "options", "tp"),
    [
        (awq, 128, {}, 1),
        (awq, 32, {}, 4),
        (gptq, 128, {"symmetric": True}, 1),
        (gptq, 64, {"shuffled": True}, 4),
        (gptq_v2, -1, {}, 8),
        (compressed, 128, {"symmetric": True}, 1),
        (compressed, 32, {"shuffled": True}, 2),
    ],
)
def test_logits_equal_transformers_on_the_dequantized_weights(
    dense, tmp_path, pack, group, options, tp
):
    assert assert_same_logits(pack_checkpoint(dense, tmp_path, pack, group, **options), tp=tp) == 8


@pytest.mark.parametrize("group", [32, 64, 128, -1])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("pack", [awq, gptq, gptq_v2, compressed])
def test_every_format_and_group_size_decodes_exactly(dense, tmp_path, pack, group, symmetric):
    shuffled = pack is not awq and group == 64
    assert_same_weights(
        pack_checkpoint(dense, tmp_path, pack, group, symmetric=symmetric, shuffled=shuffled)
    )


def test_layers_left_dense_a_quantized_head_and_parts_that_differ(dense, tmp_path, caplog):
    def wanted(name):
        return name == "lm_head" or not any(
            part in name for part in ("0.mlp.down", "1.self_attn.k")
        )

    reference = pack_checkpoint(dense, tmp_path, compressed, 64, shuffled="apart", wanted=wanted)
    assert assert_same_logits(reference, tp=2) == 4
    assert caplog.text.count("not quantized alike") == 4


def test_the_format_from_a_side_file_or_by_name(dense, tmp_path):
    reference = pack_checkpoint(dense, tmp_path, gptq, 64)
    reference.model.config.to_json_file(tmp_path / "config.json")
    with pytest.raises(ValueError, match="does not say how: set model_format"):
        opened(tmp_path)
    assert_same_weights(reference, model_format="gptq")
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 64, "sym": false}')
    assert_same_weights(reference)
    for named in ("hf", "awq"):
        with pytest.raises(
            ValueError, match=f"model_format='{named}', but the checkpoint is 'gptq'"
        ):
            Engine(tmp_path, small(model_format=named))


@pytest.mark.parametrize(
    ("pack", "changes", "message"),
    [
        (awq, {"quant_method": "bitnet"}, "'bitnet' is not supported"),
        (awq, {"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported"),
        (awq, {"version": "gemv"}, "'gemv' is not supported"),
        (awq, {"zero_point": False}, "zero_point=False"),
        (awq, {"backend": "llm-awq"}, "'llm-awq'"),
        (gptq, {"bits": 8}, "bits=8 is not supported"),
        (gptq, {"group_size": 16}, "group_size=16 is not supported"),
        (gptq, {"checkpoint_format": "marlin"}, "'marlin' is not supported"),
        (gptq, {"dynamic": {"+:.*mlp": {"bits": 8}}}, "dynamic settings"),
        (gptq, {"dynamic": {"-:(": {}}}, "pattern"),
        (compressed, {"format": "float-quantized"}, "'float-quantized' is not supported"),
        (compressed, {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (
            compressed,
            {"config_groups": {"a": {"weights": {"type": "float", "num_bits": 4}}}},
            "type='float'",
        ),
        (
            compressed,
            {"config_groups": {"a": {"weights": {}, "input_activations": {"num_bits": 8}}}},
            "input_activations",
        ),
        (compressed, {"config_groups": ["a"]}, "config_groups"),
    ],
)
def test_other_layouts_are_refused_by_name_without_any_weights(
    dense, tmp_path, pack, changes, message
):
    config = json.loads((dense.folder / "config.json").read_text())
    config["quantization_config"] = declaration(pack, 128, True, False) | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("pack", "changes", "message"),
    [
        (gptq, {"checkpoint_format": "gptq_v2"}, "are 7; its checkpoint_format is probably 'gptq'"),
        (
            gptq_v2,
            {"checkpoint_format": "gptq"},
            "are 9; its checkpoint_format is probably 'gptq_v2'",
        ),
        (gptq_v2, {"checkpoint_format": None, "sym": None}, "are 9"),
        (gptq, {"group_size": 32}, "has shape"),
        (awq, {"quant_method": "gptq"}, "has shape"),
        (awq, {"quant_method": "compressed-tensors"}, "no layer of it is"),
    ],
)
def test_a_config_that_contradicts_the_tensors(dense, tmp_path, pack, changes, message):
    pack_checkpoint(dense, tmp_path, pack, 64, symmetric=True)
    redeclare(tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path, **SMALL)


def test_gptq_as_qwen3_5_publishes_it(dense, tmp_path):
    """Its zeros are in the second format, unannounced, and `dynamic` has entries that are empty."""
    reference = pack_checkpoint(
        dense, tmp_path, gptq_v2, 128, symmetric=True, wanted=lambda layer: ".mlp." in layer
    )
    names = "lm_head", "model.language_model.embed_tokens", "-:.*attn.*", "-:.*visual.*"
    redeclare(tmp_path, checkpoint_format=None, dynamic={name: {} for name in names})
    checkpoint = opened(tmp_path)
    expected = reference.params()["model.layers.0.mlp.down_proj.weight"]
    np.testing.assert_array_equal(
        checkpoint.read("blocks.0.mlp.down.weight").dequantize(), expected
    )


def test_older_spellings_from_the_hub(dense, tmp_path, monkeypatch):
    reference = pack_checkpoint(dense, tmp_path, compressed, 64)
    config = (tmp_path / "config.json").read_text()
    (tmp_path / "config.json").write_text(config.replace("quantization_", "compression_"))
    (tmp_path / "model.safetensors").rename(remote := tmp_path / "remote")

    def download(*_, allow_patterns, **__):
        if any(fnmatch(name := "gptq_model-4bit-64g.safetensors", p) for p in allow_patterns):
            remote.rename(tmp_path / name)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    reference.folder = "somebody/model"
    assert_same_weights(reference)


def test_surplus_biases_and_odd_group_indexes(dense, tmp_path, caplog):
    reference = pack_checkpoint(dense, tmp_path, gptq, 64, shuffled=True)
    redeclare(tmp_path, desc_act=False)
    edit_tensors(tmp_path, lambda t: t.update({f"{DOWN}.bias": np.zeros(128, np.float16)}))
    assert_same_weights(reference)
    assert "reorders inputs, against the config" in caplog.text
    edit_tensors(tmp_path, lambda t: t[f"{DOWN}.g_idx"].fill(0))
    with pytest.raises(ValueError, match="does not make groups of 64"):
        assert_same_weights(reference)
    edit_tensors(tmp_path, lambda t: t[f"{DOWN}.bias"].fill(1))
    with pytest.raises(ValueError, match=r"down_proj\.bias, which config.json does not explain"):
        opened(tmp_path)


def test_random_weights_honour_the_config(dense):
    declared = declaration(awq, 64, False, False) | {"modules_to_not_convert": ["down_proj"]}
    config = small(hf_overrides={"quantization_config": declared})
    with Engine(dense.folder, config, load_format="dummy") as engine:
        assert len(run(engine, PROMPT, 3).tokens) == 15
        assert sum(weight.dtype == np.uint8 for weight in runner(engine)._weights) == 6


@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_packed_layers_take_at_most_28_percent_of_bfloat16(backend):
    placement = Placement(jax.make_mesh((1,), ("tp",)), jax.numpy.dtype("bfloat16"), backend)
    sizes = [
        sum(
            map(
                shard_bytes,
                jax.tree.leaves(declared_decoder(shipped_spec("8b", **extra), placement).blocks),
            )
        )
        for extra in ({}, {"quantization_config": declaration(awq, 128, False, False)})
    ]
    assert 0.25 < sizes[1] / sizes[0] <= 0.28
