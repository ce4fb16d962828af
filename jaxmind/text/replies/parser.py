"""Parses one sample's reply as it grows. However the text is cut, the parts join to the same.

A thought counts only at the start of the reply. A tool call comes out whole, once it has parsed;
one that does not parse stays in the answer.
"""

import re
import string
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import xxhash

from jaxmind.text.replies.arguments import dump_json
from jaxmind.text.replies.formats import Call, CallFormat, Functions
from jaxmind.text.replies.reader import NotACallError, Reader, Reading
from jaxmind.text.replies.shipped import ShippedFormat
from jaxmind.text.schema.check import SchemaCheck

# The characters that stand for hidden special tokens are surrogates, which no decoded text has.
FIRST_MARK, MAX_MARKS = 0xD800, 2048
_MARK = re.compile("[\ud800-\udfff]")
_ID_ALPHABET = string.digits + string.ascii_letters
_ID_LENGTH = 9  # Mistral's templates refuse any other.


class ReplyParts(NamedTuple):
    """These are fields of `Completion`."""

    content: str
    reasoning: str | None
    tool_calls: list[dict[str, Any]]
    reasoning_unfinished: bool


class ToolUse(NamedTuple):
    format: CallFormat | ShippedFormat | None  # None for harmony, which has a parser of its own.
    functions: Functions
    checks: Mapping[str, SchemaCheck]  # For the strict functions, where no grammar holds them.
    parallel: bool


class ReplyParser:
    def __init__(
        self,
        thought_tags: Mapping[str, str],
        marks: Mapping[str, str],
        find_end_tag: Callable[[], str | None],
        tools: ToolUse | None = None,
        id_seed: str = "",
    ) -> None:
        """`find_end_tag` gives the tag that ends the prompt's open thought, if there is one."""
        self._reader, self._tools, self._id_seed = Reader(marks), tools, id_seed
        self._content, self._reasoning = _Output(), _Output()
        self._calls: list[dict[str, Any]] = []  # Those not taken yet.
        self._num_calls, self._stop_token = 0, ""
        self.has_thought = self.is_answering = self._is_thinking = False
        self._thought_tags, self._find_end_tag = thought_tags, find_end_tag
        # Made on first use: until it ends, it keeps the parser alive in a cycle.
        self._steps: Reading[None] | None = None

    def push(self, text: str, *, is_last: bool = False, stop_token: str = "") -> ReplyParts:
        """What this text makes certain. `stop_token` spells the token that has ended the reply."""
        self._reader.feed(text)
        self._reader.has_ended, self._stop_token = is_last, stop_token
        self._steps = self._steps or self._read()
        next(self._steps, None)
        calls, self._calls = self._calls, []
        reasoning = self._reasoning.take() if self.has_thought else None
        return ReplyParts(self._content.take(), reasoning, calls, is_last and self._is_thinking)

    def _read(self) -> Reading[None]:
        reader, thought_tags, end_tag = self._reader, self._thought_tags, self._find_end_tag()
        self.has_thought = end_tag is not None
        space = yield from reader.space()
        # A model may repeat the opening tag with which its prompt ends.
        if opening := (yield from reader.accept(*thought_tags)):
            end_tag = end_tag or thought_tags[opening]
        if end_tag:
            yield from self._read_thought(end_tag)
        else:
            self._content.write(space)
        self.is_answering = True
        if self._tools is None or self._tools.format is None:
            while piece := (yield from reader.available()):
                self._content.write_at_once(piece)
        elif isinstance(self._tools.format, ShippedFormat):
            yield from self._read_shipped(self._tools.format, self._tools)
        else:
            yield from self._read_answer(self._tools.format, self._tools)
        self._content.write_at_once("")

    def _read_thought(self, end_tag: str) -> Reading[None]:
        self.has_thought = self._is_thinking = True
        yield from self._reader.space()
        if (yield from self._reader.until((end_tag,), self._reasoning.write)):
            yield from self._reader.accept(end_tag)
            self._is_thinking = False
            yield from self._reader.space()

    def _read_answer(self, format: CallFormat, tools: ToolUse) -> Reading[None]:
        reader = self._reader
        at_call = format.may_be_bare and (yield from reader.peek()) == "{"
        while at_call or (yield from reader.until((format.opening,), self._content.write)):
            at_call, calls = False, []
            reader.start_recording()
            yield from reader.accept(format.opening)
            with suppress(NotACallError):
                calls = yield from format.read(reader, tools.functions)
            self._add(reader.stop_recording(), calls, tools)

    def _read_shipped(self, format: ShippedFormat, tools: ToolUse) -> Reading[None]:
        rest = yield from format.read_up_to_a_call(self._reader, self._content.write)
        for text, calls in format.split(rest, self._stop_token, tools.functions):
            self._add(text, calls, tools)

    def _add(self, text: str, calls: list[Call], tools: ToolUse) -> None:
        """Add the calls, or else the text that they were read from."""
        try:
            functions = [_as_function(call, tools.checks.get(call.name)) for call in calls]
        except NotACallError:
            functions = []
        if not functions:
            self._content.write(text)
            return
        self._content.start_a_line()
        for function in functions:
            if tools.parallel or not self._num_calls:
                self._calls.append(
                    {"id": self._next_id(), "type": "function", "function": function}
                )

    def _next_id(self) -> str:
        self._num_calls += 1
        number = xxhash.xxh3_64_intdigest(f"{self._id_seed} {self._num_calls}".encode())
        base = len(_ID_ALPHABET)
        return "".join(_ID_ALPHABET[number // base**place % base] for place in range(_ID_LENGTH))


def without_marks(text: str) -> str:
    return text if text.isascii() else _MARK.sub("", text)


def _as_function(call: Call, check: SchemaCheck | None) -> dict[str, str]:
    arguments = dump_json(call.arguments)
    if check and check.fault(arguments):
        raise NotACallError
    return {"name": call.name, "arguments": arguments}


class _Output:
    """Text without marks. Whitespace at its end is held, since a tag may follow it."""

    def __init__(self) -> None:
        self._ready: list[str] = []
        self._space: list[str] = []
        self._has_text = self._follows_a_gap = False

    def write(self, text: str) -> None:
        text = without_marks(text)
        if not (body := text.rstrip()):
            self._space.append(text)
            return
        space, self._space = "".join(self._space), [text[len(body) :]]
        # One line break joins the text on the two sides of a gap.
        joint = "\n" if self._has_text else ""
        self._ready.append(joint + body.lstrip() if self._follows_a_gap else space + body)
        self._has_text, self._follows_a_gap = True, False

    def write_at_once(self, text: str) -> None:
        """Also release the whitespace that is held, unless it only follows a gap."""
        if not self._follows_a_gap:
            self._ready += [*self._space, without_marks(text)]
        self._space = []

    def start_a_line(self) -> None:
        """Note a gap, where a call or other markup has been taken out."""
        self._follows_a_gap = True

    def take(self) -> str:
        text, self._ready = "".join(self._ready), []
        return text
