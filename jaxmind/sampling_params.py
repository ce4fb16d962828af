"""How to sample one request. Values are checked, and normalised, at construction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from jaxmind.config import setting
from jaxmind.response_format import copy_response_format, read_response_format
from jaxmind.validation import (
    brief,
    check_choice,
    check_flag,
    check_float,
    check_ids,
    check_int,
    check_names,
    check_numbers,
    check_strings,
    store_plain_numbers,
)

MAX_LOGPROBS = 1024
MAX_SAMPLES = 16384
MAX_PROCESSOR_ARGS = 8
# Trainers and clients pass None for a filter or a penalty that they do not want.
_NONE_IS_OFF = (
    *("top_k", "top_p", "min_p", "min_tokens"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)


@dataclass(frozen=True)
class SamplingParams:
    """Where vLLM has a field of the same name, it means the same."""

    temperature: float = setting(1.0, "Divides the logits; 0 is greedy.")
    max_tokens: int | None = setting(64, "Most tokens to generate.")
    ignore_eos: bool = setting(False, "Go on past end-of-sequence tokens.")
    n: int = setting(1, "Completions per prompt.")
    top_k: int = setting(0, "Keep the k likeliest tokens; 0 or -1 keeps all.")
    top_p: float = setting(1.0, "Keep the likeliest tokens that add up to this probability.")
    min_p: float = setting(0.0, "Drop tokens less likely than this share of the likeliest.")
    seed: int | None = setting(None, "Makes the draws repeatable.")
    stop: str | Sequence[str] | None = setting((), "Text that ends the completion.")
    stop_token_ids: Sequence[int] | None = setting((), "A token that ends the completion.")
    bad_words: Sequence[str] | None = setting((), "A word that is never generated.")
    logit_bias: Mapping[int, float] | None = setting(None, "Token id to a bias on its logit.")
    min_tokens: int = setting(0, "Tokens to generate before a stop can end the completion.")
    repetition_penalty: float = setting(1.0, "Above 1, discourages tokens of prompt and output.")
    frequency_penalty: float = setting(0.0, "Taken from a logit for each time it was generated.")
    presence_penalty: float = setting(0.0, "Taken from a logit once it has been generated.")
    logprobs: int | None = setting(None, "Report log-probabilities, with this many alternatives.")
    prompt_logprobs: int | None = setting(None, "The same for the prompt's tokens.")
    logprobs_mode: str = setting("raw", "raw: the model's; sampled: the distribution drawn from.")
    response_format: Mapping[str, Any] | None = setting(None, "A schema or grammar to follow.")
    # For the engine's hooks, and so without flags.
    processor_args: Sequence[float] | None = ()
    hidden_states: bool = False
    prompt_hidden_states: bool = False

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        check_names(keywords, [field.name for field in fields(cls)], "sampling parameter")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        store_plain_numbers(self)
        for name in _NONE_IS_OFF:
            if getattr(self, name) is None:
                object.__setattr__(self, name, getattr(SamplingParams, name))
        check_float("temperature", self.temperature, 0, 1e6)
        check_float("top_p", self.top_p, 0, 1)
        check_float("min_p", self.min_p, 0, 1)
        check_float("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        check_float("frequency_penalty", self.frequency_penalty, -2, 2)
        check_float("presence_penalty", self.presence_penalty, -2, 2)
        check_int("n", self.n, 1, MAX_SAMPLES)
        check_int("top_k", self.top_k, -1)
        check_int("min_tokens", self.min_tokens, 0)
        for name in ("ignore_eos", "hidden_states", "prompt_hidden_states"):
            check_flag(name, getattr(self, name))
        check_choice("logprobs_mode", self.logprobs_mode, ("raw", "sampled"))
        read_response_format(self.response_format)
        if self.max_tokens is not None:
            check_int("max_tokens", self.max_tokens, 1)
            check_int("min_tokens", self.min_tokens, 0, self.max_tokens)
        if self.seed is not None:
            check_int("seed", self.seed)
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(self, name)) is not None:
                check_int(name, count, 0, MAX_LOGPROBS)

        # Private copies, so that changing the caller's lists later changes no request.
        normalised = {
            "stop": check_strings("stop", self.stop),
            "bad_words": check_strings("bad_words", self.bad_words),
            "stop_token_ids": check_ids("stop_token_ids", self.stop_token_ids),
            "processor_args": check_numbers(
                "processor_args", self.processor_args, MAX_PROCESSOR_ARGS
            ),
            "logit_bias": _biases(self.logit_bias),
            "response_format": copy_response_format(self.response_format),
        }
        for name, value in normalised.items():
            object.__setattr__(self, name, value)


def whole_answer_params(given: Mapping[str, Any]) -> SamplingParams:
    """For commands and jobs, where an answer runs to its end unless `given` has `max_tokens`."""
    keywords: dict[str, Any] = {"max_tokens": None, **given}
    return SamplingParams(**keywords)


def _biases(biases: object) -> dict[int, float] | None:
    if biases is None:
        return None
    if not isinstance(biases, Mapping):
        raise ValueError(f"logit_bias={brief(biases)} is invalid: map token ids to numbers")
    checked = {}
    for token, bias in biases.items():
        # JSON objects can only spell their keys as strings.
        token = int(token) if isinstance(token, str) and token.isdecimal() else token
        bias = check_float(f"logit_bias[{token!r}]", bias, -float("inf"), float("inf"))
        checked[check_int("logit_bias key", token, 0)] = min(max(bias, -100.0), 100.0)
    return checked
