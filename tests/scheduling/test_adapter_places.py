"""Adapters take turns in the device's places."""

import random
from dataclasses import replace

import pytest

from jaxmind.request import Adapter
from jaxmind.scheduling.limits import Limits, Sharing
from jaxmind.scheduling.scheduler import Scheduler
from tests.support.scheduling import output_of, sequence

A, B, C, D = (Adapter(bytes([i]) * 16, ()) for i in range(4))
LIMITS = Limits(tokens=64, slots=4, pages=40, page_size=4, adapter_places=2)
PROMPT = range(10)


class Device:
    """Follows what the steps write, and checks that each row finds its own adapter."""

    def __init__(self, **limits):
        self.scheduler = Scheduler(replace(LIMITS, **limits))
        self.places, self.loads = {}, []

    def add(self, adapter, output=3, prompt=PROMPT, **fields):
        self.scheduler.add(seq := sequence(prompt, output, adapter=adapter, **fields))
        return seq

    def step(self):
        self.latest = step = self.scheduler.schedule()
        if step.adapters:
            self.places.update(step.adapters.loads)
            self.loads += [adapter for _, adapter in step.adapters.loads]
            self.by_slot = step.adapters.places
        adapters = [self.scheduler.seqs[seq_id].adapter for seq_id in step.seq_ids]
        assert [self.places.get(place) for place in self.by_slot[step.slots]] == adapters
        self.scheduler.update(step, output_of([[7] * count for count in step.max_samples]), {})
        return adapters

    def run(self):
        batches = []
        while self.scheduler.seqs:
            batches.append(self.step())
        return batches


def test_the_least_recently_used_adapter_makes_way():
    device = Device()
    for adapter in (A, B, A, C, A, B):
        device.add(adapter)
        device.run()
    assert device.loads == [A, B, C, B]


def test_those_who_need_no_new_place_pass_one_who_waits():
    device = Device(adapter_places=1)
    for i, adapter in enumerate([A, B, None, A, B, A, B]):
        device.add(adapter, prompt=[i])
    assert device.run() == [[A, None, A, A]] * 3 + [[B, B, B]] * 3


@pytest.mark.parametrize("places", [1, 2])
def test_a_stream_of_popular_adapters_starves_no_other(places):
    device, popular = Device(adapter_places=places, slots=8), [A, B][:places]
    for adapter in popular:
        device.add(adapter)
    rare = device.add(C)
    for _ in range(20):  # Each place is always in use, and slots are always free.
        for adapter in popular:
            device.add(adapter)
        device.step()
    assert rare.id not in device.scheduler.seqs


def test_no_kv_is_shared_between_adapters():
    sharing = Sharing(tile_tokens=4, min_rows=2, min_keys=1, min_saving=1, parallel_tiles=1)
    device = Device(sharing=sharing)
    apart = [device.add(adapter, 9) for adapter in (None, A, B)]
    for _ in range(3):
        device.step()
    assert device.latest.shared is None
    fork = device.add(A)
    for _ in range(2):
        device.step()
    assert device.latest.shared is not None
    assert [seq.num_cached_tokens for seq in (*apart, fork)] == [0, 0, 0, 9]


def test_a_session_keeps_its_kv_only_under_the_same_adapter():
    device = Device(prefix_caching=False)
    first = device.add(A, keeps_session_kv=True)
    device.run()
    turns = [device.add(x, prompt=first.tokens, session_kv=first.session_kv) for x in (A, B, None)]
    device.run()
    assert [turn.num_cached_tokens for turn in turns] == [12, 0, 0]


def test_every_row_finds_its_adapter_among_preemptions_cancels_and_restarts():
    rng, device = random.Random(0), Device(pages=9, tokens=7)
    scheduler = device.scheduler
    for _ in range(600):
        while len(scheduler.seqs) < 9:
            prompt = [rng.randrange(2)] * rng.randrange(1, 12)
            device.add(rng.choice([None, A, B, C, D]), rng.randrange(1, 14), prompt)
        if rng.random() < 0.05:
            scheduler.remove(rng.choice(list(scheduler.seqs.values())))
        elif rng.random() < 0.02:
            scheduler.restart()
            device.places.clear()
        device.step()
    device.run()
    assert scheduler.preemptions > 10 and len(device.loads) > 30
