"""Sampling settings as numbers: on the host one of each, on the device one for each row."""

from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

NO_LOGPROBS, RAW_LOGPROBS, SAMPLED_LOGPROBS = range(3)


class Settings(NamedTuple, Generic[T]):
    temperature: T  # 0 is greedy.
    top_k: T  # 0 keeps every token.
    top_p: T
    min_p: T
    repetition_penalty: T
    frequency_penalty: T
    presence_penalty: T
    vocab: T  # Logits past this are padding that the tokenizer cannot spell.
    prompt_len: T
    key_high: T
    key_low: T
    constrained: T  # 1 if the row's slot holds its constraints, counts and whole history.
    guided: T  # 1 if the row has a grammar's mask.
    logprobs: T
    top_logprobs: T  # 1 if the row wants alternatives beside its token's logprob.


# Also gives each setting's type.
GREEDY = Settings[float](0.0, 0, 1.0, 0.0, 1.0, 0.0, 0.0, 1, 0, 0, 0, 0, 0, NO_LOGPROBS, 0)
