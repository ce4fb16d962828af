import pickle
from functools import partial

from jaxmind.scheduling.block_pool import BlockPool
from jaxmind.scheduling.limits import Limits
from jaxmind.scheduling.scheduler import Scheduler
from jaxmind.scheduling.sequence import RopeSwitch
from jaxmind.scheduling.slot_table import SlotTable
from tests.support.scheduling import advance, bursts_of, output_of, rows_of, sequence


def start(*prompts, tokens=64, slots=4, pages=16, output=8, stop_tokens=(), **limits):
    scheduler = Scheduler(Limits(tokens, slots, pages, 16, **limits))
    seqs = [sequence(prompt, output, stop_tokens=stop_tokens) for prompt in prompts]
    for seq in seqs:
        scheduler.add(seq)
    return scheduler, seqs


def test_decodes_go_first_and_a_prompt_takes_the_rest_of_the_budget():
    scheduler, _ = start(range(10), range(100, 150), tokens=32)
    assert advance(scheduler) == [(0, 10, 1), (0, 22, 0)]
    assert advance(scheduler) == [(10, 1, 1), (22, 28, 1)]


def test_a_wholly_cached_prompt_recomputes_its_last_page():
    scheduler, [first] = start(range(32))
    advance(scheduler)
    scheduler.remove(first)
    scheduler.add(sequence(range(32), 8))
    assert advance(scheduler) == [(16, 16, 1)]


def test_a_cancelled_prefill_leaves_only_written_pages():
    scheduler, [first] = start(range(60), tokens=20)
    advance(scheduler)
    scheduler.remove(first)
    scheduler.add(sequence(range(60), 4))
    assert advance(scheduler) == [(16, 20, 0)]


def test_a_page_matches_only_behind_its_own_prefix():
    scheduler, _ = start([1] * 16 + [2] * 17, [3] * 16 + [2] * 17, tokens=80)
    assert advance(scheduler) == [(0, 33, 1), (0, 33, 1)]


def test_duplicates_share_a_prompt_shorter_than_a_page():
    scheduler, (parent, *forks) = start(*[range(5)] * 3, prefix_caching=False)
    step = scheduler.schedule()
    assert step.seq_ids.tolist() == [parent.id]
    assert step.copies_after == [(parent.page_table[0][0], f.page_table[0][0]) for f in forks]
    assert rows_of(scheduler, scheduler.schedule()) == [(5, 1, 1), (4, 1, 1), (4, 1, 1)]


def test_a_duplicate_does_not_jump_the_queue():
    scheduler, (first, other, _) = start(range(5), range(100, 105), range(5), slots=2)
    assert [a.tokens for a in scheduler.schedule().admissions] == [first.tokens, other.tokens]


def test_the_newest_is_preempted_and_resumes_on_its_cached_page():
    scheduler, (old, _) = start(range(10), range(100, 116), pages=2)
    advance(scheduler)
    assert advance(scheduler) == [(10, 1, 1)]
    assert scheduler.preemptions == 1
    scheduler.remove(old)
    assert advance(scheduler) == [(16, 1, 1)]


def test_a_burst_stops_at_each_limit():
    scheduler, (short, _) = start(range(15), range(100, 103), output=7, bursts=bursts_of(4))
    short.max_len = 18
    advance(scheduler)
    assert advance(scheduler) == [(15, 1, 2), (3, 1, 4)]
    assert short.tokens[15:] == [7] * 3
    assert len(scheduler.pool.holders) == 1
    assert advance(scheduler) == [(7, 1, 1)]


def test_a_long_burst_may_idle_for_one_pass():
    for output, last_steps in ((16, [7]), (15, [1] * 6)):
        scheduler, _ = start([1, 2], output=output, bursts=bursts_of(8))
        samples = [rows[0][2] for rows in iter(partial(advance, scheduler), [])]
        assert samples == [1, 8, *last_steps]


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


def test_a_new_rope_scale_matches_nothing_from_before():
    scheduler, [seq] = start(range(40))
    seq.rope_switch = RopeSwitch(41, 2.0)
    advance(scheduler)
    assert seq.shared_prefix_key == sequence(range(40), 8, rope_scale=2.0).shared_prefix_key
    assert advance(scheduler) == [(0, 41, 1)]


def test_a_stop_token_cuts_a_burst_and_the_next_step_is_surplus():
    scheduler, (first, second) = start(
        [1, 1], [2, 2], output=20, stop_tokens=[9], bursts=bursts_of(4)
    )
    advance(scheduler)
    step, later = scheduler.schedule(), scheduler.schedule()
    output = output_of([[3, 9, 4, 9], [3, 4, 5, 6]])
    assert scheduler.update(step, output, {}) == {first.id: ("stop", None)}
    assert (first.tokens, output.counts.tolist()) == ([1, 1, 7, 3, 9], [2, 4])
    output = output_of([[9] * 4, [8] * 4])
    assert (scheduler.update(later, output, {}), output.counts.tolist()) == ({}, [0, 4])
    assert scheduler.running[second.slot].tokens == [2, 2, 7, 3, 4, 5, 6, 8, 8, 8, 8]


def test_a_step_is_plain_data_and_names_each_page_once():
    scheduler, (seq, _) = start(range(15), range(100, 120))
    step = pickle.loads(pickle.dumps(scheduler.schedule()))
    assert step.new_pages == [(0, 0, 0, [1]), (1, 0, 0, [2, 3])]
    assert scheduler.schedule().new_pages == []
    assert scheduler.schedule().new_pages == [(seq.slot, 0, 1, [4])]


def test_python_looks_at_no_row_that_decodes_within_its_page(monkeypatch):
    scheduler, _ = start(*([i] for i in range(50)), slots=50, pages=50, output=15, stop_tokens=[9])
    advance(scheduler)
    monkeypatch.setattr(SlotTable, "__getitem__", None)
    for position in range(1, 14):
        assert advance(scheduler) == [(position, 1, 1)] * 50


def finish(scheduler):
    while scheduler.seqs:
        advance(scheduler)


def test_admission_leaves_the_pages_that_running_sequences_will_soon_need():
    def preemptions(lookahead):
        prompts = [range(100 * i, 100 * i + 94) for i in range(12)]
        limits = {"tokens": 2000, "slots": 16, "pages": 66, "lookahead": lookahead}
        finish(scheduler := start(*prompts, output=12, **limits)[0])
        return scheduler.preemptions

    assert preemptions(0) > preemptions(16) == 0


def test_sequences_that_are_about_to_end_need_no_reserve():
    prompts = [range(100 * i, 100 * i + 96) for i in range(11)]
    scheduler, _ = start(*prompts, tokens=2000, slots=16, pages=66, output=1, lookahead=64)
    assert len(advance(scheduler)) == 11


def test_pages_come_a_block_at_a_time_only_while_they_are_plentiful():
    def held(pages, output):
        scheduler, [seq] = start(range(10), pages=pages, output=output, pages_per_block=4)
        advance(scheduler)
        return len(seq.page_table[0])

    assert (held(16, 100), held(16, 10), held(7, 100)) == (4, 2, 1)


def test_a_full_engine_lets_prompts_ride_along_with_decoding():
    def chunks(slots, waiting, length=30):
        scheduler, _ = start(*([i] for i in range(8)), slots=slots, pages=99, output=9, ridge=16)
        advance(scheduler)
        for i in range(waiting):
            scheduler.add(sequence(range(100 * i, 100 * i + length), 5))
        return [advance(scheduler)[8][1] for _ in range(2)]

    assert chunks(slots=9, waiting=2) == [8, 8]
    assert chunks(slots=9, waiting=1) == [30, 1]  # There is a slot for everyone.
    assert chunks(slots=9, waiting=2, length=600) == [8, 56]  # It would take too many steps.
    assert chunks(slots=16, waiting=2) == [30, 1]
