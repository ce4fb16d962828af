"""Makes a special token's text in a message encode as ordinary text.

Before the chat template runs, a marker is inserted into the token's text, so that the tokenizer
does not recognise the token. The marker is deleted once the tokenizer has looked for added tokens,
and the rest is encoded as usual.
"""

import copy
import json
from collections.abc import Callable, Collection, Iterator
from typing import Any

import xxhash

# The marker has only letters and digits, which no template filter changes. It is computed, not
# written out, so that no real text contains it.
MARKER = xxhash.xxh3_64_hexdigest(b"jaxmind: this is text")


def escape(value: Any, token_texts: Collection[str]) -> Any:
    """Insert the marker into each of `token_texts`, in every string of nested dicts and lists."""
    # One search of all the strings, since there may be a thousand tokens and a million strings.
    everything = "\0".join(_strings(value))
    return _escape(value, [text for text in token_texts if text in everything])


def _strings(value: Any) -> Iterator[str]:
    unread = [value]
    while unread:
        if isinstance(item := unread.pop(), str):
            yield item
        elif isinstance(item, dict):
            unread += [*item, *item.values()]
        elif isinstance(item, list):
            unread += item


def _escape(value: Any, token_texts: Collection[str]) -> Any:
    if isinstance(value, dict):
        return {
            _escape(key, token_texts): _escape(item, token_texts) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_escape(item, token_texts) for item in value]
    if isinstance(value, str):
        for token_text in token_texts:
            if token_text in value:
                value = value.replace(token_text, _with_marker(token_text))
    return value


class EscapedEncoder:
    """Encodes text that contains markers. Building one takes up to a second, so do that only when a
    text needs it."""

    def __init__(self, hf: Any, special_ids: dict[str, int]) -> None:
        has_backend = hasattr(hf, "backend_tokenizer")
        self._encode = _rust_encoder(hf) if has_backend else _python_encoder(hf)
        self._special_ids = {
            token_text: token
            for token_text, token in special_ids.items()
            if token != hf.unk_token_id
        }

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids = self._encode(text, add_special_tokens)
        # The marker hides only added tokens. If the base vocabulary has the same token as an
        # ordinary piece, the escaped text may still encode to it, and that must be an error.
        surrounding = self._encode("", add_special_tokens)
        for token_text, token in self._special_ids.items():
            if _with_marker(token_text) not in text:
                continue
            num_unescaped = text.count(token_text) + surrounding.count(token)
            if ids.count(token) > num_unescaped:
                raise ValueError(
                    f"a message spells {token_text}, and this tokenizer cannot write that as text: "
                    "take it out, or set parse_special_tokens"
                )
        return ids


def _with_marker(token_text: str) -> str:
    return token_text[0] + MARKER + token_text[1:]


def _rust_encoder(hf: Any) -> Callable[[str, bool], list[int]]:
    from tokenizers import Tokenizer

    spec = json.loads(hf.backend_tokenizer.to_str())
    unescape = {"type": "Replace", "pattern": {"String": MARKER}, "content": ""}
    steps = [unescape, spec["normalizer"]] if spec["normalizer"] else [unescape]
    spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
    for token in spec["added_tokens"]:
        # Normalized tokens are matched after the normalizer, which has deleted the marker by then.
        token["normalized"] = False
    backend = Tokenizer.from_str(json.dumps(spec))
    return lambda text, add: backend.encode(text, add_special_tokens=add).ids


def _python_encoder(hf: Any) -> Callable[[str, bool], list[int]]:
    """Deletes the marker in `_tokenize`, which receives the text between added tokens."""
    patched = copy.copy(hf)
    patched._tokenize = lambda text, **options: hf._tokenize(text.replace(MARKER, ""), **options)
    return lambda text, add: patched.encode(text, add_special_tokens=add, verbose=False)
