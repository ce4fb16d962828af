import json

import numpy as np
import pytest

from jaxmind.layers.rope import DynamicRope, LinearRope, Rope
from jaxmind.models.families import read_spec
from jaxmind.models.hf_config import overridden
from tests.support.checkpoints import SHAPE, YARN

LLAMA = SHAPE | {"model_type": "llama"}


def windows(spec):
    return tuple(layer.cache.window for layer in spec.layers)


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 2}},
        {"rope_theta": 1000000, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 1e6}},
        {
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
            "rope_scaling": {"type": "linear", "factor": 2},
        },
    ],
)
def test_rope_spellings(spelling):
    spec = read_spec(LLAMA | spelling)
    np.testing.assert_allclose(spec.layers[0].rope.frequencies(), 1e6 ** (-np.arange(8) / 8) / 2)
    assert spec.max_len == 512


@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"truncate": False, "beta_fast": 8, "beta_slow": 2},
        {"attention_factor": 1.5},
        {"mscale": 2.0, "mscale_all_dim": 0.5},
    ],
)
def test_yarn_options_equal_transformers(extra):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 4.0,
        "original_max_position_embeddings": 2048,
    }
    config = LlamaConfig(max_position_embeddings=8192, rope_parameters=rope | extra)
    frequencies, gain = ROPE_INIT_FUNCTIONS["yarn"](config)
    ours = read_spec(json.loads(config.to_json_string())).layers[0].rope
    np.testing.assert_allclose(ours.frequencies(), frequencies, rtol=1e-5)
    assert ours.gain == pytest.approx(gain)


FACTORS = {"short_factor": [1.5] * 4, "long_factor": [3.0] * 4}


@pytest.mark.parametrize(
    "config",
    [
        *({"model_type": name} for name in ("mixtral", "qwen2_moe", "qwen3_moe", "phi3")),
        {"model_type": "qwen2_moe", "use_sliding_window": True, "max_window_layers": 5},
        {"model_type": "qwen3_moe", "use_sliding_window": True, "decoder_sparse_step": 2},
        {"model_type": "gpt_oss"},
        {"model_type": "gpt_oss", "rope_theta": 9e4, "rope_scaling": YARN, "swiglu_limit": 5.0},
        {"model_type": "qwen3_5_text"},
        {"model_type": "qwen3_5_moe_text", "full_attention_interval": 3, "rope_theta": 1e7},
        *({"model_type": name} for name in ("smollm3", "olmo3", "ministral3", "glm4_moe")),
        *({"model_type": name} for name in ("deepseek_v3", "glm4_moe_lite")),
        {"model_type": "deepseek_v3", "q_lora_rank": None, "rope_scaling": YARN},
        {"model_type": "smollm3", "use_sliding_window": True, "sliding_window": 9},
        {"model_type": "glm4_moe", "num_local_experts": 12, "partial_rotary_factor": 0.25},
        {"model_type": "olmo3", "rope_theta": 5e5, "rope_scaling": YARN},
        {"model_type": "gemma3_text"},
        {
            "model_type": "gemma3_text",
            "sliding_window_pattern": 3,
            "rope_theta": 5e5,
            "rope_local_base_freq": 50.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        {
            "model_type": "phi3",
            "max_position_embeddings": 131072,
            "partial_rotary_factor": 0.5,
            "rope_scaling": {"type": "longrope", **FACTORS},
        },
    ],
    ids=str,
)
def test_defaults_and_former_spellings_mean_what_they_do_to_transformers(config):
    from transformers import AutoConfig

    sizes = {"vocab_size": 99, "hidden_size": 256, "intermediate_size": 8}
    config = sizes | {"num_attention_heads": 16, "num_hidden_layers": 7} | config
    spelt_out = AutoConfig.for_model(**json.loads(json.dumps(config))).to_dict()
    assert read_spec(config) == read_spec(spelt_out)


@pytest.mark.parametrize(("layers", "empty"), [(18, 0), (26, 2), (34, 1), (48, 0), (62, 4)])
def test_gemmas_layers_share_arrays_with_little_waste(layers, empty):
    spec = read_spec(LLAMA | {"model_type": "gemma3_text", "num_hidden_layers": layers})
    shared = spec.cache_groups
    assert len(shared.windows) * len(shared.arrays) == layers + empty
    assert len(set(shared.indexes)) == layers
    assert tuple(shared.windows[index.group] for index in shared.indexes) == windows(spec)


@pytest.mark.parametrize(
    "stored",
    [
        {"rope_theta": 900, "rope_scaling": None, "rope_local_base_freq": 50},
        {
            "rope_parameters": {
                "full_attention": {"rope_type": "default", "rope_theta": 900},
                "sliding_attention": {"rope_theta": 50},
            }
        },
    ],
)
@pytest.mark.parametrize(
    ("changes", "full", "sliding"),
    [
        ({"rope_local_base_freq": 70}, Rope(16, 900), 70),
        ({"rope_scaling": {"type": "linear", "factor": 8}}, LinearRope(16, 900, 8), 50),
        (
            {
                "rope_parameters": {
                    "full_attention": {"type": "linear", "factor": 4, "rope_theta": 5}
                }
            },
            LinearRope(16, 5, 4),
            50,
        ),
    ],
)
def test_overrides_reach_either_of_gemmas_ropes(stored, changes, full, sliding):
    config = SHAPE | {"model_type": "gemma3_text", "sliding_window_pattern": 2}
    spec = read_spec(overridden(config | stored, changes))
    assert [layer.rope for layer in spec.layers] == [Rope(16, sliding), full]
    assert spec.max_len == 256


def test_olmos_theta_is_for_all_layers_and_its_scaling_for_the_full_ones():
    stored = SHAPE | {"model_type": "olmo3", "num_hidden_layers": 4, "rope_theta": 900}
    changes = {"rope_scaling": {"type": "linear", "factor": 8}}
    for config in (stored | changes, overridden(stored, changes)):
        ropes = [layer.rope for layer in read_spec(config).layers]
        assert ropes == [Rope(16, 900)] * 3 + [LinearRope(16, 900, 8)]


def test_windows():
    assert windows(read_spec(LLAMA | {"model_type": "mistral"})) == (4096, 4096)
    assert windows(read_spec(LLAMA | {"model_type": "mistral", "sliding_window": None})) == (
        None,
        None,
    )
    qwen = LLAMA | {"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 1}
    assert windows(read_spec(qwen)) == (None, None)
    assert windows(read_spec(qwen | {"use_sliding_window": True})) == (None, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"model_type": "gpt2"},
            "'gpt2' is not supported; jaxmind has llama, mistral, qwen2, qwen3",
        ),
        ({"rope_scaling": {"type": "mrope"}}, "'mrope' is not supported"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "must list 8 numbers"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "from 1 to 8"),
        ({"model_type": "gemma3"}, "text_config=None .* set model_type to 'gemma3_text'"),
        ({"model_type": "llava", "text_config": {}}, "multimodal.* text models of gemma3"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "'mistral4'"),
        ({"model_type": "qwen3_5_text"}, "without any attention layer"),
        ({"model_type": "qwen3_5_text", "layer_types": ["mamba"] * 2}, "layer_types must name"),
        ({"model_type": "qwen3_5_text", "linear_num_key_heads": 5}, "must divide"),
        ({"model_type": "qwen3_5_text", "attn_output_gate": False}, "attn_output_gate=False"),
        ({"model_type": "qwen3_5_text", "output_gate_type": "sigmoid"}, "output_gate_type="),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "hidden_activation": "relu"}, "hidden_activation='relu'"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.2}, "turns no whole pairs"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "must list 0 or 1 for 2 layers"),
        ({"model_type": "glm4_moe", "n_group": 3}, "the groups must be equal"),
        ({"model_type": "glm4_moe", "n_group": 32}, "hold enough experts"),
        ({"rope_scaling": {"type": "linear"}}, "has no factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "bitnet"}}, "'bitnet' is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"hidden_size": None}, "has no hidden_size"),
        ({"vocab_size": "331"}, "vocab_size='331'"),
        ({"num_key_value_heads": 4}, "must divide"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(ValueError, match=message):
        read_spec(LLAMA | change)


@pytest.mark.parametrize(
    "stored",
    [
        {"rope_theta": 500, "rope_scaling": {"rope_type": "linear", "factor": 4}},
        {"rope_parameters": {"rope_type": "linear", "factor": 4, "rope_theta": 500}},
    ],
)
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"rope_theta": 900}, LinearRope(16, 900, 4)),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, DynamicRope(16, 500, 2, 256)),
        ({"rope_parameters": {"factor": 3}}, LinearRope(16, 500, 3)),
        ({"rope_scaling": None}, Rope(16, 500)),
    ],
)
def test_overrides_reach_rope_in_any_spelling(stored, changes, expected, caplog):
    config = overridden(SHAPE | {"model_type": "llama"} | stored, changes | {"hiden_size": 1})
    assert read_spec(config).layers[0].rope == expected
    assert [record.args for record in caplog.records] == [("hiden_size",)]
