import pytest

from jaxmind.scheduling.limits import Limits, capacity
from jaxmind.scheduling.scheduler import Scheduler
from tests.support.scheduling import advance, sequence

MISTRAL, GEMMA = (32,), (32, 32, None)


def start(windows, pages, tokens=16384, **limits):
    return Scheduler(Limits(tokens, 4, pages, 16, windows=windows, **limits))


def request(length, output=1, first=0, **fields):
    return sequence(range(first, first + length), output, **fields)


def run(scheduler, *seqs):
    """Runs sequences to their ends, and returns each row as (start, size)."""
    chunks = []
    for seq in seqs:
        scheduler.add(seq)
    while rows := advance(scheduler):
        chunks += [(start, size) for start, size, _ in rows]
    assert not (scheduler.running or scheduler.waiting or scheduler.pool.holders)
    return chunks


@pytest.mark.parametrize(
    ("windows", "pages", "pages_per_group"),
    [((None,), 10, 10), (MISTRAL, 2, 2), (GEMMA, 8, 2), (GEMMA, 9, 3), (GEMMA, 20, 14)],
)
def test_a_sequence_can_use_the_whole_capacity(windows, pages, pages_per_group):
    scheduler = start(windows, pages)
    assert capacity(scheduler.limits) == pages_per_group * 16
    run(scheduler, request(pages_per_group * 16), request(1, pages_per_group * 16, first=1000))


def test_chunks_are_cut_to_a_pool_that_is_smaller_than_the_prompt():
    scheduler = start(MISTRAL, 6)
    assert capacity(scheduler.limits) > 2**31
    assert run(scheduler, request(200)) == [(0, 96), (96, 64), (160, 40)]


@pytest.mark.parametrize(("windows", "pages"), [(MISTRAL, 5), (MISTRAL, 8), (GEMMA, 30)])
@pytest.mark.parametrize("tokens", [24, 16384])
def test_a_prompt_waits_rather_than_being_preempted(windows, pages, tokens):
    scheduler = start(windows, pages, tokens)
    run(scheduler, *(request(200, 40, first=1000 * i) for i in range(4)))
    assert scheduler.preemptions == 0


@pytest.mark.parametrize(("windows", "pages"), [(MISTRAL, 8), (GEMMA, 32), (GEMMA, 200)])
def test_samples_share_one_prefill_wherever_the_window_ends(windows, pages):
    for length in range(100, 200):
        scheduler = start(windows, pages, prefix_caching=False)
        chunks = run(scheduler, *(request(length) for _ in range(3)))
        assert sum(size for _, size in chunks) == length + 2


def test_a_hit_needs_only_the_window_of_a_sliding_group():
    scheduler = start(GEMMA, 16)
    run(scheduler, request(130))
    assert run(scheduler, request(130)) == [(128, 2)]
    assert run(scheduler, request(40)) == [(0, 40)]


def test_pages_behind_the_window_stay_cached():
    scheduler = start(GEMMA, 64, tokens=32)
    run(scheduler, request(130))
    assert run(scheduler, request(40)) == [(32, 8)]


def test_a_context_stays_cached_behind_a_long_continuation():
    scheduler = start(GEMMA, 64, tokens=32)
    run(scheduler, request(150, context_len=40))
    assert run(scheduler, request(45, context_len=40)) == [(39, 6)]


def test_a_tainted_sequence_leaves_nothing_behind_its_window():
    scheduler, seq = start(MISTRAL, 64, tokens=32), request(200, keeps_session_kv=True)
    scheduler.add(seq)
    for _ in range(5):
        scheduler.schedule()
    assert scheduler.pool.cached
    scheduler.remove(seq, tainted=True)
    assert len(scheduler.pool.free) == 64


@pytest.mark.parametrize(("pages", "resumes_at"), [(64, 20), (16, 0)])
def test_a_rewind_behind_the_window_uses_what_has_not_been_evicted(pages, resumes_at):
    scheduler, turn = (
        start(GEMMA, pages, prefix_caching=False),
        request(130, 5, keeps_session_kv=True),
    )
    run(scheduler, turn)
    rewound = request(25, session_kv=turn.session_kv.truncated(20))
    assert run(scheduler, rewound) == [(resumes_at, 25 - resumes_at)]
    scheduler.pool.forget(turn.session_kv.keys)
    assert not scheduler.pool.cached
