"""Finds out whether a prompt leaves the model in the middle of a thought, or free to begin one."""

import re
from contextlib import suppress
from functools import cached_property
from itertools import compress, count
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
    "<|channel>thought": "<channel|>",  # Gemma 4
}
_WITHIN_A_SENTENCE = re.compile(r"""([\w,] |["'`(])\Z""")
_THEN_A_BREAK = re.compile(r" *(\n|\Z)")
_QUESTION = "placeholderforthequestion"


class Thought(NamedTuple):
    opening_tag: str
    end_tag: str
    text: str | None  # The part that is in the prompt. None if the model has yet to open it.


class ThoughtFinder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.tags = TAGS | _shipped_tags(tokenizer)
        self._opening = re.compile("|".join(map(re.escape, self.tags)))
        self._longest_tag = max(len(tag.encode()) for tag in self.tags)  # In bytes.
        tags = {*self.tags, *self.tags.values()}
        # The tokens that separate turns. DeepSeek's are not marked as special, so anything of the
        # form <|...> counts too.
        self._turn_delimiters = frozenset(
            token
            for text, token in tokenizer.added_ids.items()
            if not any(tag.startswith(text) for tag in tags)
            and (text in tokenizer.special_ids or re.fullmatch("<[|\uff5c].+>", text))
        )

    def open_thought(self, prompt: list[int]) -> Thought | None:
        """The thought that the prompt opens and does not close, if any. Only the last turn is
        searched, so that a tag in a user's message does not count."""
        if not self._may_have_a_tag(prompt):
            return None
        text = self._last_turn(prompt)
        if not self._opening.search(text):
            return None
        for boundary in filter(None, (self._reply_header, *self.tags.values())):
            text = text.rpartition(boundary)[2]
        for tag in self._opening.finditer(text):
            before = text[max(0, tag.start() - 2) : tag.start()]
            if _THEN_A_BREAK.match(text, tag.end()) or not _WITHIN_A_SENTENCE.search(before):
                return Thought(tag[0], self.tags[tag[0]], text[tag.end() :])
        return None

    def next_thought(self, prompt: list[int]) -> Thought | None:
        """The prompt's open thought, or else one that the model may open. None if the prompt ends
        with a closed thought, which is how templates turn thinking off."""
        if thought := self.open_thought(prompt):
            return thought
        if self._last_turn(prompt).rstrip().endswith(tuple(self.tags.values())):
            return None
        tag = self.own_tag or "<think>"
        return Thought(tag, self.tags[tag], None)

    @cached_property
    def own_tag(self) -> str | None:
        """The opening tag that the model's chat template or tokenizer has, if any."""
        sources = self._tokenizer.template_source, self._tokenizer.added_ids
        return next((tag for source in sources for tag in self.tags if tag in source), None)

    def is_on_own_line(self, tag: str) -> bool:
        """Whether the chat template writes this tag after a line break, escaped or not."""
        return any(lead + tag in self._tokenizer.template_source for lead in ("\n", r"\n"))

    def _may_have_a_tag(self, prompt: list[int]) -> bool:
        """Every prompt is searched, so only the few places where a tag could begin are decoded."""
        if self._tokenizer.backend is None:  # Its vocabulary may spell characters in any way.
            return True
        starts = [*compress(count(), map(self._tag_starters.__contains__, prompt))]
        if len(starts) * self._longest_tag > len(prompt):
            return bool(starts)
        near = [token for start in starts for token in prompt[start : start + self._longest_tag]]
        text = self._tokenizer.decode_with_special(near)
        # With byte fallback, one character that is cut garbles all the bytes next to it.
        is_garbled = "\ufffd" in text and "<0x80>" in self._tokenizer.vocab
        return is_garbled or bool(self._opening.search(text))

    @cached_property
    def _tag_starters(self) -> frozenset[int]:
        """The tokens in which an opening tag may begin."""
        start = re.compile("|".join(map(_start_pattern, self.tags)))
        vocab = self._tokenizer.vocab
        return frozenset(vocab[piece] for piece in filter(start.search, vocab))

    def _last_turn(self, prompt: list[int]) -> str:
        start = len(prompt)
        while start and prompt[start - 1] not in self._turn_delimiters:
            start -= 1
        return self._tokenizer.decode_with_special(prompt[start:])

    @cached_property
    def _reply_header(self) -> str:
        """What the chat template puts between a question and its reply. It may be plain text."""
        question = [{"role": "user", "content": _QUESTION}]
        with suppress(Exception):  # There may be no template, and a template can raise anything.
            chat = self._tokenizer.hf.apply_chat_template(
                question, tokenize=False, add_generation_prompt=True
            )
            return self._opening.split(chat.rpartition(_QUESTION)[2])[0].strip()
        return ""


def _start_pattern(tag: str) -> str:
    """Matches a vocabulary's entry that has the tag's first character, unless other ASCII than the
    tag's follows it. A byte-level vocabulary writes that character's first byte as in Latin-1, and
    one with byte fallback by its number."""
    byte = tag.encode()[0]
    first, second = re.escape(tag[0] + chr(byte)), re.escape(tag[1:2])
    return f"[{first}](?:{second}|(?![!-~]))|<0x{byte:02X}>"


def _shipped_tags(tokenizer: Tokenizer) -> dict[str, str]:
    """The tags that the checkpoint's `response_template` gives for the thinking."""
    for name in ("reasoning_content", "reasoning", "thinking"):
        match tokenizer.response_fields.get(name):
            case {"open": str(opening), "close": str(end)} if opening.strip() and end.strip():
                return {opening.strip(): end.strip()}
    return {}
