import json

import pytest

from jaxmind.cli import main
from tests.support.checkpoints import SMOLLM

QUESTIONS = [
    "Explain in one paragraph why the sky is blue.",
    "Describe in one paragraph how bread is made.",
    "What is the capital of France?",
]


@pytest.mark.integration
@pytest.mark.optimised
@pytest.mark.cpu_defaults
def test_with_no_flags_but_chat_the_answers_are_whole(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("secrets.token_hex", lambda _: "0")  # In place of a flag for the seed.
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(json.dumps({"prompt": question}) for question in QUESTIONS))
    main(["batch", SMOLLM, "-i", str(source), "-o", str(output), "--chat"])
    records = [json.loads(line) for line in output.read_text().splitlines()]
    assert [record["finish_reason"] for record in records] == ["stop"] * 3
    assert max(record["completion_tokens"] for record in records) > 64
    assert "cut short" not in capsys.readouterr().err
    state = json.loads((tmp_path / "out.jsonl.state.json").read_text())
    assert state["context_tokens"] == 8192
