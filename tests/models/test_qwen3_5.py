"""Qwen3.5 in each weight format. test_parity.py has its schedules and its tensor parallelism."""

import copy
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmind import LLM, SamplingParams, token_logprobs
from jaxmind.checkpoint.dummy import declared_decoder
from jaxmind.config import EngineConfig
from jaxmind.jobs.convert import convert
from jaxmind.layers.sharding import Placement, shard_bytes
from tests.support import fp8_checkpoints, quantized
from tests.support.checkpoints import QWEN3_5, QWEN3_5_MOE, SMALL, random_prompts, shipped_spec

pytestmark = pytest.mark.cpu_defaults

[PROMPT] = random_prompts(21)
# Several FP8 blocks and int4 groups, which heads straddle.
WIDE = {"hidden_size": 256, "linear_key_head_dim": 32, "linear_value_head_dim": 32, "spread": 0.08}
WIDE |= {"intermediate_size": 128, "moe_intermediate_size": 64, "head_dim": 32}
LARGE = "_proj", "in_proj_qkv", "in_proj_z"
GATES = "in_proj_a", "in_proj_b"
DELTA_NET = "model.layers.0.linear_attn"


def model_of(llm):
    return llm._client.cores[0].runner.model


def formats(llm):
    mixer = model_of(llm).blocks[0].mixer
    return [linear.weight.format_name for linear in (mixer.qkvz, mixer.ba, mixer.out)]


def assert_follows(llm, checkpoint):
    [output] = llm.generate([PROMPT], SamplingParams(0, 4, logprobs=0))
    exact = checkpoint.logprobs(PROMPT + output.token_ids[:-1])[len(PROMPT) - 1 :]
    assert output.token_ids == exact.argmax(axis=1).tolist()
    np.testing.assert_allclose(output.logprobs, exact.max(axis=1), atol=1e-4)


@pytest.mark.integration
def test_fp8_blocks_with_the_gates_left_dense(tiny, tmp_path):
    reference = fp8_checkpoints.pack_checkpoint(
        tiny(QWEN3_5_MOE[0], **QWEN3_5_MOE[1] | WIDE),
        tmp_path,
        fp8_checkpoints.SCHEMES["block"],
        wanted=lambda layer: layer.endswith(LARGE),
    )
    llm = LLM(tmp_path, tensor_parallel_size=2, **SMALL)
    assert formats(llm) == ["fp8", "dense", "fp8"]
    assert_follows(llm, reference)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("model", "pack", "options", "layers", "tp"),
    [
        (QWEN3_5, quantized.awq, {}, LARGE, 4),
        (QWEN3_5, quantized.compressed, {"symmetric": True}, LARGE + GATES, 1),
        (QWEN3_5_MOE, quantized.gptq, {"shuffled": True}, LARGE + GATES, 2),
    ],
    ids=["awq", "compressed-tensors", "gptq"],
)
def test_int4(tiny, tmp_path, model, pack, options, layers, tp):
    def wanted(layer):
        return layer.endswith(layers) and "shared_expert" not in layer

    source = tiny(model[0], **model[1] | WIDE)
    reference = quantized.pack_checkpoint(source, tmp_path, pack, 64, wanted=wanted, **options)
    llm = LLM(tmp_path, tensor_parallel_size=tp, **SMALL)
    assert formats(llm) == ["int4", "int4" if GATES[0] in layers else "dense", "int4"]
    assert_follows(llm, reference)


@pytest.mark.integration
def test_fp8_at_load_on_updates_and_converted(tiny, tmp_path):
    source = tiny(QWEN3_5[0], **QWEN3_5[1])
    rounded = copy.deepcopy(source)
    for name, weight in rounded.model.named_parameters():
        if name.removesuffix(".weight").endswith(LARGE):
            weight.data = fp8_checkpoints.round_rows(weight.data)
    convert(source.folder, tmp_path / "out", EngineConfig(), quantize="fp8")
    halved = {name: x / 2 for name, x in source.params().items()}
    updated = LLM.from_params(source.config, halved, quantization="fp8", **SMALL)
    updated.update_weights(source.params())
    loaded = LLM(source.folder, quantization="fp8", **SMALL)
    for llm in (loaded, updated, LLM(tmp_path / "out", **SMALL)):
        assert formats(llm) == ["fp8", "dense", "fp8"]
        assert_follows(llm, rounded)


def test_the_decay_keeps_float32_in_a_bfloat16_model(tiny, tmp_path):
    source = tiny(QWEN3_5[0], **QWEN3_5[1])
    params, settings = source.params(), SMALL | {"dtype": "bfloat16"}
    convert(source.folder, tmp_path / "out", EngineConfig())
    live = LLM.from_params(source.config, params, **settings)
    for llm in (LLM(source.folder, **settings), LLM(tmp_path / "out", **settings), live):
        mixer = model_of(llm).blocks[0].mixer
        assert mixer.conv.dtype == jnp.bfloat16
        for ours, name in ((mixer.a_log, "A_log"), (mixer.dt_bias, "dt_bias")):
            np.testing.assert_array_equal(ours[...], params[f"{DELTA_NET}.{name}"])


@pytest.mark.integration
def test_token_logprobs_keeps_the_decay_in_float32(tiny):
    source, name = tiny(QWEN3_5[0], **QWEN3_5[1]), f"{DELTA_NET}.A_log"
    params = source.params()

    def total(a_log):
        return token_logprobs(source.config, params | {name: a_log}, PROMPT, dtype="bfloat16").sum()

    # A cast to bfloat16 on the way in would round the gradient on the way out.
    grad = jax.jit(jax.grad(total))(params[name])
    assert (grad != grad.astype(jnp.bfloat16)).any()


@pytest.mark.integration
@pytest.mark.optimised
def test_bfloat16_is_as_close_to_float32_as_transformers_own(tiny):
    import torch

    source = tiny(QWEN3_5[0], **QWEN3_5[1])
    narrow = copy.deepcopy(source)
    narrow.model.to(torch.bfloat16)
    llm = LLM(source.folder, dtype="bfloat16", **SMALL)
    [output] = llm.generate([PROMPT], SamplingParams(1, 100, logprobs=0, seed=0))
    tokens = PROMPT + output.token_ids
    at = range(len(PROMPT) - 1, len(tokens) - 1), output.token_ids
    exact, theirs = (model.logprobs(tokens)[at] for model in (source, narrow))
    assert np.abs(output.logprobs - exact).mean() < 1.5 * np.abs(theirs - exact).mean()


@pytest.mark.integration
def test_dummy_weights_keep_a_finite_state(tiny, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny(QWEN3_5[0], **QWEN3_5[1]).config))
    llm = LLM(tmp_path, load_format="dummy", **SMALL)
    [output] = llm.generate([PROMPT], SamplingParams(1, 60, logprobs=0, seed=0))
    assert -8 < min(output.logprobs) < max(output.logprobs) < -3  # A uniform draw has -5.8.


@pytest.mark.parametrize("tp", [1, 8])
def test_the_9bs_size_and_kernels(tp):
    placement = Placement(jax.make_mesh((tp,), ("tp",)), jnp.dtype("bfloat16"), "hopper")
    model = declared_decoder(shipped_spec("9b"), placement)
    assert not model.layers_without_kernels()
    state = sum(map(shard_bytes, jax.tree.leaves(model.abstract_states(1))))
    assert state * tp == 48 * 2**20 + 24 * 3 * 8192 * 2
