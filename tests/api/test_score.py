import jax.numpy as jnp
import numpy as np
import pytest

from jaxmind import LLM, SamplingParams
from tests.support import tokenizers
from tests.support.checkpoints import SMALL, VOCAB, random_prompts
from tests.support.compiles import compilations


def assert_scores(scores, pairs, checkpoint):
    for score, (context, continuation) in zip(scores, pairs, strict=True):
        table = checkpoint.logprobs(context + continuation)[len(context) - 1 : -1]
        expected = table[range(len(continuation)), continuation]
        np.testing.assert_allclose(score.token_logprobs, expected, atol=1e-4)
        assert score.logprob == pytest.approx(expected.sum(), abs=1e-3)
        assert score.is_greedy == (table.argmax(axis=1).tolist() == continuation)


def test_scores_equal_transformers_on_any_schedule(llm, cramped_llm, tiny):
    contexts = random_prompts(1, 16, 17, 37, seed=11)
    pairs = [(c, tail) for c in contexts for tail in random_prompts(1, 1, 2, 20, 0, seed=len(c))]
    pairs += [(c, tiny().greedy(c, 3)) for c in contexts]
    for engine in (llm, cramped_llm, llm):
        scores = engine.score(*zip(*pairs, strict=True))
        assert_scores(scores, pairs, tiny())
        assert all(score.is_greedy for score in scores[-4:])


def test_a_context_is_computed_once_within_a_call_and_across_calls(llm, tiny):
    [context], choices = random_prompts(27, seed=12), random_prompts(3, 1, 5, 2, 4, 1, seed=13)
    hits = [llm.metrics().prefix_hit_tokens]
    for some in (choices[:5], choices[5:]):  # More than the slots.
        assert_scores(llm.score(context, some), [(context, c) for c in some], tiny())
        hits.append(llm.metrics().prefix_hit_tokens)
    # Each computes the last token again, since its logits score the continuation's first.
    assert np.diff(hits).tolist() == [4 * 26, 26]


def test_a_prompt_that_was_a_context_generates_the_same(llm, tiny):
    [context] = random_prompts(22, seed=14)
    llm.score(context, [1, 2, 3])
    [output] = llm.generate([context], SamplingParams(0, 5))
    unspelt = list(range(len(llm.tokenizer), VOCAB))
    assert output.token_ids == tiny().greedy(context, 5, suppress_tokens=unspelt)


def test_text_is_tokenized_as_a_whole(llm, tiny):
    def ids(text):
        return llm.tokenizer.encode(text)

    scores = llm.score("Sky: ", ["blue", "é🦜", ""])
    whole = [ids("Sky: blue"), ids("Sky: é🦜"), ids("Sky: ")]
    cut = len(ids("Sky: "))
    assert_scores(scores, [(w[:cut], w[cut:]) for w in whole], tiny())
    assert llm.score(ids("Sky: "), "blue")[0].logprob == pytest.approx(scores[0].logprob, abs=1e-4)
    assert llm.score([], []) == []


def test_a_tokenizer_that_adds_a_space_and_an_eos_adds_neither_to_a_continuation(tiny, tmp_path):
    from tokenizers.processors import TemplateProcessing

    tokenizer = tokenizers.sentencepiece_like()
    ends = [(token, tokenizer.convert_tokens_to_ids(token)) for token in ("<s>", "</s>")]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A </s>", None, ends)
    tokenizer.save_pretrained(tiny().copy(tmp_path))
    with LLM(tmp_path, **SMALL) as llm:
        *context, eos = llm.tokenizer.encode("a")
        *whole, _ = llm.tokenizer.encode("a if")
        assert eos == ends[1][1]
        tail = whole[len(context) :]
        scores = llm.score(["a", context, "a", jnp.array(context)], [" if", " if", tail, tail])
        assert_scores(scores, [(context, tail)] * 4, tiny())
        assert llm.score(jnp.array(context), np.array([], int))[0].logprob == 0


def test_more_pairs_than_the_backlog(llm, tiny):
    pairs = [([5, i], [i % 7]) for i in range(100)]
    assert_scores(llm.score(*zip(*pairs, strict=True)), pairs, tiny())


def test_the_last_token_may_lie_past_the_limit(llm, tiny):
    pair = random_prompts(100, 29, seed=15)
    assert_scores(llm.score(*pair), [pair], tiny())
    with pytest.raises(ValueError, match=r"pair 0 has 130 tokens.*128"):
        llm.score(pair[0], [*pair[1], 1])


@pytest.mark.cpu_defaults
def test_no_program_spans_tokens_and_vocabulary(tiny):
    settings = SMALL | {"max_num_batched_tokens": 256, "max_model_len": 256}
    pair = random_prompts(3, 250, seed=16)
    with LLM(tiny().folder, **settings, data_parallel_size=2) as llm:
        assert_scores(llm.score(*pair), [pair], tiny())
        programs = [p for loop in llm._client.cores for p in loop.runner.programs.compiled.values()]
    texts = "".join(program.as_text() for program in programs)
    assert f"[128,{VOCAB}]" in texts and f"[256,{VOCAB}]" not in texts


@pytest.mark.parametrize("top", [0, 3])
def test_devices_score_their_own_shards_of_an_uneven_vocabulary(tiny, top):
    model = tiny()
    [prompt] = random_prompts(40, seed=17)
    prompt[5], prompt[6] = VOCAB - 1, 0
    with LLM(model.folder, **SMALL, tensor_parallel_size=4) as llm:
        [output] = llm.generate([prompt], SamplingParams(max_tokens=1, prompt_logprobs=top))
        [score] = llm.score([prompt], [model.greedy(prompt, 3)])
        programs = llm._client.cores[0].runner.programs.compiled
    assert score.is_greedy
    expected = model.logprobs(prompt)
    for row, token, got in zip(expected, prompt[1:], output.prompt_top_logprobs, strict=False):
        wanted = [*np.argsort(-row)[:top].tolist(), token]
        assert got == pytest.approx({token: row[token] for token in wanted}, abs=1e-4)
    text = "".join(program.as_text() for key, program in programs.items() if key.kind == "score")
    assert "all-gather" in text and ",512]" not in text  # The padded vocabulary.


@pytest.mark.warm_up
@pytest.mark.all_buckets
def test_the_first_batch_compiles_all_that_scoring_needs(tiny):
    with LLM(tiny().folder, **SMALL) as llm:
        llm.generate([[1, 2]], SamplingParams(max_tokens=1, prompt_logprobs=0))
        with compilations() as seen:
            for length in (1, 9, 40, 100):
                pair = random_prompts(3, length, seed=length)
                assert_scores(llm.score(*pair), [pair], tiny())
    assert not seen


@pytest.mark.parametrize(
    ("contexts", "continuations", "message"),
    [
        (["a", "b"], ["c"] * 3, "2 contexts for 3 continuations"),
        ([[1], []], [[2], [3]], "context 1 is empty"),
        ([1], [[2], [VOCAB]], f"continuation 1 has token id {VOCAB}"),
        (None, "a", "contexts=None"),
        ("a", [1.5], "continuation 0 must be"),
        ("a", "b" * 10**6, "1000001 characters"),
        ("a", "\ud800", "not valid Unicode"),
    ],
    ids=range(7),
)
def test_bad_pairs(llm, contexts, continuations, message):
    with pytest.raises(ValueError, match=message):
        llm.score(contexts, continuations)
