"""Reads text that arrives in pieces, for parsers that are written as generators.

A method yields when it needs more text, so a parser's result cannot depend on where the pieces
were cut. No text is read twice, apart from the beginning of a tag.
"""

import re
import sys
from collections.abc import Callable, Generator, Mapping
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

_SPACE = re.compile(r"\s*")
_IN_A_STRING = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
# Whitespace, separators, numbers, and the letters of true, false and null.
_BETWEEN_STRINGS = re.compile(r"[\s,:0-9.+\-Eaeflnrstu]*")


class NotACallError(Exception):
    """What began like a tool call is not one."""


class Reader:
    def __init__(self, marks: Mapping[str, str]) -> None:
        """`marks` has the character that stands for each tag that is a hidden special token."""
        self._marks = marks
        self._text, self._position = "", 0
        self._recorded: list[str] | None = None
        self.has_ended = False  # Whether all the text has been fed.

    def feed(self, piece: str) -> None:
        self._text, self._position = self._text[self._position :] + piece, 0

    def start_recording(self) -> None:
        self._recorded = []

    def stop_recording(self) -> str:
        """All that has been read since the recording started."""
        recorded, self._recorded = "".join(self._recorded or ()), None
        return recorded

    def peek(self) -> Reading[str]:
        """The next character, which stays unread, or "" at the end."""
        while self._position == len(self._text) and not self.has_ended:
            yield
        return self._text[self._position : self._position + 1]

    def available(self, most: int = sys.maxsize) -> Reading[str]:
        """Read what has arrived, up to `most` characters, or "" at the end."""
        yield from self.peek()
        return self._take(min(len(self._text), self._position + most))

    def space(self) -> Reading[str]:
        return self.run_of(_SPACE)

    def run_of(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read as far as the pattern matches. It must be a class of characters, with a star."""
        parts = []
        while True:
            run = characters.match(self._text, self._position)
            assert run
            parts.append(self._take(run.end()))
            if self._position < len(self._text) or self.has_ended:
                return "".join(parts)
            yield

    def accept(self, *tags: str) -> Reading[str]:
        """Read one of the tags if it comes next, and return it. Otherwise read nothing."""
        spellings = self._spellings(tags)
        while True:
            for spelling, tag in spellings.items():
                if self._text.startswith(spelling, self._position):
                    self._take(self._position + len(spelling))
                    return tag
            if self.has_ended or not self._ends_within(spellings, self._position):
                return ""
            yield

    def expect(self, tag: str) -> Reading[None]:
        """Read the tag, after any whitespace."""
        yield from self.space()
        if not (yield from self.accept(tag)):
            raise NotACallError

    def until(self, tags: tuple[str, ...], write: Callable[[str], object]) -> Reading[bool]:
        """Pass the text on as far as one of the tags, which stays unread. False if none comes."""
        spellings = self._spellings(tags)
        pattern, longest = _any_of(tuple(spellings)), max(map(len, spellings))
        while not (found := pattern.search(self._text, self._position)):
            end = len(self._text)
            if not self.has_ended:
                starts = range(max(self._position, end - longest + 1), end)
                end = next((at for at in starts if self._ends_within(spellings, at)), end)
            write(self._take(end))
            if self.has_ended:
                return False
            yield
        write(self._take(found.start()))
        return True

    def json_text(self) -> Reading[str]:
        """Read an object or an array as far as its last bracket. It may yet be invalid."""
        if (yield from self.peek()) not in ("{", "["):
            raise NotACallError
        parts, depth = [], 0
        while (character := (yield from self.peek())) in ("{", "[", "}", "]", '"'):
            parts.append(self._take(self._position + 1))
            if character == '"':
                parts.append((yield from self.rest_of_string()))
            elif not (depth := depth + (1 if character in "{[" else -1)):
                return "".join(parts)
            parts.append((yield from self.run_of(_BETWEEN_STRINGS)))
        raise NotACallError

    def rest_of_string(self, quote: str = '"') -> Reading[str]:
        """Starts after the opening quote, and reads the closing one."""
        parts = []
        while True:
            parts.append((yield from self.run_of(_IN_A_STRING[quote])))
            parts.append(character := (yield from self._character()))
            if character == quote:
                return "".join(parts)
            parts.append((yield from self._character()))  # What the backslash escapes.

    def _character(self) -> Reading[str]:
        if not (yield from self.peek()):
            raise NotACallError
        return self._take(self._position + 1)

    def _spellings(self, tags: tuple[str, ...]) -> dict[str, str]:
        """A tag may also be a hidden token with ordinary text after it."""
        marked = {
            mark + tag.removeprefix(token): tag
            for token, mark in self._marks.items()
            for tag in tags
            if tag.startswith(token)
        }
        return marked | {tag: tag for tag in tags}

    def _ends_within(self, spellings: Mapping[str, str], start: int) -> bool:
        """Whether the text from `start` on is the beginning of one of the spellings."""
        size = len(self._text) - start
        return any(size < len(each) and each.startswith(self._text[start:]) for each in spellings)

    def _take(self, end: int) -> str:
        text, self._position = self._text[self._position : end], end
        if self._recorded is not None:
            self._recorded.append(text)
        return text


@lru_cache(maxsize=64)
def _any_of(spellings: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, spellings)))
