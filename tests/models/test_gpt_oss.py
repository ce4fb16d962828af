"""gpt-oss as published, with experts in MXFP4, and dense with its experts transposed.
test_parity.py has its schedules and its tensor parallelism."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxmind import LLM, SamplingParams, token_logprobs
from jaxmind.checkpoint.dummy import declared_decoder
from jaxmind.config import EngineConfig
from jaxmind.jobs.convert import convert
from jaxmind.layers.sharding import Placement, shard_bytes
from jaxmind.models.families import read_spec
from jaxmind.runtime.programs import Key
from tests.api.test_routed_experts import assert_right
from tests.models.test_parity import PROMPTS, assert_matches
from tests.runtime.test_programs import as_if_on_a_gpu
from tests.support import mxfp4
from tests.support.adapters import WITH_LORA, assert_each_follows, save_adapter
from tests.support.checkpoints import GPT_OSS, SMALL
from tests.support.quantized import opened
from tests.support.routers import on_routers
from tests.support.speculation import ALWAYS, drafts_of, run_staggered
from tests.support.triton import lowering_for

pytestmark = pytest.mark.cpu_defaults

EXPERTS = "model.layers.0.mlp.experts"
# The 20B's config.json, less what it shares with transformers' defaults, which are the 120B's.
PUBLISHED = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_hidden_layers": 24,
    "num_local_experts": 32,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            *("model.layers.*.self_attn", "model.layers.*.mlp.router"),
            *("model.embed_tokens", "lm_head"),
        ],
    },
}


@pytest.fixture(scope="module")
def dense(tiny):
    """Like 2,880, its width is an odd number of groups, which two devices share with padding."""
    return tiny(GPT_OSS[0], **GPT_OSS[1] | {"hidden_size": 64, "intermediate_size": 96})


@pytest.fixture(scope="module")
def packed(dense, tmp_path_factory):
    return mxfp4.pack_checkpoint(dense, tmp_path_factory.mktemp("gpt_oss"))


def formats(llm):
    layer = llm._client.cores[0].runner.model.blocks[0]
    weights = layer.mixer.qkv.weight, layer.experts.gate_up, layer.experts.down
    return [weight.format_name for weight in weights]


def test_the_tiny_model_reaches_the_clamp_on_each_side(dense):
    bias = dense.params()[f"{EXPERTS}.gate_up_proj_bias"]
    gates, ups = bias[:, 0::2], bias[:, 1::2]
    assert min(gates.max(), -gates.min(), ups.max(), -ups.min()) > 8


def test_transformers_reads_the_packed_tensors_as_the_test_code_means_them(packed):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, name = load_file(packed.folder / "model.safetensors"), f"{EXPERTS}.gate_up_proj"
    blocks, scales = (torch.tensor(tensors[f"{name}_{part}"]) for part in ("blocks", "scales"))
    theirs = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    np.testing.assert_array_equal(theirs, packed.params()[name])


@pytest.mark.parametrize(
    ("tp", "whole"),
    [(2, True), *(pytest.param(tp, False, marks=pytest.mark.integration) for tp in (1, 2))],
    ids=["whole experts", "tp 1", "tp 2"],
)
def test_packed_experts_equal_transformers_and_take_updates(dense, packed, tp, whole):
    settings = {"tensor_parallel_size": tp, "enable_expert_parallel": whole}
    with LLM(packed.folder, enable_return_routed_experts=True, **SMALL | settings) as llm:
        assert formats(llm) == ["dense", "mxfp4", "mxfp4"]
        assert_matches(llm, packed, [PROMPTS[0], *PROMPTS[:3]], count=6)
        [output] = llm.generate(PROMPTS[:1], SamplingParams(0, 4))
        assert_right(packed, output)
        assert llm.metrics().prefix_hit_tokens > 36
        llm.sleep(level=2)
        llm.update_weights(dense.params())
        llm.wake()
        assert_matches(llm, packed, PROMPTS[:1], count=6)


@pytest.mark.parametrize("kind", ["dense", "packed", "rounded"])
def test_a_converted_checkpoint_has_the_same_weights(dense, packed, tmp_path, kind):
    source = packed if kind == "packed" else dense
    quantize = "mxfp4" if kind == "rounded" else None
    convert(source.folder, tmp_path / "out", EngineConfig(), quantize=quantize)
    converted = opened(tmp_path / "out")
    original = opened((dense if kind == "dense" else packed).folder)
    for path in original.paths:
        ours, theirs = converted.read(path), original.read(path)
        assert type(ours) is type(theirs)
        np.testing.assert_array_equal(ours.dequantize(), theirs.dequantize())


def test_experts_that_are_not_transposed_are_refused(dense):
    name = f"{EXPERTS}.gate_up_proj"
    params = dense.params() | {name: dense.params()[name].mT}
    with pytest.raises(ValueError, match=r"\(5, 192, 64\), but the config implies \(5, 64, 192\)"):
        token_logprobs(dense.config, params, PROMPTS[0])


@pytest.mark.integration
def test_adapters_on_attention_beside_packed_experts(packed, tmp_path):
    adapter = save_adapter(packed, tmp_path, target_modules=[f"{x}_proj" for x in "qkvo"])
    with LLM(packed.folder, tensor_parallel_size=2, **WITH_LORA) as llm:
        assert_each_follows(llm, [adapter.request, None], [adapter, packed])


@pytest.mark.integration
def test_speculation_keeps_transformers_tokens_far_past_the_window(packed):
    requests, expected = [SamplingParams(0, 60)] * 2, packed.greedy(PROMPTS[0], 60)
    with LLM(packed.folder, speculative_config=ALWAYS, **SMALL) as llm, drafts_of(llm) as drafts:
        outputs = run_staggered(llm, PROMPTS[0], requests, head_start=40)
    assert [output.token_ids for output in outputs] == [expected] * 2
    assert drafts.proposed > drafts.accepted > 10


@pytest.mark.integration
def test_replayed_experts_take_their_weights_from_the_biased_router(dense):
    import torch

    tokens = PROMPTS[0]
    table = np.random.default_rng(0).random((len(tokens), 2, 5)).argsort()[..., :2]

    def replay(layer, router, inputs, output):
        chosen = torch.tensor(table[:, layer])
        logits = inputs[0] @ router.weight.T + router.bias
        return output[0], logits.gather(1, chosen).softmax(1), chosen

    at = range(len(tokens) - 1), tokens[1:]
    with on_routers(dense, replay):
        expected = dense.logprobs(tokens)[at]
    assert np.abs(expected - dense.logprobs(tokens)[at]).max() > 0.1
    scores = token_logprobs(dense.config, dense.params(), tokens, routed_experts=table)
    np.testing.assert_allclose(scores, expected, atol=1e-4)


@pytest.mark.parametrize("backend", ["hopper", "portable"])
@pytest.mark.parametrize(("count", "tp"), [(32, 1), (128, 1), (128, 2), (128, 8)])
def test_no_published_layer_falls_back_to_xla(backend, count, tp):
    mesh, config = jax.make_mesh((tp,), ("tp",)), PUBLISHED | {"num_hidden_layers": 2}
    for whole in {False, tp > 1}:
        placement = Placement(mesh, jnp.dtype("bfloat16"), backend, expert_parallel=whole)
        for changes in ({}, {"quantization_config": None}):
            spec = read_spec(config | changes | {"num_local_experts": count})
            assert not declared_decoder(spec, placement).layers_without_kernels()


def test_the_20b_takes_the_memory_of_its_files():
    placement = Placement(jax.make_mesh((1,), ("tp",)), jnp.dtype("bfloat16"), "hopper")
    model = declared_decoder(read_spec(PUBLISHED), placement)
    held = sum(map(shard_bytes, jax.tree.leaves(model)))
    # This is the total_size in its index. Rows of 2,880 are padded to 2,944.
    assert 1 <= held / 13_761_264_768 < 2944 / 2880


@pytest.mark.mosaic
@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_the_published_layers_lower_for_cuda(tmp_path, monkeypatch, backend):
    pytest.importorskip("jax_triton")
    shape = PUBLISHED | {"num_hidden_layers": 1, "vocab_size": 512, "head_dim": 64}
    shape |= {"num_key_value_heads": 8}
    # The weights stay abstract, since drawing 800 million of them would take most of the time.
    monkeypatch.setattr("jaxmind.checkpoint.dummy._generator", lambda *args: lambda _: args[-1])
    runner = as_if_on_a_gpu(tmp_path, monkeypatch, shape, kernel_backend=backend)
    with lowering_for("H100"):
        for key in (Key("decode_forward", 1), Key("forward", 512)):
            text = runner.programs.lower(key, "cuda").as_text()
            # Attention and the experts' two matmuls. On Hopper also RoPE, and routing's own.
            call, least = {"hopper": ("@mosaic_gpu", 6), "portable": ("@triton", 3)}[backend]
            assert text.count(call) >= least
