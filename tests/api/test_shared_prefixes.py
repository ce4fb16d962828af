"""Shared-prefix attention and small pages, against transformers."""

import pytest

from jaxmind import LLM, SamplingParams
from jaxmind.runtime.runner import Runner
from tests.support.checkpoints import GEMMA3, SMALL, random_prompts
from tests.support.compiles import compilations

pytestmark = pytest.mark.shares_prefixes

INSTRUCTION, ONE, TWO, OTHER = random_prompts(37, 30, 21, 20, seed=4)
PROMPTS = [
    *[INSTRUCTION + ONE] * 2,
    INSTRUCTION + TWO,
    OTHER,
    INSTRUCTION + ONE + [5, 6],
    INSTRUCTION + TWO + [9] * 9,
    [*INSTRUCTION, 3],
]
SETTINGS = SMALL | {"max_num_seqs": 6, "decode_burst": 3}


@pytest.fixture
def sharing_steps(monkeypatch):
    steps, execute = [], Runner.execute

    def note(runner, step):
        steps.extend([step] if step.shared else [])
        return execute(runner, step)

    monkeypatch.setattr(Runner, "execute", note)
    return steps


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (("llama", {}), {"num_kvcache_blocks": 14}),
        pytest.param(
            (GEMMA3[0], GEMMA3[1] | {"sliding_window": 40}),
            {"num_kvcache_blocks": 13, "tensor_parallel_size": 2},
            marks=pytest.mark.integration,
        ),
    ],
    ids=["full attention", "sliding windows, tp 2"],
)
def test_the_tokens_are_those_of_transformers(tiny, sharing_steps, family, settings):
    checkpoint = tiny(family[0], **family[1])
    with LLM(checkpoint.folder, **SETTINGS | settings) as llm:
        outputs = llm.generate(PROMPTS, SamplingParams(0, 40, ignore_eos=True))
        assert llm.metrics().preemptions
    assert [output.token_ids for output in outputs] == [checkpoint.greedy(p, 40) for p in PROMPTS]
    assert {step.is_burst for step in sharing_steps} == {True, False}
    assert any(step.shared.shared_len[step.num_tokens > 1].any() for step in sharing_steps)
    assert any(len(set(step.shared.shared_len.tolist()) - {0}) > 1 for step in sharing_steps)


@pytest.mark.warm_up
def test_sharing_compiles_nothing(tiny, sharing_steps):
    with LLM(tiny().folder, **SETTINGS | {"num_kvcache_blocks": 14}) as llm, compilations() as seen:
        llm.generate(PROMPTS, SamplingParams(0, 9))
    assert sharing_steps and not seen


@pytest.mark.cpu_defaults
def test_the_default_block_counts_the_pool_and_its_pages_are_smaller(tiny):
    common, *own = random_prompts(70, 5, 6, 7, 8)
    settings = SMALL | {"kvcache_block_size": 256, "num_kvcache_blocks": 1}
    with LLM(tiny().folder, **settings | {"max_num_batched_tokens": 128}) as llm:
        prompts = [common + tail for tail in own]
        outputs = llm.generate(prompts, SamplingParams(0, 8, ignore_eos=True))
        metrics = llm.metrics()
    assert [output.token_ids for output in outputs] == [tiny().greedy(p, 8) for p in prompts]
    assert metrics.prefix_hit_tokens == 3 * 64
    assert (metrics.total_blocks, metrics.preemptions) == (1, 0)
