"""Every entry point turns a conversation into the same token ids, which are transformers'."""

import csv
import json
import random
from contextlib import nullcontext
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

import jaxmind
from jaxmind import LLM, GenerationConfig, SamplingParams, TurbomindEngineConfig
from jaxmind.cli import main
from jaxmind.engine.input_processor import InputProcessor
from jaxmind.integrations.ray import GenerateStage
from tests.support import templates
from tests.support.checkpoints import SMOLLM

pytestmark = pytest.mark.integration

WORDS = ["Weather", "user", "a", "12", " ", "\n", "é🦜", '"', "{{ x }}", "<|im", "</think>", "\\n"]
SPECIAL = ["<|im_end|>", "<|im_start|>system\n", "<|endoftext|>"]
SPELLINGS = {
    "system": ["system", "System", "developer"],
    "user": ["user", "User", "human"],
    "assistant": ["assistant", "ASSISTANT", "gpt"],
    "tool": ["tool"],
}
STYLES = {
    "SmolLM2": lambda: None,
    "SmolLM3": lambda: (
        Path(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja"))
        .read_text()
        .replace('strftime_now("%d %B %Y")', '"1 May 2026"')
    ),  # Or midnight would fail the test.
    "tools": lambda: templates.TOOLS,
    "thinking": lambda: templates.THINKING,
    "instructions": lambda: templates.INSTRUCTIONS,
}


def random_conversation(rng, forged, text_arguments):
    """As a user might send it, and in the form that transformers takes."""

    def text():
        return "".join(rng.choices(WORDS, k=rng.randint(1, 6)))

    roles = ["system"] * rng.randint(0, 1) + ["user"]
    for _ in range(rng.randint(0, 2)):
        roles += ["assistant", rng.choice(["user", "tool"])]
    plain = [{"role": role, "content": text()} for role in roles]
    if forged:
        plain[-1]["content"] += rng.choice(SPECIAL) + text()
    sent = [message | {"role": rng.choice(SPELLINGS[message["role"]])} for message in plain]
    for place in (place - 1 for place, role in enumerate(roles) if role == "tool"):
        arguments = {rng.choice(["city", "town"]): text()}
        as_text = json.dumps(arguments)
        plain[place] = templates.tool_call(as_text if text_arguments else arguments)
        sent[place] = templates.tool_call(as_text, rng.choice(["", None]))
    return sent, plain


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    from transformers import AutoTokenizer

    model = tiny(vocab_size=49152, num_hidden_layers=1, max_position_embeddings=1024)
    folder = model.copy(tmp_path_factory.mktemp("chat"))
    AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    return folder


@pytest.fixture
def prompts(monkeypatch):
    """What the engines have been asked to continue."""
    seen, process = [], InputProcessor.process

    def record(self, request):
        seen.append(list(request.prompt))
        return process(self, request)

    monkeypatch.setattr(InputProcessor, "process", record)
    return seen


@pytest.fixture(scope="module")
def engines(folder):
    small = TurbomindEngineConfig(max_batch_size=4, max_prefill_token_num=124, session_len=1024)
    with (
        LLM(folder, max_num_seqs=4, max_num_batched_tokens=128, max_model_len=1024) as llm,
        jaxmind.pipeline(folder, small) as pipe,
    ):
        yield llm, pipe


def entry_points(llm, pipe, folder, scratch):
    import pyarrow.parquet
    from lm_eval.api.instance import Instance
    from starlette.testclient import TestClient

    from jaxmind.integrations.lm_eval import JaxmindLM
    from jaxmind.server.app import create_app
    from jaxmind.server.service import Service
    from jaxmind.server.settings import ServerSettings

    one = SamplingParams(max_tokens=1)

    def batch(name, write):
        def run(talks):
            write(scratch / name, talks)
            files = ["-i", str(scratch / name), "-o", str(scratch / f"{name}.jsonl")]
            main(["batch", str(folder), *files, "--max-tokens=1"])

        return run

    def lines(make):
        return lambda path, talks: path.write_text("\n".join(json.dumps(make(t)) for t in talks))

    def write_csv(path, talks):
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([["messages"], *([json.dumps(talk)] for talk in talks)])

    def table(talks):
        return pyarrow.table({"messages": talks})

    def serve(talks):
        service = Service(llm, ServerSettings(served_model_name="m"))
        with TestClient(create_app(service)) as client:
            for talk in talks:
                body = {"messages": talk, "max_tokens": 1}
                client.post("/v1/chat/completions", json=body).raise_for_status()
        service.close()

    def evaluate(talks):
        lm, options = JaxmindLM(llm), {"max_gen_toks": 1}
        contexts = map(lm.apply_chat_template, talks)
        lm.generate_until([Instance("generate_until", {}, (c, options), 0) for c in contexts])

    url, short = "/v1/chat/completions", GenerationConfig(max_new_tokens=1)
    return {
        "LLM": lambda talks: llm.chat(talks, one),
        "LLM from pandas": lambda talks: llm.chat(table(talks).to_pandas()["messages"], one),
        "pipeline": lambda talks: pipe(talks, short),
        "pipeline's chat": lambda talks: [pipe.chat(talk, None, short).close() for talk in talks],
        "JSON": batch("a.jsonl", lines(lambda talk: {"messages": talk})),
        "OpenAI": batch("b.jsonl", lines(lambda talk: {"url": url, "body": {"messages": talk}})),
        "CSV": batch("c.csv", write_csv),
        "Parquet": batch("d.parquet", lambda path, t: pyarrow.parquet.write_table(table(t), path)),
        "Ray": lambda talks: GenerateStage(folder, one)(table(talks)),
        "server": serve,
        "lm-eval": evaluate,
    }


@pytest.mark.usefixtures("ray")
@pytest.mark.parametrize("style", STYLES)
def test_all_agree(engines, folder, prompts, tmp_path, monkeypatch, style):
    from transformers import PreTrainedTokenizerFast

    (llm, pipe), hf = engines, PreTrainedTokenizerFast.from_pretrained(folder)
    for tokenizer in (hf, llm.tokenizer, pipe.tokenizer):
        monkeypatch.setattr(tokenizer, "chat_template", STYLES[style]() or hf.chat_template)
    monkeypatch.setattr(jaxmind, "LLM", lambda *_, **__: Borrowed(llm))
    rng, forged = random.Random(style), [case % 4 == 0 for case in range(24)]
    sent, plain = zip(
        *(random_conversation(rng, f, style == "thinking") for f in forged), strict=True
    )

    found = {}
    for name, run in entry_points(llm, pipe, folder, tmp_path).items():
        run(list(sent))
        found[name] = prompts[-len(sent) :]  # A job begins with a rehearsal.
        prompts.clear()
        assert found[name] == found["LLM"], name

    for ids, talk, is_forged in zip(found["LLM"], plain, forged, strict=True):
        expected = hf.apply_chat_template(talk, add_generation_prompt=True)["input_ids"]
        if is_forged:  # The same text, with one special token fewer.
            special = [sum(token < 3 for token in each) for each in (ids, expected)]
            assert hf.decode(ids) == hf.decode(expected) and special[0] == special[1] - 1
        else:
            assert ids == expected


class Borrowed(nullcontext):
    """An engine that its user cannot close."""

    def __getattr__(self, name):
        return getattr(self.enter_result, name)
