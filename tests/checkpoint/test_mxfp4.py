"""MXFP4 experts, against transformers on weights that test code has packed and unpacked."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from safetensors.numpy import load_file, save_file

from jaxmind import LLM, SamplingParams
from jaxmind.checkpoint.dummy import declared_decoder
from jaxmind.config import EngineConfig
from jaxmind.jobs.convert import convert
from jaxmind.layers.sharding import TP, Placement
from jaxmind.models.families import read_spec
from pallas_kernels.int4_matmul.mxfp4 import round_rows
from pallas_kernels.nibbles import pack_nibbles
from tests.support import mxfp4
from tests.support.checkpoints import SMALL
from tests.support.compiles import compilations
from tests.support.quantized import PROMPT, assert_same_logits, opened

pytestmark = pytest.mark.cpu_defaults

# Five groups, which are more than a panel, and which two devices cannot share without padding.
SHAPE = {"num_hidden_layers": 1, "num_experts": 3, "num_experts_per_tok": 2}
SHAPE |= {"hidden_size": 64, "moe_intermediate_size": 160}
DOWN = "model.layers.0.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def dense(tiny):
    return tiny("qwen3_moe", **SHAPE)


@pytest.fixture(scope="module")
def packed(dense, tmp_path_factory):
    return mxfp4.pack_checkpoint(dense, tmp_path_factory.mktemp("mxfp4"))


def assert_follows(llm, reference):
    [output] = llm.generate([PROMPT], SamplingParams(0, 1, logprobs=0))
    exact = reference.logprobs(PROMPT)[-1]
    assert output.token_ids == [exact.argmax()]
    np.testing.assert_allclose(output.logprobs, [exact.max()], atol=1e-4)


def test_logits_equal_transformers_on_the_dequantized_weights(packed):
    assert assert_same_logits(packed) == 2


def test_expert_parallelism(packed):
    with LLM(packed.folder, tensor_parallel_size=2, enable_expert_parallel=True, **SMALL) as llm:
        assert_follows(llm, packed)


def test_updates_are_rounded_in_place(dense, packed):
    with LLM(packed.folder, tensor_parallel_size=2, **SMALL) as llm:
        assert_follows(llm, packed)
        loaded, params = llm.fingerprint(), dense.params()
        llm.update_weights({DOWN: -params[DOWN]})
        assert llm.fingerprint() != loaded
        llm.sleep(level=2)
        llm.update_weights(params)
        llm.wake()
        assert_follows(llm, packed)
        params = packed.params()
        with compilations() as seen:
            llm.update_weights(params)
            assert_follows(llm, packed)
        assert not seen


def test_a_dense_model_is_rounded_at_load(dense, packed):
    with LLM(dense.folder, quantization="mxfp4", tensor_parallel_size=2, **SMALL) as llm:
        assert_follows(llm, packed)


@pytest.mark.parametrize("quantize", [None, "mxfp4"])
def test_converting_keeps_or_rounds_only_the_experts(dense, packed, tmp_path, quantize):
    source = dense if quantize else packed
    convert(source.folder, tmp_path / "out", EngineConfig(), quantize=quantize)
    converted, original = opened(tmp_path / "out"), opened(packed.folder)
    for path in original.paths:
        assert type(converted.read(path)) is type(original.read(path))
    ours, theirs = converted.read("blocks.0.experts.down").dequantize(), packed.params()[DOWN]
    np.testing.assert_array_equal(ours.reshape(theirs.shape), theirs)


def test_rounding_is_to_the_nearest_with_ties_to_even_and_then_changes_nothing():
    rng = np.random.default_rng(0)
    x = np.float32(rng.integers(-32, 33, (200, 64)) * 2.0 ** rng.integers(-40, 40, (200, 1)))
    x[:100] = x[:100].clip(max=x[:100, :1], min=-abs(x[:100, :1]))  # Peaks of every size.
    x[0] = 0

    def rounded(x):
        codes, scales = jax.device_get(jax.jit(round_rows)(x))
        return mxfp4.unpack(pack_nibbles(codes).reshape(len(x), -1, 16), scales)

    np.testing.assert_array_equal(rounded(x), mxfp4.unpack(*mxfp4.pack(x)))
    np.testing.assert_array_equal(rounded(rounded(x)), rounded(x))


@pytest.mark.parametrize(("spared", "formats"), [("*.self_attn", "mxfp4"), ("mlp", "dense")])
def test_random_weights_follow_the_config(packed, spared, formats):
    declared = {"quant_method": "mxfp4", "modules_to_not_convert": [spared]}
    spec = read_spec(packed.config | {"quantization_config": declared})
    placement = Placement(Mesh(jax.devices()[:1], (TP,)), np.dtype("float32"), "xla")
    model = declared_decoder(spec, placement)
    assert model.module("blocks.0.experts.down").format_name == formats
    assert model.module("blocks.0.attention.qkv.weight").format_name == "dense"


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        ("_scales", lambda x: np.full_like(x, 255), "down_proj_scales has scales that are NaN"),
        ("_scales", lambda x: x.astype(np.float32), r"down_proj_scales is F32.*bytes"),
        ("_blocks", lambda x: x[:, :, :4].copy(), "down_proj_blocks has shape"),
    ],
)
def test_a_damaged_tensor_is_named(packed, tmp_path, suffix, change, message):
    file = packed.copy(tmp_path) / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {DOWN + suffix: change(tensors[DOWN + suffix])}, file)
    with pytest.raises(ValueError, match=message):
        opened(tmp_path).read("blocks.0.experts.down")


def test_an_undeclared_checkpoint_needs_model_format(packed, tmp_path):
    packed.copy(tmp_path, drop=["quantization_config"])
    with pytest.raises(ValueError, match="set model_format"):
        opened(tmp_path)
    assert opened(tmp_path, model_format="mxfp4").spec.weight_format.name == "mxfp4"


def test_what_cannot_be_in_mxfp4_is_refused(tiny, dense, tmp_path):
    with pytest.raises(ValueError, match="mxfp4 quantizes only experts, and this qwen3 has none"):
        LLM(tiny("qwen3").folder, quantization="mxfp4", **SMALL)
    with pytest.raises(ValueError, match="mxfp4 quantizes only experts"):
        convert(tiny("qwen3").folder, tmp_path / "out", EngineConfig(), quantize="mxfp4")
    with pytest.raises(ValueError, match="leave the group size out"):
        convert(dense.folder, tmp_path / "out", EngineConfig(), quantize="mxfp4", group_size=64)
    odd = {"hf_overrides": {"moe_intermediate_size": 48}, "load_format": "dummy"}
    with pytest.raises(ValueError, match="has 48 inputs, and mxfp4 needs a multiple of 32"):
        LLM(dense.folder, quantization="mxfp4", **odd, **SMALL)
