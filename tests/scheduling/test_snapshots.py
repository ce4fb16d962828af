"""With recurrent layers, what is shared is still computed once."""

import random
from collections import deque

import pytest

from jaxmind.scheduling.limits import Limits, Speculation
from jaxmind.scheduling.scheduler import Scheduler
from tests.support.scheduling import advance, bursts_of, output_of, sequence

PROMPT = list(range(100, 170))


def hybrid(**changes):
    sizes = {"tokens": 512, "slots": 8, "pages": 200, "page_size": 8, "states": 16}
    return Scheduler(Limits(**sizes | {"pages_per_block": 2, "bursts": bursts_of(4)} | changes))


def run(scheduler, *seqs):
    """Returns the steps' rows."""
    for seq in seqs:
        scheduler.add(seq)
    steps = []
    while scheduler.seqs:
        steps.append(advance(scheduler))
    return steps


def computed(steps):
    return sum(num_tokens for rows in steps for _, num_tokens, _ in rows)


@pytest.mark.parametrize("caching", [True, False])
def test_samples_fork_from_one_reading_of_their_prompt(caching):
    prompts = [PROMPT, PROMPT[::-1]]
    steps = run(hybrid(prefix_caching=caching), *(sequence(p, 1) for p in prompts for _ in "abc"))
    assert steps == [[(0, 69, 0)] * 2, [(69, 1, 1)] * 6]


def test_samples_that_wait_for_a_slot_fork_too():
    steps = run(hybrid(slots=2), *(sequence(PROMPT, 1) for _ in range(7)))
    assert computed(steps) == 69 + 7


def test_an_instruction_is_read_once_for_a_batch_and_for_later_calls():
    scheduler = hybrid()
    prompts = [PROMPT[:43] + [i] * 20 for i in range(20)]
    assert computed(run(scheduler, *(sequence(p, 1) for p in prompts[:-1]))) == 40 + 19 * 23
    assert computed(run(scheduler, sequence(prompts[-1], 1))) == 23


def test_an_instruction_is_kept_once_two_separate_calls_have_parted_after_it():
    scheduler, seqs = hybrid(), [sequence(PROMPT[:43] + [i] * 30, 1) for i in range(4)]
    for seq in seqs:
        run(scheduler, seq)
    assert [seq.num_cached_tokens for seq in seqs] == [0, 0, 40, 40]


def test_a_prompt_waits_for_the_longer_snapshot_that_is_on_its_way():
    prompts = [PROMPT, [*PROMPT[:50], 1], [*PROMPT[:20], 2]]
    assert computed(run(hybrid(), *(sequence(p, 1) for p in prompts))) == 70 + 3 + 5


def test_the_next_turn_starts_within_a_block_of_the_replys_end():
    scheduler, first = hybrid(), sequence(PROMPT, 100)
    run(scheduler, first)
    assert len(scheduler._pages.states.cached) == 3  # The prompt's, and the reply's last two.
    run(scheduler, second := sequence([*first.tokens, 1, 2, 3], 1))
    assert 160 <= second.num_cached_tokens < 164


def speculate(scheduler, seq, samples_of):
    """Two steps overlap. Returns the tokens that each copy of the state has really taken in."""
    scheduler.add(seq)
    in_flight, computed, copied = deque(), 0, []
    while scheduler.seqs or in_flight:
        while len(in_flight) < 2 and (step := scheduler.schedule()):
            samples = samples_of(computed)[: step.max_samples[0]]
            computed += step.num_tokens[0] + max(len(samples) - 1, 0)
            copied += [computed] * len(step.state_copies.after)
            in_flight.append((step, output_of([samples])))
        scheduler.update(*in_flight.popleft(), {})
    return copied


def speculative(**changes):
    return hybrid(speculation=Speculation(4, 1, costs=(1,), adaptive=False), **changes)


@pytest.mark.parametrize("count", range(1, 6))
def test_a_speculative_reply_has_one_snapshot_in_each_block_at_its_true_length(count):
    scheduler, first = speculative(), sequence(PROMPT, 106)
    _, *copied = speculate(scheduler, first, lambda _: [7] * count)
    assert [length // 16 for length in copied] == [5, 6, 7, 8, 9, 10]
    # The prompt's, and those of the reply's last two that lie in its full pages.
    assert len(scheduler._pages.states.cached) == 1 + sum(length <= 168 for length in copied[-2:])
    run(scheduler, second := sequence([*first.tokens, 1, 2, 3], 1))
    assert second.num_cached_tokens == max(length for length in copied if length <= 168)


def test_steps_that_are_longer_than_a_block_still_leave_a_snapshot_for_the_next_turn():
    for output in range(200, 280, 5):
        scheduler = hybrid(speculation=Speculation(9, 4, costs=(1,), adaptive=False))
        speculate(scheduler, first := sequence(PROMPT, output), lambda _: [7] * 37)
        run(scheduler, second := sequence([*first.tokens, 1], 1))
        assert second.num_cached_tokens > len(first.tokens) - 4 * 37


def test_a_state_that_took_in_drafts_past_a_stop_serves_no_later_turn():
    for stop_at in range(100, 121):
        scheduler = speculative(prefix_caching=False)
        first = sequence(PROMPT, 100, stop_tokens=[0], keeps_session_kv=True)
        tokens = [7] * stop_at + [0] + [7] * 20
        copied = speculate(scheduler, first, lambda done, own=tokens: own[max(done, 69) + 1 :][:5])
        assert len(first.tokens) == stop_at + 1
        run(
            scheduler, second := sequence([*first.tokens, *[1] * 9], 1, session_kv=first.session_kv)
        )
        assert second.num_cached_tokens == max(length for length in copied if length < stop_at)


def test_the_next_turn_may_drop_the_reply_and_the_end_of_the_prompt():
    scheduler = hybrid()
    run(scheduler, sequence(PROMPT[:66], 100))
    run(scheduler, second := sequence([*PROMPT[:62], 1, 2, 3, 4], 1))
    assert second.num_cached_tokens == 56


def test_a_session_goes_on_without_a_prefix_cache():
    scheduler, first = hybrid(prefix_caching=False), sequence(PROMPT, 30, keeps_session_kv=True)
    run(scheduler, first)
    run(scheduler, second := sequence([*first.tokens, 1], 1, session_kv=first.session_kv))
    assert 96 <= second.num_cached_tokens < 100


def test_a_scored_context_is_read_once_across_calls():
    scheduler = hybrid()
    first, second = (sequence([*PROMPT, i, i], 1, context_len=70, last_target=0) for i in (1, 2))
    assert [computed(run(scheduler, seq)) for seq in (first, second)] == [72, 3]


def test_nothing_pauses_where_nothing_could_be_reused():
    assert run(hybrid(prefix_caching=False), sequence(PROMPT, 1)) == [[(0, 70, 1)]]


def test_the_entries_limit_how_many_run():
    steps = run(hybrid(states=5), *(sequence([i, i], 3) for i in range(8)))
    assert max(map(len, steps)) == 3


@pytest.mark.parametrize("siblings", ["samples", "questions"])
def test_a_full_engine_keeps_the_snapshots_that_others_wait_for(siblings):
    """Seats come free one at a time, while the replies take many snapshots of their own."""
    rng, seqs = random.Random(0), []
    for document in range(8):
        for i in range(4):
            question = [i if siblings == "questions" else 0]
            seqs.append(sequence([*PROMPT[:40], *[document] * 40, *question], rng.randint(30, 200)))
    run(hybrid(slots=16, states=12, pages=2000), *seqs)
    assert [seq.num_cached_tokens for seq in seqs] == [0, 80, 80, 80] + [40, 80, 80, 80] * 7
