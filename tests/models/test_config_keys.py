"""Keys of config.json that change what transformers computes are obeyed or refused."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmind import token_logprobs
from jaxmind.models.families import read_spec
from jaxmind.runtime.devices import choose_dtype
from tests.support.checkpoints import GEMMA3, MIXTRAL, SHAPE, Checkpoint, random_prompts

pytestmark = pytest.mark.cpu_defaults

[TOKENS] = random_prompts(50)
TRAINED = "original_max_position_embeddings"
KINDS = ["sliding_attention", "full_attention"]


def reloaded(folder):
    from transformers import AutoModelForCausalLM

    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return Checkpoint(folder, AutoModelForCausalLM.from_pretrained(folder, **options))


def assert_equals_transformers(config, checkpoint):
    expected = checkpoint.logprobs(TOKENS)[range(49), TOKENS[1:]]
    score = jax.jit(
        lambda params: token_logprobs(config, params, TOKENS),
        compiler_options={"xla_backend_optimization_level": 0},
    )
    np.testing.assert_allclose(score(checkpoint.params()), expected, atol=1e-4)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "yarn"},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [3.0] * 8},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_two_trained_lengths(tiny, tmp_path, rope):
    rope = rope | {"rope_theta": 500.0, "factor": 4.0, TRAINED: 64}
    stray = {"attention_factor": 3.0, "beta_fast": 2}  # transformers reads these only inside.
    checkpoint = reloaded(tiny().copy(tmp_path, rope_parameters=rope, **{TRAINED: 16}, **stray))
    assert_equals_transformers(checkpoint.config, checkpoint)


def test_ministral_as_autoconfig_makes_it(tiny, tmp_path):
    mistral = tiny("mistral", sliding_window=21)
    checkpoint = reloaded(mistral.copy(tmp_path, layer_types=KINDS))
    assert checkpoint.model.config.model_type == "ministral"
    assert_equals_transformers(checkpoint.model.config, checkpoint)


def test_layer_types_in_a_family_that_has_none(tiny, tmp_path):
    checkpoint = reloaded(tiny(MIXTRAL[0], **MIXTRAL[1]).copy(tmp_path, layer_types=KINDS))
    assert_equals_transformers(checkpoint.config, checkpoint)
    for family in ("phi3", "qwen3_moe"):
        config = SHAPE | {"model_type": family, "use_sliding_window": True, "sliding_window": 9}
        spec = read_spec(config | {"layer_types": KINDS})
        assert [layer.cache.window for layer in spec.layers] == [9, 9]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma3_text"])
def test_other_networks_are_refused(family):
    config = SHAPE | {"model_type": family}
    assert read_spec(config | {"is_causal": True, "per_layer_config": {}}) == read_spec(config)
    for key, value in (("is_causal", False), ("per_layer_config", {"1": {"sliding_window": 2}})):
        with pytest.raises(ValueError, match=f"{key}.* not supported"):
            read_spec(config | {key: value})


def test_gemma_saved_in_float16_runs_in_bfloat16(tiny):
    gemma, gpu = tiny(GEMMA3[0], **GEMMA3[1]), SimpleNamespace(platform="gpu")
    config = gemma.config | {"dtype": "float16"}
    assert choose_dtype("auto", config, gpu) == jnp.bfloat16
    assert choose_dtype("float16", config, gpu) == jnp.float16
    for later in ("gemma4_text", "gemma4_unified_text"):
        assert choose_dtype("auto", config | {"model_type": later}, gpu) == jnp.bfloat16

    params = {name: x.astype(jnp.float16) for name, x in gemma.params().items()}
    # As in the published models, the residual stream passes float16's largest number.
    params["model.layers.0.post_feedforward_layernorm.weight"] += 60_000
    assert np.isnan(token_logprobs(config, params, TOKENS[:4], dtype="float16")).any()
    assert np.isfinite(token_logprobs(config, params, TOKENS[:4])).all()
