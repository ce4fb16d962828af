"""Keeps a chat's tokens in step with its text.

A turn appends only what the template puts after the last reply. So replies stay in the very
tokens that the model wrote, and their KV stays valid.
"""

import copy
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxmind.api.turbomind.dispatcher import Dispatcher
from jaxmind.api.turbomind.generation_config import GenerationConfig
from jaxmind.api.turbomind.histories import SessionParam
from jaxmind.api.turbomind.prompter import Prompter, as_messages, is_textual
from jaxmind.text.detokenizer import Detokenizer
from jaxmind.text.tokenizer import shared_length

Pairs = list[tuple[Any, str]]  # Each turn's prompt and reply.

_REPLY = "placeholderfortherepliesofthemodel"


@dataclass(frozen=True)
class Turn:
    tokens: list[int]  # The whole chat, up to where the reply begins.
    kept: int  # How many of them earlier turns have supplied.


class Conversation:
    def __init__(self, dispatcher: Dispatcher, prompter: Prompter) -> None:
        self._dispatcher, self._prompter = dispatcher, prompter
        self.tokens: list[int] = []
        self._history: Pairs = []  # As it was when `tokens` last changed.
        self._unspelled = ""  # The last reply's end, if it shared a token with a stop word.
        self._key = object()  # No id that the engine's other users choose can equal it.
        self.discard = weakref.finalize(self, dispatcher.sessions.discard, self._key)

    def plan(self, history: Pairs, prompt: Any, variables: Mapping[str, Any]) -> Turn:
        prompter, known = self._prompter, len(self.tokens)
        if any(is_textual(earlier) != is_textual(prompt) for earlier, _ in history):
            raise ValueError("a session cannot mix token ids with text: start another")
        if not is_textual(prompt):
            if [reply for _, reply in history] != [reply for _, reply in self._history]:
                raise ValueError("a history of token ids cannot be edited: start another session")
            return Turn(self.tokens + prompter.encode(prompt, False, {}), known)
        earlier, new = self._messages(history), as_messages(prompt)
        if history and history == self._history:
            marked = [*earlier[:-1], {"role": "assistant", "content": _REPLY}, *new]
            _, *sequels = prompter.render(marked, variables).split(_REPLY)
            if len(sequels) == 1:
                return Turn(self.tokens + self._encode_sequel(sequels[0]), known)
        tokens = prompter.encode([*earlier, *new], True, variables)
        return Turn(tokens, shared_length(self.tokens, tokens))

    def locate(self, turn: Turn) -> SessionParam:
        """Where the engine's history, which keeps stops and abandoned turns, parts from `turn`."""
        stored = self._dispatcher.sessions.tokens(self._key)
        step = shared_length(stored or [], turn.tokens[: turn.kept])
        return SessionParam(self._key, step, start_flag=stored is None)

    def commit(
        self, turn: Turn, history: Pairs, reply: list[int], config: GenerationConfig
    ) -> None:
        self.tokens, self._history = turn.tokens + reply, copy.deepcopy(history)
        self._unspelled = ""
        if (decode := self._dispatcher.decoder(config)) and not config.include_stop_str_in_output:
            spelling = Detokenizer(decode, turn.tokens)
            self._unspelled = history[-1][1][len(spelling.push(reply) + spelling.flush()) :]

    def _encode_sequel(self, text: str) -> list[int]:
        sequel = self._prompter.encode_sequel(self._unspelled + text)
        # A reply may have kept its stop token, and the template writes another.
        repeats = sequel[:1] == self.tokens[-1:] and sequel[0] in self._dispatcher.intake.eos_ids
        return sequel[1:] if repeats else sequel

    def _messages(self, history: Pairs) -> list[dict[str, Any]]:
        intake, messages = self._dispatcher.intake, []
        added_ids = intake.require_tokenizer("a text prompt").added_ids
        ends = [text for text, token in added_ids.items() if token in intake.eos_ids]
        for prompt, reply in history:
            messages += as_messages(prompt)
            for end in ends:  # The template writes its own.
                reply = reply.removesuffix(end)
            if messages[-1]["role"] == "assistant":
                reply = messages.pop()["content"] + reply
            messages.append({"role": "assistant", "content": reply})
        return messages
