"""Finds out whether a prompt leaves the model in the middle of a thought."""

import re
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from jaxmind.text.tokenizer import Tokenizer

# Each opening tag, and the one that ends its thought.
TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",  # Magistral, Ministral
    "<thought>": "</thought>",  # EXAONE Deep
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",  # Kimi
    "<thinking>": "</thinking>",
}
_OPENING = re.compile("|".join(map(re.escape, TAGS)))
_WITHIN_A_SENTENCE = re.compile(r"""([\w,] |["'`(])\Z""")
_THEN_A_BREAK = re.compile(r" *(\n|\Z)")
_QUESTION = "placeholderforthequestion"


class OpenThought(NamedTuple):
    end_tag: str
    text: str  # The part of the thought that is already in the prompt.


class ThoughtFinder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        tags = {*TAGS, *TAGS.values()}
        # The tokens that separate turns. DeepSeek's are not marked as special, so anything of the
        # form <|...> counts too.
        self._turn_delimiters = frozenset(
            token
            for text, token in tokenizer.added_ids.items()
            if text not in tags
            and (text in tokenizer.special_ids or re.fullmatch("<[|\uff5c].+>", text))
        )

    def open_thought(self, prompt: list[int]) -> OpenThought | None:
        """The thought that the prompt opens and does not close, if any. Only the last turn is
        searched, so that a tag in a user's message does not count."""
        start = len(prompt)
        while start and prompt[start - 1] not in self._turn_delimiters:
            start -= 1
        text = self._tokenizer.decode_with_special(prompt[start:])
        if not _OPENING.search(text):
            return None
        for boundary in filter(None, (self._reply_header, *TAGS.values())):
            text = text.rpartition(boundary)[2]
        for tag in _OPENING.finditer(text):
            before = text[max(0, tag.start() - 2) : tag.start()]
            if _THEN_A_BREAK.match(text, tag.end()) or not _WITHIN_A_SENTENCE.search(before):
                return OpenThought(TAGS[tag[0]], text[tag.end() :])
        return None

    @cached_property
    def _reply_header(self) -> str:
        """What the chat template puts between a question and its reply. It may be plain text."""
        question = [{"role": "user", "content": _QUESTION}]
        with suppress(Exception):  # There may be no template, and a template can raise anything.
            chat = self._tokenizer.hf.apply_chat_template(
                question, tokenize=False, add_generation_prompt=True
            )
            return _OPENING.split(chat.rpartition(_QUESTION)[2])[0].strip()
        return ""
