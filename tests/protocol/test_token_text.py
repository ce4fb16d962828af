import pytest

from jaxmind.protocol.token_text import OffsetTracker, TokenTexts
from jaxmind.text.tokenizer import Tokenizer
from tests.support.tokenizers import byte_level, gemma_like, sentencepiece_like

TEXT = "if END! é\n€ \U0001f600\x7f\xad a"


@pytest.mark.parametrize(("make", "opening"), [(byte_level, "<s>"), (sentencepiece_like, "<s> ")])
def test_the_bytes_of_tokens_join_to_their_text(make, opening):
    hf = make()
    token_texts = TokenTexts(Tokenizer(hf))
    assert b"".join(map(token_texts.utf8, hf.encode(TEXT))) == (opening + TEXT).encode()


@pytest.mark.parametrize(
    ("make", "text"), [(byte_level, TEXT), (byte_level, "a</s>b"), (sentencepiece_like, TEXT)]
)
def test_offsets_are_those_of_the_tokenizer(make, text):
    hf = make()
    encoded = hf(text, return_offsets_mapping=True)
    offsets = OffsetTracker(TokenTexts(Tokenizer(hf)), []).offsets(encoded["input_ids"], text)
    assert offsets == [start for start, _ in encoded["offset_mapping"]]


def test_an_added_token_of_spaces_is_spelled_as_it_decodes():
    hf = gemma_like()
    token = hf.convert_tokens_to_ids("▁▁")
    assert TokenTexts(Tokenizer(hf)).text(token) == hf.decode([token]) == "  "


def test_tokens_without_a_text_have_names_of_their_own():
    hf = byte_level()
    token_texts = TokenTexts(Tokenizer(hf))
    names = [token_texts.text(token) for token in [*hf.encode("é"), 300]]
    assert names == ["<s>", r"bytes:\xc3", r"bytes:\xa9", "token_id:300"]
    assert TokenTexts(None).text(5) == "token_id:5"


@pytest.mark.parametrize(("piece", "width"), [("Ģ", 1), ("</s>", 0)])  # The first is the byte 0x80.
def test_the_offsets_of_a_long_run_take_linear_work(piece, width, monkeypatch):
    tokenizer, handed = Tokenizer(byte_level()), []
    decode = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids: handed.append(len(ids)) or decode(ids))
    tokens = tokenizer.hf.convert_tokens_to_ids([piece] * 1000 + ["a"])
    assert OffsetTracker(TokenTexts(tokenizer), []).offsets(tokens)[-1] == 1000 * width
    assert sum(handed) < 40 * len(tokens)
