import contextlib
import json

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxmind import LLM, SamplingParams
from jaxmind.checkpoint.source import INDEX, Source
from tests.support.checkpoints import SMALL, SMOLLM

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


def weights_of(folder, **settings):
    return [
        np.asarray(w) for w in LLM(folder, **SMALL, **settings)._client.cores[0].runner._weights
    ]


def assert_same_weights(a, b):
    jax.tree.map(np.testing.assert_array_equal, weights_of(a), weights_of(b))


def edit(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture
def sharded(tiny, tmp_path):
    tiny().model.save_pretrained(tmp_path, max_shard_size="40KB")
    return tmp_path


def test_files_that_the_index_does_not_name_are_not_read(tiny, sharded):
    save_file(
        {NORM: np.zeros(48, np.float32), "stray": np.zeros(1)}, sharded / "consolidated.safetensors"
    )
    assert_same_weights(sharded, tiny().folder)


def test_missing_and_damaged_shards_are_named(sharded):
    shard = sharded / json.loads((sharded / INDEX).read_text())["weight_map"][NORM]
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(ValueError, match=f"{shard.name} is damaged"):
        LLM(sharded)
    shard.unlink()
    with pytest.raises(ValueError, match=f"{shard.name} is missing"):
        LLM(sharded)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(HEAD), "lacks lm_head.weight"),
        (lambda t: t.update(extra=t[NORM].copy()), "has extra, which config.json does not explain"),
        (lambda t: t.update({NORM: t[NORM][:5]}), r"shape \(5,\), but config.json implies \(48,\)"),
        (lambda t: t.update({NORM: t[NORM].astype(np.int8)}), "is I8"),
    ],
)
def test_wrong_tensors(tiny, tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        LLM(edit(tiny().copy(tmp_path), change))


def test_old_rope_buffers_are_tolerated(tiny, tmp_path):
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}
    assert_same_weights(edit(tiny().copy(tmp_path), lambda t: t.update(buffer)), tiny().folder)


def test_bfloat16_files_load_exactly(tiny, tmp_path):
    folder = edit(
        tiny().copy(tmp_path),
        lambda t: t.update({k: v.astype(ml_dtypes.bfloat16) for k, v in t.items()}),
    )
    for loaded, exact in zip(weights_of(folder), weights_of(tiny().folder), strict=True):
        np.testing.assert_array_equal(loaded, exact.astype(ml_dtypes.bfloat16).astype(np.float32))


@pytest.mark.parametrize(
    "change",
    [lambda t: t.update({HEAD: t[EMBEDDING].copy()}), lambda t: t.update({HEAD: t.pop(EMBEDDING)})],
    ids=["with a copy", "under the head's name"],
)
def test_tied_embeddings(tiny, tmp_path, change):
    tied = tiny(tie_word_embeddings=True)
    assert_same_weights(edit(tied.copy(tmp_path), change), tied.folder)


def test_a_tied_head_that_differs_is_used_with_a_warning(tiny, tmp_path, caplog):
    assert_same_weights(tiny().copy(tmp_path, tie_word_embeddings=True), tiny().folder)
    assert "differs" in caplog.text


def test_scarce_kv_heads_are_repeated_in_order(tiny):
    llm = LLM(tiny().folder, tensor_parallel_size=4, **SMALL)
    qkv = next(w for w in llm._client.cores[0].runner._weights if w.shape == (4 * 4 * 16, 48))
    keys = load_file(tiny().folder / "model.safetensors")["model.layers.0.self_attn.k_proj.weight"]
    for shard, head in zip(qkv.addressable_shards, [0, 0, 1, 1], strict=True):
        np.testing.assert_array_equal(shard.data[32:48], keys[16 * head : 16 * head + 16])


def test_dummy_weights_need_only_the_config(tiny, tmp_path):
    (tiny().copy(tmp_path) / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="no safetensors weights"):
        LLM(tmp_path)
    [output] = LLM(tmp_path, load_format="dummy", **SMALL).generate(
        [[1]], SamplingParams(max_tokens=9)
    )
    assert (len(output.token_ids), output.finish_reason) == (9, "length")


@pytest.mark.parametrize("kind", ["LlamaTokenizer", "Qwen2Tokenizer", "GPT2Tokenizer"])
def test_a_tokenizer_without_its_vocabulary_is_refused(tiny, tmp_path, kind):
    (tiny().copy(tmp_path) / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": kind})
    )
    with pytest.raises(ValueError, match="tokenizer"):
        LLM(tmp_path, **SMALL)


def test_a_model_larger_than_memory_is_refused_before_loading(tiny, tmp_path):
    with pytest.raises(MemoryError, match="use a smaller model"):
        LLM(tiny().copy(tmp_path, intermediate_size=10**11), load_format="dummy")


def test_wrong_names(tiny, tmp_path):
    for model, message in [
        (tmp_path / "absent", "there is no folder"),
        (tmp_path, "has no config.json"),
        (tiny().folder / "config.json", "is a file"),
        ("not a name", "not a folder, and it could not be fetched"),
        (None, "folder or a hub id"),
    ]:
        with pytest.raises(ValueError, match=message):
            LLM(model)


def test_revision_and_download_dir_reach_the_hub(tiny, monkeypatch):
    calls = []

    def download(repo, **options):
        calls.append((repo, options["revision"], options["cache_dir"]))
        return tiny().folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    LLM(SMOLLM, revision="v1", download_dir="elsewhere", **SMALL)
    assert calls == [(SMOLLM, "v1", "elsewhere")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    (tmp_path / "config.json").write_bytes('{\r\n"name": "é"}'.encode(encoding))
    assert Source(tmp_path).read_json("config.json") == {"name": "é"}


def test_tokenizer_code_runs_only_when_trusted(talker, tmp_path, tiny, monkeypatch):
    folder, marker = tiny().copy(tmp_path / "model"), tmp_path / "ran"
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    (folder / "tokenizer.json").write_bytes((talker / "tokenizer.json").read_bytes())
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}})
    )
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(marker)!r}, 'w').close()\n"
        "class Own(transformers.PreTrainedTokenizerFast): pass\n"
    )
    with contextlib.suppress(ValueError):
        LLM(folder, **SMALL)
    assert not marker.exists()
    assert type(LLM(folder, trust_remote_code=True, **SMALL).tokenizer).__name__ == "Own"
