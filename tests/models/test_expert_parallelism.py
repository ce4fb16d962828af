"""Whole experts on each device give transformers' results, whatever the family and the format."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmind import LLM, SamplingParams
from jaxmind.checkpoint.dummy import declared_decoder
from jaxmind.config import EngineConfig
from jaxmind.jobs.convert import convert
from jaxmind.layers.sharding import TP, Placement, shard_bytes
from jaxmind.runtime.programs import Key
from tests.api.test_routed_experts import assert_right
from tests.checkpoint import test_fp8
from tests.checkpoint.test_int4_experts import mixture
from tests.models.test_parity import PROMPTS, assert_matches
from tests.runtime.test_programs import as_if_on_a_gpu
from tests.support import fp8_checkpoints, quantized
from tests.support.checkpoints import (
    EXPERTS,
    GLM4_MOE,
    MIXTRAL,
    QWEN2_MOE,
    QWEN3_5_MOE,
    QWEN3_MOE,
    SMALL,
    shipped_spec,
)
from tests.support.triton import lowering_for

pytestmark = pytest.mark.cpu_defaults

WHOLE = {"enable_expert_parallel": True}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.integration)


@pytest.mark.parametrize(
    ("model", "tp"),
    [(GLM4_MOE, 2), (QWEN3_MOE, 4), slow(QWEN2_MOE, 2), slow(MIXTRAL, 4), slow(QWEN3_5_MOE, 2)],
    ids=["glm4_moe", "a device without experts", "qwen2_moe", "mixtral", "qwen3_5_moe"],
)
def test_tokens_and_reported_experts_equal_transformers(tiny, model, tp):
    checkpoint = tiny(model[0], **model[1])
    settings = SMALL | WHOLE | {"tensor_parallel_size": tp, "enable_return_routed_experts": True}
    with LLM(checkpoint.folder, **settings) as llm:
        assert_matches(llm, checkpoint, PROMPTS[:3], count=6)
        assert_right(checkpoint, llm.generate(PROMPTS[:1], SamplingParams(0, 4))[0])
        layer = llm._client.cores[0].runner.model.blocks[-1].experts
        spec, shard = layer.spec, layer.down.array[...].addressable_shards[0].data
        assert shard.shape == (-(-spec.count // tp) * 48, spec.width)


def test_a_lone_token_gets_the_same_as_in_a_batch(tiny):
    """It is planned apart, and most of its experts are on other devices."""
    checkpoint = tiny(QWEN3_MOE[0], **QWEN3_MOE[1])
    with LLM(checkpoint.folder, tensor_parallel_size=4, **SMALL | WHOLE) as llm:
        layer = llm._client.cores[0].runner.model.blocks[0]
        run = jax.jit(lambda layer, x: layer.experts(layer.mlp_norm(x), None))
        x = np.random.default_rng(0).standard_normal((6, 48), np.float32)
        alone = np.concatenate([run(layer, row[None]) for row in x])
        np.testing.assert_allclose(alone, run(layer, x), atol=1e-5)


def test_converted_int4_experts_keep_their_orders(tiny, tmp_path):
    source = mixture(tiny)
    packed = quantized.pack_checkpoint(source, tmp_path / "in", quantized.gptq, 64, shuffled=True)
    convert(packed.folder, tmp_path / "out", EngineConfig())
    packed.folder = tmp_path / "out"
    assert quantized.assert_same_logits(packed, tp=2, own=WHOLE) == 8


@pytest.mark.integration
def test_fp8_experts_with_blocks_of_scales(tiny, tmp_path):
    source = tiny("qwen3_moe", **test_fp8.SHAPE | test_fp8.EXPERTS)
    packed = fp8_checkpoints.pack_checkpoint(source, tmp_path, test_fp8.BLOCK)
    assert test_fp8.assert_same_logits(packed, tp=4, own=WHOLE) == 8


def test_live_weights_land_where_loaded_ones_do(tiny):
    checkpoint = tiny(QWEN3_MOE[0], **QWEN3_MOE[1])
    settings = SMALL | WHOLE | {"tensor_parallel_size": 4}
    live = LLM.from_params(checkpoint.config, checkpoint.params(), **settings)
    engines = live, LLM(checkpoint.folder, **settings)
    weights = [jax.tree.leaves(llm._client.cores[0].runner.model) for llm in engines]
    jax.tree.map(np.testing.assert_array_equal, *weights)


def test_a_dense_model_is_refused(tiny):
    with pytest.raises(ValueError, match="enable_expert_parallel needs a model with experts"):
        LLM(tiny().folder, tensor_parallel_size=2, **WHOLE)


def test_a_real_models_experts_need_no_padding():
    """Slices of its width of 768 would be padded to 1,024."""
    mesh = jax.make_mesh((8,), (TP,))
    placement = Placement(mesh, jnp.dtype("bfloat16"), "hopper", expert_parallel=True)
    model = declared_decoder(shipped_spec("30b-a3b"), placement)
    layer = model.blocks[0].experts
    held = sum(map(shard_bytes, jax.tree.leaves([layer.gate_up, layer.down])))
    assert held == 128 // 8 * 3 * 768 * 2048 * 2
    assert not model.layers_without_kernels()


@pytest.mark.mosaic
@pytest.mark.parametrize("backend", ["hopper", "portable"])
@pytest.mark.parametrize("weights", ["dense", "fp8", "int4"])
def test_steps_lower_for_cuda(tmp_path, monkeypatch, weights, backend):
    pytest.importorskip("jax_triton")
    shape = EXPERTS | {"model_type": "qwen3_moe", "num_experts": 32, "num_hidden_layers": 1}
    shape |= {"hidden_size": 128, "moe_intermediate_size": 128}
    settings = WHOLE | {"tensor_parallel_size": 2, "kernel_backend": backend}
    if weights == "int4":
        shape["quantization_config"] = {"quant_method": "gptq", "group_size": 64, "desc_act": True}
    elif weights == "fp8":
        settings["quantization"] = "fp8"
    runner = as_if_on_a_gpu(tmp_path, monkeypatch, shape, **settings)
    assert not runner.model.layers_without_kernels()
    with lowering_for("H100"):
        for key in (Key("decode_forward", 1), Key("forward", 16)):
            text = runner.programs.lower(key, "cuda").as_text()
            # Attention and the experts' two matmuls, at least.
            assert text.count({"hopper": "@mosaic_gpu", "portable": "@triton"}[backend]) >= 3
