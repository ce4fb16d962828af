"""`update_weights` from a safetensors folder or a hub id, against transformers."""

import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from jaxmind import LLM
from tests.api.test_live_weights import NORM, QUERY, assert_follows, trained
from tests.support.checkpoints import SMALL
from tests.support.compiles import compilations

pytestmark = pytest.mark.cpu_defaults


@pytest.fixture
def llm(tiny):
    with LLM(tiny().folder, **SMALL) as engine:
        yield engine


def test_a_folder_a_hub_id_and_some_tensors(tiny, llm, tmp_path, monkeypatch):
    new, partly = trained(tiny()), trained(tiny(), [NORM, QUERY])
    new.model.save_pretrained(tmp_path / "new", max_shard_size="100KB")
    assert llm.update_weights(tmp_path / "new") == 1
    assert_follows(llm, new)

    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tiny().folder)
    monkeypatch.setattr("jaxmind.checkpoint.source._repo_files", lambda *_: [])
    with compilations() as compiled:
        assert llm.update_weights("team/base") == 2
        assert_follows(llm, tiny())
    assert not compiled

    (tmp_path / "some").mkdir()
    tensors = {name: partly.model.state_dict()[name].numpy() for name in (NORM, QUERY)}
    save_file(tensors, tmp_path / "some/model.safetensors")
    llm.update_weights(str(tmp_path / "some"))
    assert_follows(llm, partly)


def test_another_model_changes_nothing(tiny, llm, tmp_path):
    lacking = tiny().copy(tmp_path / "lacking") / "model.safetensors"
    save_file({k: v for k, v in load_file(lacking).items() if k != NORM}, lacking)
    (tmp_path / "adapter").mkdir()
    shutil.copy(lacking, tmp_path / "adapter/adapter_model.safetensors")
    rope = {"rope_type": "default", "rope_theta": 5.0}
    refusals = {
        tiny().copy(tmp_path / "rope", rope_parameters=rope): "describes another model",
        tiny().copy(tmp_path / "fp8", quantization_config={"quant_method": "fp8"}): "is quantized",
        lacking.parent: f"lacks {NORM}",
        tmp_path / "adapter": "holds an adapter",
        tmp_path / "absent": "there is no folder",
        Path(__file__).parents[1] / "data/converted-v1": "is converted",
    }
    for folder, cause in refusals.items():
        with pytest.raises(ValueError, match=cause):
            llm.update_weights(folder)
    assert llm.weight_version == 0


def test_a_tied_checkpoint_sets_the_head_too_but_not_the_reverse(tiny, llm):
    tied = tiny(tie_word_embeddings=True)
    llm.update_weights(tied.folder)
    assert_follows(llm, tied)
    with LLM(tied.folder, **SMALL) as other, pytest.raises(ValueError, match="head of its own"):
        other.update_weights(tiny().folder)
