"""A folder or repository gives the weights that transformers takes, and the rest is explained."""

import copy
import json
import logging
import shutil
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxmind import LLM, Engine
from jaxmind.checkpoint.adapter_files import AdapterFiles
from jaxmind.checkpoint.finding import find_model_or_base
from jaxmind.checkpoint.source import INDEX, Source
from jaxmind.config import EngineConfig
from jaxmind.jobs.batch.fingerprint import describe_model
from jaxmind.jobs.convert import convert
from tests.support import hub
from tests.support.checkpoints import SMALL

NORM, SINGLE = "model.norm.weight", "model.safetensors"
SHARDED = {"max_shard_size": "40KB"}


@pytest.fixture(params=["folder", "hub"])
def publish(request, tmp_path_factory, monkeypatch):
    """Gives the name under which a folder loads: its own, or that of a made-up repository."""
    snapshot = tmp_path_factory.mktemp("snapshot")
    serve = partial(hub.serve, snapshot=snapshot, monkeypatch=monkeypatch)
    return serve if request.param == "hub" else str


def warnings(caplog):
    ours = (r for r in caplog.records if r.name.startswith("jaxmind"))
    return "\n".join(r.getMessage() for r in ours if r.levelno >= logging.WARNING)


def assert_loads_what_transformers_loads(name, folder):
    from transformers import AutoModelForCausalLM

    expected = AutoModelForCausalLM.from_pretrained(folder).model
    ours = LLM(name, **SMALL)._client.cores[0].runner.model
    np.testing.assert_array_equal(ours.norm.scale[...], expected.norm.weight.detach())
    np.testing.assert_array_equal(
        ours.embedding.weight.array[...], expected.embed_tokens.weight.detach()
    )


def tuned(checkpoint):
    model = copy.deepcopy(checkpoint.model)
    model.model.norm.weight.data += 1
    return model


def add_adapter(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "org/base"}')
    lora = {"base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight": np.ones((2, 48))}
    save_file(lora, folder / "adapter_model.safetensors")
    return folder


def add_tensors(file, tensors):
    save_file(load_file(file) | tensors, file, {"format": "pt"})


@pytest.mark.parametrize("place", ["", "lora/", "checkpoint-500/policy/"])
def test_an_adapter_is_named(tiny, tmp_path, publish, caplog, place):
    add_adapter(tiny().copy(tmp_path) / place)
    LLM(publish(tmp_path), data_parallel_size=2, **SMALL).close()
    [line] = warnings(caplog).splitlines()
    assert "WITHOUT its adapter" in line and f"{place}adapter_model.safetensors" in line


def test_every_door_names_the_adapter(tiny, tmp_path, caplog):
    folder = add_adapter(tiny().copy(tmp_path / "model"))
    Engine(folder).close()
    convert(folder, tmp_path / "converted", EngineConfig())
    assert warnings(caplog).count("WITHOUT its adapter") == 2
    caplog.clear()
    LLM(tmp_path / "converted", **SMALL)
    assert not warnings(caplog)


@pytest.mark.parametrize("with_config", [False, True])
def test_an_adapter_alone_brings_its_base(tiny, adapters, tmp_path, publish, with_config):
    if with_config:  # Some trainers save it too.
        shutil.copy(tiny().folder / "config.json", tmp_path)
    (adapters[0].edited(tmp_path) / "training_args.bin").touch()
    source, _, config = find_model_or_base(publish(tmp_path), EngineConfig())
    assert source.folder == tiny().folder
    assert (
        AdapterFiles.find(config.lora_path, None).digest()
        == AdapterFiles.find(tmp_path, None).digest()
    )


@pytest.mark.parametrize("with_config", [False, True])
def test_an_adapter_alone_is_not_converted(tiny, tmp_path, publish, with_config):
    if with_config:
        shutil.copy(tiny().folder / "config.json", tmp_path)
    with pytest.raises(ValueError, match=r"holds an adapter .* for org/base.* merge_and_unload"):
        convert(publish(add_adapter(tmp_path)), tmp_path.with_suffix(".out"), EngineConfig())


@pytest.mark.parametrize(
    ("first", "second", "unused"),
    [(SHARDED, {}, INDEX), ({}, SHARDED, "model-00001-of-")],
    ids=["one file over shards", "shards over one file"],
)
def test_saving_twice(tiny, tmp_path, publish, caplog, first, second, unused):
    tiny().model.save_pretrained(tmp_path, **first)
    tuned(tiny()).save_pretrained(tmp_path, **second)
    assert_loads_what_transformers_loads(publish(tmp_path), tmp_path)
    assert f"from {SINGLE}, and not from {unused}" in warnings(caplog)


def test_the_config_may_name_the_file(tiny, tmp_path, publish, caplog):
    tuned(tiny()).save_pretrained(tmp_path)
    (tmp_path / SINGLE).rename(tmp_path / "tuned.safetensors")
    tiny().copy(tmp_path, transformers_weights="tuned.safetensors")
    assert_loads_what_transformers_loads(publish(tmp_path), tmp_path)
    assert f"and not from {SINGLE}" in warnings(caplog)


def test_other_weights_are_named_and_a_trainers_state_is_not(tiny, tmp_path, publish, caplog):
    tuned(tiny()).save_pretrained(tiny().copy(tmp_path) / "checkpoint-9")
    for name in ("training_args.bin", "optimizer.pt", "rng_state_0.pth", "model.gguf"):
        (tmp_path / name).touch()
    for other in (tmp_path / "original" / SINGLE, tmp_path / "metal" / "model.bin"):
        other.parent.mkdir()
        other.touch()
    (tmp_path / "pytorch_model.bin").touch()
    name = publish(tmp_path)
    assert_loads_what_transformers_loads(name, tmp_path)
    local_only = ", pytorch_model.bin" * (name == str(tmp_path))
    assert f"and not from checkpoint-9/{SINGLE}{local_only}. " in warnings(caplog)


def test_weights_that_are_only_in_a_subfolder_are_pointed_out(tiny, tmp_path, publish):
    shutil.copy(tiny().copy(tmp_path / "final") / "config.json", tmp_path)
    with pytest.raises(ValueError, match=f"only final/{SINGLE}: give the subfolder"):
        LLM(publish(tmp_path), **SMALL)


def test_an_index_names_files_and_need_not_be_right_about_tensors(tiny, tmp_path, caplog):
    tiny().model.save_pretrained(tmp_path, **SHARDED)
    index = json.loads((tmp_path / INDEX).read_text())
    shard = index["weight_map"].pop(NORM)
    index["weight_map"]["lm_head.weight.old"] = shard
    (tmp_path / INDEX).write_text(json.dumps(index))
    add_tensors(tmp_path / shard, {"stray": np.ones(1)})
    assert_loads_what_transformers_loads(tmp_path, tmp_path)
    assert "Not using stray" in warnings(caplog)


def test_a_value_head_is_left_out_and_an_unmerged_adapter_refused(tiny, tmp_path, caplog):
    add_tensors(tiny().copy(tmp_path) / SINGLE, {"v_head.summary.weight": np.ones((1, 48))})
    assert_loads_what_transformers_loads(tmp_path, tmp_path)
    assert "Not using v_head.summary.weight" in warnings(caplog)
    add_tensors(tmp_path / SINGLE, {"model.layers.0.mlp.up_proj.lora_A.weight": np.ones((2, 48))})
    with pytest.raises(ValueError, match=r"lora_A.* merge the adapter"):
        LLM(tmp_path, **SMALL)


def test_a_tied_model_that_was_saved_without_its_outer_module(tiny, tmp_path):
    tiny(tie_word_embeddings=True).model.model.save_pretrained(tmp_path)
    assert_loads_what_transformers_loads(tmp_path, tmp_path)


def test_a_batch_jobs_fingerprint_follows_the_weights_that_are_loaded(tiny, tmp_path):
    def fingerprint(folder):
        return describe_model(Source(folder), EngineConfig(), 1)["weights"]

    tiny().model.save_pretrained(tmp_path, **SHARDED)
    expected = fingerprint(tiny().folder)
    assert fingerprint(add_adapter(tmp_path)) == expected

    # One shard may have the single file's name.
    index = (tmp_path / INDEX).read_text()
    shard = json.loads(index)["weight_map"][NORM]
    (tmp_path / shard).rename(tmp_path / SINGLE)
    (tmp_path / INDEX).write_text(index.replace(shard, SINGLE))
    assert fingerprint(tmp_path) == expected

    tuned(tiny()).save_pretrained(tmp_path)
    assert fingerprint(tmp_path) != expected
