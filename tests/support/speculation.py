"""Helpers for comparing an engine that speculates with one that does not."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from jaxmind.api.results import output_of
from jaxmind.engine.collector import Collector

ALWAYS = {"method": "suffix", "num_speculative_tokens": 4, "adaptive": False}


@contextmanager
def drafts_of(llm):
    """Afterwards, the result holds how many were `proposed` and `accepted` meanwhile."""
    counts, before = SimpleNamespace(), llm.metrics()
    yield counts
    after = llm.metrics()
    counts.proposed = after.draft_tokens - before.draft_tokens
    counts.accepted = after.accepted_draft_tokens - before.accepted_draft_tokens


def run_staggered(llm, prompt, requests, head_start=8):
    """Each request starts some steps after the one before, from which it can then draft. So even
    a random model has drafts accepted, where two requests have the same seed."""
    collector = Collector(llm._client)
    for index, params in enumerate(requests):
        collector.submit([llm._process_one(prompt, params, None, index)], background=False)
        for _ in range(head_start):
            llm._client.step()
    updates = sorted(collector.run([]), key=lambda update: update.state.request.index)
    return [output_of({0: update}, None, 0, None) for update in updates]


def assert_equal_outputs(outputs, expected):
    for ours, theirs in zip(outputs, expected, strict=True):
        assert (ours.token_ids, ours.text) == (theirs.token_ids, theirs.text)
        assert ours.finish_reason == theirs.finish_reason
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
        tops = [pytest.approx(top, abs=1e-4) for top in theirs.top_logprobs or ()]
        assert (ours.top_logprobs or []) == tops
