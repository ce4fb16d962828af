import random

import pytest

from jaxmind.text.detokenizer import Detokenizer
from jaxmind.text.tokenizer import Tokenizer
from tests.support import tokenizers


@pytest.fixture(
    scope="module", params=[tokenizers.byte_level, tokenizers.gemma_like, tokenizers.phi_like]
)
def tokenizer(request):
    return Tokenizer(request.param())


def pieces(tokenizer, prompt, tokens, size=1):
    stream = Detokenizer(tokenizer.decode, prompt)
    cut = [stream.push(tokens[i : i + size]) for i in range(0, len(tokens), size)]
    return [*cut, stream.flush()]


@pytest.mark.parametrize("prompt", ["a.", "🦜🦜", "b\n"])
@pytest.mark.parametrize("text", [" if a .", "🦜🦜 é日本 b", "    if", "a\ufffd\ufffd b"])
def test_a_completion_is_what_follows_its_prompt(tokenizer, prompt, text):
    head, whole = tokenizer.encode([prompt, prompt + text])
    for size in (1, 2, 3, 100):
        assert "".join(pieces(tokenizer, head, whole[len(head) :], size)) == text


def test_a_special_token_does_not_eat_the_next_space(tokenizer):
    head, whole = tokenizer.encode(["a", "a if"])
    assert "".join(pieces(tokenizer, head, [tokenizer.eos_id, *whole[len(head) :]])) == " if"


def test_a_prompt_that_decodes_to_nothing_still_takes_the_dropped_space():
    hf = tokenizers.sentencepiece_like()
    *prompt, word = hf.convert_tokens_to_ids(["<s>", "▁", "▁if"])
    whole = hf.decode([*prompt, word], skip_special_tokens=True)
    assert "".join(pieces(Tokenizer(hf), prompt, [word])) == whole == " if"


def test_invalid_bytes_do_not_stall_the_stream(tokenizer):
    head, parrot = tokenizer.encode(["a", "a🦜"])
    cut = pieces(tokenizer, head, parrot[-1:] * 20)
    assert cut[3:20] == ["\ufffd"] * 17
    assert "".join(cut) == "\ufffd" * 20


def test_any_tokens_give_one_text_however_they_are_cut(tokenizer):
    rng = random.Random(0)
    [alphabet] = tokenizer.encode(["a if 🦜é日"])
    for _ in range(2000):
        prompt, tokens = (rng.choices(alphabet, k=rng.randint(1, 12)) for _ in range(2))
        texts = {"".join(pieces(tokenizer, prompt, tokens, size)) for size in (1, 2, 5, 100)}
        assert len(texts) == 1, (prompt, tokens)


def test_random_bytes_decode_as_they_do_all_at_once():
    tokenizer, rng = Tokenizer(tokenizers.byte_level()), random.Random(1)
    [prompt] = tokenizer.encode(["a"])
    for _ in range(500):
        tokens = rng.choices(range(tokenizer.size), k=20)
        assert "".join(pieces(tokenizer, prompt, tokens)) == tokenizer.hf.decode(
            tokens, skip_special_tokens=True
        )
