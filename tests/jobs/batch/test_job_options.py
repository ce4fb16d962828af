"""A prompt template, a system message and the other options that a job adds to each row."""

import json
import os
from datetime import date

import pytest

from jaxmind.cli.documents import as_response_format
from jaxmind.protocol.columns import Columns
from jaxmind.protocol.job_parser import ChatDefaults, JobParser
from jaxmind.protocol.prompt_template import PromptTemplate
from tests.support.tokenizers import byte_level

GREEDY = ["--temperature=0", "--max-tokens=3"]
BRACES = "{b} {{ b }} {% if %} {0.__class__} \\1"


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    ("template", "cells", "prompt"),
    [
        ("{a}|{b}", {"a": BRACES, "b": 2}, f"{BRACES}|2"),
        ("{{ a }}|{{b}}\n", {"a": BRACES, "b": "<é>"}, f"{BRACES}|<é>\n"),
        (
            '{My Text} as {"a": {"b": 1}} \\boxed{}',
            {"my_text": "x"},
            'x as {"a": {"b": 1}} \\boxed{}',
        ),
        ("{a}{b}{c}", {"a": ["é"], "b": None, "c": float("nan")}, '["é"]'),
        ("{% for c in my_choices %}{{ c }};{% endfor %}", {"My Choices": [1, 2]}, "1;2;"),
        ("{% for c in a %}({{ c }}){% endfor %}", {"a": '["x", "y"]'}, "(x)(y)"),
        (
            "{{ a[0] }}{{ b.k }}{{ c|join('/') }}",
            {"a": "[7]", "b": '{"k": 8}', "c": "[1,2]"},
            "781/2",
        ),
        ("{{ a[:3] }} {{ a.strip() }} {{ b[0] }}", {"a": "[1,2.50]", "b": "xy"}, "[1, [1,2.50] x"),
        ("{{ namespace }}{% for i in range(2) %}{{ i }}{% endfor %}", {"namespace": "x"}, "x01"),
        ("{% if note is defined %}{{ note }}{% endif %}{{ q }}", {"q": "x"}, "x"),
    ],
)
def test_a_template_takes_cells_as_values(template, cells, prompt):
    assert PromptTemplate(template).render(cells) == prompt


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("plain", "names no column"),
        ("{{ a", "line 1 of the prompt template"),
        ("{a} {b[0]}", r"\{b\[0\]\} .* Jinja"),
        ("{a} {typo}", "needs the column 'typo'"),
        ("{{ a }} {{ typo }}", "'typo' is undefined"),
        ("{{ a.__class__ }}", "unsafe"),
        ("Say {empty}", "has no empty"),
    ],
)
def test_a_template_that_cannot_be_filled_says_why(template, cause):
    with pytest.raises(ValueError, match=cause):
        PromptTemplate(template).render({"a": "x", "empty": ""})


def test_a_templates_columns_are_data():
    parser = JobParser.create(Columns(), False, "{system}{n}", ChatDefaults())
    cells = {"system": json.dumps([user("a")]), "n": "", "prompt": "mine", "max_tokens": "2"}
    parser.columns.check(cells | {"n": "3"}, "csv")
    assert parser.select(cells, "csv") == (cells["system"], {"max_tokens": 2})


def test_a_rows_own_chat_fields_win():
    defaults = ChatDefaults("Job", {"enable_thinking": False, "style": "a"})
    select = JobParser.create(Columns(), False, None, defaults).select
    assert select({"prompt": "Hi", "system": ""}, "csv") == ([user("Hi")], vars(defaults))
    own = {"system_prompt": "Row", "enable_thinking": True, "chat_template_kwargs": {"style": "b"}}
    assert select({"prompt": "Hi", **own}, "json")[1] == own
    told = [{"role": "developer", "content": "Row"}, user("Hi")]
    assert "system" not in select({"messages": told}, "json")[1]
    with pytest.raises(ValueError, match="use text or messages"):
        select({"prompt_token_ids": [1]}, "json")


def test_only_a_schema_is_wrapped_as_one():
    for schema in ({"type": "object"}, {"type": ["string", "null"]}, {"enum": [1]}):
        assert as_response_format(schema) == {
            "type": "json_schema",
            "json_schema": {"schema": schema},
        }
    assert as_response_format({"name": "a", "schema": {}})["json_schema"]["schema"] == {}
    for other in ({"type": "json_object"}, {"type": "json_shema"}, {"json_schema": {}}, []):
        assert as_response_format(other) == other


@pytest.mark.integration
def test_the_flags_give_what_the_same_messages_give(batch, shared_engine, tmp_path):
    (tmp_path / "system.txt").write_bytes("Bé brief\r\n".encode("utf-16"))
    (tmp_path / "schema.json").write_text('{"enum": [1, 2]}')
    flags = [*GREEDY, f"--response-format={tmp_path / 'schema.json'}"]
    job = [*flags, f"--system={tmp_path / 'system.txt'}", "--prompt-template=Q: {Text}"]
    messages = [{"role": "system", "content": "Bé brief"}, user("Q: {Text}")]
    _, [plain], _ = batch([{"messages": messages}], *flags, out="plain.jsonl")
    table = "Text,Label\n{Text},a\n,b\nc,d,e\n"
    status, [first, empty, ragged], _ = batch(table, *job, name="in.csv")
    ids = byte_level().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert (first["prompt_tokens"], first["text"]) == (len(ids), plain["text"])
    assert status == 3 and json.loads(first["text"]) in (1, 2)
    assert [(r["Text"], r["Label"]) for r in (first, empty, ragged)] == [
        ("{Text}", "a"),
        ("", "b"),
        ("c", "d"),
    ]
    assert "has no Text" in empty["error"] and ragged["column_3"] == "e"
    other = [*flags, "--system=Other", job[-1]]
    assert "system was 'Bé brief', and is now 'Other'" in batch(table, *other, name="in.csv").log

    body = {"url": "/v1/chat/completions", "body": {"messages": messages[1:]}}
    _, [record], _ = batch([body], *job[:-1], out="openai.jsonl")
    assert record["response"]["body"]["usage"]["prompt_tokens"] == len(ids)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--system=sytsem.txt", "there is no file sytsem.txt"),
        ("--system=./prompts/system", "there is no file ./prompts/system"),
        (f"--system={os.devnull}", "is empty"),
        ("--chat-template-kwargs={a}", "is not JSON"),
        ("--chat-template-kwargs=[1]", "use an object"),
        ("--prompt-template={prompt} {typo}", "needs the column 'typo'"),
        ("--input=absent/*.csv", "matches no file"),
    ],
)
def test_a_mistake_in_a_flag_loads_no_model(batch, forbid_loading, flag, cause):
    forbid_loading()
    status, _, log = batch([{"prompt": "a"}], flag, model="absent")
    assert status in (1, 2) and cause in log


@pytest.mark.integration
def test_files_that_a_shell_has_expanded_are_one_input(batch, shared_engine, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(name)
    flags = [*GREEDY, "-i", str(tmp_path / "a.txt"), str(tmp_path / "b.txt")]
    _, records, _ = batch([{"prompt": "first"}], *flags)
    assert [record["prompt"] for record in records] == ["first", "a", "b"]


@pytest.mark.integration
def test_a_folder_may_hold_the_flags_files_and_a_column_named_file(batch, shared_engine, tmp_path):
    (tmp_path / "system.txt").write_text("Be brief")
    (tmp_path / "more.csv").write_text("prompt,file\n,b.png\n")
    flags = [*GREEDY, f"--input={tmp_path}", f"--system={tmp_path / 'system.txt'}"]
    _, [good, bad], _ = batch([{"prompt": "a", "file": "a.png"}], *flags)
    assert (good["input_file"], bad["input_file"]) == ("a.png", "b.png")
    assert "file" not in good and bad["file"] == str(tmp_path / "more.csv")


def test_a_cell_of_the_wrong_type_for_a_filter_is_its_rows_fault():
    with pytest.raises(ValueError, match="the prompt template fails on a row"):
        PromptTemplate("{{ a | dictsort }}").render({"a": 7})


@pytest.mark.parametrize(
    ("pairs", "prompt"),
    [
        ([("k", 1)], '{"k": 1}'),
        ([([7], 1)], "[[[7], 1]]"),
        ([(date.min, 1)], '[["0001-01-01", 1]]'),
    ],
)
def test_a_map_in_parquet_may_have_keys_of_any_type(pairs, prompt):
    parser = JobParser.create(Columns(), False, "{a}", ChatDefaults())
    assert parser.select({"a": pairs}, "arrow") == (prompt, {})


def test_an_id_column_gives_the_ids_and_seeds_that_a_column_named_id_would(batch, shared_engine):
    flags, ids = ["--seed=1", "--max-tokens=4"], ["b", "a", "b"]
    rows = [{"Custom ID": name, "id": "a", "prompt": "a"} for name in ids]
    status, records, _ = batch(rows, *flags, "--id-column=custom_id")
    named = batch([{"id": name, "prompt": "a"} for name in ids], *flags, out="named.jsonl")
    assert status == 3 and "duplicate id: 'b'" in records[2]["error"]
    assert records == [
        record | {"Custom ID": name, "input_id": "a"}
        for record, name in zip(named.records, ids, strict=True)
    ]
    assert batch(rows, *flags, "--id-column=custom_id").records == records
    changed = batch(rows, *flags)
    assert changed.status == 1 and "id_column was 'custom_id'" in changed.log


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"custom_id": "a", "prompt": "a"}, "has the column 'key': correct --id-column"),
        ({"custom_id": "a", "key": "b", "body": {}}, "leave out --id-column"),
    ],
)
def test_an_id_column_that_would_be_ignored_is_refused(batch, forbid_loading, row, cause):
    forbid_loading()
    status, _, log = batch([row], "--id-column=key")
    assert status == 1 and cause in log
