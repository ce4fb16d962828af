"""Checks prompts and their parameters, and turns them into generations.

All that can be wrong with a request raises here, before the scheduler has seen it.
"""

import math
import secrets
from collections import abc
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import xxhash

from jaxmind.engine.generation import Generation, Stops
from jaxmind.models.spec import ModelSpec
from jaxmind.runtime.memory import Limit
from jaxmind.runtime.runner import Recipe
from jaxmind.sampling.constraints import Bias, Constraints
from jaxmind.sampling.settings import NO_LOGPROBS, RAW_LOGPROBS, SAMPLED_LOGPROBS, Settings
from jaxmind.sampling_params import SamplingParams
from jaxmind.scheduling.sequence import Sequence
from jaxmind.text.tokenizer import Tokenizer
from jaxmind.validation import brief

Prompt = str | abc.Sequence[int] | np.ndarray

_GREEDY_BELOW = 1e-5  # As in vLLM; smaller temperatures would overflow the logits.
# Normalisation can shorten text: composing Hangul turns three characters into one.
_MAX_SHRINK = 4


@dataclass(frozen=True)
class Intake:
    spec: ModelSpec
    tokenizer: Tokenizer | None
    eos_ids: frozenset[int]
    limit: Limit

    def encode(
        self, prompts: abc.Sequence[Prompt], *, first: int = 0, add_special_tokens: bool = True
    ) -> list[list[int]]:
        """Checked token ids for each prompt. Errors count the prompts from `first`."""
        texts = {i: prompt for i, prompt in enumerate(prompts) if isinstance(prompt, str)}
        encoded: dict[int, list[int]] = {}
        if texts:
            tokenizer = self.require_tokenizer("a text prompt")
            for i, text in texts.items():
                if len(text) > self.limit.tokens * tokenizer.longest_token * _MAX_SHRINK:
                    raise self._too_long(first + i, f"{len(text)} characters")
            ids = tokenizer.encode(list(texts.values()), add_special_tokens=add_special_tokens)
            encoded = dict(zip(texts, ids, strict=True))
        return [
            self._checked(encoded.get(i, prompt), first + i) for i, prompt in enumerate(prompts)
        ]

    def generations(
        self, prompt: list[int], params: SamplingParams, index: int
    ) -> list[Generation]:
        """One for each of the `n` samples. The first alone scores the prompt."""
        stops = self._stops(params)
        constraints = self._constraints(params, stops, len(prompt))
        stretch = self.spec.rope.stretch(len(prompt))
        max_len = min(self.limit.tokens, len(prompt) + (params.max_tokens or self.limit.tokens))
        seed = secrets.randbits(64) if params.seed is None else params.seed
        generations = []
        for sample in range(params.n):
            prompt_top = params.prompt_logprobs if sample == 0 else None
            score_from = 0 if prompt_top is not None and len(prompt) > 1 else None
            seq = Sequence(list(prompt), max_len, str(stretch).encode(), score_from)
            settings = self._settings(
                params, len(prompt), f"{seed} {sample}", constraints is not None
            )
            recipe = Recipe(settings, stretch, constraints, params.logprobs, prompt_top)
            generations.append(
                Generation(seq, recipe, stops, self.tokenizer, index=index, sample=sample)
            )
        return generations

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{purpose} needs a tokenizer, and this model has none: use token ids")
        return self.tokenizer

    def _checked(self, prompt: object, index: int) -> list[int]:
        invalid = f"prompt {index} must be a string or a flat list of integer token ids"
        is_list = isinstance(prompt, list | tuple | range) or getattr(prompt, "ndim", 0) == 1
        if not is_list or not isinstance(prompt, abc.Sized):
            raise ValueError(f"{invalid}, not {brief(prompt)}")
        if not len(prompt):
            raise ValueError(f"prompt {index} is empty: give at least one token")
        if len(prompt) >= self.limit.tokens:
            raise self._too_long(index, f"{len(prompt)} tokens")
        try:
            ids = np.asarray(prompt)
        except ValueError:
            raise ValueError(invalid) from None
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise ValueError(f"{invalid}, not {brief(prompt)}")
        self._check_ids(f"prompt {index}", [int(ids.min()), int(ids.max())])
        return ids.tolist()

    def _too_long(self, index: int, size: str) -> ValueError:
        return ValueError(
            f"prompt {index} has {size}, which leaves no room for output within "
            f"{self.limit.tokens} tokens ({self.limit.reason}): shorten it, or raise that limit"
        )

    def _check_ids(self, where: str, ids: abc.Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self.spec.vocab:
                raise ValueError(f"{where} has token id {token}: use 0 to {self.spec.vocab - 1}")

    def _stops(self, params: SamplingParams) -> Stops:
        tokens = frozenset(params.stop_token_ids or ())
        self._check_ids("stop_token_ids", tokens)
        if params.stop:
            self.require_tokenizer("stop")
        eos = frozenset() if params.ignore_eos else self.eos_ids
        return Stops(tokens | eos, tuple(params.stop or ()), params.min_tokens)

    def _constraints(
        self, params: SamplingParams, stops: Stops, prompt_len: int
    ) -> Constraints | None:
        self._check_ids("logit_bias", params.logit_bias or ())
        biases = [Bias(token, value) for token, value in (params.logit_bias or {}).items()]
        if params.min_tokens:
            until = min(prompt_len + params.min_tokens, self.limit.tokens)
            biases += [Bias(token, -math.inf, until) for token in stops.tokens]
        banned: abc.Collection[tuple[int, ...]] = ()
        if params.bad_words:
            banned = _spellings(self.require_tokenizer("bad_words"), tuple(params.bad_words))
        biases += [Bias(ids[0], -math.inf) for ids in banned if len(ids) == 1]
        phrases = tuple(ids for ids in banned if len(ids) > 1)
        penalised = (
            params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        )
        return _tables(tuple(biases), phrases) if biases or phrases or penalised else None

    def _settings(
        self, params: SamplingParams, prompt_len: int, stream: str, constrained: bool
    ) -> Settings[float]:
        greedy = params.temperature < _GREEDY_BELOW
        key_high, key_low = np.frombuffer(xxhash.xxh3_64_digest(stream.encode()), "<i4").tolist()
        mode = SAMPLED_LOGPROBS if params.logprobs_mode == "sampled" else RAW_LOGPROBS
        return Settings(
            temperature=0.0 if greedy else params.temperature,
            top_k=params.top_k if 0 < params.top_k < self.spec.vocab and not greedy else 0,
            top_p=1.0 if greedy else params.top_p,
            min_p=0.0 if greedy else params.min_p,
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            vocab=self.tokenizer.size if self.tokenizer else self.spec.vocab,
            prompt_len=prompt_len,
            key_high=key_high,
            key_low=key_low,
            constrained=constrained,
            logprobs=NO_LOGPROBS if params.logprobs is None else mode,
        )


# Prompts in a batch mostly share their parameters, and so can share these.
_tables = lru_cache(maxsize=256)(Constraints.build)


@lru_cache(maxsize=16)
def _spellings(tokenizer: Tokenizer, words: tuple[str, ...]) -> list[tuple[int, ...]]:
    """Each word's tokens, with and without a leading space."""
    texts = [space + (word.lstrip(" ") or word) for word in words for space in ("", " ")]
    return sorted({tuple(ids) for ids in tokenizer.encode(texts, add_special_tokens=False) if ids})
