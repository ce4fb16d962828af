"""What GLM's checkpoints have that others lack: a layer for drafts, and a bias in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxmind import LLM, token_logprobs
from tests.support.checkpoints import GLM4_MOE, SMALL
from tests.support.quantized import opened

pytestmark = pytest.mark.cpu_defaults

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


@pytest.fixture
def glm(tiny):
    return tiny(GLM4_MOE[0], **GLM4_MOE[1])


def test_only_the_declared_draft_layers_are_skipped(glm, tmp_path, caplog):
    tensors = load_file(glm.folder / "model.safetensors")
    tensors["model.layers.2.eh_proj.weight"] = np.ones((48, 96), np.float32)
    save_file(tensors, glm.copy(tmp_path, num_nextn_predict_layers=1) / "model.safetensors")
    assert opened(tmp_path).paths == opened(glm.folder).paths
    assert "Not using model.layers.2.eh_proj.weight" in caplog.text
    with pytest.raises(ValueError, match=r"layers.2.eh_proj.weight, which config.json does not"):
        opened(tmp_path, hf_overrides={"num_nextn_predict_layers": 0})


def test_the_router_bias_stays_in_float32_through_loading_and_updates(glm):
    bias = glm.params()[BIAS]
    assert (bias.astype(jnp.bfloat16) != bias).all()
    with LLM(glm.folder, dtype="bfloat16", **SMALL) as llm:
        experts = llm._client.cores[0].runner.model.blocks[1].experts
        np.testing.assert_array_equal(experts.router_bias[...], bias)
        llm.update_weights({BIAS: bias * 3})
        np.testing.assert_array_equal(experts.router_bias[...], bias * 3)


@pytest.mark.integration
def test_token_logprobs_keeps_it_in_float32_too(glm):
    """A shift of all biases changes no choice, unless rounding then makes them equal."""
    params, tokens = glm.params(), np.arange(12)
    score = jax.jit(lambda params: token_logprobs(glm.config, params, tokens, dtype="bfloat16"))
    np.testing.assert_array_equal(score(params | {BIAS: params[BIAS] + 300}), score(params))
