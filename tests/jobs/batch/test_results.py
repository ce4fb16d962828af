import json

import numpy as np
import pytest

from jaxmind.jobs.batch.feeder import Feeder
from jaxmind.jobs.batch.formats import Task
from jaxmind.jobs.batch.plain_format import PlainFormat
from jaxmind.jobs.batch.rows import Row
from jaxmind.protocol.columns import Columns
from jaxmind.protocol.job_parser import JobParser
from tests.support.tokenizers import byte_level

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("shared_engine")]

GREEDY = ["--temperature=0", "--max-tokens=4", "--ignore-eos"]
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def reference(tiny):
    """transformers' prompt ids, greedy ids and text, among the ids that the tokenizer has."""
    tokenizer = byte_level()

    def complete(prompt, count=4):
        if prompt == HELLO:
            prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        ids = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        made = tiny().greedy(ids, count, suppress_tokens=list(range(len(tokenizer), 331)))
        return ids, made, tokenizer.decode(made, skip_special_tokens=True)

    return complete


def test_each_kind_of_prompt_gives_transformers_text(batch, reference):
    rows = [
        {"id": "a", "prompt": "Once", "text": "mine", "input_text": "too", "note": "\u2028\ud800"},
        {"messages": HELLO, "error": None},
        {"prompt_token_ids": [5, 6, 7], "max_tokens": 2},
    ]
    status, records, log = batch(rows, *GREEDY)

    def result(prompt, count=4):
        ids, _, text = reference(prompt, count)
        counts = {"prompt_tokens": len(ids), "completion_tokens": count}
        return {"text": text, "finish_reason": "length", **counts}

    own = {"input_input_text": "mine", "input_text": "too", "note": "\u2028\ud800"}
    ids = {"token_ids": reference([5, 6, 7], 2)[1], "prompt_token_ids": [5, 6, 7], "max_tokens": 2}
    assert records == [
        {"id": "a", "row": 1, **result("Once"), "prompt": "Once", **own},
        {"id": 2, "row": 2, **result(HELLO), "messages": HELLO, "input_error": None},
        {"id": 3, "row": 3, **result([5, 6, 7], 2), **ids},
    ]
    assert status == 0 and "3 of 3 rows" in log and "0 failed" in log


def test_a_table_keeps_its_text_and_spells_its_settings(batch, reference):
    table = "ID;Question;Max Tokens;ignore_eos;stop;zip\n007;Hi;2.0;TRUE;42;01234\n08;Hi;;;;\n"
    flags = ["--prompt-column=question", "--chat", "--setting-column=stop"]
    _, records, _ = batch(table, *GREEDY, *flags, name="in.csv")
    assert [(record["id"], record["text"], record["zip"]) for record in records] == [
        ("007", reference(HELLO, 2)[2], "01234"),
        ("08", reference(HELLO)[2], ""),
    ]


def test_bad_rows_are_recorded_and_set_the_exit_code_of_later_runs(batch, forbid_loading):
    faults = {
        '{"prompt": "a", "temperature": "0,7"}': "temperature='0,7' is invalid",
        '{"prompt_token_ids": [999]}': "the prompt has token id 999",
        f'{{"prompt": "{"x" * 200}"}}': "leaves no room",
        '{"prompt": "a", "messages": []}': "choose with --prompt-column",
        '{"messages": "Hi"}': "use a list",
        '{"prompt": 5}': "must be a string",
        '{"prompt": ""}': "has no prompt",
        '{"prompt": "a", "stop_token_ids": 999}': "stop_token_ids has token id 999",
        '{"prompt": "a", "response_format": {"type": "lark", "lark": "("}}': "response_format",
        "{": "not valid JSON",
    }
    text = "\n\n".join([*faults, '{"prompt": "fine"}'])
    status, [*failed, last], _ = batch(text, *GREEDY)
    assert (status, last["finish_reason"]) == (3, "length")
    for number, (record, (row, cause)) in enumerate(zip(failed, faults.items(), strict=True), 1):
        assert cause in record.pop("error")
        columns = {} if row == "{" else json.loads(row)
        assert record == {"id": number, "row": number, "line": 2 * number - 1, **columns}
    forbid_loading()
    status, _, log = batch(text, *GREEDY)
    assert status == 3 and "10 failed; earlier runs did 11" in log


def test_a_flag_that_the_model_cannot_take_is_not_blamed_on_the_rows(batch, tmp_path):
    status, _, log = batch([{"prompt": "a"}], "--stop-token-ids=999")
    assert status == 1 and "token id 999" in log and not (tmp_path / "out.jsonl").read_bytes()
    assert batch([{"prompt": "a"}], *GREEDY).status == 0


def test_the_rehearsals_own_answer_does_not_refuse_the_job(batch):
    flags = ['--response-format={"type": "choice", "choice": ["ab"]}', "--stop=a"]
    status, [record], _ = batch([{"prompt": "a", "stop": "z"}], *GREEDY, *flags)
    assert (status, record["text"]) == (0, "ab")


def test_samples_and_logprobs_appear(batch, tiny):
    flags = ["--n=3", "--logprobs=2", "--prompt-logprobs=0", "--seed=1", *GREEDY[1:]]
    _, [record], _ = batch([{"prompt_token_ids": [5, 6, 7]}], *flags)
    samples = record["samples"]
    assert len({tuple(sample["token_ids"]) for sample in samples}) == 3
    assert record["completion_tokens"] == 12 and samples[0].items() <= record.items()
    for sample in samples:
        tokens = [5, 6, 7, *sample["token_ids"]]
        table = tiny().logprobs(tokens)
        found = record["prompt_logprobs"] + sample["logprobs"]
        np.testing.assert_allclose(found, table[range(6), tokens[1:]], atol=1e-4)
        assert [*map(int, sample["top_logprobs"][0])][:2] == [*np.argsort(-table[2])[:2]]


def test_seeds_follow_ids_whatever_the_order_or_the_shard(batch):
    rows = [{"id": f"r{i}", "prompt_token_ids": [5, 6]} for i in range(7)]

    def drawn(rows, out, *flags):
        records = batch(rows, "--seed=1", *GREEDY[1:], *flags, out=out).records
        return [(record["id"], tuple(record["token_ids"])) for record in records]

    whole = drawn(rows, "whole")
    assert len(set(dict(whole).values())) == 7
    assert drawn(rows[::-1], "reversed") == whole[::-1]
    assert [drawn(rows, f"part{i}", f"--shard={i}/3") for i in range(3)] == [
        whole[i::3] for i in range(3)
    ]
    assert drawn(rows, "none", "--shard=7/8") == []
    assert not set(drawn(rows, "other", "--seed=2")) & set(whole)
    assert len(set(dict(drawn([row | {"seed": 5} for row in rows], "own")).values())) == 1


def test_openai_rows_are_answered_in_kind(batch, talker, reference, forbid_loading):
    def row(name, url, **body):
        return {"custom_id": name, "method": "POST", "url": f"/v1/{url}", "body": body}

    rows = [
        "not a request",
        row("chat", "chat/completions", model="m", messages=HELLO) | {"id": "mine"},
        row("pair", "completions", prompt=["Once", "Twice"], max_tokens=2),
        row("stream", "completions", prompt="a", stream=True),
        row("lost", "embeddings", input="a"),
        row("chat", "completions", prompt="a"),
    ]
    status, records, _ = batch(rows, *GREEDY)
    assert [(r["custom_id"], r["response"]["status_code"]) for r in records] == [
        (1, 400), ("chat", 200), ("pair", 200), ("stream", 400), ("lost", 404), ("chat", 400)
    ]  # fmt: skip
    assert [r["error"] and r["error"]["line"] for r in records] == [1, None, None, 4, 5, 6]
    assert records[1]["response"]["body"]["model"] == str(talker)
    chat, pair = (record["response"]["body"]["choices"] for record in records[1:3])
    assert chat[0]["message"]["content"] == reference(HELLO)[2] and records[1]["input_id"] == "mine"
    assert [each["text"] for each in pair] == [reference(p, 2)[2] for p in ("Once", "Twice")]
    forbid_loading()
    assert batch(rows, *GREEDY)[:2] == (status, records) and status == 3
    assert "leave out --chat" in batch(rows, "--chat").log


def test_a_column_too_deep_to_write_fails_its_own_row(batch):
    row = '{"custom_id": %d, "url": "/v1/completions", "body": {"prompt": "a"}, "x": %s}\n'
    status, records, _ = batch(row % (1, "[" * 600 + "]" * 600) + row % (2, "[]"), *GREEDY)
    # Python 3.12 has frames enough to write it.
    assert (status, bool(records[0]["error"])) in ((3, True), (0, False))
    assert (records[1]["error"], records[1]["x"]) == (None, [])


def test_a_row_cannot_ask_for_arrays(batch):
    _, [plain, asking], _ = batch([{"prompt": "a"}, {"prompt": "a", "hidden_states": 1}], *GREEDY)
    assert asking == plain | {"id": 2, "row": 2, "hidden_states": 1}


def test_rows_are_read_only_as_the_engine_makes_room(shared_engine):
    taken, waiting = [], []

    def tasks():
        for number in range(1, 101):
            taken.append(number)
            yield Task(number, number, Row(number, {"prompt": [5]}))

    form = PlainFormat({"max_tokens": 4, "temperature": 0}, JobParser(Columns()))
    feeder, finished = Feeder(shared_engine, form, tasks()), 0
    with shared_engine._client.paused():  # The engine stands still meanwhile.
        for _ in range(100):
            assert not [*feeder.turn(0)]
    assert len(taken) == 4 + 64
    while not feeder.finished:
        finished += len([*feeder.turn(0.1)])
        waiting.append(len(taken) - finished)
    assert finished == 100 and max(waiting) <= 4 + 64
