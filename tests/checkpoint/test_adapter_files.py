"""Which of PEFT's folders are read, and how the others are refused. No engine starts."""

import json

import ml_dtypes
import numpy as np
import pytest

from jaxmind.checkpoint.adapter_config import AdapterConfig
from jaxmind.checkpoint.adapter_factors import pair_factors
from jaxmind.checkpoint.adapter_files import AdapterFiles
from jaxmind.models.families import read_spec
from tests.support.adapters import WEIGHTS, peft_model
from tests.support.checkpoints import GEMMA3, QWEN3_MOE

VALUE = "base_model.model.model.layers.0.self_attn.v_proj"


def read(folder, base):
    return AdapterFiles.find(folder, None).factors(read_spec(base.config))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, r"use_dora=True \(DoRA\)"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"lora_bias": True}, "lora_bias"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"init_lora_weights": "pissa"}, "pissa.* changes the base"),
        ({"target_modules": ["embed_tokens"]}, "embeddings and the head .*embed_tokens"),
        ({"target_modules": ["lm_head"]}, "embeddings and the head .*lm_head"),
        ({"bias": "all"}, r"biases are not supported \(.*k_proj"),
    ],
)
def test_pefts_other_variants_are_refused_by_name(tiny, tmp_path, config, message):
    peft_model(base := tiny("qwen2"), **config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message + ".*merge_and_unload"):
        read(tmp_path, base)


def test_factors_for_experts_are_refused(tiny, adapters, tmp_path):
    expert = {
        "base_model.model.model.layers.0.mlp.experts.0.up_proj.lora_A.weight": np.ones((2, 48))
    }
    with pytest.raises(ValueError, match="experts and their routers are not supported"):
        read(adapters[1].edited(tmp_path, expert), tiny(QWEN3_MOE[0], **QWEN3_MOE[1]))


@pytest.mark.parametrize(
    ("tensors", "changes", "message"),
    [
        ({}, {"peft_type": "IA3"}, "peft_type='IA3'"),
        ({}, {"use_newlora": True}, "use_newlora=True"),
        ({}, {"lora_alpha": None}, "lora_alpha is missing"),
        ({}, {"lora_alpha": "16"}, "lora_alpha='16' is invalid"),
        ({}, {"r": 16}, "has rank 8, but r and rank_pattern say 16"),
        ({}, {"alpha_pattern": {"(": 1}}, "alpha_pattern has a key that is no regular"),
        ({f"{VALUE}.lora_B.weight": None}, {}, r"v_proj\.lora_B is missing"),
        ({f"{VALUE}.lora_A.weight": np.ones((8, 64))}, {}, r"needs \(rank, 48\) and \(32, rank\)"),
        ({f"{VALUE}.lora_A.weight": np.ones((8, 48), np.int8)}, {}, "is int8: use floats"),
        ({f"{VALUE}.lora_A.other.weight": np.ones((8, 48))}, {}, "two of layers.0.self_attn"),
        ({VALUE.replace("0", "2") + ".lora_A.weight": np.ones((8, 48))}, {}, "no place for .*2"),
    ],
)
def test_a_fault_is_named(tiny, adapters, tmp_path, tensors, changes, message):
    with pytest.raises(ValueError, match=message):
        read(adapters[1].edited(tmp_path, tensors, **changes), tiny())


def test_a_folder_that_cannot_be_read_says_why(tiny, adapters, tmp_path):
    def refusal(path):
        with pytest.raises(ValueError) as caught:
            read(path, tiny())
        return str(caught.value)

    folder = adapters[1].edited(tmp_path / "policy")
    assert "give the folder of policy/adapter_config.json" in refusal(tmp_path)
    file = folder / WEIGHTS
    assert "is a file" in refusal(file)
    file.write_bytes(file.read_bytes()[:-9])
    assert "damaged or incomplete" in refusal(folder)
    pickled = file.rename(folder / "adapter_model.bin")
    assert "has adapter_model.bin, and only" in refusal(folder)
    pickled.unlink()
    assert f"has no {WEIGHTS}" in refusal(folder)


def test_bfloat16_and_a_config_from_windows(tiny, adapters, tmp_path):
    narrow = {k: x.astype(ml_dtypes.bfloat16) for k, x in adapters[1].factors().items()}
    config = json.dumps(adapters[1].lora_config, indent=2).replace("\n", "\r\n")
    (adapters[1].edited(tmp_path, narrow) / "adapter_config.json").write_text(config, "utf-16")
    a, _, scale = read(tmp_path, tiny())["layers.0.self_attn.v_proj"]
    assert np.array_equal(a, narrow[f"{VALUE}.lora_A.weight"]) and scale == 6 / 8


@pytest.mark.parametrize("prefix", ["model.language_model", "language_model.model"])
def test_a_multimodal_models_adapter_serves_its_text(tiny, prefix):
    spec = read_spec(tiny(GEMMA3[0], **GEMMA3[1]).config)
    modules = f"{prefix}.layers.0", "model.vision_tower.encoder.layers.0"
    tensors = [
        (f"base_model.model.{module}.self_attn.v_proj.lora_{side}.weight", np.ones(shape))
        for module in modules
        for side, shape in (("A", (2, 48)), ("B", (32, 2)))
    ]
    paired = pair_factors(tensors, AdapterConfig({"lora_alpha": 1}), spec)
    assert list(paired) == ["layers.0.self_attn.v_proj"]
