"""`ModelRequest`: from a caller's tensors to a submitted request, or to a refusal."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

from jaxmind.engine.callbacks import Callbacks
from jaxmind.engine.request_state import RequestState, RequestUpdate
from jaxmind.interrupts import uninterrupted
from jaxmind.lmdeploy.dispatcher import Dispatcher, TurnInput
from jaxmind.lmdeploy.generation_config import GenerationConfig
from jaxmind.lmdeploy.histories import SessionParam
from jaxmind.lmdeploy.inputs import read_inputs
from jaxmind.lmdeploy.output import RequestOutput, State
from jaxmind.lmdeploy.status import Status, status_of_refusal
from jaxmind.validation import brief, check_instance


class _Receiver(NamedTuple):
    dispatcher: Dispatcher
    output: RequestOutput

    def receive(self, update: RequestUpdate) -> None:
        if update.finish_reason:
            self.dispatcher.end_turn(update.state)
        self.output._update(update)


class ModelRequest:
    """A handle for one request after another."""

    def __init__(self, dispatcher: Dispatcher, callbacks: Callbacks, metrics: bool) -> None:
        self._dispatcher, self._callbacks, self._metrics = dispatcher, callbacks, metrics
        self._grammar: Mapping[str, Any] | None = None
        self._latest: RequestState | None = None

    def set_grammar(self, response_format: Mapping[str, Any] | None) -> None:
        """For the next `forward` alone, in place of its config's `response_format`."""
        self._grammar = response_format

    def forward(
        self,
        tensors: Mapping[str, Any],
        session: SessionParam | None = None,
        gen_config: GenerationConfig | None = None,
        stream_output: bool = False,
        enable_metrics: bool = True,
        callback: Callable[[], object] | None = None,
    ) -> RequestOutput:
        """Returns at once. A fault in the tensors, session or grammar shows in the status."""
        config = check_instance("gen_config", gen_config, GenerationConfig)
        dispatcher = self._dispatcher
        dispatcher.client.check_open()
        if session is not None:
            check_instance("session", session, SessionParam)
        _check_callback(callback)
        notify = None if callback is None else partial(self._callbacks.run, callback)
        output = RequestOutput(notify, dispatcher.started, metrics=enable_metrics and self._metrics)
        grammar, self._grammar, self._latest = self._grammar, None, None
        try:
            config = config.snapshot(grammar)
            if config.scores_prompt:
                raise ValueError("logprob_start_len is for a pipeline: use output_logits='all'")
            ids, embeds = read_inputs(tensors, dispatcher.inputs)
            turn = TurnInput(ids, embeds, session, config, bool(stream_output))
            with uninterrupted():  # Or the session might stay claimed by a turn that never runs.
                self._latest = state = dispatcher.begin_turn(turn)
                output._begin(state)
                dispatcher.client.submit([[state]], _Receiver(dispatcher, output))
        except ValueError as error:
            output._post(State(status_of_refusal(error), 0, str(error)))
        except KeyboardInterrupt:
            # Nobody would hear of the request, and its session would be busy.
            self.cancel()
            raise
        return output

    def cancel(self) -> None:
        """Ends the latest request with CANCEL, unless it has finished."""
        if latest := self._latest:
            self._dispatcher.client.cancel([latest])

    def end(
        self, session_id: Hashable, callback: Callable[[Status], object] | None = None
    ) -> Status:
        """Frees a session: OK, INVALID if there is none, or CONFLICT if it is busy."""
        self._dispatcher.client.check_open()
        if isinstance(session_id, SessionParam) or not isinstance(session_id, Hashable):
            raise ValueError(f"session_id={brief(session_id)} is invalid: use a SessionParam's id")
        _check_callback(callback)
        status = self._dispatcher.sessions.end(session_id)
        if callback is not None:
            self._callbacks.run(partial(callback, status))
        return status


def _check_callback(callback: object) -> None:
    if callback is not None and (not callable(callback) or inspect.iscoroutinefunction(callback)):
        raise ValueError(f"callback={brief(callback)} is invalid: use a plain function")
