"""Turns `bad_words` into the token sequences to ban.

Tokenizing stops at the first word that passes a limit, so a refused list costs about as much as
the largest one that is accepted. Only accepted lists are cached.
"""

from collections.abc import Iterable
from functools import lru_cache

from jaxmind.sampling.constraints import MAX_PHRASE_LEN, MAX_PHRASES
from jaxmind.sampling_params import MAX_BIASES
from jaxmind.text.tokenizer import Tokenizer
from jaxmind.validation import brief

TokenIds = tuple[int, ...]


def tokenize_bad_words(tokenizer: Tokenizer, words: Iterable[str]) -> list[TokenIds]:
    """Each word's tokens, with and without a leading space."""
    return _tokenize(tokenizer, tuple(dict.fromkeys(word.lstrip(" ") or word for word in words)))


@lru_cache(maxsize=16)  # The prompts of a batch mostly share their words.
def _tokenize(tokenizer: Tokenizer, words: tuple[str, ...]) -> list[TokenIds]:
    singles: set[TokenIds] = set()
    phrases: set[TokenIds] = set()
    for word in words:
        for ids in _tokenize_word(tokenizer, word):
            (singles if len(ids) == 1 else phrases).add(ids)
        if len(singles) > MAX_BIASES:
            raise ValueError(
                f"bad_words bans too many single tokens; the limit is {MAX_BIASES}: use fewer words"
            )
        if len(phrases) > MAX_PHRASES:
            raise _over_the_limit("too many spellings of several tokens", "use fewer words")
    return sorted(singles | phrases)


def _tokenize_word(tokenizer: Tokenizer, word: str) -> list[TokenIds]:
    if len(word) > MAX_PHRASE_LEN * tokenizer.longest_token:
        raise _over_the_limit(f"{brief(word)}, of {len(word)} characters", "shorten it")
    spellings = tokenizer.encode([word, f" {word}"], add_special_tokens=False)
    if (longest := max(map(len, spellings))) > MAX_PHRASE_LEN:
        raise _over_the_limit(f"{brief(word)}, of {longest} tokens", "shorten it")
    return [tuple(ids) for ids in spellings if ids]


def _over_the_limit(what: str, remedy: str) -> ValueError:
    return ValueError(
        f"bad_words has {what}; the limit is {MAX_PHRASES} of {MAX_PHRASE_LEN} tokens: {remedy}"
    )
