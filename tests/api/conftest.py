import pytest

from jaxmind import LLM
from tests.support.checkpoints import SMALL


@pytest.fixture(scope="session")
def shared_llm(talker):
    return LLM(talker, decode_burst=3, **SMALL)


@pytest.fixture
def llm(shared_llm):
    """One engine serves all these tests, and each must leave it empty."""
    yield shared_llm
    metrics = shared_llm.metrics()
    assert (
        metrics.total_seqs,
        metrics.active_seqs,
        metrics.waiting_seqs,
        metrics.active_blocks,
    ) == (0, 0, 0, 0)
    assert metrics.free_blocks + metrics.cached_blocks == metrics.total_blocks == 32


@pytest.fixture(scope="session")
def cramped_llm(talker):
    """The same model on another schedule: odd chunks, no bursts, and a pool that preempts."""
    settings = {"max_num_batched_tokens": 7, "num_kvcache_blocks": 5, "decode_burst": 1}
    return LLM(talker, **SMALL | settings)
