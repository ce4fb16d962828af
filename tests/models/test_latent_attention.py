"""Latent attention beside the other features. test_parity.py has its schedules."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxmind import LLM, SamplingParams, token_logprobs
from jaxmind.config import EngineConfig
from jaxmind.jobs.convert import convert
from jaxmind.layers.sharding import Placement, shard_bytes
from jaxmind.models.decoder import Decoder
from jaxmind.models.families import read_spec
from tests.support import fp8_checkpoints, quantized
from tests.support.adapters import WITH_LORA, assert_each_follows, save_adapter
from tests.support.checkpoints import DEEPSEEK_V3, GLM4_MOE_LITE, MOONLIGHT, SMALL, random_prompts
from tests.support.speculation import ALWAYS, drafts_of, run_staggered

pytestmark = pytest.mark.cpu_defaults

[PROMPT] = random_prompts(21)
PROJECTIONS = "_proj", "_proj_with_mqa"
ATTENTION = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
# Several FP8 blocks each way. Heads straddle them, and the fused latents' rows end within one.
WIDE = {"hidden_size": 256, "q_lora_rank": 192, "kv_lora_rank": 256, "spread": 0.08}
WIDE |= {"qk_nope_head_dim": 40, "v_head_dim": 64, "first_k_dense_replace": 2}
WIDE |= {"intermediate_size": 128, "num_hidden_layers": 1}


@pytest.fixture
def deepseek(tiny):
    return tiny(DEEPSEEK_V3[0], **DEEPSEEK_V3[1])


@pytest.fixture
def wide(tiny):
    return tiny(DEEPSEEK_V3[0], **DEEPSEEK_V3[1] | WIDE)


def formats(llm):
    mixer = llm._client.cores[0].runner.model.blocks[0].mixer
    return [x.weight.format_name for x in (mixer.latents, mixer.q, mixer.kv, mixer.out)]


def assert_follows(llm, checkpoint):
    assert_each_follows(llm, [None], [checkpoint], length=3)


@pytest.mark.parametrize("tp", [1, 8])
def test_the_cache_holds_576_values_for_each_token_and_layer(tp):
    from transformers import AutoConfig

    spec = read_spec(AutoConfig.for_model("glm4_moe_lite", num_hidden_layers=3).to_dict())
    model = Decoder(spec, Placement(jax.make_mesh((tp,), ("tp",)), jnp.dtype("bfloat16"), "xla"))
    assert sum(map(shard_bytes, model.abstract_caches(32))) == 32 * 3 * 576 * 2


@pytest.mark.parametrize("model", [DEEPSEEK_V3, MOONLIGHT], ids=["with a query rank", "without"])
def test_the_roofline_counts_every_matrix(tiny, model):
    checkpoint = tiny(model[0], **model[1])
    weights = checkpoint.model.model.layers[0].self_attn.parameters()
    mixer = read_spec(checkpoint.config).layers[0].mixer
    assert mixer.weights_read(48, 1) == sum(x.numel() for x in weights if x.ndim == 2)


def test_a_quantized_cache_is_refused(deepseek):
    with pytest.raises(ValueError, match="quant_policy=8 is not supported with latent attention"):
        LLM(deepseek.folder, quant_policy=8, **SMALL)


@pytest.mark.parametrize(
    "change",
    [
        {"scoring_func": "softmax"},
        {"topk_method": "greedy"},
        {"moe_layer_freq": 2},
        {"mlp_layer_types": ["dense"]},
        {"q_lora_rank": 0},
        {"partial_rotary_factor": 0.5},
    ],
    ids=str,
)
def test_other_networks_are_refused(deepseek, change):
    with pytest.raises(ValueError, match=f"config.json's {next(iter(change))}"):
        read_spec(deepseek.config | change)


def test_the_layer_for_drafts_is_skipped(deepseek, tmp_path, caplog):
    tensors = load_file(deepseek.folder / "model.safetensors")
    tensors["model.layers.2.shared_head.head.weight"] = np.ones((9, 48), np.float32)
    save_file(tensors, deepseek.copy(tmp_path, num_nextn_predict_layers=1) / "model.safetensors")
    assert quantized.opened(tmp_path).paths == quantized.opened(deepseek.folder).paths
    assert "Not using model.layers.2.shared_head" in caplog.text
    with pytest.raises(ValueError, match=r"layers.2.shared_head.* does not explain"):
        quantized.opened(tmp_path, hf_overrides={"num_nextn_predict_layers": 0})


@pytest.mark.integration
def test_live_weights_and_adapters_on_every_projection(deepseek, tmp_path, caplog):
    """Three heads on two devices, so that one is padding."""
    every = save_adapter(deepseek, tmp_path / "every", target_modules=ATTENTION)
    one = save_adapter(deepseek, tmp_path / "one", 1, target_modules=["kv_b_proj"], r=3)
    halved = {name: x / 2 for name, x in deepseek.params().items()}
    with LLM.from_params(deepseek.config, halved, tensor_parallel_size=2, **WITH_LORA) as llm:
        llm.update_weights(deepseek.params() | {"model.layers.2.enorm.weight": np.ones(48)})
        assert caplog.text.count("Not using model.layers.2.enorm.weight") == 1
        assert_each_follows(llm, [every.request, None, one.request], [every, deepseek, one])


@pytest.mark.integration
def test_suffix_speculation(deepseek):
    with LLM(deepseek.folder, speculative_config=ALWAYS, **SMALL) as llm, drafts_of(llm) as drafts:
        other = SamplingParams(5.0, 30, seed=0, allowed_token_ids=[97, 98])  # Its drafts fail.
        *copies, _ = run_staggered(llm, PROMPT, [SamplingParams(0, 30)] * 2 + [other])
    assert [output.token_ids for output in copies] == [deepseek.greedy(PROMPT, 30)] * 2
    assert drafts.proposed > drafts.accepted > 10


@pytest.mark.integration
def test_an_adapter_in_token_logprobs_and_in_the_only_place(tiny, tmp_path):
    base = tiny(MOONLIGHT[0], **MOONLIGHT[1])
    adapter = save_adapter(base, tmp_path, target_modules=["q_proj", *ATTENTION[2:]])
    scores = token_logprobs(base.config, base.params(), np.array(PROMPT), adapter=tmp_path)
    np.testing.assert_allclose(scores, adapter.logprobs(PROMPT)[range(20), PROMPT[1:]], atol=1e-4)
    with LLM(base.folder, **WITH_LORA | {"max_loras": 1}) as llm:
        assert_each_follows(llm, [adapter.request, None], [adapter, base], length=2)


def test_fp8_blocks(wide, tmp_path):
    reference = fp8_checkpoints.pack_checkpoint(
        wide,
        tmp_path / "fp8",
        fp8_checkpoints.SCHEMES["block"],
        wanted=lambda layer: layer.endswith(PROJECTIONS),
    )
    convert(reference.folder, tmp_path / "converted", EngineConfig())
    for folder in (reference.folder, tmp_path / "converted"):
        with LLM(folder, tensor_parallel_size=2, **SMALL) as llm:
            assert formats(llm) == ["fp8", "fp8", "dense", "fp8"]
            assert_follows(llm, reference)


@pytest.mark.integration
def test_int4(wide, tmp_path):
    reference = quantized.pack_checkpoint(
        wide, tmp_path, quantized.gptq, 64, shuffled=True, wanted=lambda x: x.endswith(PROJECTIONS)
    )
    with LLM(tmp_path, **SMALL) as llm:
        assert formats(llm) == ["int4", "int4", "dense", "int4"]
        assert_follows(llm, reference)


@pytest.mark.integration
def test_fp8_at_load_on_updates_and_converted(tiny, tmp_path):
    source = tiny(GLM4_MOE_LITE[0], **GLM4_MOE_LITE[1])
    rounded = copy.deepcopy(source)
    for name, weight in rounded.model.named_parameters():
        if name.removesuffix(".weight").endswith(PROJECTIONS) and "kv_b_proj" not in name:
            weight.data = fp8_checkpoints.round_rows(weight.data)
    convert(source.folder, tmp_path / "out", EngineConfig(), quantize="fp8")
    halved = {name: x / 2 for name, x in source.params().items()}
    updated = LLM.from_params(source.config, halved, quantization="fp8", **SMALL)
    updated.update_weights(source.params())
    loaded = LLM(source.folder, quantization="fp8", **SMALL)
    for llm in (loaded, updated, LLM(tmp_path / "out", **SMALL)):
        with llm:
            assert formats(llm) == ["fp8", "fp8", "dense", "fp8"]
            assert_follows(llm, rounded)


@pytest.mark.integration
def test_bfloat16_is_as_close_to_float32_as_transformers_own(wide):
    import torch

    narrow = copy.deepcopy(wide)
    narrow.model.to(torch.bfloat16)
    with LLM(wide.folder, dtype="bfloat16", **SMALL) as llm:
        [output] = llm.generate([PROMPT], SamplingParams(1, 100, logprobs=0, seed=0))
    tokens = PROMPT + output.token_ids
    at = range(len(PROMPT) - 1, len(tokens) - 1), output.token_ids
    exact, theirs = (model.logprobs(tokens)[at] for model in (wide, narrow))
    assert np.abs(output.logprobs - exact).mean() < 1.5 * np.abs(theirs - exact).mean()
