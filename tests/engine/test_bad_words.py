"""Lists that are too long are refused cheaply, and leave nothing behind."""

import gc
import weakref

import pytest

from jaxmind import GenerationConfig, SamplingParams
from jaxmind.engine.bad_words import tokenize_bad_words
from jaxmind.text.tokenizer import Tokenizer
from tests.support.tokenizers import byte_level


class CountingTokenizer(Tokenizer):
    characters = 0

    def encode(self, texts, **options):
        self.characters += sum(map(len, texts))
        return super().encode(texts, **options)


@pytest.mark.parametrize(
    ("record", "name", "value", "limit"),
    [
        (SamplingParams, "bad_words", ["a"] * 160_000, 4096),
        (SamplingParams, "logit_bias", dict.fromkeys(range(1025), 1), 1024),
        (GenerationConfig, "bad_words", ["a"] * 160_000, 4096),
        (GenerationConfig, "bad_token_ids", range(1025), 1024),
    ],
)
def test_a_huge_list_is_refused_without_a_tokenizer(record, name, value, limit):
    with pytest.raises(ValueError, match=f"{name} has {len(value)} entries.* limit is {limit}"):
        record(**{name: value})


@pytest.mark.parametrize(
    ("words", "message", "most_characters"),
    [
        (["a" * 10**6], "of 1000000 characters", 0),
        ([f"{i:40}".replace(" ", "a") for i in range(4096)], "of 41 tokens", 81),
        ([f"{i:04}" for i in range(4096)], "too many spellings", 129 * 9),
    ],
)
def test_tokenizing_stops_at_the_limit_and_keeps_nothing(words, message, most_characters):
    tokenizer = CountingTokenizer(byte_level())
    with pytest.raises(ValueError, match=f"{message}.*the limit is 256 of 16 tokens"):
        tokenize_bad_words(tokenizer, words)
    assert tokenizer.characters <= most_characters
    # A cache entry would hold the tokenizer along with the words.
    alive = weakref.ref(tokenizer)
    del tokenizer
    gc.collect()
    assert alive() is None


def test_a_list_at_the_limit_is_accepted_however_often_it_repeats():
    hf, words = byte_level(), [f"{i:015}" for i in range(128)]
    texts = [space + word for word in words for space in ("", " ")]
    expected = sorted(tuple(hf.encode(text, add_special_tokens=False)) for text in texts)
    assert tokenize_bad_words(Tokenizer(hf), texts * 16) == expected
