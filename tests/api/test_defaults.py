"""What a request gets where it says nothing: the model's own settings, and a whole answer."""

import json

import pytest

import jaxmind
from jaxmind import LLM, GenerationConfig, SamplingParams
from jaxmind.cli import main
from jaxmind.protocol import COMPLETIONS_URL, parse_request
from jaxmind.protocol.columns import Columns
from jaxmind.protocol.plain import RowParser
from jaxmind.sampling_defaults import log_sampling_defaults, read_sampling_defaults
from tests.support.checkpoints import SMALL
from tests.support.turbomind import small

pytestmark = pytest.mark.cpu_defaults

PROMPT = [5, 6, 7]
DECLARED = {"do_sample": False, "temperature": 0.7, "top_k": 20, "repetition_penalty": 1.3}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = tiny().copy(tmp_path_factory.mktemp("tuned"))
    (folder / "generation_config.json").write_text(json.dumps(DECLARED))
    return folder


@pytest.fixture(scope="module")
def tuned(folder):
    with LLM(folder, **SMALL) as llm:
        yield llm


def test_without_parameters_the_answer_is_that_of_transformers_generate(tuned, folder, tiny):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder)
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=64)[0, 3:].tolist()
    assert tuned.generate([PROMPT])[0].token_ids == expected != tiny().greedy(PROMPT, 64)
    own = tuned.generate([PROMPT], SamplingParams(temperature=0))[0]
    assert own.token_ids == tiny().greedy(PROMPT, 64)


def test_a_request_or_a_row_gets_them_for_the_fields_that_it_leaves_out(tuned):
    fields, flags = {"temperature": 0.5, "max_tokens": 4}, {"top_k": 3}
    expected = SamplingParams(repetition_penalty=1.3, **fields, **flags)
    body = {"prompt": PROMPT, **fields}
    assert parse_request(COMPLETIONS_URL, body, tuned, flags).params == expected
    assert RowParser(Columns()).parse(body, "json", flags, tuned).params == expected


def test_they_are_logged_once_and_can_be_turned_off(folder, caplog):
    with LLM(folder, generation_config="none", **SMALL) as llm:
        assert not llm.sampling_defaults and "generation_config.json" not in caplog.text
    with LLM(folder, **SMALL) as llm:
        llm.generate([PROMPT] * 2)
    assert caplog.text.count("temperature=0.0, top_k=20, repetition_penalty=1.3") == 1


def test_what_cannot_be_applied_is_named(caplog):
    declared = {"top_p": 7, "top_k": None, "min_p": 0.1, "typical_p": 0.5, "num_beams": 1}
    assert read_sampling_defaults(declared | {"max_new_tokens": 5}) == {"min_p": 0.1}
    assert read_sampling_defaults({"top_k": 20.0}) == {"top_k": 20}
    log_sampling_defaults(declared)
    assert "has top_p=7, typical_p=0.5, which cannot" in caplog.text


def test_suppressed_tokens_are_banned_whatever_a_request_sets(tiny, tmp_path, caplog):
    usual, folder = tiny().greedy(PROMPT, 6), tiny().copy(tmp_path)
    suppressed = tiny().greedy(PROMPT, 6, suppress_tokens=usual[:2])
    declared = {"suppress_tokens": [*usual[:2], 10**6]}
    (folder / "generation_config.json").write_text(json.dumps(declared))
    for choice, expected in (("auto", suppressed), ("none", usual)):
        with LLM(folder, generation_config=choice, **SMALL) as llm:
            assert llm.generate([PROMPT], SamplingParams(0, 6))[0].token_ids == expected
    assert "cannot be applied" not in caplog.text
    for wrong in (5, ["a"], list(range(300))):
        log_sampling_defaults({"suppress_tokens": wrong})
    assert caplog.text.count("cannot be applied") == 3


def test_the_pipeline_keeps_lmdeploys(folder, tiny):
    with jaxmind.pipeline(folder, small(), decode_burst=3) as pipe:
        response = pipe(PROMPT, GenerationConfig(max_new_tokens=64))
    assert response.token_ids == tiny().greedy(PROMPT, 64)


def test_a_command_uses_the_whole_context_and_says_when_it_cuts(talker, capsys):
    flags = [flag for flag in FLAGS if "max-model-len" not in flag]
    main(["generate", str(talker), "--prompt=Hi", "--json", "--ignore-eos", *flags])
    printed = capsys.readouterr()
    output = json.loads(printed.out)
    assert len(output["prompt_token_ids"] + output["token_ids"]) == 256  # As config.json says.
    assert "cut short" in printed.err


def test_top_p_of_0_is_greedy_and_none_turns_a_filter_off(llm):
    off = SamplingParams(top_k=None, top_p=None, min_p=None, repetition_penalty=None)
    assert off == SamplingParams()
    least, greedy = (SamplingParams(max_tokens=8, **{name: 0}) for name in ("top_p", "temperature"))
    first, second = llm.generate([PROMPT] * 2, [least, greedy])
    assert first.token_ids == second.token_ids


def test_one_seed_gives_each_prompt_its_own_noise(llm):
    """So hot that the noise alone decides."""
    prompts, params = [[token] for token in range(32)], SamplingParams(1e6, 3, True, seed=0)
    first, again = ([tuple(o.token_ids) for o in llm.generate(prompts, params)] for _ in "12")
    assert first == again and len(set(first)) == 32
