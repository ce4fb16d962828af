from jaxmind.scheduling.block_pool import BlockPool
from jaxmind.scheduling.limits import Limits
from jaxmind.scheduling.scheduler import Scheduler
from jaxmind.scheduling.sequence import Sequence


def start(*prompts, tokens=64, slots=4, pages=16, output=8, **limits):
    scheduler = Scheduler(Limits(tokens, slots, pages, 16, **limits))
    seqs = [Sequence(list(prompt), len(prompt) + output) for prompt in prompts]
    for seq in seqs:
        scheduler.add(seq)
    return scheduler, seqs


def advance(scheduler):
    """Runs one step to its end, and returns each grant as (start, size, draws)."""
    step = scheduler.schedule()
    for seq, _, _, draws in step.grants:
        seq.tokens += [7] * draws
        seq.pending -= draws
    return [grant[1:] for grant in step.grants]


def test_decodes_go_first_and_a_prompt_takes_the_rest_of_the_budget():
    scheduler, _ = start(range(10), range(100, 150), tokens=32)
    assert advance(scheduler) == [(0, 10, 1), (0, 22, 0)]
    assert advance(scheduler) == [(10, 1, 1), (22, 28, 1)]


def test_a_wholly_cached_prompt_recomputes_its_last_page():
    scheduler, [first] = start(range(32))
    advance(scheduler)
    scheduler.remove(first)
    scheduler.add(Sequence(list(range(32)), 40))
    assert advance(scheduler) == [(16, 16, 1)]


def test_a_cancelled_prefill_leaves_only_written_pages():
    scheduler, [first] = start(range(60), tokens=20)
    advance(scheduler)
    scheduler.remove(first)
    scheduler.add(Sequence(list(range(60)), 64))
    assert advance(scheduler) == [(16, 20, 0)]


def test_a_page_matches_only_behind_its_own_prefix():
    scheduler, _ = start([1] * 16 + [2] * 17, [3] * 16 + [2] * 17, tokens=80)
    assert advance(scheduler) == [(0, 33, 1), (0, 33, 1)]


def test_twins_share_a_prompt_shorter_than_a_page():
    scheduler, (parent, *twins) = start(*[range(5)] * 3, prefix_caching=False)
    step = scheduler.schedule()
    assert [grant.seq for grant in step.grants] == [parent]
    assert step.copies_after == [(parent.tables[0][0], twin.tables[0][0]) for twin in twins]
    assert [grant[1:] for grant in scheduler.schedule().grants] == [(5, 1, 1), (4, 1, 1), (4, 1, 1)]


def test_a_twin_does_not_jump_the_queue():
    scheduler, (first, other, _) = start(range(5), range(100, 105), range(5), slots=2)
    assert scheduler.schedule().admitted == [first, other]


def test_the_newest_is_preempted_and_resumes_on_its_cached_page():
    scheduler, (old, _) = start(range(10), range(100, 116), pages=2)
    advance(scheduler)
    assert advance(scheduler) == [(10, 1, 1)]
    assert scheduler.preemptions == 1
    scheduler.remove(old)
    assert advance(scheduler) == [(16, 1, 1)]


def test_a_burst_stops_at_each_limit():
    scheduler, (short, _) = start(range(15), range(100, 103), output=7, burst=lambda rows: 4)
    short.max_len = 18
    advance(scheduler)
    assert advance(scheduler) == [(15, 1, 2), (3, 1, 4)]
    assert len(short.tables[0]) == 2
    assert advance(scheduler) == [(7, 1, 1)]


def test_eviction_takes_free_pages_then_the_oldest_tails():
    pool = BlockPool(4)
    (a, b), [c] = pool.allocate(2), pool.allocate(1)
    for page in (a, b, c):
        pool.publish(page, bytes([page]))
    pool.release([a, b])
    pool.release([c])
    assert pool.allocate(2) == [4, b]
    assert [pool.find(bytes([page])) for page in (a, b, c)] == [a, 0, c]
    pool.share([a])
    pool.release([a])
    assert pool.allocate(1) == [c]


def test_a_new_salt_matches_nothing_from_before():
    scheduler, [seq] = start(range(40))
    advance(scheduler)
    scheduler.remove(seq)
    seq.resalt(b"long")
    assert seq.shared_prefix_key == Sequence(list(range(40)), 48, b"long").shared_prefix_key
    scheduler.add(seq)
    assert advance(scheduler) == [(0, 41, 1)]
