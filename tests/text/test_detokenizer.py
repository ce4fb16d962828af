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


class Counted:
    """A `decode` that counts its calls, and the tokens that it is handed."""

    def __init__(self, tokenizer):
        self._tokenizer, self.calls, self.tokens = tokenizer, 0, 0

    def decode(self, ids):
        self.calls += 1
        self.tokens += len(ids)
        return self._tokenizer.decode(ids)


def long_runs(tokenizer, length):
    """Outputs that go on for `length` tokens without text, or without a whole character."""
    head, parrot, word, accent = tokenizer.encode(["a", "a🦜", "a if", "aé"])
    parrot, word, accent = (ids[len(head) :] for ids in (parrot, word, accent))
    stray, eos = parrot[-1:], [tokenizer.eos_id]
    return {
        "stray bytes": stray * length + word,
        "eos": eos * length + word,
        "ids without a token": [tokenizer.size + 1] * length + word,
        "eos inside a character": parrot[:2] + eos * length + parrot[2:],
        "eos between stray bytes": (stray + eos) * (length // 2) + word,
        "unfinished characters": parrot[:2] * (length // 2) + word,
        "whole characters after a stray byte": stray + accent * (length // 2) + word,
    }


@pytest.mark.parametrize("size", [1, 4, 10_000])
def test_long_runs_without_a_whole_character_take_linear_work(tokenizer, size):
    [prompt] = tokenizer.encode(["a"])
    for name, tokens in long_runs(tokenizer, 1000).items():
        counted = Counted(tokenizer)
        text = "".join(pieces(counted, prompt, tokens, size))
        assert "a" + text == tokenizer.hf.decode(prompt + tokens, skip_special_tokens=True), name
        assert counted.tokens < 40 * len(tokens), name


@pytest.mark.parametrize(("size", "calls_per_push"), [(1, 1.2), (4, 1.6)])
def test_ordinary_text_takes_few_calls_of_decode(tokenizer, size, calls_per_push):
    [ids], counted = tokenizer.encode(["a" + " if a b." * 100]), Counted(tokenizer)
    pushes = len(pieces(counted, ids[:2], ids[2:], size))
    assert counted.calls < calls_per_push * pushes
