from queue import SimpleQueue

import pytest

from jaxmind import LLM, SamplingParams
from tests.support.checkpoints import SMALL, random_prompts

GREEDY = SamplingParams(0, 8)


@pytest.fixture(scope="module")
def replicated(tiny):
    with LLM(tiny().folder, data_parallel_size=2, **SMALL) as llm:
        yield llm


def test_replicas_share_the_work_and_give_transformers_tokens(replicated, tiny):
    prompts = random_prompts(*range(3, 40, 4))
    outputs = replicated.generate(prompts, GREEDY)
    assert [output.token_ids for output in outputs] == [tiny().greedy(p, 8) for p in prompts]
    assert all(replica.cached_blocks for replica in replicated._client.metrics())
    assert (replicated.metrics().total_blocks, replicated.metrics().active_blocks) == (64, 0)


def test_stepping_and_streaming(replicated, tiny):
    prompts = random_prompts(5, 9, 2, seed=1)
    expected = {replicated.add_request(p, GREEDY): tiny().greedy(p, 8) for p in prompts}
    finished = []
    while not replicated.is_finished():
        finished += replicated.step()[0]
    assert dict(finished) == expected
    streamed = [
        token for delta in replicated.stream(prompts[:1], GREEDY) for token in delta.token_ids
    ]
    assert streamed == tiny().greedy(prompts[0], 8)


def test_new_work_goes_to_the_least_loaded(tiny):
    llm = LLM(tiny().folder, data_parallel_size=3, **SMALL)
    for samples in (5, 1, 1, 2, 1, 1, 1):
        llm.add_request([1, 2], SamplingParams(n=samples))
    assert [replica.total_seqs for replica in llm._client.metrics()] == [5, 4, 3]


def test_a_dead_replica_fails_its_own_requests_and_gets_no_more(replicated, tiny, monkeypatch):
    monkeypatch.setattr(replicated._client.cores[0], "step", lambda *_: 1 / 0)
    prompts = random_prompts(4, 6, seed=2)
    heard = SimpleQueue()
    for prompt in prompts:
        replicated.submit(prompt, GREEDY, heard.put)
    ends = {(delta.finish_reason, delta.error_code) for delta in (heard.get(), heard.get())}
    assert ends == {("error", "engine_error"), ("length", None)} and not replicated.healthy
    outputs = replicated.generate(prompts, GREEDY)
    assert [output.token_ids for output in outputs] == [tiny().greedy(p, 8) for p in prompts]
