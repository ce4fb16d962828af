"""Reads JSON Lines and JSON arrays, with at most twice MAX_ROW_SIZE characters in memory."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from jaxmind.jobs.batch.rows import MAX_ROW_SIZE, TOO_LARGE, Row, encoding_fault, limited_lines
from jaxmind.validation import brief

_SPACE, _ARRAY_START = re.compile(r"\s*"), re.compile(r'\s*\[\s*[{"\]]')
# A line that is a whole array, followed by another value. That is JSON Lines: inside one array
# there would be a comma between them.
_TWO_ROWS = re.compile(r"\s*\[.*\][^\S\n]*\n[\s\ufeff]*[{\[]")
_PEEK_CHARS = 4096
_STRING_BRACKET_OR_NUMBER = re.compile(r'"(?:[^"\\]|\\.)*+"?|[][{}]|[-+.\w]+')


def read_json(text: TextIO) -> Iterator[Row]:
    """The content decides the format, because people save lines as .json and arrays as .jsonl."""
    start_of_file = text.read(_PEEK_CHARS)
    is_array = _ARRAY_START.match(start_of_file) and not _TWO_ROWS.match(
        start_of_file + text.read(MAX_ROW_SIZE)
    )
    text.seek(0)
    return _read_array(_TextBuffer(text)) if is_array else _read_lines(text)


def _read_lines(text: TextIO) -> Iterator[Row]:
    for number, line in limited_lines(text, MAX_ROW_SIZE):
        if line is None:
            yield Row(number, error=TOO_LARGE)
        elif line := line.strip():
            try:
                yield _row(number, _DECODER.decode(line), line)
            except (ValueError, RecursionError) as error:
                yield Row(number, error=_not_json(line, error))


def _read_array(buffer: "_TextBuffer") -> Iterator[Row]:
    """After a syntax error in an array the rows cannot be separated, so the file is rejected."""
    buffer.take("[")
    while buffer.peek() not in ("]", ""):
        yield buffer.row()
        if not buffer.take(","):
            break
    if not buffer.take("]"):
        found = repr(buffer.peek()) if buffer.peek() else "the end of the file"
        raise ValueError(f"line {buffer.line}: the array needs ',' or ']', and has {found}")
    if buffer.peek():
        raise ValueError(f"line {buffer.line}: there is more after the end of the array")


class _TextBuffer:
    """A sliding buffer over the text. It holds at least MAX_ROW_SIZE characters after the read
    position, unless the text ends sooner."""

    def __init__(self, text: TextIO) -> None:
        self._text = text
        self._chars, self._position = "", 0
        self._ended = False
        self.line = 1

    def peek(self) -> str:
        """The next character that is not white space."""
        while True:
            if not self._ended and len(self._chars) - self._position <= MAX_ROW_SIZE:
                more = self._text.read(MAX_ROW_SIZE)
                self._chars = self._chars[self._position :] + more
                self._position, self._ended = 0, not more
            elif (space := _SPACE.match(self._chars, self._position)) and space[0]:
                self._move(space.end())
            else:
                return self._chars[self._position : self._position + 1]

    def take(self, mark: str) -> bool:
        """Consume `mark` if it comes next, and return whether it did."""
        found = self.peek() == mark
        if found:
            self._position += 1
        return found

    def row(self) -> Row:
        line, start = self.line, self._position
        try:
            value, end = _DECODER.raw_decode(self._chars, start)
        except json.JSONDecodeError as error:
            reach = len(self._chars) if "Unterminated string" in str(error) else error.pos
            if reach - start > MAX_ROW_SIZE:
                raise ValueError(f"line {line}: {TOO_LARGE}") from None
            self._move(error.pos)
            cause = _not_json(self._chars[start : error.pos + 1], error)
            raise ValueError(f"line {self.line}: {cause}") from None
        except (ValueError, RecursionError) as error:  # Python limits digits and nesting.
            source = self._take_row(_end_of_value(self._chars, start))
            return Row(line, error=_not_json(source, error))
        return _row(line, value, self._take_row(end))

    def _take_row(self, end: int) -> str:
        if len(source := self._chars[self._position : end]) > MAX_ROW_SIZE:
            raise ValueError(f"line {self.line}: {TOO_LARGE}")
        self._move(end)
        return source

    def _move(self, to: int) -> None:
        self.line += self._chars.count("\n", self._position, to)
        self._position = to


def _end_of_value(text: str, start: int) -> int:
    """Where its brackets close, found without parsing it."""
    depth = 0
    for found in _STRING_BRACKET_OR_NUMBER.finditer(text, start):
        depth += (found[0] in "[{") - (found[0] in "]}")
        if not depth:
            return found.end()
    return len(text)


def _row(line: int, value: object, source: str) -> Row:
    if fault := encoding_fault(source):
        return Row(line, error=fault, salvaged=value if isinstance(value, dict) else {})
    if isinstance(value, _ObjectWithDuplicateKey):
        return Row(line, value, f"the row has the key {value.repeated!r} twice")
    if not isinstance(value, dict):
        return Row(line, error=f'the row is {brief(value)}: use an object, as {{"prompt": ...}}')
    return Row(line, value)


def _not_json(source: str, error: Exception) -> str:
    cause = getattr(error, "msg", str(error)).removesuffix(" at").removesuffix(" starting")
    return encoding_fault(source) or f"the row {brief(source)} is not valid JSON: {cause}"


class _ObjectWithDuplicateKey(dict[str, Any]):
    """An object that has a key twice. `json` would silently keep only the last value."""

    repeated: str


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(plain := dict(pairs)) == len(pairs):
        return plain
    result = _ObjectWithDuplicateKey(plain)
    [(result.repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_object)
