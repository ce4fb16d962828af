"""LMDeploy's sampling settings, and their translation into SamplingParams."""

import logging
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

from jaxmind.lmdeploy.keywords import Keywords
from jaxmind.response_format import read_response_format
from jaxmind.sampling_params import MAX_BAD_WORDS, MAX_BIASES, MAX_LOGPROBS, SamplingParams
from jaxmind.seeds import check_seed
from jaxmind.settings import lmdeploy_names
from jaxmind.validation import (
    check_choice,
    check_flag,
    check_float,
    check_ids,
    check_int,
    check_strings,
)

logger = logging.getLogger(__name__)

_FLAGS = (
    "do_sample",
    "ignore_eos",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "include_stop_str_in_output",
)
_UNSUPPORTED = (
    "logits_processors",
    "with_cache",
    "preserve_cache",
    "migration_request",
    "return_routed_experts",
    "return_ppl",
    "repetition_ngram_size",
    "repetition_ngram_threshold",
)


@dataclass(slots=True)
class GenerationConfig(Keywords):
    """Greedy, unless `do_sample` is set."""

    _synonyms: ClassVar[Mapping[str, str]] = lmdeploy_names(SamplingParams)
    _remedies: ClassVar[Mapping[str, str]] = {
        "return_ppl": "call get_ppl",
        "repetition_ngram_size": "use max_new_tokens or repetition_penalty",
        "repetition_ngram_threshold": "use max_new_tokens or repetition_penalty",
    }

    n: int = 1
    max_new_tokens: int | None = 512
    do_sample: bool = False
    top_p: float = 1.0
    top_k: int = 50
    min_p: float = 0.0
    temperature: float = 0.8
    repetition_penalty: float = 1.0
    ignore_eos: bool = False
    random_seed: int | None = None
    stop_words: list[str] | None = None
    bad_words: list[str] | None = None
    stop_token_ids: list[int] | None = None
    bad_token_ids: list[int] | None = None
    min_new_tokens: int | None = None
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    logprobs: int | None = None
    response_format: Mapping[str, Any] | None = None
    logits_processors: None = None
    output_logits: Literal["all", "generation"] | None = None
    output_last_hidden_state: Literal["all", "generation"] | None = None
    include_stop_str_in_output: bool = False
    with_cache: bool = False
    preserve_cache: bool = False
    migration_request: None = None
    return_routed_experts: bool = False
    _: KW_ONLY
    return_ppl: bool = False
    logprob_start_len: int = -1
    repetition_ngram_size: int = 0
    repetition_ngram_threshold: int = 0
    seed_stream: int = 0  # As in SamplingParams. LMDeploy lacks it.

    def __post_init__(self) -> None:
        self._refuse_changes_to(_UNSUPPORTED)
        if check_int("n", self.n, 1) > 1:
            logger.warning("n=%d reverts to 1, as in LMDeploy; LLM can draw several", self.n)
            self.n = 1
        check_int("top_k", self.top_k, 0)
        check_float("top_p", self.top_p, 0, 1)
        check_float("min_p", self.min_p, 0, 1)
        check_float("temperature", self.temperature, 0, 2)
        check_float("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        if self.random_seed is not None:
            self.random_seed = check_seed("random_seed", self.random_seed)
        if check_int("seed_stream", self.seed_stream, 0) and self.random_seed is None:
            raise ValueError("seed_stream needs a random_seed: set that too")
        for name in ("max_new_tokens", "min_new_tokens", "logprobs"):
            if (count := getattr(self, name)) is not None:
                check_int(name, count, 0)
        if (
            check_int("logprob_start_len", self.logprob_start_len, -1) >= 0
            and self.logprobs is None
        ):
            raise ValueError("logprob_start_len needs logprobs: set that to 0 or more")
        for name in _FLAGS:
            check_flag(name, getattr(self, name))
        if self.stop_words is not None:
            self.stop_words = list(check_strings("stop_words", self.stop_words))
        if self.bad_words is not None:
            self.bad_words = list(check_strings("bad_words", self.bad_words, MAX_BAD_WORDS))
        if self.stop_token_ids is not None:
            self.stop_token_ids = list(check_ids("stop_token_ids", self.stop_token_ids))
        if self.bad_token_ids is not None:
            self.bad_token_ids = list(check_ids("bad_token_ids", self.bad_token_ids, MAX_BIASES))
        for name in ("output_logits", "output_last_hidden_state"):
            check_choice(name, getattr(self, name), (None, "all", "generation"))
        read_response_format(self.response_format)

    @property
    def scores_prompt(self) -> bool:
        return self.logprob_start_len >= 0

    def snapshot(self, response_format: object = None) -> Self:
        """A checked copy for the engine to keep. `response_format` overrides the config's own. The
        grammar is parsed here, once for all the requests that share it."""
        given = self.response_format if response_format is None else response_format
        grammar: Any = read_response_format(given)
        return replace(self, response_format=grammar)

    def sampling_params(self, seed: int, logprobs_mode: str = "sampled") -> SamplingParams:
        if self.scores_prompt:
            top = min(self.logprobs or 0, MAX_LOGPROBS)
            return SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=top)
        most = None if self.max_new_tokens is None else max(1, self.max_new_tokens)
        least = max(0, (self.min_new_tokens or 0) - 1)  # TurboMind counts the stop token.
        is_greedy = not self.do_sample or self.top_k == 1
        return SamplingParams(
            temperature=0 if is_greedy else self.temperature + 1e-6,
            top_k=self.top_k,
            # The tokens kept must exceed top_p, and not merely reach it.
            top_p=np.nextafter(np.float32(max(self.top_p, 1e-9)), np.float32(1)).item(),
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty if self.do_sample else 1,
            seed=seed,
            seed_stream=self.seed_stream,
            max_tokens=most,
            min_tokens=least if most is None else min(least, most),
            ignore_eos=self.ignore_eos,
            stop=() if self.ignore_eos else self.stop_words,
            stop_token_ids=() if self.ignore_eos else self.stop_token_ids,
            bad_words=self.bad_words,
            logprobs=min(self.logprobs, MAX_LOGPROBS) if self.logprobs else None,
            logprobs_mode=logprobs_mode,
            response_format=self.response_format,
        )
