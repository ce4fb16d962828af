"""The model's tokenizer, as transformers applies it."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxmind.text.escaping import MARKER, EscapedEncoder
from jaxmind.text.processor_template import adopt_processor_template
from jaxmind.text.tokenizer_loading import copy_tokenizer, read_tokenizer
from jaxmind.validation import brief

if TYPE_CHECKING:
    from jaxmind.text.sentencepiece import SentencePieceTokenizer


class Tokenizer:
    def __init__(self, hf: Any, *, native: bool = False) -> None:
        self.hf = hf
        adopt_processor_template(hf)
        self.sentencepiece: SentencePieceTokenizer | None = hf if native else None
        # Calling the Rust backend directly is several times faster than calling transformers.
        self.backend: Any = getattr(hf, "backend_tokenizer", None)
        if self.backend is not None:
            # Turn these off now. Otherwise transformers does it on the first call, which modifies
            # the backend while other threads may be using it.
            self.backend.no_padding()
            self.backend.no_truncation()
        self.eos_id: int | None = hf.eos_token_id
        self.vocab: dict[str, int] = hf.get_vocab()
        self.size = max(self.vocab.values()) + 1
        self.longest_token = max(map(len, self.vocab))  # In characters.
        self._spellings: dict[int, str] = {}

    @classmethod
    def load(
        cls, folder: Path, trust_remote_code: bool, *, native: bool = False
    ) -> "Tokenizer | None":
        """None if the folder has no tokenizer. With `native`, `SentencePieceTokenizer` reads
        tokenizer.model, in place of the repository's code."""
        native = native and (folder / "tokenizer.model").is_file()
        hf = read_tokenizer(folder, trust_remote_code, native=native)
        return None if hf is None else cls(hf, native=native)

    @classmethod
    def wrap(cls, hf_tokenizer: object) -> "Tokenizer":
        """Wrap a copy of a transformers tokenizer, so that the caller can still use the original
        from any thread. Sharing is unsafe: each call rewrites its padding and truncation."""
        hf = copy_tokenizer(hf_tokenizer)
        from jaxmind.text.sentencepiece import SentencePieceTokenizer

        return cls(hf, native=isinstance(hf, SentencePieceTokenizer))

    def encode(self, texts: list[str], *, add_special_tokens: bool = True) -> list[list[int]]:
        for text in texts:
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise ValueError(
                    f"the text {brief(text)} is not valid Unicode at character {error.start}"
                ) from None
        if not texts:
            return []
        encoded = self.hf(
            texts, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False
        )
        return [
            self._escaped_encoder.encode(text, add_special_tokens) if MARKER in text else ids
            for text, ids in zip(texts, encoded["input_ids"], strict=True)
        ]

    def encode_openings(self, texts: list[str]) -> list[list[int]]:
        """Encode texts that will be continued: the EOS that some tokenizers append is left out."""
        return [ids[: len(ids) - self._num_appended_tokens] for ids in self.encode(texts)]

    def decode(self, ids: list[int]) -> str:
        """Decode without special tokens, and with whitespace exactly as it was generated."""
        if self.backend is not None:
            return self.backend.decode(ids, skip_special_tokens=True)
        return self._decode_in_python(ids, skip_special_tokens=True)

    def decode_with_special(self, ids: list[int], *, spaced: bool = False) -> str:
        """Decode with special tokens. `spaced` puts spaces around added tokens; as in LMDeploy, it
        affects only tokenizers that are written in Python."""
        if self.backend is not None:
            return self.backend.decode(ids, skip_special_tokens=False)
        runs = [ids]
        if spaced and not self.sentencepiece:
            added = set(self.added_ids.values())
            runs = []
            for is_added, group in groupby(ids, added.__contains__):
                run = list(group)
                runs += [[token] for token in run] if is_added else [run]
        return " ".join(self._decode_in_python(run, skip_special_tokens=False) for run in runs)

    @cached_property
    def added_ids(self) -> dict[str, int]:
        """The added tokens, special or not, by their text."""
        return {added.content: token for token, added in self.hf.added_tokens_decoder.items()}

    @cached_property
    def special_ids(self) -> dict[str, int]:
        """The special tokens, which `decode` leaves out, by their text."""
        return {t.content: token for token, t in self.hf.added_tokens_decoder.items() if t.special}

    @property
    def template_source(self) -> str:
        """The text of the chat template. A tokenizer may have several, by name."""
        templates = self.hf.chat_template or ""
        return "".join(templates.values()) if isinstance(templates, dict) else templates

    @property
    def response_fields(self) -> dict[str, Any]:
        """The parts of a reply that the checkpoint's `response_template` describes, by name."""
        match getattr(self.hf, "response_template", None):
            case {"fields": dict(fields)}:
                return fields
        return {}

    @cached_property
    def num_prepended_tokens(self) -> int:
        """How many special tokens, such as BOS, the tokenizer adds before a text."""
        [opening] = self.encode_openings(["a"])
        [plain] = self.encode(["a"], add_special_tokens=False)
        return len(opening) - len(plain)

    def spell(self, token: int) -> str:
        """One token's text, as it reads in the middle of a text."""
        if (text := self._spellings.get(token)) is None:
            # SentencePiece drops the space at the start of a text.
            lead = self._lead
            text = self.decode_with_special([*lead, token]).removeprefix(self.decode(lead))
            self._spellings[token] = text
        return text

    @cached_property
    def _lead(self) -> list[int]:
        return self.encode(["a"], add_special_tokens=False)[0]

    def _decode_in_python(self, ids: list[int], *, skip_special_tokens: bool) -> str:
        # The model's vocabulary may be larger than the tokenizer's. Skip the extra ids, as the Rust
        # backend does.
        return self.hf.decode(
            [token for token in ids if token < self.size],
            skip_special_tokens=skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )

    @cached_property
    def _escaped_encoder(self) -> EscapedEncoder:
        return EscapedEncoder(self.hf, self.special_ids)

    @cached_property
    def _num_appended_tokens(self) -> int:
        """How many special tokens, such as EOS, the tokenizer adds after a text."""
        [whole] = self.encode(["a"], add_special_tokens=True)
        [plain] = self.encode(["a"], add_special_tokens=False)
        return whole[::-1].index(plain[-1]) if plain else 0


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many leading ids two encodings have in common."""
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))


def require_tokenizer(tokenizer: Tokenizer | None, purpose: str) -> Tokenizer:
    if tokenizer is None:
        raise ValueError(f"{purpose} needs a tokenizer, and this model has none: use token ids")
    return tokenizer
