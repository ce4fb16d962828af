"""One replica's engine loop: schedule and execute step N+1, then read step N and update.

Stops are therefore seen a step late, and the surplus is dropped. Synchronous mode is the same
loop with nothing left in flight. Only the engine thread uses a core, or whoever has paused it.
"""

import logging
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from jaxmind.config import EngineConfig
from jaxmind.engine.expert_recorder import ExpertRecorder
from jaxmind.engine.guided_rows import advance_guides, compute_masks
from jaxmind.engine.recovery import Recovery
from jaxmind.errors import RequestError
from jaxmind.models.routed_experts import row_shape
from jaxmind.outputs import Metrics
from jaxmind.runtime.memory import explain_exhaustion
from jaxmind.runtime.runner import InFlight, Runner
from jaxmind.scheduling.pacing import Pacer
from jaxmind.scheduling.scheduler import Scheduler
from jaxmind.scheduling.sequence import NO_SLOT, Sequence
from jaxmind.scheduling.step import Finish, SchedulerOutput, StepOutput

logger = logging.getLogger(__name__)

_SHRINK_STEPS = "free some, or lower max_num_batched_tokens or gpu_memory_utilization"


class CoreOutput(NamedTuple):
    """What the core has to tell the output thread."""

    finished: dict[int, Finish]  # By sequence id. The core has let go of these.
    weight_version: int
    step: SchedulerOutput | None = None
    output: StepOutput | None = None

    @property
    def needs_output_thread(self) -> bool:
        step = self.step
        return bool(self.finished or (step and (len(step.watched_rows) or step.output_ranges)))


class EngineCore:
    def __init__(self, runner: Runner, config: EngineConfig) -> None:
        pacer = None
        if floor := config.num_tokens_per_iter:
            steps = config.max_prefill_iters or -(-runner.length_limit.tokens // floor)
            pacer = Pacer(floor, steps)
        self.runner, self.scheduler = runner, Scheduler(runner.limits, pacer)
        self.asleep, self._has_pool = False, True
        self._depth = 2 if config.async_scheduling else 1
        self._in_flight: deque[InFlight] = deque()
        self._recovery = Recovery(self.scheduler)
        self._experts = None
        if config.enable_return_routed_experts:
            shape = row_shape(runner.model.spec)
            self._experts = ExpertRecorder(runner.limits, runner.programs.max_pages, shape)
        # The sequences whose KV the last restart dropped, each with its length at that time.
        self._set_back: dict[Sequence, int] = {}
        self.measure()

    def step(self) -> CoreOutput:
        """Complete one step, while the device goes on with the next."""
        return self._step(settling=False)

    def step_to_settle(self) -> CoreOutput:
        """The same, but start only the steps that it takes to be `is_settled`."""
        return self._step(settling=True)

    def _step(self, *, settling: bool) -> CoreOutput:
        if self._recovery.trial_is_over:
            self._start_next_trial()
        try:
            with explain_exhaustion("a step", _SHRINK_STEPS):
                self._fill_pipeline(settling)
                if not self._in_flight:
                    return self._output({})
                flight = self._in_flight.popleft()
                output = flight.read()
                if self._experts:
                    self._experts.read(flight.step, self.scheduler.seqs)
        except Exception as error:
            if self.runner.followers:  # They may be anywhere in the step, or waiting for its end.
                raise
            return self._recover(error)
        ended = advance_guides(flight.step, self.scheduler.seqs, output)
        finished = self.scheduler.update(flight.step, output, ended)
        # Masks are on the device's critical path, so they go before the output thread gets work.
        with suppress(Exception):  # The next step would meet the failure again, and recover.
            self._compute_masks()
        return self._output(finished, flight.step, output)

    def _fill_pipeline(self, settling: bool) -> None:
        num_programs = len(self.runner.programs.compiled)
        while True:
            if guided := self._compute_masks():
                self.runner.sample(guided)
            # If this step compiled, the next may too, and these results should not wait for it.
            has_compiled = len(self.runner.programs.compiled) > num_programs
            if len(self._in_flight) == self._depth or has_compiled:
                return
            if settling and not self.scheduler.is_catching_up:
                return
            if (step := self.scheduler.schedule(admits=not settling)) is None:
                return
            if step.admissions:
                self.measure()
            self._in_flight.append(flight := self.runner.execute(step))
            if self._experts and flight.experts is not None:
                self._experts.expect(flight)

    def _compute_masks(self) -> InFlight | None:
        """Grammars need every earlier token, so only the oldest step can have its masks. Returns
        that step if it is waiting to sample."""
        if not (self._in_flight and (oldest := self._in_flight[0]).awaits_sampling):
            return None
        if oldest.masks is None:
            masks = self.runner.mask_buffer(oldest)
            compute_masks(oldest.step, self.scheduler.seqs, masks)
            oldest.masks = masks
        return oldest

    def end(self, seq_ids: Iterable[int], finish: Finish) -> CoreOutput:
        """An id that the core does not have is reported too, so that its caller always hears."""
        finished = dict.fromkeys(seq_ids, finish)
        for seq_id in finished:
            if seq := self.scheduler.seqs.get(seq_id):
                self.scheduler.remove(seq, tainted=finish.reason == "error")
        return self._output(finished)

    def abandon(self, finish: Finish) -> CoreOutput:
        """End every sequence, without trusting the scheduler's records of them."""
        finished = dict.fromkeys(self.scheduler.seqs, finish)
        with suppress(Exception):
            self.scheduler.restart()  # Brings their tokens up to date.
        self.scheduler = Scheduler(self.runner.limits)
        self._set_back = {}
        return self._output(finished)

    @property
    def is_set_back(self) -> bool:
        """Whether a sequence is recomputing what the last restart cost it, and has no new token to
        show yet. Another restart now could go on to starve it."""
        return any(
            seq.slot != NO_SLOT and self.scheduler.num_known(seq) == length
            for seq, length in self._set_back.items()
            if seq.id in self.scheduler.seqs
        )

    @property
    def is_settled(self) -> bool:
        """Whether no step is in flight, and no prompt is half read. The weights can then change
        under the KV, and each token's version still tells which of them computed what."""
        return not (self._in_flight or self.scheduler.is_catching_up)

    def take_weights(self, version: int, *, keeps_kv: bool) -> None:
        """Use the updated parameters. Open requests go on, from KV that is computed anew unless
        it `keeps_kv`, for which the core must be settled."""
        if keeps_kv:
            self.scheduler.mark_kv_stale()
        else:
            self._restart()
        self.set_version(version)
        self.runner.take_weights()

    def set_version(self, version: int) -> None:
        """For the tokens from now on. No step may be in flight."""
        assert not self._in_flight
        scheduler = self.scheduler
        for seq in scheduler.seqs.values():
            num_new = scheduler.num_known(seq) - len(seq.request.prompt) - len(seq.old_versions)
            seq.old_versions += [self.runner.weight_version] * num_new
        self.runner.weight_version = version

    def forget_prefixes(self) -> None:
        """Open requests go on, from KV that is computed anew."""
        self._restart()

    def sleep(self, *, frees_pool: bool = True) -> None:
        """Open requests wait for `wake`."""
        self.asleep = True
        if frees_pool:
            self._has_pool = False
            self._restart()
            self.runner.free_pool()

    def wake(self) -> None:
        if not self._has_pool:
            self.runner.reset()
        self.asleep, self._has_pool = False, True

    def measure(self) -> None:
        """Refresh `metrics`, which any thread may read."""
        scheduler, pool = self.scheduler, self.scheduler.pool
        # In blocks across all layers, as num_kvcache_blocks counts.
        block = len(scheduler.limits.windows) * scheduler.limits.pages_per_block
        total, active = pool.size // block, -(-len(pool.holders) // block)
        free = len(pool.free) // block
        speculator = scheduler.speculator
        self.metrics = Metrics(
            total_seqs=len(scheduler.seqs),
            active_seqs=len(scheduler.running),
            waiting_seqs=len(scheduler.waiting),
            total_blocks=total,
            active_blocks=active,
            cached_blocks=total - active - free,
            free_blocks=free,
            preemptions=scheduler.preemptions,
            prefix_hit_tokens=scheduler.prefix_hit_tokens,
            compilations=len(self.runner.programs.compiled),
            kernel_backend=self.runner.placement.backend,
            draft_tokens=speculator.draft_tokens if speculator else 0,
            accepted_draft_tokens=speculator.accepted_draft_tokens if speculator else 0,
        )

    def _output(
        self,
        finished: dict[int, Finish],
        step: SchedulerOutput | None = None,
        output: StepOutput | None = None,
    ) -> CoreOutput:
        if not self.scheduler.seqs:  # What is still in flight is surplus.
            self._in_flight.clear()
            self._set_back.clear()
        self.measure()  # Whoever hears of a finish may at once rely on the metrics.
        return CoreOutput(finished, self.runner.weight_version, step, output)

    def _restart(self) -> None:
        """Forget all KV, and the samples that have not been read."""
        scheduler = self.scheduler
        self._set_back = {
            seq: length for seq, length in self._set_back.items() if seq.id in scheduler.seqs
        } | {seq: scheduler.num_known(seq) for seq in scheduler.running}
        self._in_flight.clear()
        if self._experts:
            self._experts.restart()
        scheduler.restart(alone=self._recovery.on_trial)

    def _recover(self, cause: Exception) -> CoreOutput:
        """After a failed step nothing on the device can be trusted, so all of it is rebuilt."""
        blamed = self._recovery.blame()
        logger.error("A step failed, and ends %d requests", len(blamed), exc_info=cause)
        _forget_frames(cause)
        error = RequestError(f"a step failed: {cause!r}", "engine_error")
        error.__cause__ = cause
        self._restart()
        for seq in blamed:
            self.scheduler.remove(seq)
        self._start_next_trial()
        return self._output({seq.id: Finish("error", error) for seq in blamed})

    def _start_next_trial(self) -> None:
        """Or, after the last trial, let all run again. A step that is dropped unread may have
        failed too, so the device's state is rebuilt each time."""
        self._recovery.next_trial()
        self._restart()
        self.runner.reset()


def _forget_frames(error: BaseException | None) -> None:
    """The frames of a traceback would keep the failed step's device arrays alive."""
    while error:
        error = error.with_traceback(None).__context__
