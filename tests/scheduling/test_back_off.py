"""Which steps speculate, for a device whose drafts fare as each test says."""

import numpy as np

from jaxmind.scheduling.limits import Limits, Speculation
from jaxmind.scheduling.scheduler import Scheduler
from jaxmind.scheduling.step import DraftTally, Finish
from tests.support.scheduling import bursts_of, output_of, sequence

DRAFTS, ROUNDS, BURST, COST = 4, 4, 8, 1.15


def scheduler_with(*prompts, output=512, slots=8, **changes):
    speculation = Speculation(DRAFTS, ROUNDS, (COST,) * 4)._replace(**changes)
    limits = Limits(64, slots, 4096, 16, bursts=bursts_of(BURST), speculation=speculation)
    scheduler = Scheduler(limits)
    for prompt in prompts:
        scheduler.add(sequence(prompt, output))
    return scheduler


def run(scheduler, accepted_at):
    """With two steps in flight. `accepted_at` gives the drafts that a round has accepted, by the
    tokens that the first row has. Returns those tokens before each step, and the step."""
    steps, unread, length = [], [], 0
    while scheduler.seqs:
        while len(unread) < 2 and (step := scheduler.schedule()):
            steps.append((length, step))
            counts, ones, accepted = step.max_samples, np.ones_like(step.slots), accepted_at(length)
            tally = DraftTally(ones, DRAFTS * ones, accepted * ones) if step.reviews else None
            if step.speculates:
                counts = np.minimum(counts, ROUNDS * (1 + accepted))
                rounds = -(-counts // (1 + accepted))
                tally = DraftTally(rounds, DRAFTS * rounds, counts - rounds)
            unread.append((step, output_of([[7] * n for n in counts])._replace(tally=tally)))
            length += counts[0]
        scheduler.update(*unread.pop(0), {})
    return steps


def passes(steps):
    """What the steps cost, in plain passes."""
    return sum(
        ROUNDS * COST if step.speculates else BURST if step.is_burst else 1 for _, step in steps
    )


def test_drafts_that_never_pay_cost_under_two_percent():
    for has_hindsight in (True, False):
        steps = run(scheduler_with([1, 2], has_hindsight=has_hindsight), lambda _: 0)
        assert 512 < passes(steps) < 1.02 * 512
        probes = [length for length, step in steps if step.speculates and length > 16]
        assert not probes if has_hindsight else 3 <= len(probes) <= 8


def test_speculation_resumes_soon_after_the_text_starts_to_repeat():
    for has_hindsight, delay in ((True, 2 * BURST), (False, 128 + BURST)):
        scheduler = scheduler_with([1, 2], output=1024, has_hindsight=has_hindsight)
        steps = run(scheduler, lambda length: 3 * (length >= 400))
        assert all(step.speculates for length, step in steps if 420 + delay < length < 980)


def test_one_failed_step_does_not_end_a_good_run():
    steps = run(scheduler_with([1, 2]), lambda length: 0 if length in range(200, 204) else 4)
    assert any(length in range(200, 204) for length, _ in steps)
    assert all(step.speculates for length, step in steps if 0 < length < 480)


def test_a_large_batch_neither_speculates_nor_probes_until_it_has_shrunk():
    scheduler = scheduler_with(*([i] for i in range(3)), output=100)
    for i in range(3):
        scheduler.add(sequence([9, i], 40))
    steps = [step for _, step in run(scheduler, lambda _: 4)]
    assert not any(step.speculates or step.reviews for step in steps if len(step.slots) > 4)
    assert {len(step.slots) for step in steps if step.speculates} == {3}


def test_without_adapting_it_speculates_whatever_comes_of_it():
    scheduler = scheduler_with([1, 2], output=101, adaptive=False)
    steps = run(scheduler, lambda _: 0)
    assert all(step.speculates for length, step in steps if 0 < length < 70)
    rounds = ROUNDS * sum(step.speculates for _, step in steps)
    assert scheduler.speculator.draft_tokens == DRAFTS * rounds
    assert scheduler.speculator.accepted_draft_tokens == 0


def test_samples_of_a_prompt_are_siblings_even_once_ended_but_not_for_a_later_call():
    scheduler = scheduler_with([1, 2, 3], [1, 2, 4], output=60)
    scheduler.add(sequence([1, 2, 3], 2))
    *_, last = (step for _, step in run(scheduler, lambda _: 4) if step.speculates)
    first, other, ended = last.draft_groups[:3]
    assert len(last.slots) == 2 and first == ended != other and (last.draft_groups[3:] < 0).all()

    scheduler.add(sequence([1, 2, 3], 60))
    *_, last = (step for _, step in run(scheduler, lambda _: 4) if step.speculates)
    assert (last.draft_groups >= 0).sum() == 1


def test_only_a_plain_step_fails_a_sequence():
    """Its prompt is one token, so even its recomputation could speculate."""
    scheduler = scheduler_with([1], adaptive=False)
    [seq] = scheduler.seqs.values()
    failure = output_of([[]])._replace(failed=np.ones(1, bool))
    first, second = scheduler.schedule(), scheduler.schedule()
    assert first.speculates and scheduler.update(first, failure, {}) == {}
    assert scheduler.update(second, output_of([[7] * ROUNDS]), {}) == {} and seq.tokens == [1]
    retry = scheduler.schedule()
    assert not retry.speculates
    assert scheduler.update(retry, failure, {}) == {seq.id: Finish("error")}


def test_kv_from_a_pass_that_is_never_read_is_not_kept():
    """That pass computes the stop token, beside drafts that may be NaN."""
    scheduler = scheduler_with(adaptive=False)
    scheduler.add(seq := sequence([1], 99, stop_tokens=[9], keeps_session_kv=True))
    first, _ = scheduler.schedule(), scheduler.schedule()
    scheduler.update(first, output_of([[9]]), {})
    assert (seq.tokens, seq.session_kv.length) == ([1, 9], 1)
