"""Scripts in the style of vLLM's and nano-vllm's examples, with only import and model changed."""

import copy
import json
import logging
import pickle
import re
from dataclasses import asdict, replace
from enum import Enum
from functools import partial

import numpy as np
import pytest
from tqdm import tqdm

from jaxmind import LLM, SamplingParams, TextPrompt, TokensPrompt, vllm_outputs
from jaxmind.config import EngineConfig
from jaxmind.outputs import RequestOutput
from jaxmind.sampling_params import StructuredOutputsParams
from jaxmind.text.tokenizer import Tokenizer
from tests.support import tokenizers
from tests.support.checkpoints import SMALL

HF = tokenizers.byte_level()
PROMPTS = ["Hello, my name is", "The sky is"]
BOS, EOS = HF.bos_token_id, HF.eos_token_id
A, B = HF.convert_tokens_to_ids(["a", "b"])
SQL = """
    root ::= select_statement

    select_statement ::= "SELECT " column " from " table " where " condition

    column ::= "col_1 " | "col_2 "
    table ::= "table_1 " | "table_2 "
    condition ::= column "= " number
    number ::= "1 " | "2 "
"""


def greedy(count=6, **fields):
    return SamplingParams(temperature=0, max_tokens=count, **fields)


def only(llm, prompt, params, **keywords):
    [output] = llm.generate(prompt, params, use_tqdm=False, **keywords)
    return output


def streamed(llm, prompt, params):
    return "".join(delta.text for delta in llm.stream(prompt, params))


def test_the_quickstart(llm, tiny):
    outputs = llm.generate(PROMPTS, greedy(ignore_eos=True), lora_request=None)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        ids = tiny().greedy(HF.encode(prompt), 6, suppress_tokens=list(range(260, 331)))
        [completion] = output.outputs
        assert (output.prompt, output.finished) == (prompt, True)
        assert (completion.token_ids, completion.text) == (ids, HF.decode(ids, True))
        assert (completion.finish_reason, completion.stop_reason) == ("length", None)
        assert (completion.logprobs, completion.cumulative_logprob) == (None, None)
    assert int(outputs[1].request_id) == int(outputs[0].request_id) + 1


def test_a_chat_with_the_default_parameters_assigned_to(llm):
    params = llm.get_default_sampling_params()
    params.max_tokens, params.temperature, params.ignore_eos = 3, 0.5, True
    conversation = [{"role": "user", "content": "Hi</s>"}]
    [output] = llm.chat(conversation, params, use_tqdm=partial(tqdm, disable=True))
    assert len(output.outputs[0].token_ids) == 3
    assert output.prompt == llm.get_tokenizer().apply_chat_template(
        conversation, tokenize=False, add_generation_prompt=True
    )
    assert llm.get_default_sampling_params() == SamplingParams()


def test_every_form_of_prompt(llm):
    text, ids = PROMPTS[0], HF.encode(PROMPTS[0])
    forms = [text, TextPrompt(prompt=text), ids, TokensPrompt(prompt_token_ids=ids)]
    forms.append({"prompt_token_ids": np.array(ids), "prompt": "a label"})
    outputs = llm.generate(forms, greedy())
    assert [output.prompt for output in outputs] == [text, text, None, None, "a label"]
    for form, output in zip(forms, outputs, strict=True):
        assert output.prompt_token_ids == ids
        assert only(llm, form, greedy()) == output
        assert (output != outputs[0]) is False
        assert streamed(llm, form, greedy()) == output.text
    plain = only(llm, text, greedy(), tokenization_kwargs={"add_special_tokens": False})
    assert plain.prompt_token_ids == ids[1:]


def test_logprobs_in_vllms_form(llm, tiny):
    params = SamplingParams(n=2, seed=0, max_tokens=5, logprobs=2, prompt_logprobs=1)
    output = only(llm, "ab", params)

    def check(entries, token, reference, count):
        likeliest = np.argsort(-reference)[:count].tolist()
        assert list(entries) == list(dict.fromkeys([token, *likeliest]))
        for each, entry in entries.items():
            assert entry.logprob == pytest.approx(reference[each], abs=1e-4)
            assert entry.rank == (likeliest.index(each) + 1 if each in likeliest else None)
            assert entry.decoded_token == HF.decode([each])

    prompt = output.prompt_token_ids
    for index, completion in enumerate(output.outputs):
        ids = completion.token_ids
        reference = tiny().logprobs(prompt + ids)[len(prompt) - 1 : -1]
        for position in zip(completion.logprobs, ids, reference, strict=True):
            check(*position, 2)
        total = reference[np.arange(len(ids)), ids].sum()
        assert (completion.index, completion.cumulative_logprob) == pytest.approx(
            (index, total), 1e-4
        )
    first, *later = output.prompt_logprob_dicts
    assert first is None
    for position in zip(later, prompt[1:], tiny().logprobs(prompt)[:-1], strict=True):
        check(*position, 1)

    pickled = pickle.dumps(output)
    assert len(pickled) < 4000  # Without the tokenizer.
    for twin in (pickle.loads(pickled), copy.deepcopy(output)):
        assert (twin, twin.outputs, dict(twin)) == (output, output.outputs, dict(output))


def test_the_view_is_made_only_when_it_is_read(llm, monkeypatch):
    monkeypatch.setattr(vllm_outputs, "Logprob", None)
    output = only(llm, "ab", greedy(logprobs=1, prompt_logprobs=1))
    json.dumps(output)
    with pytest.raises(TypeError, match="not callable"):
        _ = output.outputs


@pytest.mark.parametrize("include", [False, True])
def test_stops_are_named_and_may_be_shown(llm, include):
    def run(**fields):
        params = greedy(include_stop_str_in_output=include, **fields)
        [completion] = only(llm, "x", params).outputs
        assert streamed(llm, "x", params) == completion.text
        return completion.text, completion.stop_reason, completion.finish_reason

    assert run(allowed_token_ids=[A], stop="aaa") == ("aaa" * include, "aaa", "stop")
    assert run(allowed_token_ids=[A], stop_token_ids=[A]) == ("a" * include, A, "stop")
    assert run(allowed_token_ids=[A], stop="aab") == ("a" * 6, None, "length")
    assert run(allowed_token_ids=[EOS]) == ("", None, "stop")
    shown = run(allowed_token_ids=[EOS], skip_special_tokens=False)
    assert shown == ("</s>" * include, None, "stop")


def test_special_tokens_may_be_shown_and_text_may_be_skipped(llm):
    assert only(llm, "x", greedy(2, allowed_token_ids=[BOS])).text == ""
    shown = greedy(2, allowed_token_ids=[BOS], skip_special_tokens=False)
    assert only(llm, "x", shown).text == streamed(llm, "x", shown) == "<s><s>"
    choice = StructuredOutputsParams(choice=["aa"])
    output = only(llm, "x", greedy(detokenize=False, structured_outputs=choice))
    assert (output.text, output.token_ids[:2], output.finish_reason) == ("", [A, A], "stop")


def test_allowed_tokens_bind_only_their_own_request(llm, tiny):
    allowed, prompt = list(range(1, 256, 3)), HF.encode("ab")
    each = [greedy(ignore_eos=True, allowed_token_ids=ids) for ids in (allowed, None)]
    for ids, output in zip((allowed, range(260)), llm.generate([prompt] * 2, each), strict=True):
        others = sorted(set(range(331)) - set(ids))
        assert output.token_ids == tiny().greedy(prompt, 6, suppress_tokens=others)
    stuck = only(llm, prompt, greedy(allowed_token_ids=[A], bad_words=["a"]))
    assert stuck.error_code == "all_tokens_banned" and "allowed_token_ids" in stuck.error
    with pytest.raises(ValueError, match="allowed_token_ids has token id 331"):
        llm.generate([prompt], greedy(allowed_token_ids=[1, 331]))


def test_truncation_keeps_the_end_of_a_prompt(llm):
    reference, text = tokenizers.byte_level(), "abcdefg" * 3000
    reference.truncation_side = "left"
    expected = reference.encode(text, truncation=True, max_length=9)
    assert only(llm, text, greedy(truncate_prompt_tokens=9)).prompt_token_ids == expected
    for kwargs in ({"truncate_prompt_tokens": 9}, {"truncation": True, "max_length": 9}):
        assert only(llm, text, greedy(), tokenization_kwargs=kwargs).prompt_token_ids == expected
    ids = list(range(200))
    assert only(llm, ids, greedy(truncate_prompt_tokens=9)).prompt_token_ids == ids[-9:]
    assert llm.encode([ids], truncate_for=greedy(28, truncate_prompt_tokens=-1)) == [ids[-100:]]
    [output] = llm.chat([{"role": "user", "content": text}], greedy(truncate_prompt_tokens=13))
    assert HF.decode(output.prompt_token_ids) == "[assistant]\n\n"


def test_structured_outputs(llm):
    pydantic = pytest.importorskip("pydantic")

    class Car(pydantic.BaseModel):
        kind: Enum("Kind", {"van": "van", "coupe": "coupe"})

    def text(**constraint):
        params = greedy(100, structured_outputs=StructuredOutputsParams(**constraint))
        [completion] = only(llm, "x", params).outputs
        assert completion.finish_reason == "stop"
        return completion.text

    assert text(choice=["Positive", "Negative"]) in ("Positive", "Negative")
    assert re.fullmatch(r"[a-z]{1,5}@x\.com\n", text(regex=r"[a-z]{1,5}@x\.com\n"))
    for schema in (Car.model_json_schema(), json.dumps(Car.model_json_schema()), Car):
        Car.model_validate_json(text(json=schema))
    query = "SELECT col_[12]  from table_[12]  where col_[12] = [12] "
    assert re.fullmatch(query, text(grammar=SQL))
    assert text(grammar='start: "a ::= b"') == "a ::= b"
    broken = StructuredOutputsParams(grammar="root ::= missing")
    assert "'missing' is not defined" in only(llm, "x", greedy(structured_outputs=broken)).error


def test_assigning_does_not_reach_a_submitted_request(llm):
    params = greedy(3, logit_bias={A: 100})
    deltas = llm.stream(["x"], params)
    request_id = llm.add_request("x", params)
    params.logit_bias[B] = params.logit_bias.pop(A)
    params.max_tokens, params.stop, params.logprobs = 5, "a", 1
    assert [token for delta in deltas for token in delta.token_ids] == [A] * 3
    finished = []
    while not llm.is_finished():
        finished += llm.step()[0]
    assert finished == [(request_id, [A] * 3)]
    assert only(llm, "x", params).text == "b" * 5


def test_assignments_are_checked(llm):
    params = SamplingParams()
    with pytest.raises(ValueError, match="temperature=-1 is invalid"):
        params.temperature = -1
    with pytest.raises(ValueError, match="did you mean 'max_tokens'"):
        params.max_token = 5
    params.min_tokens = 100
    with pytest.raises(ValueError, match="min_tokens=100 is invalid"):
        llm.generate("x", params)
    params.max_tokens, params.structured_outputs = 200, StructuredOutputsParams(regex="a+")
    assert params.clone() == replace(params) == pickle.loads(pickle.dumps(params))


def test_the_prefix_cache_can_be_reset(llm):
    prompt = list(range(100, 140))
    only(llm, prompt, greedy())
    assert only(llm, prompt, greedy()).num_cached_tokens == 32
    assert llm.reset_prefix_cache() and llm.metrics().cached_blocks == 0
    assert only(llm, prompt, greedy()).num_cached_tokens == 0


def test_the_usual_keywords_of_llm(tiny, talker, caplog):
    keywords = {name: value for name, value in SMALL.items() if name != "kvcache_block_size"}
    keywords |= {"model": tiny().folder, "tokenizer": talker, "block_size": 16, "decode_burst": 3}
    keywords |= {"disable_log_stats": False, "enable_chunked_prefill": True, "swap_space": 0}

    def draws(seed):
        with LLM(seed=seed, **keywords) as llm:
            return [only(llm, "x", SamplingParams(max_tokens=8)).token_ids for _ in range(2)]

    first = draws(0)
    assert first[0] != first[1] and first == draws(0) != draws(1)
    assert "1 prompts in" in caplog.text and "2 prompt tokens (0 cached)" in caplog.text
    logging.getLogger("jaxmind.stats").setLevel(logging.NOTSET)
    with LLM(talker, skip_tokenizer_init=True, decode_burst=3, **SMALL) as llm:
        assert llm.tokenizer is None
    with pytest.raises(ValueError, match="has no tokenizer"):
        LLM(talker, tokenizer=tiny().folder, decode_burst=3, **SMALL)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"dtype": "half"}, {"dtype": "float16"}),
        ({"max_model_len": -1}, {"max_model_len": None}),
        ({"num_kvcache_blocks": -1, "eos": -1, "hf_config": None}, {}),
        ({"num_gpu_blocks_override": 9}, {"num_kvcache_blocks": 9}),
        ({"quantization": "awq_marlin"}, {"model_format": "awq"}),
        ({"enable_prefix_caching": None, "kv_cache_dtype": "auto", "max_logprobs": 100}, {}),
    ],
)
def test_keywords_are_translated(theirs, ours):
    assert EngineConfig.from_keywords(theirs) == EngineConfig(**ours)


@pytest.mark.parametrize(
    ("script", "remedy"),
    [
        (lambda _: LLM("m", kv_cache_dtype="fp8"), "use quant_policy=8"),
        (lambda _: LLM("m", max_loras=2), "needs enable_lora"),
        (lambda _: LLM("m", block_size=16, kvcache_block_size=32), "give one"),
        (lambda _: SamplingParams(best_of=3), "rank by cumulative_logprob"),
        (lambda _: SamplingParams(guided_decoding=1), "use structured_outputs"),
        (lambda _: SamplingParams(stop="a", detokenize=False), "needs detokenize=True"),
        (lambda _: SamplingParams(allowed_token_ids=[]), "at least one token"),
        (lambda _: SamplingParams(truncate_prompt_tokens=0), "-1 for as many as fit"),
        (lambda _: StructuredOutputsParams(regex="a", choice=["a"]), "exactly one of"),
        (lambda _: StructuredOutputsParams(structural_tag="{}"), "write a Lark grammar"),
        (lambda llm: llm.generate("x", lora_request=1), "use a jaxmind.LoRARequest"),
        (lambda llm: llm.generate("x", sampling_param=None), "did you mean 'sampling_params'"),
        (lambda llm: llm.generate({"prompt": "x", "multi_modal_data": {"image": 1}}), "only text"),
        (lambda llm: llm.generate([{"role": "user", "content": "x"}]), "give messages to chat"),
        (lambda llm: llm.generate({"prompt_token_ids": "12"}), "is not a prompt"),
        (lambda llm: llm.sleep(level=3), "from 0 to 2"),
    ],
)
def test_what_means_nothing_here_names_the_remedy(llm, script, remedy):
    with pytest.raises(ValueError, match=remedy):
        script(llm)


def test_a_missing_method_names_the_remedy(llm):
    with pytest.raises(AttributeError, match="no beam search: sample with n"):
        llm.beam_search(["x"])
    assert not hasattr(llm, "anything_else")


def test_nano_vllms_example(talker):
    llm = LLM(talker, tensor_parallel_size=1, decode_burst=3, **SMALL)
    outputs = llm.generate(PROMPTS, SamplingParams(temperature=0.6, max_tokens=4))
    llm.exit()
    llm.exit()
    assert not llm.healthy
    assert json.loads(json.dumps(outputs)) == [asdict(output) for output in outputs]
    outputs[0]["score"] = 1
    assert outputs[0].get("text") == outputs[0].text and '"score": 1' in json.dumps(outputs[0])


@pytest.mark.parametrize("make", [tokenizers.sentencepiece_like, tokenizers.gemma_like])
def test_a_decoded_token_keeps_its_leading_space(make):
    hf = make()
    ids = [hf.convert_tokens_to_ids("▁if"), hf.eos_token_id]
    assert list(map(Tokenizer(hf).spell, ids)) == [" if", hf.eos_token]


def test_an_output_has_vllms_type(llm):
    assert isinstance(llm.generate("a", greedy())[0], RequestOutput)
