"""quantization="fp8", and updates of FP8 engines, against weights that torch has rounded."""

import copy
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmind import LLM, Engine, SamplingParams, token_logprobs
from jaxmind._package import CONFIGS
from jaxmind.checkpoint.dummy import declared_decoder
from jaxmind.checkpoint.finding import find_model
from jaxmind.config import EngineConfig
from jaxmind.jobs.batch.fingerprint import describe_settings
from jaxmind.jobs.convert import convert
from jaxmind.layers.formats import own_config, read_format
from jaxmind.layers.formats.fp8 import rounding
from jaxmind.layers.sharding import Unplaced
from jaxmind.models.families import read_spec
from tests.support.checkpoints import PHI3, QWEN2_MOE, SMALL, random_prompts
from tests.support.compiles import compilations
from tests.support.fp8_checkpoints import SCHEMES, SHAPE, pack_checkpoint, rounded, write_config
from tests.support.turbomind import run, runner, small

pytestmark = pytest.mark.cpu_defaults

[PROMPT] = random_prompts(14)
QUERY = "model.layers.1.self_attn.q_proj.weight"
FP8 = SMALL | {"quantization": "fp8"}


@pytest.fixture
def base(tiny):
    return tiny("qwen3", attention_bias=True)


def assert_follows(llm, checkpoint):
    [output] = llm.generate([PROMPT], SamplingParams(0, 3, logprobs=0))
    exact = checkpoint.logprobs(PROMPT + output.token_ids[:-1])[len(PROMPT) - 1 :]
    assert output.token_ids == exact.argmax(axis=1).tolist()
    np.testing.assert_allclose(output.logprobs, exact.max(axis=1), atol=1e-4)


def flipped(checkpoint, names=None):
    """Other weights, whose rows need other scales."""
    changed = copy.deepcopy(checkpoint)
    for name, weight in changed.model.named_parameters():
        if names is None or name in names:
            weight.data = 0.7 * weight.data.flip(0)
    return changed


def params_of(llm):
    return jax.tree.leaves(llm._client.cores[0].runner.model)


def count_fp8(params):
    return sum(param.dtype == jnp.float8_e4m3fn for param in params)


@pytest.mark.parametrize(
    ("family", "settings", "count"),
    [
        (("qwen3", {"attention_bias": True}), {"data_parallel_size": 2}, 8),
        pytest.param(PHI3, {"tensor_parallel_size": 2}, 8, marks=pytest.mark.integration),
        pytest.param(QWEN2_MOE, {"tensor_parallel_size": 4}, 16, marks=pytest.mark.integration),
    ],
)
def test_a_dense_model_is_quantized_at_load_and_on_updates(tiny, family, settings, count):
    first = tiny(family[0], **family[1])
    second = flipped(first)
    with LLM(first.folder, **FP8, **settings) as llm:
        assert count_fp8(params_of(llm)) == count
        scales = [np.array(x) for x in params_of(llm) if x.dtype == np.float32]
        assert_follows(llm, rounded(first))
        llm.update_weights(second.params())
        for _ in llm._client.cores:
            assert_follows(llm, rounded(second))
        old, params = params_of(llm), first.params()
        with compilations() as seen:
            llm.update_weights(params)
            assert_follows(llm, rounded(first))
        assert not seen
        assert all(param.is_deleted() for param in old)
        old = params_of(llm)
        llm.sleep(level=2)
        assert all(param.is_deleted() for param in old)
        llm.update_weights(params)
        llm.wake()
        assert_follows(llm, rounded(first))
        # Those of padding too, or the fingerprint would change.
        jax.tree.map(
            np.testing.assert_array_equal,
            [x for x in params_of(llm) if x.dtype == np.float32],
            scales,
        )


def test_the_first_update_after_from_params_compiles_nothing(base):
    new = flipped(base)
    with LLM.from_params(base.model.config, base.params(), **FP8) as llm:
        assert_follows(llm, rounded(base))
        params = new.params()
        with compilations() as seen:
            llm.update_weights(params)
            assert_follows(llm, rounded(new))
    assert not seen


def test_a_partial_update_from_numpy_while_asleep(base):
    new = flipped(base, [QUERY])
    with LLM(base.folder, **FP8) as llm:
        before = llm.fingerprint()
        llm.sleep()
        llm.update_weights({QUERY: np.asarray(new.params()[QUERY])})
        llm.wake()
        assert_follows(llm, rounded(new))
        assert llm.fingerprint() != before
        llm.update_weights(base.params())
        assert llm.fingerprint() == before
        with pytest.raises(ValueError, match="float8_e4m3fn, without its scales"):
            llm.update_weights({QUERY: base.params()[QUERY].astype(jnp.float8_e4m3fn)})


@pytest.mark.parametrize("level", [0, 2])
def test_an_update_keeps_a_published_checkpoints_blocks(tiny, tmp_path, level):
    dense = tiny("qwen2", **SHAPE)
    pack_checkpoint(dense, tmp_path, SCHEMES["block"])
    with LLM(tmp_path, **FP8) as llm:
        llm.sleep(level)
        llm.update_weights(dense.params())
        llm.wake()
        expected = rounded(dense, 128)
        for name, layer in expected.model.named_modules():
            if name.endswith("o_proj"):  # Its 192 inputs make groups of 64.
                layer.weight = rounded(dense, 64).model.get_submodule(name).weight
        assert_follows(llm, expected)


def test_an_update_copies_no_whole_matrix():
    shapes = (4096, 1024), (1, 4096), (16,), (16, 1024)
    dtypes = jnp.float8_e4m3fn, jnp.float32, jnp.int32, jnp.bfloat16
    whole = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    program = rounding._in_place(whole, whole).lower(*map(jax.ShapeDtypeStruct, shapes, dtypes))
    assert program.compile().memory_analysis().temp_size_in_bytes < 4096 * 1024 // 4


def test_every_origin_gives_the_same_weights(base, tmp_path, monkeypatch):
    def weights(llm):
        with llm:
            return [np.asarray(param, np.float32) for param in params_of(llm)]

    convert(base.folder, tmp_path / "dense", EngineConfig())
    convert(base.folder, tmp_path / "fp8", EngineConfig(), quantize="fp8")
    expected = weights(LLM(base.folder, **FP8))
    monkeypatch.setattr("jaxmind.checkpoint.loader._PIECE_SIZE", 1000)
    for llm in (
        LLM(tmp_path / "dense", **FP8),
        LLM(tmp_path / "fp8", **SMALL),
        LLM(tmp_path / "fp8", **FP8),
        LLM.from_params(base.model.config, base.params(), **FP8),
    ):
        for ours, theirs in zip(weights(llm), expected, strict=True):
            # The rows that pad a matrix may have any scale that is as good as 0.
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-20)


def test_rows_of_zeros_stay_zero_and_converting_refuses_infinities(base, tmp_path):
    from safetensors.numpy import load_file, save_file

    folder, expected = base.copy(tmp_path / "model"), rounded(base)
    tensors = load_file(folder / "model.safetensors")
    tensors[QUERY][3] = expected.model.get_parameter(QUERY).data[3] = 0
    save_file(tensors, folder / "model.safetensors")
    with LLM(folder, **FP8) as llm:
        assert_follows(llm, expected)
    tensors[QUERY][3] = np.inf
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match="not finite"):
        convert(folder, tmp_path / "out", EngineConfig(), quantize="fp8")


def test_the_head_stays_dense_under_any_name():
    _, config = find_model(CONFIGS / "models" / "8b", EngineConfig(quantization="fp8"))
    spec = replace(read_spec(config), renames=(("lm_head", "output"),))
    model = declared_decoder(spec, Unplaced(jnp.dtype("bfloat16")))
    assert count_fp8(jax.tree.leaves(model)) == 4 * len(spec.layers)


def test_random_weights_through_lmdeploys_api(tiny):
    folder = tiny(QWEN2_MOE[0], **QWEN2_MOE[1]).folder
    with Engine(folder, small(), load_format="dummy", quantization="fp8") as engine:
        assert np.isfinite(run(engine, PROMPT, 2, output_logits="all").tensors["logits"]).all()
        assert count_fp8(jax.tree.leaves(runner(engine).model)) == 16


def test_experts_are_padded_only_for_block_scales():
    def multiples(scheme):
        weight_format = read_format(scheme)
        return [weight_format.input_multiple(768, for_experts=each) for each in (True, False)]

    assert multiples(own_config("fp8", None)) == [1, 128]
    assert multiples({"quant_method": "fp8", "weight_block_size": [128, 128]}) == [128, 128]


def test_refusals(base, tmp_path):
    with pytest.raises(ValueError, match="give convert quantize instead"):
        convert(base.folder, tmp_path / "never", EngineConfig(quantization="fp8"))
    with pytest.raises(ValueError, match="quantization='int8' is invalid"):
        LLM(base.folder, quantization="int8")
    with pytest.raises(ValueError, match=r"needs dense weights, and the checkpoint is int4 \(awq"):
        LLM(write_config(base, tmp_path, {"quant_method": "awq"}), **FP8)
    with pytest.raises(ValueError, match="leave the group size out"):
        convert(base.folder, tmp_path / "out", EngineConfig(), quantize="fp8", group_size=64)
    declared = base.config | {"quantization_config": SCHEMES["block"].config}
    with pytest.raises(ValueError, match="token_logprobs takes dense weights"):
        token_logprobs(declared, base.params(), [PROMPT])
    with pytest.raises(ValueError, match="must be dense"):
        LLM.from_params(declared, base.params(), **SMALL)


def test_a_batch_job_stores_the_setting_only_when_it_is_set():
    plain = describe_settings(EngineConfig(), {})
    assert "quantization" not in plain
    assert describe_settings(EngineConfig(quantization="fp8"), {}) == plain | {
        "quantization": "fp8"
    }
