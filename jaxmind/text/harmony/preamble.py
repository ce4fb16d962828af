"""Leads a reply in harmony through its thought and its headers, to where a grammar starts.

This is the counterpart of `text/preamble.py`. Outside the thought, a sequence follows one of a few
*paths*: the tokens of a header that it has yet to write.
"""

import math
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from jaxmind.text.harmony.markup import CHANNEL, END, MESSAGE, START, Harmony, Header, OpenMessage
from jaxmind.text.preamble import token_mask

Path = tuple[int, ...]
# Where the preamble ends: in the body of the final message, or after <|channel|> for a grammar of
# calls. Without a grammar, a model that has tools also gets to choose the channel for calls.
Goal = Literal["answer", "calls", "answer or call"]


class HarmonyTurn(NamedTuple):
    open_message: OpenMessage
    goal: Goal


class HarmonyMasks:
    """The paths and token masks for one vocabulary. All sequences share them."""

    def __init__(self, harmony: Harmony, vocab: int) -> None:
        def path(rest: str) -> Path:
            text = f"{START}assistant{CHANNEL}{rest}"
            return tuple(harmony.tokenizer.encode([text], add_special_tokens=False)[0])

        self.end = harmony.id_of(END)
        self.to_thought, to_answer = path(f"analysis{MESSAGE}"), path(f"final{MESSAGE}")
        self.to_goal: dict[Goal, tuple[Path, ...]] = {
            "answer": (to_answer,),
            "calls": (path(""),),
            "answer or call": (to_answer, path("commentary")),
        }
        banned = set(harmony.tokenizer.special_ids.values()) - {self.end}
        self.in_thought = token_mask((t for t in range(vocab) if t not in banned), vocab)
        self.only = cache(lambda tokens: token_mask(tokens, vocab))


class HarmonyPreamble:
    """One sequence's progress. It may think once, and only at the start of its reply."""

    def __init__(self, masks: HarmonyMasks, turn: HarmonyTurn, budget: int | None) -> None:
        self._masks, self._to_goal = masks, masks.to_goal[turn.goal]
        self._tokens_left = math.inf if budget is None else budget
        self._paths, self._to_thought, self._in_thought = self._to_goal, masks.to_thought, False
        header_ids, header, in_body = turn.open_message
        if in_body:
            self._paths = self._to_thought = ()
            self._in_thought = Header.read(header).is_thought
        else:
            for token in header_ids:
                self.advance(token)
        has_strayed = not (self._paths or self._to_thought or self._in_thought)
        if has_strayed and turn.goal == "calls":  # A call needs a message of its own.
            self._paths = tuple((masks.end, *path) for path in self._to_goal)

    @property
    def is_thinking(self) -> bool:
        """In the thought, or in a header that has not reached the goal."""
        return self._in_thought or (bool(self._next_tokens) and () not in self._paths)

    @property
    def must_close(self) -> bool:
        """Whether the mask must hold even without a grammar."""
        return self._tokens_left <= 0 if self._in_thought else self.is_thinking

    def is_opened_by(self, token: int) -> bool:
        return token in self._next_tokens

    def advance(self, token: int) -> None:
        if token == self._masks.end and token not in self._next_tokens:
            self._paths, self._to_thought, self._in_thought = self._to_goal, (), False
        elif self._in_thought:
            self._tokens_left -= 1
        else:
            self._in_thought = self._to_thought == (token,)
            self._to_thought = self._to_thought[1:] if self._to_thought[:1] == (token,) else ()
            self._paths = tuple(path[1:] for path in self._paths if path[:1] == (token,))

    def mask(self) -> np.ndarray:
        """A bitmask of the tokens that continue the preamble."""
        if not self._in_thought:
            return self._masks.only(self._next_tokens)
        if self._tokens_left <= 0:
            return self._masks.only(frozenset([self._masks.end]))
        return self._masks.in_thought

    @property
    def _next_tokens(self) -> frozenset[int]:
        return frozenset(path[0] for path in (*self._paths, self._to_thought) if path)
