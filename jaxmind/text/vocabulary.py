"""Describes a tokenizer to llguidance, with one entry for each of the model's logits.

Where a grammar forces some text, llguidance tokenizes that text and allows only those tokens. So
its tokenizer must encode any text without changing it, and only in tokens that can be sampled.
"""

import json
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from jaxmind.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

Spec = dict[str, Any]  # A tokenizer.json, or a part of one.

_PLAIN_TAG = re.compile("<[!-~]*>")  # Printable ASCII, which byte-level encoding leaves unchanged.


def describe_vocabulary(
    tokenizer: Tokenizer, size: int, eos: int, *, tags_by_name: bool
) -> "LLTokenizer":
    """llguidance treats every added token of the form <think> as special, and never matches it as
    text. With `tags_by_name`, a grammar can refer to such tokens by name. Without it, they become
    ordinary tokens that the grammar's text can match."""
    try:
        from llguidance import LLTokenizer, TokenizerWrapper
    except ImportError:
        raise ValueError("response_format needs llguidance: pip install llguidance") from None
    if pieces := tokenizer.sentencepiece:
        described = _LLGuidanceVocabulary(
            tokens=(pieces.token_bytes + [b""] * size)[:size],
            special_token_ids=sorted(token for token in pieces.special_ids if token < size),
            eos_token_id=eos,
            bos_token_id=None,
            encode=pieces.encode_verbatim,
        )
        return LLTokenizer(TokenizerWrapper(described))
    if tokenizer.backend is None:
        raise ValueError("response_format needs a tokenizer.json, and this model has none")

    spec = json.loads(tokenizer.backend.to_str())
    _make_verbatim(spec)
    _revise_tokens(spec, size, tags_by_name=tags_by_name)
    try:
        return LLTokenizer(json.dumps(spec), n_vocab=size, eos_token=eos)
    except ValueError as error:
        raise ValueError(
            f"response_format needs a byte-level tokenizer, or one with byte fallback: {error}"
        ) from None


def list_token_bytes(tokenizer: Tokenizer, vocabulary: "LLTokenizer") -> list[bytes]:
    """The bytes of every token. Special tokens get their real text, not the placeholder that
    `vocabulary` may have for them."""
    names = {token: text.encode() for text, token in tokenizer.added_ids.items()}
    return [
        names.get(token, b"")
        if vocabulary.is_special_token(token)
        else vocabulary.decode_bytes([token])
        for token in range(vocabulary.vocab_size)
    ]


def _make_verbatim(spec: Spec) -> None:
    """Drop every step that changes text, except SentencePiece's replacement of a space by ▁."""
    spaces = [step for step in _steps(spec["normalizer"]) if step.get("pattern") == {"String": " "}]
    spec["normalizer"] = {"type": "Sequence", "normalizers": spaces}
    spec |= {"padding": None, "truncation": None}
    for step in _steps(spec["pre_tokenizer"]):
        if step["type"] == "ByteLevel":
            step["add_prefix_space"] = False
    for token in spec["added_tokens"]:
        token |= {"lstrip": False, "rstrip": False}


def _steps(stage: Spec | None) -> Iterator[Spec]:
    if stage and stage["type"] == "Sequence":
        for step in stage.get("normalizers") or stage.get("pretokenizers") or ():
            yield from _steps(step)
    elif stage:
        yield stage


def _revise_tokens(spec: Spec, size: int, *, tags_by_name: bool) -> None:
    """Drop the tokens with ids from `size` up. Unless `tags_by_name` is set, also make the tags
    that appear in the output ordinary tokens, and give special tokens names that no text
    contains."""
    model = spec["model"]
    added = [token for token in spec["added_tokens"] if token["id"] < size]
    spec["added_tokens"] = added
    if model["type"] == "Unigram":
        del model["vocab"][size:]
    if model["type"] != "BPE":
        return
    # Put the added tokens in the model's vocabulary too. Otherwise, when some are removed from
    # `added_tokens`, the rest would get new ids.
    vocab = model["vocab"] | {token["content"]: token["id"] for token in added}
    dropped = {piece for piece, token in vocab.items() if token >= size}
    if not tags_by_name:
        spec["added_tokens"] = [token for token in added if not _is_text_tag(token)]
        for token in spec["added_tokens"]:
            looks_like_tag = token["content"].startswith("<") and token["content"].endswith(">")
            if token["special"] or looks_like_tag:
                dropped.add(token["content"])
                token["content"] = f"<\0{token['id']}>"
                vocab[token["content"]] = token["id"]
    model["vocab"] = {piece: token for piece, token in vocab.items() if piece not in dropped}
    model["merges"] = [
        (a, b) for a, b in model["merges"] if not (a in dropped or b in dropped or a + b in dropped)
    ]
    if model["unk_token"] in dropped:
        model["unk_token"] = None


def _is_text_tag(token: Spec) -> bool:
    return not token["special"] and bool(_PLAIN_TAG.fullmatch(token["content"]))


class _LLGuidanceVocabulary(SimpleNamespace):
    """What llguidance's TokenizerWrapper needs: a vocabulary's attributes, and a call to encode."""

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text)
