"""One call to a pipeline: its prompts go in, and responses come out. However it ends, none of
its requests stays behind in the engine."""

import logging
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from threading import Event
from typing import Any, NamedTuple

from jaxmind.engine.collector import Collector
from jaxmind.engine.request_state import RequestState, RequestUpdate
from jaxmind.errors import code_of
from jaxmind.interrupts import uninterrupted
from jaxmind.lmdeploy.dispatcher import Dispatcher, TurnInput
from jaxmind.lmdeploy.generation_config import GenerationConfig
from jaxmind.lmdeploy.histories import SessionParam
from jaxmind.lmdeploy.prompter import Prompter
from jaxmind.lmdeploy.response import Responder, Response
from jaxmind.lmdeploy.session import Running, Session
from jaxmind.request import Adapter

logger = logging.getLogger(__name__)

# Prompts tokenized between two submissions. The device works on earlier ones meanwhile.
_BATCH = 32


@dataclass(frozen=True)
class Call:
    """One prompt, with the arguments that it was passed with."""

    prompt: Any
    config: GenerationConfig
    session: Session | None
    preprocess: bool
    variables: Mapping[str, Any]  # For the chat template.
    adapter: Adapter | None


class EncodedPrompt(NamedTuple):
    ids: list[int]  # What the engine does not have yet.
    session: SessionParam | None
    input_len: int  # As the response counts it.


class _TurnCollector(Collector):
    """Ends each turn as soon as it finishes, whether or not anybody reads its response."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher.client)
        self._dispatcher = dispatcher
        self.turn_ends: dict[RequestState, Event] = {}

    def receive(self, update: RequestUpdate) -> None:
        if update.finish_reason:
            self._dispatcher.end_turn(update.state)
            self.turn_ends.pop(update.state).set()
        super().receive(update)


class Exchange:
    def __init__(
        self, dispatcher: Dispatcher, prompter: Prompter, streaming: bool, max_log_len: int | None
    ) -> None:
        self._dispatcher, self._prompter = dispatcher, prompter
        self._streaming = streaming
        self._max_log_len = 2**31 - 1 if max_log_len is None else max_log_len
        self._collector = _TurnCollector(dispatcher)
        self._open: dict[int, Responder] = {}
        self._never_run: deque[Response] = deque()  # For prompts that the engine does not get.

    def start(self, calls: list[Call]) -> Generator[Response, None, None]:
        """Work begins now, and not once somebody iterates."""
        self._dispatcher.client.check_open()
        responses: Generator[Any, None, None] = self._run(calls)
        next(responses)
        return responses

    def _run(self, calls: list[Call]) -> Generator[Response | None, None, None]:
        # A session can abort only what has been submitted.
        size = len(calls) if calls and calls[0].session else _BATCH
        try:
            self._submit(calls[:size], 0)
            yield None
            for first in range(size, len(calls), size):
                yield from self._responses(calls, self._collector.ready())
                self._submit(calls[first : first + size], first)
            yield from self._responses(calls, self._collector.wait())
        finally:
            self._collector.cancel()

    def _submit(self, calls: list[Call], first: int) -> None:
        for index, call in enumerate(calls, first):
            logger.info("Prompt %d: %.*s", index, self._max_log_len, call.prompt)
            if call.session:
                call.session.interrupt()
        with uninterrupted():  # Or a session might stay claimed by a turn that never runs.
            states = [self._begin(call, index) for index, call in enumerate(calls, first)]
            self._collector.submit([[state] for state in states if state])

    def _begin(self, call: Call, index: int) -> RequestState | None:
        """None if the prompt is answered without the engine."""
        inputs, config, input_len = self._dispatcher.inputs, call.config, 0
        try:
            ids, session, input_len = self._encode(call)
            length = len(ids) + (session.step if session else 0)
            if config.max_new_tokens is None and length >= inputs.length_limit.tokens:
                self._never_run.append(Response("", 0, input_len, "length", index=index))
                return None
            turn = TurnInput(ids, (), session, config, self._streaming, index, call.adapter)
            state = self._dispatcher.begin_turn(turn)
        except ValueError as error:
            self._never_run.append(
                Response.failure(code_of(error), str(error), 0, input_len, index)
            )
            return None
        reply = inputs.reply_parser(state.request, call.variables.get("tools"))
        self._open[index] = Responder(state, input_len, inputs.tokenizer, reply)
        self._collector.turn_ends[state] = ended = Event()
        if call.session:
            call.session.running = Running(state, ended)
        return state

    def _responses(self, calls: list[Call], updates: Iterator[RequestUpdate]) -> Iterator[Response]:
        while self._never_run:
            response = self._never_run.popleft()
            self._note(calls[response.index], response)
            yield response
        for update in updates:
            index = update.state.request.index
            if answer := self._open[index].respond(update):
                self._note(calls[index], answer)
                if answer.finish_reason:
                    del self._open[index]
                yield answer

    def _encode(self, call: Call) -> EncodedPrompt:
        ids = self._prompter.encode(call.prompt, call.preprocess, call.variables)
        return EncodedPrompt(ids, None, len(ids))

    def _note(self, call: Call, response: Response) -> None:
        """Runs in the reader's thread, just before it gets `response`."""
