"""Tracks a chat session's tokens from turn to turn.

Each turn renders the whole history again, since a template may rewrite earlier turns. The session's
KV is reused for the prefix that the new tokens share with the old.
"""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxmind.lmdeploy.dispatcher import Dispatcher
from jaxmind.lmdeploy.histories import SessionParam
from jaxmind.lmdeploy.prompter import Prompter, as_messages, ends_with_reply, is_textual
from jaxmind.text.tokenizer import shared_length

Pairs = list[tuple[Any, str]]  # Each turn's prompt and reply.


@dataclass(frozen=True)
class Turn:
    tokens: list[int]  # The whole chat, up to where the reply begins.
    kept: int  # The length of the prefix that is unchanged since the last turn.


class ChatState:
    def __init__(self, dispatcher: Dispatcher, prompter: Prompter) -> None:
        self._dispatcher, self._prompter = dispatcher, prompter
        self.tokens: list[int] = []
        # The history's replies at the last `commit`, to detect edits.
        self._replies: list[str] = []
        self._key = object()  # The session's id. An object cannot collide with another caller's id.
        self.discard = weakref.finalize(self, dispatcher.sessions.discard, self._key)

    def plan(self, history: Pairs, prompt: Any, variables: Mapping[str, Any]) -> Turn:
        prompter, num_known = self._prompter, len(self.tokens)
        if any(is_textual(earlier) != is_textual(prompt) for earlier, _ in history):
            raise ValueError("a session cannot mix token ids with text: start another")
        if not is_textual(prompt):
            if _replies(history) != self._replies:
                raise ValueError("a history of token ids cannot be edited: start another session")
            return Turn(self.tokens + prompter.encode(prompt, False, {}), num_known)
        messages = [*self._messages(history), *as_messages(prompt)]
        tokens = prompter.encode(messages, True, variables)
        return Turn(tokens, shared_length(self.tokens, tokens))

    def locate(self, turn: Turn) -> SessionParam:
        """The position from which the engine must compute `turn`. It may be before `turn.kept`,
        because the engine's stored tokens also include stop tokens and abandoned turns."""
        stored = self._dispatcher.sessions.tokens(self._key)
        step = shared_length(stored or [], turn.tokens[: turn.kept])
        return SessionParam(self._key, step, start_flag=stored is None)

    def commit(self, turn: Turn, history: Pairs, reply: list[int]) -> None:
        self.tokens, self._replies = turn.tokens + reply, _replies(history)

    def _messages(self, history: Pairs) -> list[dict[str, Any]]:
        inputs, messages = self._dispatcher.inputs, []
        added_ids = inputs.require_tokenizer("a text prompt").added_ids
        eos_texts = [text for text, token in added_ids.items() if token in inputs.eos_ids]
        for prompt, reply in history:
            messages += as_messages(prompt)
            for eos_text in eos_texts:  # Strip EOS from the reply, since the template adds its own.
                reply = reply.removesuffix(eos_text)
            if ends_with_reply(messages):
                reply = messages.pop()["content"] + reply
            messages.append({"role": "assistant", "content": reply})
        return messages


def _replies(history: Pairs) -> list[str]:
    return [reply for _, reply in history]
