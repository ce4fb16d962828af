"""Names the encoding of a text file. A doubtful file is read as UTF-8, where the rows that are not
fail and say so: a wrong code page would change their text with no error."""

import io
import json
import logging
import re
from functools import partial
from itertools import filterfalse
from typing import IO

logger = logging.getLogger(__name__)

_LINE_CHARS = 1 << 15  # A longer line is judged in pieces.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")  # What surrogateescape makes of one.
# Almost any bytes decode as cp1252, but Western text has neither the Ã© and â€ of misread UTF-8,
# nor four accented letters in a row, as words of other scripts would give.
_NOT_WESTERN = re.compile(rb"\xc3[\x80-\xbf]|\xe2\x80|[^\x00-\x7f\x85\x91-\x97\xa0]{4}")


def detect_encoding(file: IO[bytes], name: str) -> str:
    """UTF-8, UTF-16 or UTF-32, or else cp1252, in which Excel saves Western text."""
    if (marked := json.detect_encoding(file.read(4))) != "utf-8":
        return marked.removesuffix("-sig")
    file.seek(0)
    example = b""
    with io.TextIOWrapper(file, "utf-8", "surrogateescape") as text:
        for line in filterfalse(str.isascii, iter(partial(text.readline, _LINE_CHARS), "")):
            raw = line.encode(errors="surrogateescape")
            if not _STRAY_BYTE.search(line) or _NOT_WESTERN.search(raw):
                return "utf-8"
            example = example or b" ".join(word for word in raw.split() if not word.isascii())[:80]
    if not example:
        return "utf-8"
    words = example.decode("cp1252", "replace")
    logger.warning("Reading %s as cp1252, as in %r. If that is wrong, give --encoding", name, words)
    return "cp1252"
