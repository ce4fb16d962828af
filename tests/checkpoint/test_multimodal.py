"""The text model of a multimodal checkpoint, under each of the names that its tensors have had."""

import json
import logging
import re
from functools import cache

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxmind import LLM, SamplingParams, pipeline, token_logprobs
from jaxmind.checkpoint.finding import configured
from jaxmind.checkpoint.params import CallerTensors, TensorIndex
from jaxmind.checkpoint.source import INDEX, Source
from jaxmind.config import EngineConfig
from jaxmind.jobs.batch.fingerprint import describe_model
from jaxmind.jobs.convert import convert
from jaxmind.layers.formats.fp8.host import Fp8Matrix
from jaxmind.layers.rope import LinearRope, YarnRope
from jaxmind.models.families import read_spec
from jaxmind.models.hf_config import as_dict
from jaxmind.text.tokenizer import Tokenizer
from tests.support import fp8_checkpoints, hub, tokenizers
from tests.support.checkpoints import SMALL, random_prompts
from tests.support.multimodal import MULTIMODAL, save_multimodal
from tests.support.quantized import opened

pytestmark = pytest.mark.cpu_defaults

[PROMPT] = random_prompts(20)
MTP = {
    "mtp.fc.weight": np.ones((2, 2), np.float32),
    "mtp.layers.0.mlp.experts.down_proj": np.ones(2),
}
TEMPLATE = "{% for m in messages %}[{{ m.content }}]{% endfor %}"


@pytest.fixture(scope="module")
def multimodal(tiny, tmp_path_factory):
    return cache(lambda kind: save_multimodal(tmp_path_factory.mktemp(kind), kind, tiny))


def assert_follows(llm, checkpoint):
    [output] = llm.generate([PROMPT], SamplingParams(0, 4, logprobs=0))
    exact = checkpoint.logprobs(PROMPT + output.token_ids[:-1])[len(PROMPT) - 1 :]
    assert output.token_ids == exact.argmax(axis=1).tolist()
    np.testing.assert_allclose(output.logprobs, exact.max(axis=1), atol=1e-4)


def weights_in(folder):
    checkpoint = opened(folder)
    return {path: checkpoint.read(path).dequantize() for path in checkpoint.paths}


def assert_same_weights(folder, checkpoint):
    jax.tree.map(np.testing.assert_array_equal, weights_in(folder), weights_in(checkpoint.folder))


def with_tensors(checkpoint, folder, tensors, **changes):
    checkpoint.copy(folder, **changes)
    save_file({name: np.array(x) for name, x in tensors.items()}, folder / "model.safetensors")
    return folder


def under(prefix, params, head=""):
    """transformers' parameters, with the text model at another place."""
    return {
        name.replace("model.language_model.", prefix).replace("lm_head", f"{head}lm_head"): x
        for name, x in params.items()
    }


@pytest.mark.integration
@pytest.mark.parametrize("kind", MULTIMODAL)
def test_text_equals_that_of_transformers_whole_model(multimodal, kind, caplog):
    checkpoint = multimodal(kind)
    assert_follows(LLM(checkpoint.folder, language_model_only=True, **SMALL), checkpoint)
    ours = (record for record in caplog.records if record.name.startswith("jaxmind.checkpoint"))
    assert not [record for record in ours if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("prefix", "head"),
    [
        ("model.language_model.", ""),
        ("language_model.model.", "language_model."),
        ("language_model.", ""),
        ("model.language_model.language_model.", ""),
        ("model.", ""),
    ],
)
@pytest.mark.parametrize("kind", ["mistral3", "qwen3_5_moe"])
def test_files_and_arrays_under_any_prefix(multimodal, tmp_path, kind, prefix, head):
    """The experts are stacked here, and one by one in the files that transformers saves."""
    checkpoint = multimodal(kind)
    params = under(prefix, checkpoint.params(), head)
    assert_same_weights(with_tensors(checkpoint, tmp_path, params), checkpoint)
    usual = under("model.", checkpoint.params())
    text = {name for name in usual if name.startswith(("model.layers", "model.emb", "model.norm"))}
    index = TensorIndex(read_spec(checkpoint.config))
    state = {"step": 3, "params": params, "opt_state": {"mu": params}}
    for given in (params, iter(params.items()), state, tmp_path):
        tensors = dict(CallerTensors(given, index))
        assert tensors.keys() == text | {"lm_head.weight"}
        jax.tree.map(
            np.testing.assert_array_equal, tensors, {name: usual[name] for name in tensors}
        )


@pytest.mark.parametrize("stated", [None, True])
def test_mistral3s_default_tie_counts_only_without_a_head(multimodal, tmp_path, caplog, stated):
    """transformers loads both kinds, and its config then says True."""
    checkpoint = multimodal("mistral3")
    params = checkpoint.params()
    with_tensors(checkpoint, tmp_path, params, tie_word_embeddings=stated)
    assert_same_weights(tmp_path, checkpoint)
    assert not read_spec(checkpoint.config | {"tie_word_embeddings": stated}).tied_head
    del params["lm_head.weight"]
    save_file({name: np.array(x) for name, x in params.items()}, tmp_path / "model.safetensors")
    assert opened(tmp_path).spec.tied_head and "head.weight" not in opened(tmp_path).paths
    assert "lm_head" not in caplog.text


def test_a_quantized_text_model_beside_a_dense_tower(multimodal, tmp_path):
    """As Ministral 3's Instruct models are published."""
    reference = fp8_checkpoints.pack_checkpoint(
        multimodal("mistral3"),
        tmp_path,
        fp8_checkpoints.SCHEMES["tensor"],
        wanted=lambda layer: "language_model" in layer and layer.endswith("_proj"),
    )
    down = opened(tmp_path).read("blocks.1.mlp.down.weight")
    assert isinstance(down, Fp8Matrix)
    expected = reference.params()["model.language_model.layers.1.mlp.down_proj.weight"]
    np.testing.assert_array_equal(down.dequantize(), expected)


def test_a_text_only_fine_tune_may_keep_the_towers(multimodal, tmp_path):
    checkpoint = multimodal("qwen3_5_moe")
    tensors = load_file(checkpoint.folder / "model.safetensors") | MTP
    with_tensors(
        checkpoint, tmp_path, tensors, drop=["text_config"], **checkpoint.config["text_config"]
    )
    assert_same_weights(tmp_path, checkpoint)


@pytest.mark.parametrize(
    "name",
    [
        "model.language_model.layers.0.visual.weight",
        "model.audio_tower.weight",
        "model.norm.weight",
    ],
)
def test_unexplained_tensors_stay_errors(multimodal, tmp_path, name):
    checkpoint = multimodal("qwen3_5")
    params = checkpoint.params() | {name: np.ones(48, np.float32)}
    with pytest.raises(ValueError, match=f"has {name}, which config.json does not explain"):
        opened(with_tensors(checkpoint, tmp_path, params))
    with pytest.raises(ValueError, match=name.split(".", 2)[2]):
        CallerTensors(params, TensorIndex(read_spec(checkpoint.config)))


def test_a_missing_tensor_is_named_as_the_files_would_name_it(multimodal, tmp_path):
    checkpoint, name = multimodal("qwen3_5"), "model.language_model.layers.2.linear_attn.A_log"
    params = {key: x for key, x in checkpoint.params().items() if key != name}
    with pytest.raises(ValueError, match=f"lacks {name}"):
        opened(with_tensors(checkpoint, tmp_path, params))


def test_a_family_without_towers_refuses_them(tiny, tmp_path):
    params = tiny().params() | {"vision_tower.weight": np.ones(2, np.float32)}
    with pytest.raises(ValueError, match=r"vision_tower\.weight, which .* does not explain"):
        opened(with_tensors(tiny(), tmp_path, params))


def test_shards_that_hold_only_towers_are_not_downloaded(multimodal, tmp_path, monkeypatch):
    checkpoint, snapshot = multimodal("qwen3_5"), tmp_path / "snapshot"
    folder = checkpoint.copy(tmp_path / "repository")
    tensors = load_file(single := folder / "model.safetensors")
    single.unlink()
    tower = {name: tensors.pop(name) for name in list(tensors) if "visual.blocks" in name}
    shards = {"a.safetensors": tensors, "b.safetensors": tower, "c.safetensors": MTP}
    for file, content in shards.items():
        save_file(content, folder / file)
    places = {name: file for file, content in shards.items() for name in content}
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    assert tower
    assert_same_weights(hub.serve(folder, snapshot, monkeypatch), checkpoint)
    assert [path.name for path in snapshot.glob("*.safetensors")] == ["a.safetensors"]


@pytest.mark.integration
def test_live_weights_with_or_without_the_towers(multimodal):
    checkpoint = multimodal("gemma3")
    params = checkpoint.params()
    halved = {name: x / 2 for name, x in params.items()}
    llm = LLM.from_params(checkpoint.model.config, halved, **SMALL)
    text = {name: x for name, x in params.items() if "language_model" in name}
    for update in (under("language_model.model.", text), halved, checkpoint.folder):
        llm.update_weights(update)
        if update is not halved:
            assert_follows(llm, checkpoint)


@pytest.mark.integration
def test_token_logprobs_gives_the_towers_no_gradient(multimodal):
    checkpoint = multimodal("mistral3")

    def total(params):
        return token_logprobs(checkpoint.model.config, params, PROMPT).sum()

    value, grads = jax.value_and_grad(total)(checkpoint.params())
    exact = checkpoint.logprobs(PROMPT)[range(19), PROMPT[1:]].sum()
    assert value == pytest.approx(exact, abs=1e-3)
    for name, grad in grads.items():
        assert np.any(grad) == ("language_model" in name or name == "lm_head.weight"), name


def test_a_converted_checkpoint_holds_the_text_model(multimodal, tmp_path):
    checkpoint = multimodal("qwen3_5")
    convert(checkpoint.folder, tmp_path / "out", EngineConfig())
    assert_same_weights(tmp_path / "out", checkpoint)
    assert opened(tmp_path / "out").spec == read_spec(checkpoint.config)


# The keys of google/gemma-3-4b-it.
GEMMA_4B = {
    "model_type": "gemma3",
    "eos_token_id": [1, 106],
    "torch_dtype": "bfloat16",
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    },
}


def test_gemmas_omitted_keys_mean_what_they_do_to_transformers():
    from transformers import AutoConfig

    spec = read_spec(GEMMA_4B)
    assert spec == read_spec(AutoConfig.for_model(**json.loads(json.dumps(GEMMA_4B))).to_dict())
    assert (spec.vocab, spec.tied_head, spec.max_len) == (262208, True, 131072)
    assert spec.layers[5].rope == LinearRope(256, 1e6, 8)


def test_what_the_top_level_says_of_the_whole_checkpoint():
    inner = {"eos_token_id": 7, "dtype": "float32", "tie_word_embeddings": True}
    quantization = {
        "quant_method": "fp8",
        "modules_to_not_convert": ["language_model.model.layers.1.mlp"],
    }
    outer = {"tie_word_embeddings": False, "quantization_config": quantization, "vocab_size": 5}
    config = as_dict(GEMMA_4B | outer | {"text_config": GEMMA_4B["text_config"] | inner})
    assert (config["eos_token_id"], config["dtype"]) == ([1, 106, 7], "bfloat16")
    spec = read_spec(config)
    assert (spec.vocab, spec.tied_head) == (262208, False)
    spares = spec.weight_format.config.leaves_dense
    assert [spares(f"model.layers.{i}.mlp.up_proj") for i in range(3)] == [False, True, False]


@pytest.mark.parametrize("nested", [True, False])
def test_overrides_reach_the_text_model(multimodal, nested, caplog):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    changes = {"rope_parameters": yarn, "rms_norm_eps": 0.5}
    settings = EngineConfig(hf_overrides={"text_config": changes} if nested else changes)
    spec = read_spec(configured(multimodal("qwen3_5").config, settings))
    rope = spec.layers[1].rope
    assert (type(rope), rope.dim, rope.theta) == (YarnRope, 8, 500)
    assert (spec.max_len, spec.norm.eps) == (1024, 0.5)
    assert "hf_overrides" not in caplog.text


@pytest.fixture
def without_template(multimodal, tmp_path):
    hf = tokenizers.byte_level()
    hf.chat_template = None
    hf.save_pretrained(multimodal("mistral3").copy(tmp_path))
    return tmp_path


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_template_in_the_processors_files(without_template, file):
    from transformers import AutoTokenizer

    folder = without_template
    before = describe_model(Source(folder), EngineConfig(), 2)
    (folder / file).write_text(json.dumps({"chat_template": TEMPLATE}), "utf-8-sig")
    assert Tokenizer.load(folder, False).template_source == TEMPLATE
    assert Tokenizer.wrap(AutoTokenizer.from_pretrained(folder)).template_source == TEMPLATE
    assert describe_model(Source(folder), EngineConfig(), 2) != before
    (folder / file).write_text('{"chat_template": ')
    with pytest.raises(ValueError, match=f"{file} is not valid JSON"):
        Tokenizer.load(folder, False)
    (folder / "chat_template.jinja").write_text("own")
    assert Tokenizer.load(folder, False).template_source == "own"


def test_the_pipeline_refuses_an_image(talker):
    image = type("Image", (), {"__module__": "PIL.Image"})()
    message = {"role": "user", "content": [{"type": "image_data", "image_data": {"data": image}}]}
    with pipeline(talker) as pipe:
        responses = [pipe(("What?", image)), *pipe([("What?", [image]), [message]])]
    assert [each.error_code for each in responses] == ["invalid_request"] * 3
    assert all(re.search("image.* only the text model", x.error_message) for x in responses)
