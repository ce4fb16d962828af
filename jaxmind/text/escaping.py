"""Keeps a special token's spelling as text, on its way through a chat template.

A marker goes inside the spelling, so that the tokenizer does not find the token there. The marker
is deleted once the tokenizer has looked for added tokens, and the rest is encoded as usual.
"""

import copy
import json
from collections.abc import Callable, Collection
from typing import Any

import xxhash

# Letters and digits, which no template filter changes. Computed, so that no real text has it.
MARKER = xxhash.xxh3_64_hexdigest(b"jaxmind: this is text")


def escape(value: Any, spellings: Collection[str]) -> Any:
    """Every string in `value`, which is made of dicts and lists."""
    if isinstance(value, dict):
        return {escape(key, spellings): escape(item, spellings) for key, item in value.items()}
    if isinstance(value, list):
        return [escape(item, spellings) for item in value]
    if isinstance(value, str):
        for spelling in spellings:
            if spelling in value:
                value = value.replace(spelling, spelling[0] + MARKER + spelling[1:])
    return value


class EscapedEncoder:
    """Takes up to a second to make, so only a text with a marker should call for one."""

    def __init__(self, hf: Any, special_ids: dict[str, int]) -> None:
        self._encode = (_in_rust if hasattr(hf, "backend_tokenizer") else _in_python)(hf)
        self._special_ids = {
            spelling: token for spelling, token in special_ids.items() if token != hf.unk_token_id
        }

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids = self._encode(text, add_special_tokens)
        # A vocabulary can also have the token as an ordinary piece.
        surrounding = self._encode("", add_special_tokens)
        for spelling, token in self._special_ids.items():
            if spelling[0] + MARKER + spelling[1:] in text and (
                ids.count(token) > text.count(spelling) + surrounding.count(token)
            ):
                raise ValueError(
                    f"a message spells {spelling}, and this tokenizer cannot write that as text: "
                    "take it out, or set parse_special_tokens"
                )
        return ids


def _in_rust(hf: Any) -> Callable[[str, bool], list[int]]:
    from tokenizers import Tokenizer

    spec = json.loads(hf.backend_tokenizer.to_str())
    unescape = {"type": "Replace", "pattern": {"String": MARKER}, "content": ""}
    steps = [unescape, *filter(None, [spec["normalizer"]])]
    spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
    for token in spec["added_tokens"]:
        token["normalized"] = False  # Or it would be looked for after the marker has gone.
    backend = Tokenizer.from_str(json.dumps(spec))
    return lambda text, add: backend.encode(text, add_special_tokens=add).ids


def _in_python(hf: Any) -> Callable[[str, bool], list[int]]:
    """transformers hands the text between added tokens to `_tokenize`."""
    own = copy.copy(hf)
    own._tokenize = lambda text, **options: hf._tokenize(text.replace(MARKER, ""), **options)
    return lambda text, add: own.encode(text, add_special_tokens=add, verbose=False)
