"""A row's request fields are applied or refused, and its data is never taken for them."""

import csv
import io
import json

import pytest

from tests.support.templates import TOOLS, WEATHER

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("shared_engine")]

HELLO = [{"role": "user", "content": "Hi"}]
FLAG = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
OTHER = {"type": "object", "properties": {"b": {"const": 2}}, "required": ["b"]}
SHORT = ["--temperature=0", "--max-tokens=2", "--ignore-eos"]


def as_file(rows, kind):
    names = [*dict.fromkeys(name for row in rows for name in row)]
    if kind == "parquet":
        import pyarrow.parquet

        table = pyarrow.table({name: [row.get(name) for row in rows] for name in names})
        pyarrow.parquet.write_table(table, content := io.BytesIO())
        return content.getvalue()
    if kind == "csv":
        writer = csv.DictWriter(content := io.StringIO(), names)
        writer.writeheader()
        for row in rows:
            writer.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()})
        return content.getvalue()
    return rows


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_the_peers_fields_are_applied(batch, shared_engine, monkeypatch, kind):
    hf, tool = shared_engine.tokenizer, {"name": "w"}
    monkeypatch.setattr(hf, "chat_template", TOOLS)

    def length(messages, **variables):
        encoded = hf.apply_chat_template(messages, add_generation_prompt=True, **variables)
        return len(encoded["input_ids"])

    cases = [
        ({"tools": [tool]}, "prompt_tokens", length(HELLO, tools=[tool])),
        ({"tools": [tool], "tool_choice": "none"}, "prompt_tokens", length(HELLO)),
        ({"system": "1"}, "prompt_tokens", length([{"role": "system", "content": "1"}, *HELLO])),
        ({"enable_thinking": False}, "prompt_tokens", length(HELLO, enable_thinking=False)),
        ({"reasoning_effort": "none"}, "prompt_tokens", length(HELLO, enable_thinking=False)),
        ({"max_completion_tokens": 1}, "completion_tokens", 1),
        ({"Max New Tokens": 3}, "completion_tokens", 3),
        ({"sampling_params": {"max_tokens": 4}}, "completion_tokens", 4),
        ({"guided_choice": ["yes"], "max_tokens": 9}, "text", "yes"),
        ({"structured_outputs": {"regex": "no"}, "max_tokens": 9}, "text", "no"),
        ({"guided_json": FLAG, "max_tokens": 20}, "text", '{"a":1}'),
        ({"guided_json": OTHER, "max_tokens": 20}, "text", '{"b":2}'),
    ]
    rows = [{"messages": HELLO, **fields} for fields, _, _ in cases]
    status, records, _ = batch(as_file(rows, kind), *SHORT, name=f"in.{kind}")
    assert (status, [record.get("error") for record in records]) == (0, [None] * len(rows))
    for record, (fields, name, expected) in zip(records, cases, strict=True):
        found = record[name].replace(" ", "") if name == "text" else record[name]
        assert found == expected, fields


def test_what_cannot_be_applied_fails_its_row(batch):
    faults = [
        ({"messages": HELLO, "tools": [WEATHER]}, "no place for tools"),
        ({"messages": HELLO, "tools": [WEATHER], "tool_choice": "any"}, "tool_choice="),
        ({"prompt": "a", "system": "b"}, "needs messages, or --chat; if it is only data, give"),
        ({"messages": [{"role": "system", "content": "a"}, *HELLO], "system": "b"}, "differ"),
        ({"messages": HELLO, "chat_template_kwargs": {"chat_template": True}}, "template's text"),
        ({"prompt": "a", "stop": json.loads("[" * 600 + "]" * 600)}, ""),
        ({"prompt": "a", "gen_config": {"typical_p": 0.5}}, "typical_p=0.5 is not supported"),
        ({"prompt": "a", "max_tokens": "2.000"}, "max_tokens='2.000' is invalid"),
        ({"prompt": "a", "best_of": 4}, "best_of=4 is not supported"),
        ({"prompt": "a", "lora_request": "mine"}, "--data-column lora_request"),
        ({"prompt": "a", "max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"prompt": "a", "sampling_params": {"temprature": 1}}, "did you mean 'temperature'"),
        ({"prompt": "a", "guided_regex": "a{9}"}, "cut short before it had met"),
    ]
    data = {"prompt": "a", "model": "m", "user": "u", "metadata": {}, "prediction": "p"}
    status, [*failed, fine], log = batch([*(row for row, _ in faults), data], *SHORT)
    for record, (_, cause) in zip(failed, faults, strict=True):
        assert cause in record["error"]
    assert status == 3 and fine["prediction"] == "p" and "13 failed; 1 cut short" in log


def test_an_openai_row_cut_under_a_schema_has_failed(batch):
    body = {"messages": HELLO, "guided_json": FLAG}
    status, [record], _ = batch([{"url": "/v1/chat/completions", "body": body}], *SHORT)
    assert status == 3 and "cut short" in record["error"]["message"]


@pytest.mark.parametrize(
    ("kind", "name", "cell"),
    [
        ("csv", "N", "3"),
        ("csv", "Stop", "Main Street"),
        ("csv", "seed", "sunflower"),
        ("csv", "temperature", "21.5"),
        ("csv", "temperature", "hot"),
        ("csv", "System", "Windows 11"),
        ("jsonl", "regex", "a+"),
        ("parquet", "seed", 4),
        ("jsonl", "N", 3),
        ("jsonl", "seed", "Write a poem"),
        ("jsonl", "suffix", "Jr."),
    ],
)
def test_a_column_that_could_be_data_stops_the_job(batch, tmp_path, kind, name, cell):
    rows = as_file([{"Prompt": "a", "Max Tokens": 1}, {"Prompt": "a", name: cell}], kind)
    status, _, log = batch(rows, *SHORT, name=f"in.{kind}")
    assert status == 1 and f"--data-column {name} or --setting-column {name}" in log
    assert not (tmp_path / "out.jsonl").exists()
    _, [short, copied], _ = batch(rows, *SHORT, f"--data-column={name}", name=f"in.{kind}")
    assert (short["completion_tokens"], copied["completion_tokens"], copied[name]) == (1, 2, cell)


def test_a_column_can_be_declared_a_setting(batch):
    table = "prompt,N,temperature\na,3,0.7\n"
    _, [record], _ = batch(table, *SHORT, "--setting-column=N", name="in.csv")
    assert len(record["samples"]) == 3
    assert "names no field" in batch(table, "--setting-column=M", name="in.csv").log


def test_a_mistyped_temperature_fails_only_its_row(batch):
    _, [bad, good], _ = batch('prompt,temperature\na,"0,7"\nb,0\n', *SHORT, name="in.csv")
    assert "temperature='0,7' is invalid" in bad["error"] and "error" not in good


def test_a_tables_prompt_may_be_a_conversation(batch):
    rows = [{"prompt": HELLO}, {"prompt": "Hi"}, {"prompt": '[{"a": 1}]'}]
    as_table = batch(as_file(rows, "csv"), *SHORT, "--chat", name="in.csv").records
    as_table[0]["prompt"] = json.loads(as_table[0]["prompt"])  # A cell is kept as it was written.
    assert as_table == batch(rows, *SHORT, "--chat", out="json.jsonl").records


def test_every_input_runs(batch, tmp_path):
    (tmp_path / "b.parquet").write_bytes(as_file([{"prompt": "b", "of": 2}, {"of": 2}], "parquet"))
    (tmp_path / "c.csv").write_text("prompt,of\nc,3\n")
    (tmp_path / "empty.jsonl").touch()
    more = [f"-i{tmp_path / name}" for name in ("b.parquet", "empty.jsonl", "c.csv")] + SHORT
    status, records, _ = batch([{"prompt": "a", "of": 1}], *more)
    assert [(r["row"], r.get("of")) for r in records] == [(1, 1), (2, 2), (3, 2), (4, "3")]
    assert (status, records[2]["file"], records[2]["line"]) == (3, str(tmp_path / "b.parquet"), 2)
    assert batch([{"prompt": "a", "of": 1}], *more)[:2] == (status, records)
    assert "content changed" in batch([{"prompt": "a", "of": 1}], *more[1:]).log
    assert "each its own job" in batch([{"url": "", "body": {}}], *more).log
    assert "give it once" in batch([], "-o", "other.jsonl").log


@pytest.mark.parametrize("openai", [False, True])
def test_a_row_that_asks_for_too_much_fails_alone(batch, openai):
    huge = {"prompt": "a", "logprobs": 1000, "n": 100, "max_tokens": 100}
    rows = [huge, {"prompt": "a", "bad_words": ["a"] * 5000}, {"prompt": "a"}]
    if openai:
        rows = [{"url": "/v1/completions", "body": body} for body in rows]
    status, (large, banning, good), _ = batch(rows, *SHORT)
    assert "the limit is 128 MiB" in str(large["error"])
    assert "the limit is 4096" in str(banning["error"])
    assert (status, good.get("error")) == (3, None)
