"""A recurrent state takes in the accepted drafts and no others, and transformers agrees."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxmind import LLM, SamplingParams
from jaxmind.config import EngineConfig
from jaxmind.runtime.programs import Key, Programs
from jaxmind.runtime.workspace import measure_workspace
from tests.support.checkpoints import QWEN3_5, SMALL, random_prompts, shipped_spec
from tests.support.collectives import abstract_programs, collectives
from tests.support.speculation import ALWAYS, assert_equal_outputs, drafts_of

BLOCK = SMALL["kvcache_block_size"]
# With so few tokens to choose from, a draft fails at any of its positions.
COIN = {"temperature": 5.0, "allowed_token_ids": [97, 98], "logprobs": 0, "seed": 0}


@pytest.fixture(scope="module")
def hybrid(tiny):
    return tiny(QWEN3_5[0], **QWEN3_5[1])


def speculating(hybrid, method="suffix", **settings):
    """Each step has two rounds, so the second takes in what the first has accepted."""
    asked = ALWAYS | {"method": method, "prompt_lookup_min": 1}
    return LLM(hybrid.folder, **SMALL | settings, decode_burst=3, speculative_config=asked)


def generate(llm, hybrid, prompts, count, **params):
    outputs = llm.generate(prompts, SamplingParams(max_tokens=count, **COIN | params))
    for prompt, output in zip(prompts, outputs, strict=True):
        for sample in output.samples:
            tokens = sample.token_ids
            exact = hybrid.logprobs(prompt + tokens)[len(prompt) - 1 : -1]
            exact = exact[range(len(tokens)), tokens]
            np.testing.assert_allclose(sample.logprobs, exact, atol=1e-4)
    return outputs


def note_acceptance(llm):
    """The numbers of drafts that a row has had accepted in one step."""
    speculator, seen = llm._client.cores[0].scheduler.speculator, set()
    update = speculator.update

    def note(step, tally, has_slot):
        seen.update(tally.accepted[has_slot].tolist())
        update(step, tally, has_slot)

    speculator.update = note
    return seen


def test_states_and_their_snapshots_are_right_at_every_count_of_accepted_drafts(hybrid):
    with speculating(hybrid) as llm:
        accepted = note_acceptance(llm)
        # Its first round starts from no state at all, and most of its drafts are right.
        generate(llm, hybrid, [[97]], 30, logit_bias={97: 15})
        prompts = random_prompts(21, 9, seed=1)
        replies = generate(llm, hybrid, prompts, 100, n=3)
        assert accepted == set(range(9))

        # The entries are too few for all samples to keep their snapshots.
        histories = [prompts[1] + sample.token_ids for sample in replies[1].samples]
        turns = generate(llm, hybrid, histories, 3)
        assert max(turn.num_cached_tokens for turn in turns) > len(histories[0]) - 3 * BLOCK


def test_a_turn_after_a_stop_starts_before_the_drafts_that_overran_it(hybrid):
    [prompt] = random_prompts(20, seed=2)
    with speculating(hybrid) as llm:
        for least in range(60, 60 + BLOCK, 3):
            llm.reset_prefix_cache()
            with drafts_of(llm) as drafts:
                [reply] = generate(llm, hybrid, [prompt], 90, min_tokens=least, stop_token_ids=[98])
            history = prompt + reply.token_ids
            [turn] = generate(llm, hybrid, [[*history, *range(20)]], 2)
            assert reply.finish_reason == "stop" and drafts.accepted > 20
            assert len(prompt) < turn.num_cached_tokens <= len(history)


@pytest.mark.integration
def test_two_devices_that_preempt_give_the_plain_engines_tokens(hybrid):
    prompts = random_prompts(1, 30, 17, 5, seed=3)
    with LLM(hybrid.folder, **SMALL) as llm:
        expected = generate(llm, hybrid, prompts, 60)
    cramped = {"tensor_parallel_size": 2, "num_kvcache_blocks": 12}
    with speculating(hybrid, "ngram", **cramped) as llm, drafts_of(llm) as drafts:
        assert_equal_outputs(generate(llm, hybrid, prompts, 60), expected)
        assert llm.metrics().preemptions > 0
        found = collectives(llm._client.cores[0].runner.programs[Key("speculate", 4)])
    # The embedding's sum, two in each layer, and the logits: no state or pending token moves.
    assert sorted((kind, count) for (kind, *_), count in found.items()) == [
        ("all-gather", 1),
        ("all-reduce", 7),
    ]
    assert drafts.proposed > drafts.accepted > 20


@pytest.mark.parametrize("tp", [1, 2])
def test_the_workspace_has_room_for_the_pending_tokens_of_every_layer(monkeypatch, tp):
    """Only two layers of each kind are compiled for it, of the 24 recurrent ones in the 9B."""
    need = SimpleNamespace(temp_size_in_bytes=2**32, output_size_in_bytes=0, alias_size_in_bytes=0)
    compiled = SimpleNamespace(memory_analysis=lambda: need)
    monkeypatch.setattr(Programs, "compile_all", lambda *_, **__: None)
    monkeypatch.setattr(Programs, "__getitem__", lambda *_: compiled)
    model, _ = abstract_programs(shipped_spec("9b"), jax.devices()[:tp])
    plain, speculative = (
        measure_workspace(model, EngineConfig(speculative_config=asked), 128).fixed_bytes
        for asked in (None, ALWAYS | {"disable_by_batch_size": 16})
    )
    assert speculative - plain == 24 * 16 * 5 * (8192 + 2 * 32) * 4 // tp * 1.25
