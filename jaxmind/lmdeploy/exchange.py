"""One call to a pipeline: its prompts go in, and responses come out. However it ends, none of
its requests stays behind in the engine."""

import logging
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from threading import Event
from typing import Any, NamedTuple

from jaxmind.engine.request_state import News, RequestState
from jaxmind.interrupts import uninterrupted
from jaxmind.lmdeploy.dispatcher import Dispatcher
from jaxmind.lmdeploy.generation_config import GenerationConfig
from jaxmind.lmdeploy.histories import SessionParam
from jaxmind.lmdeploy.prompter import Prompter
from jaxmind.lmdeploy.response import ErrorCode, Responder, Response
from jaxmind.lmdeploy.session import Running, Session
from jaxmind.lmdeploy.status import Refusal, Status

logger = logging.getLogger(__name__)

# Prompts tokenized between two submissions. The device works on earlier ones meanwhile.
_INTAKE_BATCH = 32


@dataclass(frozen=True)
class Ask:
    prompt: Any
    config: GenerationConfig
    session: Session | None
    preprocess: bool
    variables: Mapping[str, Any]  # For the chat template.


class Input(NamedTuple):
    ids: list[int]  # What the engine does not have yet.
    session: SessionParam | None
    input_len: int  # As the response counts it.


class Exchange:
    def __init__(
        self, dispatcher: Dispatcher, prompter: Prompter, streaming: bool, max_log_len: int | None
    ) -> None:
        self._dispatcher, self._prompter = dispatcher, prompter
        self._streaming = streaming
        self._max_log_len = 2**31 - 1 if max_log_len is None else max_log_len
        self._responses: SimpleQueue[Response] = SimpleQueue()
        self._open: dict[int, RequestState] = {}

    def start(self, asks: list[Ask]) -> Generator[Response, None, None]:
        """Work begins now, and not once somebody iterates."""
        self._dispatcher.client.check_open()
        responses: Generator[Any, None, None] = self._run(asks)
        next(responses)
        return responses

    def _run(self, asks: list[Ask]) -> Generator[Response | None, None, None]:
        # A session can abort only what has been submitted.
        size = len(asks) if asks and asks[0].session else _INTAKE_BATCH
        try:
            taken, unfinished = self._submit(asks[:size], 0), len(asks)
            yield None
            while unfinished:
                if taken < len(asks) and self._responses.empty():
                    taken += self._submit(asks[taken : taken + size], taken)
                    continue
                response = self._responses.get()
                self._note(asks[response.index], response)
                if response.finish_reason:
                    unfinished -= 1
                    self._open.pop(response.index, None)
                yield response
        finally:
            self._dispatcher.client.cancel(self._open.values())

    def _submit(self, asks: list[Ask], first: int) -> int:
        client = self._dispatcher.client
        for index, ask in enumerate(asks, first):
            logger.info("Prompt %d: %.*s", index, self._max_log_len, ask.prompt)
            if ask.session:
                ask.session.interrupt()
        with uninterrupted():  # Or a session might stay claimed by a turn that never runs.
            prepared = [(ask, self._prepare(ask, i)) for i, ask in enumerate(asks, first)]
            ready = [(ask.session, running) for ask, running in prepared if running]
            for session, running in ready:
                self._open[running.generation.index] = running.generation
                if session:
                    session.running = running
            client.submit([running.generation] for _, running in ready)
        return len(asks)

    def _prepare(self, ask: Ask, index: int) -> Running | None:
        """None if the response is already settled."""
        inputs, input_len = self._dispatcher.inputs, 0
        try:
            ids, place, input_len = self._encode(ask)
            length = len(ids) + (place.step if place else 0)
            if ask.config.max_new_tokens is None and length >= inputs.length_limit.tokens:
                self._responses.put(Response("", 0, input_len, "length", index=index))
                return None
            include_stop, settled = ask.config.include_stop_str_in_output, Event()
            responder = Responder(index, input_len, inputs.tokenizer, include_stop=include_stop)
            listener = partial(self._hear, responder, settled)
            generation = self._dispatcher.prepare(ids, (), place, ask.config, listener)
        except (Refusal, ValueError) as error:
            self._responses.put(Response.failure(_code_of(error), str(error), 0, input_len, index))
            return None
        generation.index, generation.streaming = index, self._streaming
        return Running(generation, settled)

    def _encode(self, ask: Ask) -> Input:
        ids = self._prompter.encode(ask.prompt, ask.preprocess, ask.variables)
        return Input(ids, None, len(ids))

    def _note(self, ask: Ask, response: Response) -> None:
        """Runs in the reader's thread, just before it gets `response`."""

    def _hear(self, responder: Responder, settled: Event, news: News) -> None:
        if response := responder.respond(news):
            self._responses.put(response)
            if response.finish_reason:
                settled.set()


def _code_of(error: Exception) -> ErrorCode:
    match error:
        case Refusal(status=Status.TOO_LONG):
            return "context_length_exceeded"
        case Refusal(status=Status.CONFLICT):
            return "request_conflict"
    return "invalid_request"
