"""Tool calls as the `response_template` of a checkpoint describes them, read by transformers.

transformers gets one call at a time. Given the whole reply, it would raise for one bad call, and
search the rest of the text again after each good one.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any

import regex

from jaxmind.text.replies.formats import Call, Functions, call_of
from jaxmind.text.replies.reader import NotACallError, Reader, Reading

# An opening that is still undecided after this many characters waits for the end of the reply.
_MAX_UNDECIDED = 256


class ShippedFormat:
    def __init__(self, field: Mapping[str, Any], marks: Mapping[str, str]) -> None:
        """From the template's field `tool_calls`. Raises if transformers cannot read that."""
        try:
            from transformers.utils.chat_parsing import parse_response
        except ImportError:
            raise ValueError("it needs transformers 5.17 or later") from None

        self._template = {"start_anchor": "\0", "fields": {"tool_calls": field}}
        self._parse_response = parse_response
        parse_response("", self._template, prefix="", tools=[])
        opening, self._closing = _delimiter(field, "open"), _delimiter(field, "close")
        if opening is None:
            raise ValueError("its tool_calls have no opening")
        self._opening = opening
        self._spellings = {ord(mark): tag for tag, mark in marks.items()}

    def read_up_to_a_call(self, reader: Reader, write: Callable[[str], object]) -> Reading[str]:
        """Pass on the text that is sure to come before any call. Returns all the rest."""
        held = ""
        # In short pieces, because a partial search may take time by the square of the length.
        while piece := (yield from reader.available(_MAX_UNDECIDED)):
            held += piece
            found = self._opening.search(held.translate(self._spellings), partial=True)
            start = bisect_left(self._offsets(held), found.start() + 1) - 1 if found else len(held)
            write(held[:start])
            held = held[start:]
            if (found and not found.partial) or len(held) > _MAX_UNDECIDED:
                break
        rest = [held]
        while piece := (yield from reader.available()):
            rest.append(piece)
        return "".join(rest)

    def split(
        self, text: str, stop_token: str, functions: Functions
    ) -> Iterator[tuple[str, list[Call]]]:
        """The parts of the text in order, each with the calls that it holds, if any. A call's
        closing may include the token that has ended the reply."""
        spelled, offsets = text.translate(self._spellings) + stop_token, self._offsets(text)

        def between(start: int, end: int) -> str:
            return text[bisect_left(offsets, start) : bisect_left(offsets, end)]

        position = 0
        while position < len(spelled) and (opening := self._opening.search(spelled, position)):
            closing = self._closing and self._closing.search(spelled, opening.end())
            start = opening.start()
            end = max(closing.end(), start + 1) if closing else len(spelled)
            yield between(position, start), []
            calls = self._calls_in(spelled[start:end], functions)
            yield between(start, end), calls
            position = end
        yield between(position, len(spelled)), []

    def _calls_in(self, region: str, functions: Functions) -> list[Call]:
        tools = [{"name": f.name, "parameters": f.parameters} for f in functions.values()]
        try:
            message = self._parse_response(region, self._template, prefix="", tools=tools)
            return [call_of(call.get("function", call)) for call in _flat(message["tool_calls"])]
        except (NotACallError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return []

    def _offsets(self, text: str) -> list[int]:
        """Where each character begins once the marks are spelled out, and where the last ends."""
        return [0, *accumulate(len(self._spellings.get(ord(each), each)) for each in text)]


def _delimiter(field: Mapping[str, Any], side: str) -> Any:
    if (literals := field.get(side)) is not None:
        literals = [literals] if isinstance(literals, str) else literals
        return regex.compile("|".join(map(regex.escape, sorted(literals, key=len, reverse=True))))
    pattern = field.get(f"{side}_pattern")
    return None if pattern is None else regex.compile(pattern, regex.DOTALL)


def _flat(calls: Any) -> list[Any]:
    return [each for item in calls for each in _flat(item)] if isinstance(calls, list) else [calls]
