"""A tokenizer built from tokenizer.model and tokenizer_config.json alone. It avoids running the
custom code of repositories such as InternLM2's."""

from functools import cached_property
from typing import Any, ClassVar

from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
from transformers import PreTrainedTokenizer

_SPACE = "▁"


class SentencePieceTokenizer(PreTrainedTokenizer):
    """If an added token has the id of one of the model's unused pieces, it replaces that piece."""

    vocab_files_names: ClassVar[dict[str, str]] = {"vocab_file": "tokenizer.model"}

    def __init__(
        self,
        vocab_file: str,
        add_bos_token: bool = True,
        add_eos_token: bool = False,
        **settings: Any,
    ) -> None:
        self._model = model = SentencePieceProcessor(model_file=vocab_file)
        self._proto = sentencepiece_model_pb2.ModelProto.FromString(model.serialized_model_proto())
        self._adds_bos, self._adds_eos = add_bos_token, add_eos_token
        for name, token in (
            ("bos", model.bos_id()),
            ("eos", model.eos_id()),
            ("unk", model.unk_id()),
        ):
            if token >= 0:
                settings.setdefault(f"{name}_token", model.id_to_piece(token))
        super().__init__(**settings)

    @property
    def vocab_size(self) -> int:
        return self._model.get_piece_size()

    def get_vocab(self) -> dict[str, int]:
        names = dict(enumerate(piece.piece for piece in self._proto.pieces))
        names |= {token: added.content for token, added in self.added_tokens_decoder.items()}
        return {name: token for token, name in names.items()}

    @cached_property
    def special_ids(self) -> frozenset[int]:
        added = self.added_tokens_decoder
        controls = filter(self._model.is_control, range(self.vocab_size))
        specials = (token for token in added if added[token].special)
        return frozenset({*self.all_special_ids, *specials, *(set(controls) - added.keys())})

    @cached_property
    def token_bytes(self) -> list[bytes]:
        table = {
            token: bytes([int(piece.piece[1:-1], 16)])
            if piece.type == piece.BYTE
            else piece.piece.replace(_SPACE, " ").encode()
            for token, piece in enumerate(self._proto.pieces)
        }
        table |= {
            token: added.content.encode() for token, added in self.added_tokens_decoder.items()
        }
        return [table.get(token, b"") for token in range(max(table) + 1)]

    def encode_verbatim(self, text: bytes) -> list[int]:
        """Encode with no normalisation and no leading space, as in the middle of an output."""
        ids = self._verbatim.encode(text)
        if b"".join(self.token_bytes[token] for token in ids) == text:
            return ids
        # The ids do not decode back to the text: it contains a piece that an added token replaces,
        # or the character that SentencePiece uses for a space. Fall back to one token a byte.
        return [self._model.piece_to_id(f"<0x{byte:02X}>") for byte in text]

    def build_inputs_with_special_tokens(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None
    ) -> list[int]:
        bos = [self.bos_token_id] if self._adds_bos and self.bos_token else []
        eos = [self.eos_token_id] if self._adds_eos and self.eos_token else []
        return bos + token_ids_0 + (token_ids_1 or []) + eos

    def _decode(
        self, token_ids: int | list[int], skip_special_tokens: bool = False, **_: Any
    ) -> str:
        table, skipped = self.token_bytes, self.special_ids if skip_special_tokens else ()
        ids = [token_ids] if isinstance(token_ids, int) else token_ids
        utf8 = b"".join(table[i] for i in ids if i < len(table) and i not in skipped)
        text = utf8.decode(errors="replace")
        return text.removeprefix(" ") if self._proto.normalizer_spec.add_dummy_prefix else text

    def _tokenize(self, text: str, **_: Any) -> list[str]:
        return self._model.encode(text, out_type=str)

    def _convert_token_to_id(self, token: str) -> int:
        return self._model.piece_to_id(token)

    def _convert_id_to_token(self, index: int) -> str:
        return self._model.id_to_piece(index)

    @cached_property
    def _verbatim(self) -> SentencePieceProcessor:
        proto = sentencepiece_model_pb2.ModelProto.FromString(self._proto.SerializeToString())
        rules = proto.normalizer_spec
        rules.precompiled_charsmap = b""
        rules.add_dummy_prefix = rules.remove_extra_whitespaces = False
        return SentencePieceProcessor(model_proto=proto.SerializeToString())
