"""Gemma 4's configs, files and pool. test_parity.py compares each variant with transformers."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxmind import LLM, Engine, SamplingParams, SessionParam
from jaxmind.checkpoint.finding import configured
from jaxmind.config import EngineConfig
from jaxmind.jobs.convert import convert
from jaxmind.layers.rope import ProportionalRope
from jaxmind.models.families import read_spec
from jaxmind.models.hf_config import as_dict
from jaxmind.runtime.programs import Key
from tests.runtime.test_programs import as_if_on_a_gpu
from tests.support import fp8_checkpoints
from tests.support.adapters import WITH_LORA, assert_each_follows, save_adapter
from tests.support.checkpoints import GEMMA4_ALL, GEMMA4_E, GEMMA4_MOE, SMALL, random_prompts
from tests.support.gemma4 import PUBLISHED, one_layer_of_each_kind
from tests.support.quantized import opened
from tests.support.speculation import ALWAYS, drafts_of, run_staggered
from tests.support.triton import lowering_for
from tests.support.turbomind import later, run, small

pytestmark = pytest.mark.cpu_defaults

[PROMPT, MORE] = random_prompts(37, 6)
# What the published E sizes have for a layer that shares its KV.
NEVER_READ = {
    f"model.layers.3.self_attn.{name}.weight": np.ones(shape, np.float32)
    for name, shape in {"k_proj": (32, 48), "v_proj": (32, 48), "k_norm": (16,)}.items()
}


@pytest.fixture
def small_size(tiny):
    return tiny(GEMMA4_E[0], **GEMMA4_E[1])


@pytest.fixture
def mixture(tiny):
    return tiny(GEMMA4_MOE[0], **GEMMA4_MOE[1])


def weights_in(folder):
    checkpoint = opened(folder)
    return {path: checkpoint.read(path).dequantize() for path in checkpoint.paths}


@pytest.mark.parametrize("config", PUBLISHED.values(), ids=PUBLISHED)
def test_a_published_config_means_what_it_does_to_transformers(config):
    import torch
    import transformers

    theirs = transformers.AutoConfig.for_model(**config | {"layer_types": [*config["layer_types"]]})
    spec = read_spec(config)
    assert read_spec(as_dict(theirs)) == spec  # Newer releases save other keys.
    with torch.device("meta"):
        layers = transformers.AutoModel.from_config(theirs).layers
    for layer, own in zip(layers, spec.layers, strict=True):
        shapes = {name: tuple(x.shape) for name, x in layer.state_dict().items()}
        rules = own.rules(spec.hidden, stacked=True)
        assert shapes == {name: x for _, rule in rules for name, x in rule.sources.items()}
        assert layer.self_attn.sliding_window == own.cache.window


@pytest.mark.parametrize("size", PUBLISHED)
def test_little_of_the_pool_lies_unused(size):
    for tp in (1, 2, 8):
        spec = replace(read_spec(PUBLISHED[size]), tp=tp)
        groups = spec.cache_groups
        stored = [x.cache for x in spec.layers if not x.mixer.shares_kv]
        assert len(set(groups.indexes)) == len(stored)
        page = sum(array.width(tp) for array in groups.arrays)
        for length in (500, 4096):
            needed = sum(x.shape.width(tp) * min(length, x.window or length) for x in stored)
            taken = page * sum(min(length, window or length) for window in groups.windows)
            assert 0.85 < needed / taken <= 1, (tp, length)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all'"),
        ({"hidden_activation": "relu"}, "hidden_activation"),
        ({"layer_types": ["full_attention"]}, "layer_types must name .* for 35 layers"),
        ({"num_kv_shared_layers": 31}, "leaves no full_attention layer with KV of its own"),
        ({"num_kv_shared_layers": 99}, "num_kv_shared_layers=99"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ({"global_head_dim": 511}, "full_attention layers have 8 heads of size 511"),
        ({"attention_k_eq_v": True, "num_global_key_value_heads": 3}, "over 3 KV heads"),
        ({"enable_moe_block": True}, "has no num_experts"),
        ({"per_layer_config": {"4": {"head_dim": 512}}}, "alike for all layers of one type"),
        ({"per_layer_config": {"last": {}}}, "by layer number"),
        ({"per_layer_config": {str(i): {"hidden_size": 8} for i in range(35)}}, "may set only"),
    ],
)
def test_what_is_not_implemented_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        read_spec(PUBLISHED["E2B"] | changes)


def test_an_override_changes_only_the_global_layers_rope(small_size):
    changed = configured(
        small_size.config, EngineConfig(hf_overrides={"rope_scaling": {"factor": 2}})
    )
    sliding, _, full, *_ = (layer.rope for layer in read_spec(changed).layers)
    assert full == ProportionalRope(32, theta=500, factor=2, turning_pairs=4)
    assert sliding == read_spec(small_size.config).layers[0].rope


@pytest.mark.parametrize(
    ("model_type", "towers"),
    [
        ("gemma4", ["vision_tower", "embed_vision", "audio_tower", "embed_audio"]),
        ("gemma4_unified", ["vision_embedder", "embed_vision", "embed_audio"]),
    ],
)
def test_a_published_checkpoint_has_towers_and_tensors_that_nothing_reads(
    tiny, tmp_path, model_type, towers
):
    text = tiny(f"{model_type}_text", **GEMMA4_E[1])
    config = {"model_type": model_type, "text_config": text.config}
    folder = text.copy(tmp_path, drop=text.config.keys() - config.keys(), **config)
    tensors = load_file(folder / "model.safetensors") | NEVER_READ
    tensors = {name.replace("model.", "model.language_model."): x for name, x in tensors.items()}
    tensors |= {f"model.{tower}.weight": np.ones(2, np.float32) for tower in towers}
    save_file(tensors, folder / "model.safetensors")
    jax.tree.map(np.testing.assert_array_equal, weights_in(folder), weights_in(text.folder))

    tensors["model.language_model.layers.3.self_attn.k_proj_2.weight"] = np.ones(2, np.float32)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"k_proj_2.*does not explain"):
        opened(folder)


@pytest.mark.integration
def test_live_weights_and_adapters_on_every_linear_layer(small_size, tmp_path):
    params, adapter = small_size.params(), save_adapter(small_size, tmp_path)
    halved = {name: array / 2 for name, array in params.items()} | NEVER_READ
    with LLM.from_params(small_size.config, halved, tensor_parallel_size=2, **WITH_LORA) as llm:
        llm.update_weights(params)
        stale = {
            "model.layers.3.self_attn.k_proj.lora_A.weight": np.ones((4, 48)),
            "model.layers.3.self_attn.k_proj.lora_B.weight": np.ones((32, 4)),
        }
        llm.update_adapter("a", adapter.factors() | stale, adapter.lora_config)
        assert_each_follows(llm, ["a", None], [adapter, small_size], length=1)


@pytest.mark.integration
def test_a_mixture_in_fp8_at_load_and_once_converted(mixture, tmp_path):
    rounded = fp8_checkpoints.rounded(mixture)
    convert(mixture.folder, tmp_path / "out", EngineConfig(), quantize="fp8")
    for model, settings in ((mixture.folder, {"quantization": "fp8"}), (tmp_path / "out", {})):
        with LLM(model, tensor_parallel_size=2, **SMALL | settings) as llm:
            assert_each_follows(llm, [None], [rounded], length=1)


@pytest.mark.integration
def test_supplied_embeddings_take_the_padding_tokens_per_layer_row(small_size):
    """As in transformers' multimodal model. Two turns of a session, the second from the cache."""
    import torch

    rows = np.random.default_rng(0).normal(size=(5, 48)).astype(np.float32)
    tensors = {"input_embeddings": rows, "input_embedding_ranges": np.array([[30, 35]], np.int32)}
    with Engine(small_size.folder, small(hf_overrides={"pad_token_id": 7})) as engine:
        first = run(engine, PROMPT, 1, SessionParam(1), tensors=tensors)
        second = run(engine, MORE, 1, later(1, 37), output_logits="generation")
    assert second.metrics.cached_tokens == len(first.tokens) - 1

    model, ids = small_size.model, torch.tensor([PROMPT + MORE])
    with torch.no_grad():
        ids[0, 30:35] = 7
        embedded = model.get_input_embeddings()(ids)
        embedded[0, 30:35] = torch.tensor(rows)
        per_layer = model.model.get_per_layer_inputs(ids, None)
        expected = model(inputs_embeds=embedded, per_layer_inputs=per_layer).logits[0, -1:]
    np.testing.assert_allclose(second.tensors["logits"], expected, atol=2e-4)


@pytest.mark.integration
def test_speculation_past_the_window(tiny):
    """The second sample accepts the first's tokens as drafts, and the third rejects most."""
    checkpoint = tiny(GEMMA4_ALL[0], **GEMMA4_ALL[1])
    requests = [SamplingParams(1, 30, logprobs=0, seed=seed) for seed in (0, 0, 1)]
    with (
        LLM(checkpoint.folder, speculative_config=ALWAYS, **SMALL) as llm,
        drafts_of(llm) as drafts,
    ):
        outputs = run_staggered(llm, PROMPT, requests, head_start=25)
    assert drafts.proposed > drafts.accepted > 10
    assert outputs[0].token_ids == outputs[1].token_ids
    for output in outputs:
        exact = checkpoint.logprobs(PROMPT + output.token_ids)[len(PROMPT) - 1 :]
        np.testing.assert_allclose(output.logprobs, exact[range(30), output.token_ids], atol=1e-4)


@pytest.mark.mosaic
@pytest.mark.parametrize(("size", "backend"), [("26B-A4B", "hopper"), ("E2B", "portable")])
def test_published_layers_lower_for_cuda(tmp_path, monkeypatch, size, backend):
    pytest.importorskip("jax_triton")
    shape = one_layer_of_each_kind(size)
    # The weights stay abstract, since drawing them would take most of the time.
    monkeypatch.setattr("jaxmind.checkpoint.dummy._generator", lambda *args: lambda _: args[-1])
    runner = as_if_on_a_gpu(tmp_path, monkeypatch, shape, kernel_backend=backend)
    with lowering_for("H100"):
        text = runner.programs.lower(Key("forward", 512), "cuda").as_text()
    call = {"hopper": "@mosaic_gpu", "portable": "@triton"}[backend]
    assert text.count(call) >= shape["num_hidden_layers"]
