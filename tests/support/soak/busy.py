"""The engine under test, and the load that it gets."""

import random
from collections import defaultdict
from typing import NamedTuple

from jaxmind.engine.collector import Collector
from tests.support.soak.requests import fitted, random_request
from tests.support.soak.trainer import Trainer

# What happens before a step, and how often. The last two are updates.
EVENTS = {"nothing": 85, "cancel": 3, "abort all": 0.5, "sleep": 3, "recompute": 3, "keep": 6}


class Sample(NamedTuple):
    updates: list
    admissions: set  # The numbers of output tokens that it had whenever it was admitted.
    adapter_name: str | None


class BusyEngine:
    def __init__(self, model, speculation):
        self.llm = llm = model.start(
            speculative_config=speculation,
            num_kvcache_blocks=model.case.pages,
            decode_burst=3,
            tensor_parallel_size=model.case.tp,
            enable_expert_parallel="num_experts" in model.case.family[1],
        )
        self._adapter_names = {each: name for name, each in llm._inputs.adapters.named.items()}
        self._trainer, self._speculates = Trainer(llm, model), speculation is not None
        self._admissions, self._sessions = defaultdict(set), []
        for core in llm._client.cores:
            self._note_admissions(core.scheduler)

    def run(self, seed, indices):
        """Returns the samples of these requests. Of several processes, each makes this call."""
        llm, rng, pending = self.llm, random.Random(seed), list(reversed(indices))
        collector, updates = Collector(llm._client), defaultdict(list)
        states = {}  # By request and sample, which is what all processes know them by.
        while (unfinished := self._unfinished(collector)) or pending:
            while pending and len(unfinished) < 7:
                group = llm._inputs.process(self._request(rng, pending.pop()))
                collector.submit([group], background=False)
                states |= {name_of(state): state for state in group}
                unfinished += map(name_of, group)
            self._disturb(rng, [states[name] for name in unfinished])
            llm._client.step()
            for update in collector.ready():
                updates[update.state].append(update)
                self._note_session(update)
        for update in collector.wait():
            updates[update.state].append(update)
        return [
            Sample(
                updates[state],
                self._admissions.pop(state.seq, set()),
                self._adapter_names.get(state.request.adapter),
            )
            for state in states.values()
        ]

    def assert_nothing_is_held(self):
        with self.llm._client.paused():
            for core in self.llm._client.cores:
                scheduler = core.scheduler
                assert not scheduler.seqs
                pools = scheduler.pool, getattr(scheduler._pages, "states", None)
                for pool in filter(None, pools):
                    assert sorted([*pool.free, *pool.cached]) == list(range(1, pool.size + 1))
                assert not (scheduler._adapters and any(scheduler._adapters._users))

    def assert_was_stressed(self):
        metrics = self.llm.metrics()
        assert metrics.preemptions > 5 and metrics.prefix_hit_tokens > 100
        assert (metrics.total_seqs, metrics.active_blocks) == (0, 0)
        if self._speculates:
            assert metrics.draft_tokens - 50 > metrics.accepted_draft_tokens > 50

    def _request(self, rng, index):
        adapters = list(self._adapter_names)
        request = random_request(rng, index, self._sessions, adapters, self._speculates)
        return fitted(request, self.llm)

    def _unfinished(self, collector):
        """As process 0 sees them, since the others hear of a finish at other times."""
        client, names = self.llm._client, sorted(map(name_of, collector.unfinished))
        return list(client._group.exchange("a soak", names)[0]) if client.spans_processes else names

    def _disturb(self, rng, unfinished):
        [event] = rng.choices(list(EVENTS), list(EVENTS.values()))
        if event == "cancel":
            self.llm._client.cancel([rng.choice(unfinished)])
        elif event == "sleep":
            self._trainer.sleep(level=rng.choice([0, 1, 1, 2]))
        elif event == "abort all":
            self.llm.abort_all()
        elif event in ("recompute", "keep"):
            self._trainer.update(kv=event)

    def _note_session(self, update):
        state, request = update.state, update.state.request
        if not update.finish_reason or self.llm._client.spans_processes:  # Which has no sessions.
            return
        tokens = request.prompt + state.tokens
        if len(tokens) < 50 and not request.input_embeds and (kv := state.seq.session_kv):
            self._sessions.append((tokens, kv.truncated(len(tokens))))

    def _note_admissions(self, scheduler):
        seat = scheduler._seat

        def note(seq, hit):
            self._admissions[seq].add(len(seq.tokens) - len(seq.request.prompt))
            seat(seq, hit)

        scheduler._seat = note


def name_of(state):
    return state.request.index, state.sample
