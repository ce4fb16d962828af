import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from jaxmind import LLM, SamplingParams
from jaxmind.checkpoint import converted
from jaxmind.checkpoint.finding import find_model_or_base
from jaxmind.cli import main
from jaxmind.config import EngineConfig
from jaxmind.layers.formats.int4.rounding import quantize
from tests.support.checkpoints import SMALL, random_prompts
from tests.support.quantized import SHAPE, gptq, pack_checkpoint
from tests.support.turbomind import run, start

pytestmark = pytest.mark.cpu_defaults

[PROMPT] = random_prompts(12, vocab=64)
VERSION_1 = Path(__file__).parents[1] / "data" / "converted-v1"


def convert(*arguments):
    main(["convert", *map(str, arguments)])


def fails(capsys, *arguments):
    with pytest.raises(SystemExit):
        convert(*arguments)
    return capsys.readouterr().err


def logits(folder, **config):
    with start(folder, **config) as engine:
        return run(engine, PROMPT, 1, output_logits="all").tensors["logits"]


@pytest.fixture(scope="module")
def plain(talker, tmp_path_factory):
    convert(talker, out := tmp_path_factory.mktemp("converted") / "models [old]" / "m")
    return out


def test_a_converted_model_stands_alone(plain, talker):
    assert not list(plain.rglob("*.safetensors"))
    talk, params = [{"role": "user", "content": "hi"}], SamplingParams(0, 6)
    assert LLM(plain, **SMALL).chat(talk, params) == LLM(talker, **SMALL).chat(talk, params)


def test_packed_weights_convert_and_restore_at_another_tp(tiny, tmp_path):
    reference = pack_checkpoint(tiny("qwen2", **SHAPE), tmp_path / "gptq", gptq, 64, shuffled=True)
    convert(reference.folder, tmp_path / "out")
    shutil.rmtree(reference.folder)
    np.testing.assert_allclose(logits(tmp_path / "out", tp=4), reference.logits(PROMPT), atol=3e-4)


def test_quantizing_keeps_the_logits_close(tiny, tmp_path, capsys):
    dense = tiny("qwen2", **SHAPE)
    convert(dense.folder, tmp_path / "out", "--quantize=int4", "--group-size=32")
    similarity = np.corrcoef(logits(tmp_path / "out").ravel(), dense.logits(PROMPT).ravel())[0, 1]
    assert 0.9 < similarity < 0.999
    assert "quantized already" in fails(capsys, tmp_path / "out", tmp_path / "b", "--quantize=int4")


@pytest.mark.parametrize("group", [32, 128, -1])
def test_the_clipping_search_beats_plain_rounding(group):
    weight = np.random.default_rng(0).standard_t(6, (40, 256)).astype(np.float32)
    weight[0], weight[1] = 0, 3
    found = quantize(weight, group).dequantize()
    np.testing.assert_allclose(found[:2], weight[:2], rtol=4e-3)
    groups = weight[2:].reshape(38, -1, group if group > 0 else 256)
    scale = np.ptp(groups, axis=2, keepdims=True) / 15
    zero = np.rint(-groups.min(axis=2, keepdims=True) / scale)
    rounded = ((np.rint(groups / scale) + zero).clip(0, 15) - zero) * scale
    assert np.linalg.norm((found - weight)[2:]) < 0.98 * np.linalg.norm(rounded - groups)


def test_nothing_is_overwritten_without_force_or_by_a_failure(
    talker, tmp_path, capsys, monkeypatch
):
    out = tmp_path / "out"
    out.mkdir()
    (out / "notes").write_text("mine")
    assert "--force" in fails(capsys, talker, out)
    assert "holds the model" in fails(capsys, talker, talker, "--force")
    assert "needs --quantize" in fails(capsys, talker, out, "--group-size=64")
    assert "group_size=48" in fails(capsys, talker, out, "--quantize=int4", "--group-size=48")
    assert "needs --quantize int4" in fails(
        capsys, talker, out, "--quantize=fp8", "--group-size=64"
    )

    assert "other folders" in fails(capsys, talker, tmp_path, "--force")

    def full_disk(_):
        raise OSError("No space left")

    with monkeypatch.context() as patch:
        patch.setattr(converted, "_digest", full_disk)
        assert "No space left" in fails(capsys, talker, out, "--force")
        patch.setattr(converted, "_digest", lambda _: signal.raise_signal(signal.SIGTERM))
        assert "interrupted" in fails(capsys, talker, out, "--force")
    assert sorted(tmp_path.rglob("*")) == [out, out / "notes"]
    convert(talker, out, "--force")
    assert list(tmp_path.iterdir()) == [out] and not (out / "notes").exists()


def test_force_spares_the_files_that_the_model_links_to(talker, tmp_path, capsys):
    real, view = shutil.copytree(talker, tmp_path / "real"), tmp_path / "view"
    view.mkdir()
    for path in real.iterdir():
        (view / path.name).symlink_to(path)
    assert "holds the model" in fails(capsys, view, real, "--force")


def test_a_converted_checkpoint_cannot_be_relabelled(plain):
    with pytest.raises(ValueError, match="is converted"):
        LLM(plain, model_format="awq")


def largest_file(folder):
    return max(
        (p for p in (folder / "weights").rglob("*") if p.is_file()), key=lambda p: p.stat().st_size
    )


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda out: largest_file(out).write_bytes(b"short"), "damaged or incomplete.*bytes long"),
        (lambda out: shutil.rmtree(out / "weights" / "norm"), "damaged or incomplete.*missing"),
        (lambda out: flip_a_bit(largest_file(out)), "damaged or incomplete"),
        (lambda out: (out / "jaxmind.json").write_text('{"format_v'), "not valid JSON"),
        (lambda out: (out / "jaxmind.json").unlink(), "damaged or incomplete.*jaxmind.json"),
        (lambda out: edit_json(out / "jaxmind.json", format_version=2), "version 2.*upgrade"),
        (
            lambda out: edit_json(out / "config.json", num_hidden_layers=3),
            "disagree about blocks.2",
        ),
        (lambda out: edit_json(out / "config.json", intermediate_size=80), "has shape"),
    ],
)
def test_damage_and_newer_versions_get_a_clear_error(plain, tmp_path, damage, message):
    damage(shutil.copytree(plain, tmp_path / "out"))
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path / "out", **SMALL)


def test_a_version_1_checkpoint_still_opens():
    """Its expected logits are transformers', from the weights that were packed and converted."""
    expected = json.loads((VERSION_1 / "expected.json").read_text())
    with start(VERSION_1, tp=2) as engine:
        output = run(engine, expected["prompt"], 1, output_logits="generation")
    np.testing.assert_allclose(output.tensors["logits"][0], expected["logits"], atol=3e-4)


def test_a_converted_model_with_an_adapters_config_is_no_adapter(tmp_path):
    """0.1.0 copied that file along with the tokenizer's, as from a folder with a merged adapter."""
    folder = shutil.copytree(VERSION_1, tmp_path / "model")
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "./absent"}')
    source, _, config = find_model_or_base(folder, EngineConfig())
    assert (source.folder, config.lora_path) == (folder, None)
