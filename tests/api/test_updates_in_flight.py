"""Updates under open requests, against transformers with a cache that outlives its weights."""

from collections import defaultdict
from queue import SimpleQueue

import numpy as np
import pytest

from jaxmind import LLM, SamplingParams
from jaxmind.api import submission
from jaxmind.api.results import delta_of
from jaxmind.engine.collector import Collector
from jaxmind.request import Request
from jaxmind.runtime.runner import Runner
from tests.api.test_live_weights import NORM, trained
from tests.support.checkpoints import GEMMA3, QWEN3_5, SMALL, random_prompts

PROMPT, LONG = random_prompts(37, 90, seed=3)
LETTERS = {"type": "regex_schema", "regex_schema": "[a-z]{40}"}


def switching_logprobs(checkpoints, prompt, tokens, versions):
    """Each token's distribution. The weights that draw a token compute only the input before it."""
    import torch

    rows, cache = [], None
    for inputs, version in zip([prompt, *([t] for t in tokens[:-1])], versions, strict=True):
        with torch.no_grad():
            # By position, since the cache's keyword depends on transformers' release.
            out = checkpoints[version].model(torch.tensor([inputs]), None, None, cache)
        logits, cache = out.to_tuple()
        rows.append(logits[0, -1].double().log_softmax(0).numpy())
    return np.array(rows)


class Rollouts:
    """Requests that advance only when they are stepped, so that updates fall at known points."""

    def __init__(self, llm, checkpoint):
        self.llm, self.checkpoints = llm, {llm.weight_version: checkpoint}
        self._collector, self._deltas = Collector(llm._client), defaultdict(list)

    def add(self, prompt, streaming=False, session_kv=None, **fields):
        params = SamplingParams(**{"max_tokens": 30, "ignore_eos": True, "seed": 1} | fields)
        request = Request(
            prompt, params, streaming=streaming, session_kv=session_kv, keeps_session_kv=True
        )
        states = self.llm._inputs.process(request)
        self._collector.submit([states], background=False)
        return states

    def step(self, count):
        for _ in range(count):
            self.llm._client.step()
            for update in self._collector.ready():
                self._deltas[update.state].append(delta_of(update))

    def update(self, **keywords):
        new = trained(self.checkpoints[self.llm.weight_version], seed=len(self.checkpoints))
        self.checkpoints[self.llm.update_weights(new.params(), kv="keep", **keywords)] = new

    def finish(self):
        """Checks every sample, and returns the versions of each one's tokens."""
        while self._collector.unfinished:
            self.step(1)
        found = {}
        for state, deltas in self._deltas.items():
            found[state] = versions = [v for delta in deltas for v in delta.token_versions]
            tokens = state.tokens
            exact = switching_logprobs(self.checkpoints, state.request.prompt, tokens, versions)
            if state.request.params.logprobs is None:
                assert tokens == exact.argmax(axis=1).tolist()
            else:
                logprobs = [x for delta in deltas for x in delta.logprobs]
                np.testing.assert_allclose(logprobs, exact[range(len(tokens)), tokens], atol=1e-4)
        return found


@pytest.fixture
def steps(monkeypatch):
    seen, execute = [], Runner.execute

    def note(runner, step):
        seen.append(step)
        return execute(runner, step)

    monkeypatch.setattr(Runner, "execute", note)
    return seen


@pytest.fixture
def own(tiny):
    with LLM(tiny().folder, **SMALL) as llm:
        yield llm


@pytest.mark.shares_prefixes
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (("llama", {}), {}),
        pytest.param(("llama", {}), {"data_parallel_size": 2}, marks=pytest.mark.integration),
        pytest.param(GEMMA3, {"async_scheduling": False}, marks=pytest.mark.integration),
        pytest.param(QWEN3_5, {}, marks=pytest.mark.integration),
    ],
    ids=["full attention", "two replicas", "sliding windows", "recurrent layers"],
)
def test_open_requests_keep_their_kv_and_nobody_else_gets_it(tiny, steps, family, settings):
    checkpoint = tiny(family[0], **family[1])
    settings = SMALL | {"max_num_seqs": 6, "decode_burst": 3} | settings
    with LLM(checkpoint.folder, **settings) as llm:
        rollouts = Rollouts(llm, checkpoint)
        early = rollouts.add(PROMPT, n=2, logprobs=0, streaming=True)
        early += rollouts.add(PROMPT, temperature=0)
        rollouts.step(5)
        del steps[:]
        rollouts.update()
        rollouts.step(1)
        assert not any(step.has_prefill for step in steps)
        assert any(step.shared for step in steps) and any(step.is_burst for step in steps)
        late = rollouts.add(PROMPT, n=2, logprobs=0)
        rollouts.step(4)
        rollouts.update(version=7)
        versions = rollouts.finish()
        assert [set(versions[state]) for state in early] == [{0, 1, 7}] * 3
        assert [set(versions[state]) for state in late] == [{1, 7}] * 2
        assert late[0].seq.num_cached_tokens == llm.metrics().cached_blocks == 0

        first = early[0].seq
        [turn] = rollouts.add([*first.tokens, 5], session_kv=first.session_kv, logprobs=0)
        assert set(rollouts.finish()[turn]) == {7}
        assert turn.seq.num_cached_tokens == 0 < llm.metrics().cached_blocks


def test_a_prompt_that_is_half_read_ends_under_its_own_weights(own, tiny, steps):
    rollouts = Rollouts(own, tiny())
    [reading] = rollouts.add(LONG, logprobs=0)
    [waiting] = rollouts.add(PROMPT, logprobs=0)
    rollouts.step(1)
    rollouts.update()
    versions = rollouts.finish()
    assert (versions[reading][0], versions[reading][-1], set(versions[waiting])) == (0, 1, {1})
    assert sum(len(step.admissions) for step in steps) == 2


def test_a_guided_step_samples_with_the_weights_of_its_forward_pass(tiny, talker):
    with LLM(talker, **SMALL) as llm:
        rollouts = Rollouts(llm, tiny())
        [state] = rollouts.add(PROMPT, logprobs=0, response_format=LETTERS, max_tokens=12)
        for _ in range(3):
            rollouts.step(3)
            rollouts.update()
        assert len(set(rollouts.finish()[state])) > 2


def test_a_pause_joins_the_parts_of_an_update(own, tiny, steps):
    rollouts, new = Rollouts(own, tiny()), trained(tiny())
    [state] = rollouts.add(PROMPT, temperature=0)
    rollouts.step(4)
    own.sleep(level=0)
    for part in ({NORM: new.params()[NORM]}, new.params()):
        assert own.update_weights(part, kv="keep", version=1) == 1
    own.wake_up(tags=["scheduling"])
    rollouts.checkpoints[1] = new
    assert set(rollouts.finish()[state]) == {0, 1}
    assert sum(len(step.admissions) for step in steps) == 1
    assert own.num_weight_updates == 2


def test_a_run_that_resumes_sets_the_version(own, tiny):
    rollouts = Rollouts(own, tiny())
    [state] = rollouts.add(PROMPT, temperature=0)
    rollouts.step(3)
    own.weight_version = 500
    rollouts.checkpoints[500] = tiny()
    assert set(rollouts.finish()[state]) == {0, 500}
    assert own.update_weights(tiny().params()) == 501
    for keywords, message in (({"version": -1}, "at least 0"), ({"kv": "drop"}, "'keep'")):
        with pytest.raises(ValueError, match=message):
            own.update_weights(tiny().params(), **keywords)
    assert own.weight_version == 501


def test_abort_all_keeps_partial_outputs(own, tiny):
    params, heard = SamplingParams(0, 60), SimpleQueue()
    stream = own.stream([PROMPT], params)
    tokens = list(next(stream).token_ids)
    own.sleep()
    own.submit(LONG, params, heard.put)
    own.abort_all()
    *_, last = rest = list(stream)
    tokens += [token for delta in rest for token in delta.token_ids]
    assert last.finish_reason == heard.get(timeout=300).finish_reason == "abort"
    assert tokens == tiny().greedy(PROMPT, len(tokens))
    assert own.metrics().total_seqs == 0
    own.wake()
    assert own.generate([PROMPT], SamplingParams(0, 2))[0].finish_reason == "length"


def test_abort_all_reaches_the_prompts_that_a_call_has_not_submitted(own, tiny, monkeypatch):
    def aborting(items):
        yield items[:1]
        own.abort_all()
        yield items[1:]

    monkeypatch.setattr(submission, "in_batches", aborting)
    outputs = own.generate([PROMPT[:9], PROMPT[:5]], SamplingParams(0, 60))
    assert [output.finish_reason for output in outputs] == ["abort"] * 2
    assert [output.token_ids for output in outputs] == [tiny().greedy(PROMPT[:9], 1), []]
    with pytest.raises(RuntimeError, match="aborted, and has no score"):
        own.score([LONG, PROMPT], [[1, 2], [3]])


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length")])
def test_sleep_can_abort_the_open_requests_or_let_them_finish(own, mode, reason):
    stream = own.stream([PROMPT], SamplingParams(0, 60))
    next(stream)
    own.sleep(mode=mode)
    assert list(stream)[-1].finish_reason == reason
