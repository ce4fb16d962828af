"""Runs each sample again by itself, and compares."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from jaxmind.api.results import delta_of
from jaxmind.engine.collector import Collector
from jaxmind.text.tokenizer import shared_length
from tests.support.soak.trainer import Trainer

TOLERANCE = 3e-4  # Of logits and hidden states.
NUDGES = 1 + 1e-5, 1 - 1e-5  # About a hundred of float32's last bits, either way.
QUIET = {
    "max_num_batched_tokens": 64,
    "max_num_seqs": 1,
    "decode_burst": 1,
    "async_scheduling": False,
    "enable_prefix_caching": False,
}


class SoloEngine:
    def __init__(self, model):
        self.llm = model.start(**QUIET)
        self._trainer = Trainer(self.llm, model)
        self.seen = Counter()  # Samples by their finish, and by how they met weight updates.

    def check(self, sample):
        state, admissions = sample.updates[0].state, sample.admissions
        self.seen[state.finish_reason] += 1
        if not (versions := versions_of(sample)):
            assert state.finish_reason in ("abort", "error")
            return
        assert versions == sorted(versions)
        switches = set(np.flatnonzero(np.diff(versions) % 2) + 1)
        self.seen["spanning updates"] += len(set(versions)) > 1
        self.seen["keeping KV"] += bool(switches - admissions)
        self._compare(sample)

    def _compare(self, sample, **params):
        state, versions = sample.updates[0].state, versions_of(sample)
        alone = self._run(sample, versions, sample.admissions, **params)
        assert_same(sample.updates, alone)
        # A prompt may have been read partly before an update, and partly after it.
        for kind, rows in prompt_outputs(state).items():
            runs = alone, self._run(sample, [versions[0] + 1])
            errors = [abs(rows - prompt_outputs(run[0].state)[kind]) for run in runs]
            assert (np.minimum(*(e.max(axis=1) for e in errors)) < TOLERANCE).all()
        if state.finish_reason != "abort":  # Last, since a reply can be read only once.
            assert reply_parts(sample.updates) == reply_parts(alone)

    def is_near_tie(self, sample):
        """Whether the first token that differs wins alone too, with a slightly higher logit. Or,
        if none differs, whether other alternatives are listed with the same logprobs."""
        state, versions = sample.updates[0].state, versions_of(sample)
        alone = self._run(sample, versions, sample.admissions)
        at = shared_length(state.tokens, alone[0].state.tokens)
        if at == min(len(state.tokens), len(alone[0].state.tokens)):
            steps = list(zip(alternatives(sample.updates), alternatives(alone), strict=False))
            count = state.request.params.logprobs
            return any(ours.keys() != theirs.keys() for ours, theirs in steps) and all(
                are_tied(ours, theirs, count) for ours, theirs in steps
            )
        bias = Counter(state.request.params.logit_bias)
        bias[state.tokens[at]] += TOLERANCE
        nudged = self._run(sample, versions, sample.admissions, logit_bias=dict(bias))
        return shared_length(state.tokens, nudged[0].state.tokens) > at

    def is_filter_tie(self, sample):
        """Whether all is equal alone too, once top-p or min-p has moved slightly."""
        params = sample.updates[0].state.request.params
        for name, factor in product(("top_p", "min_p"), NUDGES):
            if 0 < (threshold := getattr(params, name)) < 1:
                with suppress(AssertionError):
                    self._compare(sample, **{name: threshold * factor})
                    return True
        return False

    def is_router_tie(self, sample):
        """Whether all is equal alone too, once the logit of one expert has moved slightly."""
        if not (choice := self._first_lone_choice(sample)):
            return False
        for factor in NUDGES:
            with self._trainer.router_scaled(*choice, factor), suppress(AssertionError):
                self._compare(sample)
                return True
        return False

    def _first_lone_choice(self, sample):
        """The layer and the expert that the sample first chose, and did not choose alone."""
        state, versions = sample.updates[0].state, versions_of(sample)
        if not state.seq.routed_experts:
            return None
        runs = self._run(sample, versions, sample.admissions), self._run(sample, [versions[0] + 1])
        alone, with_other_weights = (run[0].state.seq.routed_experts.rows for run in runs)
        for at, (ours, theirs) in enumerate(
            zip(state.seq.routed_experts.rows, alone, strict=False)
        ):
            is_prompt = at < len(state.request.prompt) - 1
            if is_prompt and np.array_equal(np.sort(ours), np.sort(with_other_weights[at])):
                continue
            for layer in range(len(ours)):
                if lone := set(ours[layer]) - set(theirs[layer]):
                    return layer, min(lone)
        return None

    def _run(self, sample, versions, admissions=(), **params):
        """The updates of that sample, with weights like these versions for its tokens."""
        llm, state, updates = self.llm, sample.updates[0].state, []
        request = replace(
            state.request,
            params=replace(state.request.params, n=1, **params),
            streams_used=state.sample,
            adapter=llm._inputs.adapters.resolve(sample.adapter_name),
            streaming=True,
            session_kv=None,
            keeps_session_kv=False,
        )
        self._trainer.match(versions[0])
        for update in Collector(llm._client).run([[llm._inputs.process(request)]], lazy=True):
            updates.append(update)
            if upcoming := versions[len(update.state.tokens) :]:
                self._trainer.match(upcoming[0])
                if len(update.state.tokens) in admissions:
                    llm.reset_prefix_cache()
            elif state.finish_reason == "abort":
                break
        return updates


def versions_of(sample):
    return [version for update in sample.updates for version in update.token_versions]


def alternatives(updates):
    return [top for u in updates if u.logprobs for top in u.logprobs.alternatives(u.token_ids)]


def are_tied(ours, theirs, count):
    """Two lists of the `count` best tokens, and of the sampled one if it is not among them."""
    both = ours.keys() & theirs.keys()

    def values(top):
        return sorted(top.values(), reverse=True)[:count] + [top[token] for token in both]

    return values(ours) == pytest.approx(values(theirs), abs=1e-4)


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
    assert [token for update in updates for token in update.token_ids] == solo.tokens, solo.tokens
    if state.finish_reason != "abort":
        assert (state.finish_reason, str(state.error)) == (solo.finish_reason, str(solo.error))
        assert "".join(u.text for u in updates) == "".join(u.text for u in alone)
    assert alternatives(updates) == [pytest.approx(top, abs=1e-4) for top in alternatives(alone)]
    for kind, log in state.row_logs.items():  # Those that the tokens were drawn from.
        first = len(state.request.prompt) - 1 - log.first
        drawn = slice(first, first + len(state.tokens))
        np.testing.assert_allclose(log.rows[drawn], solo.row_logs[kind].rows[drawn], atol=TOLERANCE)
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
