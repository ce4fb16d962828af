"""Parses a reply in harmony as it grows.

The analysis channel is the reasoning, and a message with a recipient is a call. All else is the
answer: the final channel, what the model tells the user before a call, and text without a header.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress

from jaxmind.text.harmony.markup import (
    CHANNEL,
    CONSTRAIN,
    ENDINGS,
    MESSAGE,
    START,
    TAGS,
    Header,
    OpenMessage,
)
from jaxmind.text.replies.formats import Call, CallLayout, Functions, call_of
from jaxmind.text.replies.parser import ReplyParser, ToolUse
from jaxmind.text.replies.reader import NotACallError, Reading

# For a grammar, which starts after <|channel|>. The model ends its turn with its first call.
CALL_LAYOUT = CallLayout(
    "commentary to=functions.",
    f" {CONSTRAIN}json{MESSAGE}",
    "",
    separator=None,
    before_answer=f"final{MESSAGE}",
)
# What a limit may leave of a header that has no recipient: tags, each with at most one word.
_CUT_HEADER = re.compile(r"(?:\s*<\|\w+\|>\w*)*\s*")


class HarmonyParser(ReplyParser):
    def __init__(
        self,
        marks: Mapping[str, str],
        find_open_message: Callable[[], OpenMessage],
        tools: ToolUse | None = None,
        id_seed: str = "",
        *,
        finds_thought: bool = True,
    ) -> None:
        """A tag that has a mark counts only as that, so the model can also spell it in a text."""
        super().__init__({}, {}, lambda: None, tools, id_seed)
        self._find_open_message, self._finds_thought = find_open_message, finds_thought
        self._tags = {tag: marks.get(tag, tag) for tag in TAGS}
        self._spellings = {ord(mark): tag for tag, mark in marks.items()}
        self._endings = tuple(self._tags[tag] for tag in ENDINGS)

    def _read(self) -> Reading[None]:
        _, header, in_body = self._find_open_message()
        if in_body:
            yield from self._read_body(Header.read(header), "")
            header = ""
        while (yield from self._reader.peek()):
            yield from self._read_message(header)
            header = ""
        self._content.write_at_once("")

    def _read_message(self, in_prompt: str) -> Reading[None]:
        """`in_prompt` is the start of its header."""
        reader, tags, parts = self._reader, self._tags, list[str]()
        space = yield from reader.space()
        first = yield from reader.accept(tags[START], tags[CHANNEL], tags[MESSAGE], "to=")
        if not (first or CHANNEL in in_prompt or "to=" in in_prompt):
            yield from self._read_answer_body(space)  # It has no header, and must not wait for one.
            return
        if first != tags[MESSAGE]:
            yield from reader.until((tags[MESSAGE], *self._endings), parts.append)
            parts.append((yield from reader.accept(tags[MESSAGE])))
        written = "".join((space, first, *parts))
        spelled = in_prompt + written.translate(self._spellings)
        if spelled.endswith(MESSAGE):
            yield from self._read_body(Header.read(spelled), written)
        elif self._finds_thought and _CUT_HEADER.fullmatch(spelled):
            yield from reader.accept(*self._endings)
        else:
            yield from self._read_answer_body(written)

    def _read_body(self, header: Header, written: str) -> Reading[None]:
        """`written` is the reply's part of the header."""
        if header.recipient and self._tools:
            yield from self._read_call(header.recipient, written, self._tools)
        elif header.recipient or not self._finds_thought:
            yield from self._read_answer_body(written)
        elif header.is_thought:
            yield from self._read_thought_body()
        else:
            yield from self._read_answer_body("")

    def _read_thought_body(self) -> Reading[None]:
        if self.has_thought:
            self._reasoning.start_a_line()
        self.has_thought = self._is_thinking = True
        yield from self._reader.space()
        if (yield from self._reader.until(self._endings, self._reasoning.write)):
            yield from self._reader.accept(*self._endings)
            self._is_thinking = False

    def _read_answer_body(self, lead: str) -> Reading[None]:
        self._begin_answer()
        self._content.write(lead)
        yield from self._reader.until(self._endings, self._content.write)
        ending = yield from self._reader.accept(*self._endings)
        if not self._finds_thought:
            self._content.write(ending)

    def _read_call(self, recipient: str, written: str, tools: ToolUse) -> Reading[None]:
        self._begin_answer()
        parts, calls = list[str](), list[Call]()
        yield from self._reader.until(self._endings, parts.append)
        yield from self._reader.accept(*self._endings)
        arguments, name = "".join(parts), _function_name(recipient, tools.functions)
        with suppress(NotACallError):
            calls = [call_of({"name": name, "arguments": arguments})]
        self._add(written + arguments, calls, tools)

    def _begin_answer(self) -> None:
        if self.is_answering and self._finds_thought:
            self._content.start_a_line()
        self.is_answering = True


def _function_name(recipient: str, functions: Functions) -> str:
    """A space ends the name, unless a function has one in its own."""
    text = recipient.removeprefix("functions.")
    known = (name for name in functions if f"{text} ".startswith(f"{name} "))
    return max(known, key=len, default=text.partition(" ")[0])
