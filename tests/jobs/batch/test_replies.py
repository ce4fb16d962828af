"""Tool calls and reasoning in a job's records."""

import json
from contextlib import nullcontext

import pytest

import jaxmind
from tests.api.test_tools import TOOLS, mistral, saying  # noqa: F401

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def engine(mistral, monkeypatch):  # noqa: F811
    monkeypatch.setattr(jaxmind, "LLM", lambda *_, **__: nullcontext(mistral))


def test_a_file_of_tools_and_a_named_choice_give_calls(batch, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    flags = ["--seed=1", f"--tools={tmp_path / 'tools.json'}", "--tool-choice=g"]
    status, [record], _ = batch("Hi\n", *flags, name="in.txt")
    [call] = record["tool_calls"]
    assert (status, record["text"], call["function"]["name"]) == (0, "", "g")
    assert json.loads(call["function"]["arguments"])["n"] in (1, 2)
    assert "a different job" in batch("Hi\n", *flags[:2], name="in.txt").log


def test_reasoning_is_apart_and_a_row_that_never_answered_is_retried(batch):
    rows = [
        {"prompt": "a", "response_format": saying("[THINK]", "So", *end), "reasoning": "mine"}
        for end in (["[/THINK]", "Oz"], [])
    ]
    _, [answered, unfinished], log = batch(rows, "--seed=1", "--chat")
    parts = "text", "reasoning", "input_reasoning"
    assert [answered[name] for name in parts] == ["Oz", "So", "mine"]
    assert (unfinished["text"], unfinished["reasoning_unfinished"]) == ("", True)
    assert "1 ended while thinking" in log
    assert "earlier runs did 1;" in batch(rows, "--seed=1", "--chat", "--retry-failed").log
