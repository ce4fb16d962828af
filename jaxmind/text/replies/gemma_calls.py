"""The arguments of Gemma 4's calls: JSON with bare keys, and with raw strings between special
tokens. Plain JSON, which a grammar writes, is read too."""

import json
import re
from typing import Any

from jaxmind.text.replies.arguments import PYTHON_CONSTANTS, load_json
from jaxmind.text.replies.reader import NotACallError, Reader, Reading

QUOTE = '<|"|>'
# A key, a number or a constant. Surrogates stand for hidden special tokens.
_BARE = re.compile('[^][{},:"<\ud800-\udfff]*')


def read_object(reader: Reader) -> Reading[dict[str, Any]]:
    if (yield from reader.peek()) != "{":
        raise NotACallError
    parts, depth = [], 0
    while True:
        parts.append(part := (yield from _next_as_json(reader)))
        depth += (part in ("{", "[")) - (part in ("}", "]"))
        if not depth:
            return load_json(" ".join(parts))


def _next_as_json(reader: Reader) -> Reading[str]:
    """Read one string, key, number, constant or punctuation mark."""
    yield from reader.space()
    if (yield from reader.accept(QUOTE)):
        pieces: list[str] = []
        yield from reader.until((QUOTE,), pieces.append)
        yield from reader.expect(QUOTE)
        return json.dumps("".join(pieces))
    if (yield from reader.accept('"')):
        return '"' + (yield from reader.rest_of_string())
    if punctuation := (yield from reader.accept(*"{}[],:")):
        return punctuation
    if not (bare := (yield from reader.run_of(_BARE)).strip()):
        raise NotACallError
    is_key = (yield from reader.peek()) == ":"
    return json.dumps(bare) if is_key else PYTHON_CONSTANTS.get(bare, bare)
