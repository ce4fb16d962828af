"""Defaults, truncation, caching and special tokens must not change a score in silence."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxmind import LLM
from tests.support import tokenizers
from tests.support.checkpoints import SMALL

pytestmark = pytest.mark.integration

DECLARED = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}
PROMPTS = ["Hello", "The capital of France is", "1, 2, 3,", "abab"]


@pytest.fixture(scope="module")
def folder(talker, tmp_path_factory):
    folder = shutil.copytree(talker, tmp_path_factory.mktemp("opinionated") / "model")
    # transformers has no presence penalty, and so the hf backend applies none.
    declared = {"eos_token_id": [100, 101], "presence_penalty": 2.0, **DECLARED}
    # The engine never draws ids that the tokenizer lacks. transformers has to be told.
    vocab = json.loads((folder / "config.json").read_text())["vocab_size"]
    declared["suppress_tokens"] = list(range(len(tokenizers.byte_level()), vocab))
    (folder / "generation_config.json").write_text(json.dumps(declared))
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, **SMALL) as llm:
        yield llm


def ours(model, **options):
    from jaxmind.integrations.lm_eval import JaxmindLM

    return JaxmindLM(model, **options)


def theirs(folder, **options):
    from lm_eval.models.huggingface import HFLM

    return HFLM(str(folder), device="cpu", dtype="float32", **options)


def requests(*arguments):
    return [SimpleNamespace(args=args) for args in arguments]


def test_greedy_answers_have_the_models_penalty_unless_the_task_has_one(llm, folder):
    answers = []
    for stated in ({}, {"repetition_penalty": 1.0}):
        asked = requests(*((prompt, {"max_gen_toks": 40, **stated}) for prompt in PROMPTS))
        answers.append(ours(llm).generate_until(asked))
        assert answers[-1] == theirs(folder).generate_until(asked)
    assert answers[0] != answers[1]


@pytest.mark.parametrize("stated", [{}, {"top_k": 5, "top_p": 0.5}])
def test_sampling_has_the_settings_that_transformers_would_use(llm, folder, monkeypatch, stated):
    asked = requests(("Hello", {"do_sample": True, "temperature": 1.5, "max_gen_toks": 1} | stated))
    hf, seen = theirs(folder), []
    build, generate = hf.model._get_logits_processor, llm.generate

    def watch_theirs(generation_config, **rest):
        seen.append(generation_config)
        return build(generation_config, **rest)

    def watch_ours(prompts, params, **rest):
        seen.extend(params)
        return generate(prompts, params, **rest)

    monkeypatch.setattr(hf.model, "_get_logits_processor", watch_theirs)
    monkeypatch.setattr(llm, "generate", watch_ours)
    hf.generate_until(asked)
    ours(llm).generate_until(asked)
    expected, params = seen
    for name in ("temperature", "top_k", "top_p", "repetition_penalty"):
        assert getattr(params, name) == getattr(expected, name)


def test_a_length_that_the_engine_cannot_take_is_refused(llm, folder):
    with pytest.raises(ValueError, match=r"max_length=129 .* 128 tokens .* max_model_len"):
        ours(llm, max_length=129)
    small_pool = SMALL | {"num_kvcache_blocks": 4}
    with pytest.raises(ValueError, match=r"max_length=128 .* enlarge the KV pool"):
        ours(str(folder), max_length=128, **small_pool)


def test_a_running_engine_takes_no_engine_settings(llm):
    with pytest.raises(ValueError, match="leave out max_batch_size, device"):
        ours(llm, max_batch_size=2, device="cpu")


def test_every_kind_of_truncation_is_counted_and_logged(llm, caplog):
    lm, endless = ours(llm), {"max_gen_toks": 4, "logit_bias": {64: 100}}  # Token 64 is "a".
    # With its BOS, the first of each kind just fits in 128 tokens.
    lm.loglikelihood(requests(("x" * 126, "yz")))
    lm.loglikelihood_rolling(requests(("x" * 127,)))
    lm.generate_until(requests(("x" * 123, endless | {"until": ["aaaa"]})))
    assert not lm.truncated and not caplog.text

    lm.loglikelihood(requests(("x" * 127, "yz"), ("x", "y")))
    lm.loglikelihood_rolling(requests(("x" * 128,)))
    lm.generate_until(requests(("x" * 124, endless)))
    counts = {"contexts": 1, "texts": 1, "prompts": 1, "answers": 1}
    assert lm.get_model_info() == {"max_length": 128, "truncated": counts}
    assert "1 of 2 contexts lose their beginning" in caplog.text
    assert "raise the engine's max_model_len" in caplog.text
    assert "1 of 1 answers are cut short, by max_gen_toks" in caplog.text


def test_one_cache_keeps_models_apart(llm, folder, tmp_path):
    from lm_eval.api.model import CachingLM

    def cached(model, **options):
        return CachingLM(ours(model, **options), str(tmp_path / "cache"))

    def check(lm, reference, entries):
        np.testing.assert_allclose(
            lm.loglikelihood(asked), reference.loglikelihood(asked), rtol=0, atol=1e-3
        )
        assert len(lm.dbdict) == entries

    asked, hf = requests(("The capital of France", " is")), theirs(folder)
    check(cached(llm), hf, entries=1)
    check(cached(llm), hf, entries=1)
    check(cached(llm, max_length=8), theirs(folder, max_length=8), entries=2)

    config = json.loads((folder / "config.json").read_text())
    weights = load_file(folder / "model.safetensors")
    with LLM.from_params(config, weights, folder, **SMALL) as trained:
        lm, name = cached(trained), "model.norm.weight"
        check(lm, hf, entries=2)  # The same content, from another origin.
        trained.update_weights({name: 2 * weights[name]})
        hf.model.model.norm.weight.data *= 2
        check(lm, hf, entries=3)


def test_the_fingerprint_follows_whatever_changes_results(folder):
    config = json.loads((folder / "config.json").read_text())
    weights = load_file(folder / "model.safetensors")

    def fingerprint(config=config, weights=weights, tokenizer=tokenizers.byte_level, **settings):
        with LLM.from_params(config, weights, tokenizer(), **SMALL | settings) as llm:
            return llm.fingerprint()

    def without_bos():
        tokenizer = tokenizers.byte_level()
        tokenizer.add_bos_token = False
        return tokenizer

    name = "model.layers.0.mlp.up_proj.weight"
    swapped = weights[name].copy()
    swapped[3, [4, 5]] = swapped[3, [5, 4]]
    different = [
        fingerprint(),
        fingerprint(weights=weights | {name: swapped}),
        fingerprint(config=config | {"rms_norm_eps": 0.1}),
        fingerprint(tokenizer=without_bos),
        fingerprint(quant_policy=8),
        fingerprint(logits_processor=lambda logits, *_: logits),
    ]
    assert len(set(different)) == len(different)
    assert fingerprint(num_kvcache_blocks=16) == different[0]


def test_cached_requests_are_kept_apart_by_template_and_its_variables(llm, monkeypatch):
    names = [ours(llm).tokenizer_name, ours(llm, enable_thinking=False).tokenizer_name]
    assert ours(llm).tokenizer_name == names[0]
    monkeypatch.setattr(llm.tokenizer, "chat_template", "{{ messages[0].content }}")
    assert len({*names, ours(llm).tokenizer_name}) == 3


@pytest.mark.parametrize(
    ("generated", "think_end", "until", "answer", "cut"),
    [
        ("hm.<s> yes. no", "<s>", ["."], "yes", 0),
        ("hm. and on", "<s>", ["."], "hm", 1),
        ("hm<s>so<s>!yes<s>?", "<s>!", [], "yes?", 1),
        ("hm!yes<s>no", "!", [">", "<s>"], "yes", 0),
        ("a<s>b<s>\nc", None, ["<s>\n"], "ab", 0),
        ("a<s>bs", None, ["s"], "ab", 0),
    ],
)
def test_special_tokens_end_thinking_and_answers(
    llm, monkeypatch, generated, think_end, until, answer, cut
):
    ids = llm.tokenizer.encode(generated, add_special_tokens=False)
    output = SimpleNamespace(token_ids=ids, error=None, finish_reason="length")
    output.reasoning_unfinished = False
    monkeypatch.setattr(llm, "generate", lambda *_, **__: [output])
    lm = ours(llm, think_end_token=think_end)
    assert lm.generate_until(requests(("a", {"until": until, "max_gen_toks": 20}))) == [answer]
    assert lm.truncated["answers"] == cut


def test_a_thought_that_never_ends_is_counted_and_not_scored(llm):
    bias = {llm.tokenizer.convert_tokens_to_ids("a"): 100}
    asked = {"until": ["."], "max_gen_toks": 12, "logit_bias": bias}
    lm = ours(llm, think_end_token="</think>")
    both = requests(("<think>", asked), ("<think>", asked | {"thinking_token_budget": 2}))
    assert lm.generate_until(both) == ["", "aa"]
    assert lm.truncated["thoughts"] == 1
