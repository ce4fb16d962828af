"""Describes a tokenizer to llguidance."""

import json
import re
from types import SimpleNamespace
from typing import TYPE_CHECKING

from jaxmind.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_TAG = re.compile("<[!-~]*>")


def describe_vocabulary(
    tokenizer: Tokenizer, size: int, eos: int | None, *, tags_are_text: bool
) -> "LLTokenizer":
    """llguidance takes any added token like <think> for a special one, which no grammar's text
    can then spell. `tags_are_text` makes ordinary tokens of those that show in the output."""
    try:
        from llguidance import LLTokenizer, TokenizerWrapper
    except ImportError:
        raise ValueError("response_format needs llguidance: pip install llguidance") from None
    if pieces := tokenizer.sentencepiece:
        described = _Described(
            tokens=pieces.token_bytes + [b""] * (size - len(pieces.token_bytes)),
            special_token_ids=sorted(pieces.special_ids),
            eos_token_id=eos,
            bos_token_id=None,
            encode=pieces.encode_verbatim,
        )
        return LLTokenizer(TokenizerWrapper(described))
    if not hasattr(tokenizer.hf, "backend_tokenizer"):
        raise ValueError("response_format needs a tokenizer.json, and this model has none")

    spec = json.loads(tokenizer.hf.backend_tokenizer.to_str())
    spec |= {"padding": None, "truncation": None}
    added = spec["added_tokens"]
    tags = [token for token in added if not token["special"] and _TAG.fullmatch(token["content"])]
    if tags_are_text and tags and spec["model"]["type"] == "BPE":
        # All of them, or those that stay added would be numbered afresh.
        spec["model"]["vocab"] |= {token["content"]: token["id"] for token in added}
        spec["added_tokens"] = [token for token in added if token not in tags]
    return LLTokenizer(json.dumps(spec), n_vocab=size, eos_token=eos)


class _Described(SimpleNamespace):
    """A vocabulary as llguidance takes it: these attributes, and callable."""

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text)
