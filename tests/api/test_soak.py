"""Every feature in one batch, on a pool that preempts, among cancels, sleeps and weight updates.

Each sample must equal its solo run: alone, unchunked, without bursts, overlap or a prefix cache,
and with the weights changed, and its KV computed anew, before the same tokens. That holds with
speculation too, which the solo run never has. A new feature belongs in `FEATURES`.
"""

import random
import re
from collections import defaultdict
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from jaxmind import LLM, SamplingParams
from jaxmind.api.results import delta_of
from jaxmind.engine.collector import Collector
from jaxmind.request import EmbedSpan, Request
from tests.support import tokenizers
from tests.support.adapters import WITH_LORA, random_adapter
from tests.support.checkpoints import (
    DEEPSEEK_V3,
    GEMMA3,
    GEMMA4_ALL,
    GPT_OSS,
    QWEN3_5,
    QWEN3_MOE,
    SMALL,
    VOCAB,
)
from tests.support.harmony import TURN, harmony_tokenizer
from tests.support.mtp import MTP, add_head
from tests.support.speculation import ALWAYS

REQUESTS = 90
THINK = tokenizers.byte_level().encode("\n<think>", add_special_tokens=False)
# In whole groups of MXFP4, and with a window that holds enough pages to preempt.
WIDER_GPT_OSS = (
    GPT_OSS[0],
    GPT_OSS[1] | {"hidden_size": 64, "intermediate_size": 32, "sliding_window": 30},
)
LETTERS = list("abcdefghijklmnopqrstuvwxyz")
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "maxItems": 3}
TOOLS = [{"name": "f"}, {"name": "g"}]
EMBEDS = np.random.default_rng(0).normal(size=(3, 48)).astype(np.float32)
# What happens before a step, and how often. The last two are updates.
EVENTS = {"nothing": 85, "cancel": 3, "abort all": 0.5, "sleep": 3, "recompute": 3, "keep": 6}
# Fields of SamplingParams, and of Request.
FEATURES = {
    "greedy": ({"temperature": 0}, {}),
    "filters": ({"top_k": 20, "top_p": 0.9, "min_p": 0.01}, {}),
    "penalties": ({"repetition_penalty": 1.5, "frequency_penalty": 1, "presence_penalty": -1}, {}),
    "bans": ({"logit_bias": {65: 9, 66: 9}, "bad_words": ["bb", "cb"]}, {"banned_ids": (5, 6)}),
    "stop strings": ({"stop": LETTERS[:12], "min_tokens": 2}, {}),
    "allowed tokens": ({"allowed_token_ids": range(40, 210)}, {}),
    "shown stops": ({"include_stop_str_in_output": True, "skip_special_tokens": False}, {}),
    "gbnf": ({"response_format": {"type": "grammar", "grammar": 'root ::= "x" root? [y-z]'}}, {}),
    "stop tokens": ({"stop_token_ids": range(200, 215), "min_tokens": 1}, {}),
    "logprobs": ({"logprobs": 2}, {}),
    "sampled logprobs": ({"logprobs": 0, "logprobs_mode": "sampled"}, {}),
    "prompt logprobs": ({"prompt_logprobs": 1}, {}),
    "samples": ({"n": 3}, {}),
    "seed stream": ({"seed_stream": 5}, {}),
    "regex": ({"response_format": {"type": "regex_schema", "regex_schema": "[a-z]{4,9}"}}, {}),
    "schema": ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, {}),
    "tool calls": ({"tools": TOOLS, "tool_choice": "required", "tool_call_parser": "mistral"}, {}),
    "thinking": (
        {"thinking_token_budget": 3, "spare_thinking": True, "separate_reasoning": False},
        {},
    ),
    "processor": ({"processor_args": (4.0,)}, {}),
    "hidden states": ({"hidden_states": True}, {}),
    "logits": ({}, {"outputs": {"logits": 1}}),
    "embeddings": ({}, {"input_embeds": (EmbedSpan(0, EMBEDS[:1]), EmbedSpan(1, EMBEDS[1:]))}),
    "scoring": ({"prompt_logprobs": 0, "max_tokens": 1}, {"context_len": 3, "last_target": 7}),
    "session": ({}, {"keeps_session_kv": True}),
    "streaming": ({}, {"streaming": True}),
}
# No step speculates while a row has any other of the features, or reads a long prompt.
BURSTING = "greedy", "filters", "penalties", "bans", "logprobs", "samples", "processor", "session"


def favour_the_first_token(logits, state):
    return logits + state.args[0] * (jnp.arange(VOCAB) == state.tokens[0])


def random_request(rng, index, sessions, adapters, speculates):
    openings = [random.Random(i).choices(range(250), k=35) for i in range(3)]
    prompt = rng.choice(openings)[: rng.choice([3, 17, 35])]
    prompt += rng.choices(range(250), k=rng.choice([0, 0, 1, 9]))
    params, fields = {"seed": index, "max_tokens": rng.choice([2, 9, 24])}, {}
    others = rng.sample(BURSTING if speculates else list(FEATURES), 2)
    if speculates and index % 2 == 0:  # A random model repeats itself if it has little choice.
        params |= {"allowed_token_ids": range(65, 69), "max_tokens": 30}
    else:
        others.insert(0, list(FEATURES)[index // (1 + speculates) % len(FEATURES)])
    for name in others:
        params, fields = params | FEATURES[name][0], fields | FEATURES[name][1]
    params["min_tokens"] = min(params.get("min_tokens", 0), params["max_tokens"])
    if "thinking_token_budget" in params:
        prompt += THINK
    if sessions and "input_embeds" not in fields and rng.random() < 0.5:
        tokens, fields["session_kv"] = sessions.pop()
        prompt = tokens + prompt[:2]
    if adapters:
        fields["adapter"] = rng.choice([None, *adapters])
    return Request(prompt, SamplingParams(**params), index, **fields)


def fitted(request, llm):
    """For a model of another hidden size, and for one whose replies are in harmony."""
    prompt, params, hidden = request.prompt, request.params, llm._inputs.spec.hidden
    is_guided = params.tools or params.response_format or params.thinking_token_budget
    if is_guided and llm._inputs.replies_have_headers:  # Its headers take many tokens.
        prompt = prompt + llm.tokenizer.encode(TURN, add_special_tokens=False)
        params = replace(params, tool_call_parser=None, max_tokens=params.max_tokens + 16)
    spans = (EmbedSpan(at, np.tile(rows, 2)[:, :hidden]) for at, rows in request.input_embeds)
    return replace(request, prompt=prompt, params=params, input_embeds=tuple(spans))


class Trainer:
    """Moves an engine between two sets of weights. Even versions have the first."""

    def __init__(self, llm, checkpoint):
        self._params = checkpoint.params()
        # Stale KV would show, and so would a stale state.
        name = next(name for name in self._params if re.search("v_proj|qkv|kv_a_proj", name))
        weight = self._params[name]
        self._llm, self._sets = llm, [{name: weight}, {name: weight[::-1]}]

    def update(self, kv="keep"):
        self._llm.update_weights(self._sets[(self._llm.weight_version + 1) % 2], kv=kv)

    def sleep(self, level):
        self._llm.sleep(level)
        if level == 2:
            version = self._llm.weight_version
            self._llm.update_weights(self._params | self._sets[version % 2], version=version)
        self._llm.wake()

    def match(self, version):
        if (self._llm.weight_version - version) % 2:
            self.update()


def note_admissions(llm, admissions):
    """For each sequence, the numbers of output tokens that it had when it was admitted."""
    scheduler = llm._client.cores[0].scheduler
    seat = scheduler._seat

    def note(seq, hit):
        admissions[seq].add(len(seq.tokens) - len(seq.request.prompt))
        seat(seq, hit)

    scheduler._seat = note


def soak(llm, trainer, seed, requests):
    """Returns each sample's updates."""
    rng, collector = random.Random(seed), Collector(llm._client)
    updates, sessions, index = defaultdict(list), [], 0
    adapters = list(llm._inputs.adapters.named.values())
    speculates = llm.config.speculative_config is not None
    while index < requests or collector.unfinished:
        while index < requests and len(collector.unfinished) < 7:
            request = random_request(rng, index, sessions, adapters, speculates)
            states = llm._inputs.process(fitted(request, llm))
            collector.submit([states], background=False)
            index += 1
        [event] = rng.choices(list(EVENTS), list(EVENTS.values()))
        if event == "cancel":
            llm._client.cancel([rng.choice(sorted(collector.unfinished, key=lambda s: s.seq.id))])
        elif event == "sleep":
            trainer.sleep(level=rng.choice([0, 1, 1, 2]))
        elif event == "abort all":
            llm.abort_all()
        elif event in ("recompute", "keep"):
            trainer.update(kv=event)
        llm._client.step()
        for update in collector.ready():
            state, request = update.state, update.state.request
            updates[state].append(update)
            tokens = request.prompt + state.tokens
            can_go_on = len(tokens) < 50 and not request.input_embeds
            if update.finish_reason and can_go_on and (kv := state.seq.session_kv):
                sessions.append((tokens, kv.truncated(len(tokens))))
    return updates


def run_alone(llm, trainer, state, versions, admissions=()):
    """The updates of that sample, with weights like these versions for its tokens."""
    request = replace(
        state.request,
        params=replace(state.request.params, n=1),
        streams_used=state.sample,
        streaming=True,
        session_kv=None,
        keeps_session_kv=False,
    )
    updates = []
    trainer.match(versions[0])
    for update in Collector(llm._client).run([[llm._inputs.process(request)]], lazy=True):
        updates.append(update)
        if upcoming := versions[len(update.state.tokens) :]:
            trainer.match(upcoming[0])
            if len(update.state.tokens) in admissions:
                llm.reset_prefix_cache()
        elif state.finish_reason == "abort":
            break
    return updates


def reply_parts(updates):
    deltas = [*map(delta_of, updates)]
    return (
        "".join(delta.content for delta in deltas),
        "".join(delta.reasoning or "" for delta in deltas),
        [call for delta in deltas for call in delta.tool_calls],
        deltas[-1].reasoning_unfinished,
    )


def assert_same(updates, alone):
    state, solo = updates[0].state, alone[0].state
    assert [bool(update.finish_reason) for update in updates].count(True) == 1
    assert [token for update in updates for token in update.token_ids] == solo.tokens
    if state.finish_reason != "abort":
        assert (state.finish_reason, str(state.error)) == (solo.finish_reason, str(solo.error))
        assert "".join(u.text for u in updates) == "".join(u.text for u in alone)
        assert reply_parts(updates) == reply_parts(alone)
    ours, theirs = (
        [top for u in each if u.logprobs for top in u.logprobs.alternatives(u.token_ids)]
        for each in (updates, alone)
    )
    assert ours == [pytest.approx(top, abs=1e-4) for top in theirs]
    for kind, log in state.row_logs.items():  # Those that the tokens were drawn from.
        first = len(state.request.prompt) - 1 - log.first
        drawn = slice(first, first + len(state.tokens))
        np.testing.assert_allclose(log.rows[drawn], solo.row_logs[kind].rows[drawn], atol=3e-4)
    if state.seq.routed_experts:
        first = len(state.request.prompt) - 1
        drawn = slice(first, first + len(state.tokens))
        np.testing.assert_array_equal(routed_experts(state)[drawn], routed_experts(solo)[drawn])


def routed_experts(state):
    rows = state.seq.routed_experts.rows
    assert len(rows) >= len(state.request.prompt) - 1 + len(state.tokens)
    return np.sort(rows).reshape(len(rows), -1)


def prompt_outputs(state):
    """For each kind, a row for each position but the prompt's last."""
    outputs = {
        kind: log.rows[: len(state.request.prompt) - 1 - log.first]
        for kind, log in state.row_logs.items()
    }
    if state.prompt_logprobs:
        outputs["logprobs"] = np.array(state.prompt_logprobs.chosen())[:, None]
    if state.seq.routed_experts:
        outputs["experts"] = routed_experts(state)[: len(state.request.prompt) - 1]
    return outputs


@pytest.mark.shares_prefixes
@pytest.mark.parametrize(
    ("family", "tp", "pages", "quantization", "adapters", "speculation"),
    [
        (("llama", {}), 1, 6, None, 0, ALWAYS),
        pytest.param(GEMMA3, 2, 5, None, 0, ALWAYS, marks=pytest.mark.integration),
        pytest.param(QWEN3_MOE, 2, 6, "fp8", 3, ALWAYS, marks=pytest.mark.integration),
        pytest.param(QWEN3_5, 2, 6, None, 0, ALWAYS, marks=pytest.mark.integration),
        pytest.param(QWEN3_5, 1, 6, None, 3, MTP, marks=pytest.mark.integration),
        pytest.param(WIDER_GPT_OSS, 1, 5, "mxfp4", 0, ALWAYS, marks=pytest.mark.integration),
        pytest.param(DEEPSEEK_V3, 1, 6, None, 3, ALWAYS, marks=pytest.mark.integration),
        pytest.param(GEMMA4_ALL, 1, 4, None, 0, ALWAYS, marks=pytest.mark.integration),
    ],
    ids=[
        "full attention",
        "sliding windows, tp 2",
        "whole experts in FP8, adapters, tp 2",
        "recurrent, tp 2",
        "recurrent, adapters, MTP",
        "sinks, MXFP4, harmony",
        "latent attention, adapters",
        "KV of two shapes, shared between layers",
    ],
)
def test_each_result_equals_its_solo_run(
    tiny, tmp_path, family, tp, pages, quantization, adapters, speculation
):
    checkpoint = tiny(family[0], **family[1])
    if speculation is MTP:
        checkpoint = add_head(checkpoint, tmp_path / "with_head")
    folder = checkpoint.copy(tmp_path / "model", eos_token_id=100)
    tokenizer = harmony_tokenizer() if family[0] == "gpt_oss" else tokenizers.byte_level()
    tokenizer.chat_template += "{# [ARGS] #}"  # Mistral's later format, whose calls are short.
    tokenizer.save_pretrained(folder)
    shared = SMALL | {"logits_processor": favour_the_first_token, "hidden_layers": [1]}
    shared |= {"quantization": quantization} | (WITH_LORA if adapters else {})
    shared |= {"enable_return_routed_experts": "num_experts" in family[1]}
    busy = {"num_kvcache_blocks": pages, "decode_burst": 3, "tensor_parallel_size": tp}
    busy |= {"enable_expert_parallel": "num_experts" in family[1]}
    quiet = {"max_num_batched_tokens": 64, "max_num_seqs": 1, "decode_burst": 1}
    quiet |= {"async_scheduling": False, "enable_prefix_caching": False}

    requests = REQUESTS * (2 if family in (GEMMA3, GEMMA4_ALL) else 1)  # They are seldom preempted.

    results, admissions = {}, defaultdict(set)
    for config, count in (None, requests), (speculation, 2 * len(FEATURES)):
        with LLM(folder, speculative_config=config, **shared | busy) as llm:
            for seed in range(adapters):  # One more than there are places.
                llm.update_adapter(str(seed), random_adapter(llm, seed), {"lora_alpha": 4})
            note_admissions(llm, admissions)
            results |= soak(llm, Trainer(llm, checkpoint), seed=tp, requests=count)
            metrics = llm.metrics()
        assert metrics.preemptions > 5 and metrics.prefix_hit_tokens > 100
        assert (metrics.total_seqs, metrics.active_blocks) == (0, 0)
        assert not config or metrics.draft_tokens - 50 > metrics.accepted_draft_tokens > 50
    assert {state.finish_reason for state in results} >= {"stop", "length", "abort"}

    spanning_updates = keeping_kv = 0
    with LLM(folder, **shared | quiet) as llm:
        trainer = Trainer(llm, checkpoint)
        for state, updates in results.items():
            if not (versions := [v for update in updates for v in update.token_versions]):
                assert state.finish_reason in ("abort", "error")
                continue
            assert versions == sorted(versions)
            spanning_updates += len(set(versions)) > 1
            switches = set(np.flatnonzero(np.diff(versions) % 2) + 1)
            keeping_kv += bool(switches - admissions[state.seq])
            alone = run_alone(llm, trainer, state, versions, admissions[state.seq])
            assert_same(updates, alone)
            # A prompt may have been read partly before an update, and partly after it.
            for kind, rows in prompt_outputs(state).items():
                runs = alone, run_alone(llm, trainer, state, [versions[0] + 1])
                errors = [abs(rows - prompt_outputs(run[0].state)[kind]) for run in runs]
                assert (np.minimum(*(e.max(axis=1) for e in errors)) < 3e-4).all()
    assert spanning_updates > keeping_kv > 5
