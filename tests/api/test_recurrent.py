"""A recurrent state is reused only where it is the right one, and transformers agrees."""

import re

import jax
import numpy as np
import pytest

from jaxmind import LLM, SamplingParams, SessionParam
from jaxmind.config import EngineConfig
from jaxmind.runtime.programs import Key
from jaxmind.runtime.workspace import measure_workspace
from tests.support.checkpoints import QWEN3_5, SMALL, random_prompts
from tests.support.turbomind import later, run, start


@pytest.fixture(scope="module")
def hybrid(tiny):
    return tiny(QWEN3_5[0], **QWEN3_5[1])


@pytest.fixture(scope="module")
def llm(hybrid):
    with LLM(hybrid.folder, **SMALL) as llm:
        yield llm


def generate(llm, hybrid, prompts, count=6, **params):
    outputs = llm.generate(prompts, SamplingParams(1, count, seed=0, logprobs=0, **params))
    for prompt, output in zip(prompts, outputs, strict=True):
        for sample in output.samples:
            tokens = sample.token_ids
            exact = hybrid.logprobs(prompt + tokens)[len(prompt) - 1 : -1]
            np.testing.assert_allclose(
                sample.logprobs, exact[range(len(tokens)), tokens], atol=1e-4
            )
    return outputs


def test_samples_fork_from_their_prompts_state(llm, hybrid):
    hits = llm.metrics().prefix_hit_tokens
    generate(llm, hybrid, random_prompts(43, seed=1), n=7)
    assert llm.metrics().prefix_hit_tokens == hits + 6 * 42


def test_a_shared_instruction_is_computed_once(llm, hybrid):
    instruction, *questions = random_prompts(35, 5, 20, 9, 14, 3, 11, seed=2)
    outputs = generate(llm, hybrid, [instruction + question for question in questions])
    assert sorted(output.num_cached_tokens for output in outputs) == [0, 32, 32, 32, 32, 32]


def test_the_next_turn_starts_before_the_tokens_that_overran_the_stop(llm, hybrid):
    [prompt] = random_prompts(20, seed=3)
    [unstopped] = generate(llm, hybrid, [prompt], 70)
    llm.reset_prefix_cache()
    tokens = unstopped.token_ids
    stop = next(token for token in tokens[50:] if token not in tokens[:50])
    [reply] = generate(llm, hybrid, [prompt], 70, stop_token_ids=[stop])
    history = prompt + reply.token_ids
    [second] = generate(llm, hybrid, [[*history, 1, 2, 3]])
    assert len(history) - 2 * SMALL["kvcache_block_size"] < second.num_cached_tokens <= len(history)


def test_continuations_are_scored_from_their_contexts_state(llm, hybrid):
    context, *choices = random_prompts(29, 3, 1, 18, 4, 6, seed=4)
    hits = llm.metrics().prefix_hit_tokens
    scores = [*llm.score(context, choices[:-1]), *llm.score(context, choices[-1:])]
    for choice, score in zip(choices, scores, strict=True):
        exact = hybrid.logprobs(context + choice)[28:-1][range(len(choice)), choice]
        np.testing.assert_allclose(score.token_logprobs, exact, atol=1e-4)
    assert llm.metrics().prefix_hit_tokens == hits + 4 * 28


def test_sleep_frees_the_states_and_forgets_their_snapshots(llm, hybrid):
    prompts = random_prompts(50, seed=5)
    generate(llm, hybrid, prompts)
    *_, (state, convolution) = llm._client.cores[0].runner.caches
    llm.sleep()
    assert state.is_deleted() and convolution.is_deleted()
    llm.wake()
    assert [generate(llm, hybrid, prompts)[0].num_cached_tokens for _ in range(2)] == [0, 32]


@pytest.mark.cpu_defaults
def test_a_small_budget_runs_fewer_sequences_and_holds_both_caches(hybrid):
    budget, settings = 60_000, SMALL | {"num_kvcache_blocks": None}
    with LLM(hybrid.folder, **settings, kv_cache_memory_bytes=budget) as llm:
        runner = llm._client.cores[0].runner
        assert 0.9 * budget < sum(x.nbytes for x in jax.tree.leaves(runner.caches)) <= budget
        assert runner.limits.seats < SMALL["max_num_seqs"]
        generate(llm, hybrid, random_prompts(30, 9, 21), n=2)


def test_a_burst_prepares_the_weights_once(llm):
    programs = llm._client.cores[0].runner.programs
    for key, in_layers in ((Key("decode", 4), False), (Key("forward", 16), True)):
        functions = programs.lower(key).as_text().split("func.func")
        layers = "".join(text for text in functions if text.startswith(" private @_run_layer"))
        assert bool(re.search(r"stablehlo.transpose %arg\d+, dims = \[1, 0\]", layers)) == in_layers


@pytest.mark.integration
@pytest.mark.cpu_defaults
def test_sessions_on_two_replicas_rewind_behind_their_embeddings(hybrid):
    first, second, third = random_prompts(41, 30, 5, seed=6)
    rows = hybrid.params()["model.embed_tokens.weight"][np.array(first[3:8])]
    given = {"input_embeddings": rows, "input_embedding_ranges": np.array([[3, 8]])}
    with start(hybrid.folder, dp=2) as engine:
        for session, step in enumerate([5, 31, 32, 50, 79, 1000]):
            ids = [*first[:3], *[0] * 5, *first[8:]]
            run(engine, ids, 6, SessionParam(session), tensors=given)
            history = first + run(engine, second, 20, later(session)).tokens[len(first) :]
            output = run(engine, third, 1, later(session, step), output_logits="generation")
            exact = hybrid.logits(history[:step] + third)[-1:]
            np.testing.assert_allclose(output.tensors["logits"], exact, atol=2e-4)
            assert output.metrics.cached_tokens >= min(step, len(history)) // 32 * 32 - 16


@pytest.mark.integration
@pytest.mark.cpu_defaults
def test_a_quantized_kv_cache_leaves_the_states_exact(hybrid):
    [prompt], params = random_prompts(43, seed=7), SamplingParams(0, 4, n=2, logprobs=0)
    with LLM(hybrid.folder, **SMALL, quant_policy=8) as llm:
        cold, warm = (llm.generate([prompt], params)[0] for _ in range(2))
        assert llm._client.cores[0].runner.caches[-1][0].dtype == np.float32
    assert warm.num_cached_tokens == 42
    exact = hybrid.logprobs(prompt + cold.token_ids)[42:-1][range(4), cold.token_ids]
    for sample in (*cold.samples, *warm.samples):
        np.testing.assert_allclose(sample.logprobs, cold.logprobs, atol=1e-4)
        np.testing.assert_allclose(sample.logprobs, exact, atol=0.05)


@pytest.mark.integration
def test_the_workspace_can_be_measured(llm):
    model = llm._client.cores[0].runner.model
    assert measure_workspace(model, EngineConfig(**SMALL), 128).is_for(model)
