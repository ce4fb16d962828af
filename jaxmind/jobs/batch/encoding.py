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
_SAMPLE_BYTES = 1 << 14
_CONTEXT = 200  # Characters of a line that the sample takes on each side of its first accent.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")  # What surrogateescape makes of one.
# Western code pages share most letters, so on a short text another may be slightly ahead.
_NEARLY_AS_LIKELY = 0.85


def detect_encoding(file: IO[bytes], name: str) -> str:
    """UTF-8, UTF-16 or UTF-32, or else cp1252 if the text reads well in it."""
    if (marked := json.detect_encoding(file.read(4))) != "utf-8":
        return marked.removesuffix("-sig")
    file.seek(0)
    if not (sample := _sample_unless_utf8(file)):
        return "utf-8"
    import chardet

    era = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_MAC
    guesses = chardet.detect_all(sample, ignore_threshold=True, encoding_era=era)
    floor = guesses[0]["confidence"] * _NEARLY_AS_LIKELY
    likely = [g["encoding"] for g in guesses if g["encoding"] and g["confidence"] >= floor]
    western = sample.decode("cp1252", "surrogateescape")
    if any(sample.decode(encoding, "replace") == western for encoding in likely):
        example = western.splitlines()[0][:80]
        logger.warning(
            "Reading %s as cp1252, as in %r. If that is wrong, give --encoding", name, example
        )
        return "cp1252"
    perhaps = f", perhaps {' or '.join(likely[:2])}" if likely else ""
    logger.warning("%s is neither UTF-8 nor cp1252: give --encoding%s", name, perhaps)
    return "utf-8"


def _sample_unless_utf8(file: IO[bytes]) -> bytes:
    """Some of the text that is not ASCII. Nothing, if a line or the whole of it is mostly UTF-8:
    the file is then damaged, or joined from several. In cp1252, a pair such as ß“ is valid UTF-8
    by chance, so one such pair does not decide."""
    sample, lead = b"", 0
    with io.TextIOWrapper(file, "utf-8", "surrogateescape") as text:
        for line in filterfalse(str.isascii, iter(partial(text.readline, _LINE_CHARS), "")):
            strays = [found.start() for found in _STRAY_BYTE.finditer(line)]
            valid = len(line) - len(line.encode("ascii", "ignore")) - len(strays)
            if valid > len(strays):
                return b""
            lead += len(strays) - valid
            if len(sample) < _SAMPLE_BYTES:
                excerpt = line[max(strays[0] - _CONTEXT, 0) : strays[0] + _CONTEXT]
                sample += excerpt.encode(errors="surrogateescape")
    return sample if lead > 0 else b""
