"""Turns a core's outputs into updates for callers, while the core goes on with its next step.

Detokenizing, stop strings and the final check of a grammar all happen here.
"""

import logging
import threading
from concurrent.futures import Future
from queue import SimpleQueue

from jaxmind.engine.core import CoreOutput
from jaxmind.engine.logs import pack_logprobs
from jaxmind.engine.request_state import RequestState
from jaxmind.scheduling.step import SchedulerOutput, StepOutput

logger = logging.getLogger(__name__)


class OutputThread:
    def __init__(self) -> None:
        # The open samples, by sequence id. The client adds them, and this thread takes them out.
        self.states: dict[int, RequestState] = {}
        self._queue: SimpleQueue[tuple[CoreOutput, Future[list[int]]] | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._run, name="jaxmind-outputs", daemon=True)
        self.thread.start()

    def put(self, core_output: CoreOutput) -> Future[list[int]]:
        """The result is the ids of the sequences that have ended here, as on a stop string. The
        core must end them too, and only then do their callers hear of it."""
        ended: Future[list[int]] = Future()
        self._queue.put((core_output, ended))
        return ended

    def stop(self) -> None:
        self._queue.put(None)

    def _run(self) -> None:
        while item := self._queue.get():
            core_output, ended = item
            try:
                ended.set_result(self._process(core_output))
            except BaseException as error:
                ended.set_exception(error)
            del item, core_output  # Logits may be in there, and the next wait may be long.

    def _process(self, core_output: CoreOutput) -> list[int]:
        finished, version, step, output = core_output
        try:
            grown = self._append(step, output) if step and output else []
            for state in grown:
                is_open = state.finish_reason is None and state.seq.id not in finished
                if is_open and state.request.streaming:
                    self._send(state, version, is_last=False)
            return [s.seq.id for s in grown if s.finish_reason and s.seq.id not in finished]
        finally:  # The core will not mention these again.
            for seq_id, finish in finished.items():
                if last := self.states.pop(seq_id, None):
                    last.finish(finish, version)
                    self._send(last, version, is_last=True)

    def _append(self, step: SchedulerOutput, output: StepOutput) -> list[RequestState]:
        """Returns the watched samples that have gained tokens."""
        states, grown, logprobs = self.states, [], None
        for part, values in output.prompt_outputs:
            if (state := states.get(part.seq_id)) and not state.finish_reason:
                state.append_prompt_output(part, values)
        if output.logprobs and step.num_logprobs is not None:
            logprobs = pack_logprobs(output.logprobs, step.num_logprobs)
        rows = step.watched_rows
        columns = rows, step.seq_ids[rows], output.tokens[rows], output.counts[rows]
        for row, seq_id, tokens, count in zip(*(x.tolist() for x in columns), strict=True):
            if count and (state := states.get(seq_id)) and not state.finish_reason:
                own_logprobs = None if logprobs is None else logprobs[row]
                state.append(tokens[:count], own_logprobs, output.weight_version)
                grown.append(state)
        return grown

    def _send(self, state: RequestState, version: int, *, is_last: bool) -> None:
        receiver = state.receiver
        assert receiver
        if is_last:
            state.receiver = None  # It holds the update, which holds the state: a cycle.
        try:
            receiver.receive(state.take_update(version, is_last=is_last))
        except Exception as error:
            logger.exception("A request's update could not be delivered")
            state.fail(error)
