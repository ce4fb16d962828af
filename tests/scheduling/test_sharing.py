import random

import numpy as np

from jaxmind.scheduling.limits import Limits, Sharing
from jaxmind.scheduling.prefix_order import PrefixOrder
from jaxmind.scheduling.scheduler import Scheduler
from tests.support.scheduling import advance, output_of, sequence

SHARING = Sharing(16, min_saving=1000, parallel_tiles=1)


def text(seed, length):
    return random.Random(seed).choices(range(1000), k=length)


def decoding(prompts, sharing=SHARING):
    scheduler = Scheduler(Limits(10**6, 64, 10**4, 32, sharing=sharing))
    for prompt in prompts:
        scheduler.add(sequence(prompt, 20))
    advance(scheduler), advance(scheduler)
    return scheduler


def tiles_of(plan):
    """Each as its rows, its first key and its end."""
    columns = plan.token.tolist(), plan.first_key.tolist(), plan.end_key.tolist()
    return sorted((sorted(set(rows)), *keys) for rows, *keys in zip(*columns, strict=True))


def test_groups_under_an_instruction_read_each_page_once():
    instruction = text(0, 330)
    groups = [instruction + text(seed, 200) for seed in (1, 2)]
    prompts = [groups[0]] * 3 + [text(3, 400)] + [groups[1]] * 4 + [instruction + text(4, 99)]
    plan = decoding(prompts).schedule().shared
    assert tiles_of(plan) == [
        ([0, 1, 2], 320, 512),
        ([0, 1, 2, 4, 5, 6, 7, 8], 0, 320),
        ([4, 5, 6, 7], 320, 512),
    ]
    assert plan.shared_len.tolist() == [512] * 3 + [0] + [512] * 4 + [320]


def test_a_long_prefix_of_few_rows_is_split_to_fill_the_device():
    plan = decoding([text(0, 4097)] * 4, SHARING._replace(parallel_tiles=8)).schedule().shared
    assert tiles_of(plan) == [([0, 1, 2, 3], key, key + 512) for key in range(0, 4096, 512)]


def test_a_small_saving_is_passed_up():
    assert decoding([text(0, 200)] * 4).schedule().shared is None
    assert decoding([text(0, 2000)] * 2).schedule().shared is None
    assert decoding([text(seed, 2000) for seed in range(8)]).schedule().shared is None


def test_a_plan_lasts_until_the_rows_change():
    scheduler, plans = decoding([text(0, 1000)] * 5), []
    for turn in range(3):
        if turn == 2:
            scheduler.remove(scheduler.running.newest)
        plans.append((step := scheduler.schedule()).shared)
        scheduler.update(step, output_of([[7]] * len(step.slots)), {})
    assert plans[0] is plans[1] and tiles_of(plans[2]) == [([0, 1, 2, 3], 0, 992)]


def test_short_continuations_share_in_their_prefill_and_long_ones_do_not():
    context = text(0, 1024)
    scheduler = decoding([[*context, 1]])
    for seed, length in enumerate([3, 40, 5, 2]):
        scheduler.add(sequence(context + text(seed + 1, length), 4))
    step = scheduler.schedule()
    assert step.num_tokens.tolist() == [1, 3, 40, 5, 2]
    assert tiles_of(step.shared) == [([0, 1, 2, 3, *range(44, 51)], 0, 1024)]


def test_neighbours_know_their_common_pages_as_sequences_come_and_go():
    rng, order, keys = random.Random(0), PrefixOrder(12), {}
    for slot in rng.choices(range(12), k=400):
        if keys.pop(slot, None) is not None:
            order.remove(slot)
        else:
            path = rng.choices(b"ab", k=rng.randrange(6))
            keys[slot] = [bytes(path[: end + 1]) for end in range(len(path))]
            order.add(slot, keys[slot])
        paths = [keys[slot] for slot in order.slots]
        assert paths == sorted(keys.values())
        common = [len(set(a) & set(b)) for a, b in zip([[], *paths], paths, strict=False)]
        assert np.array_equal(order.common_pages, common)
