"""A pipeline's chat, as its user sees it."""

from itertools import count
from threading import Event
from typing import Any, NamedTuple

from jaxmind.engine.request_state import RequestState
from jaxmind.lmdeploy.conversation import ChatState, Pairs
from jaxmind.lmdeploy.dispatcher import Dispatcher
from jaxmind.lmdeploy.prompter import Prompter
from jaxmind.lmdeploy.response import Response

_session_ids = count(1)


class Running(NamedTuple):
    state: RequestState
    ended: Event


class Session:
    """`history` may be edited between turns: the next one recomputes from the first change."""

    def __init__(self, dispatcher: Dispatcher, prompter: Prompter) -> None:
        self.dispatcher, self._prompter = dispatcher, prompter
        self.session_id = next(_session_ids)
        self.running: Running | None = None
        self._reset()

    @property
    def step(self) -> int:
        """Tokens in the chat so far."""
        return len(self.conversation.tokens)

    def abort(self) -> None:
        """End the reply under way with the finish reason "abort"."""
        if running := self.running:
            self.dispatcher.client.cancel([running.state])

    def interrupt(self) -> None:
        """Abort a reply that nobody has read to its end, and leave it out of the chat."""
        if running := self.running:
            self.abort()
            running.ended.wait()
            self.running = None

    def close(self) -> None:
        """Forget the chat, and free its KV."""
        self.interrupt()
        self.conversation.discard()
        self._reset()

    def __str__(self) -> str:
        turns = (f"USER:\n{prompt}\nASSISTANT:\n{reply}" for prompt, reply in self.history)
        return "\n".join([f"Session(id={self.session_id}, step={self.step})", *turns])

    def _reset(self) -> None:
        self.prompt: Any = None
        self.response: Response | None = None
        self.history: Pairs = []
        self.conversation = ChatState(self.dispatcher, self._prompter)
