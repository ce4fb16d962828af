"""Turns a request's SamplingParams into the numbers and tables that the device reads."""

import math
from collections.abc import Collection
from functools import lru_cache

from jaxmind.sampling.constraints import Bias, Constraints
from jaxmind.sampling.settings import GREEDY, NO_LOGPROBS, RAW_LOGPROBS, SAMPLED_LOGPROBS, Settings
from jaxmind.sampling_params import SamplingParams

_GREEDY_BELOW = 1e-5  # As in vLLM; smaller temperatures would overflow the logits.
# Prompts in a batch mostly share their parameters, and so can share these.
_tables = lru_cache(maxsize=256)(Constraints.build)


def settings_for(params: SamplingParams, prompt_len: int, vocab: int) -> Settings[float]:
    """`vocab` counts the tokens that may be drawn."""
    greedy = params.temperature < _GREEDY_BELOW or params.top_p == 0
    mode = SAMPLED_LOGPROBS if params.logprobs_mode == "sampled" else RAW_LOGPROBS
    return GREEDY._replace(
        temperature=0.0 if greedy else params.temperature,
        top_k=params.top_k if 0 < params.top_k < vocab and not greedy else 0,
        top_p=1.0 if greedy else params.top_p,
        min_p=0.0 if greedy else params.min_p,
        repetition_penalty=params.repetition_penalty,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        vocab=vocab,
        prompt_len=prompt_len,
        logprobs=NO_LOGPROBS if params.logprobs is None else mode,
        top_logprobs=bool(params.logprobs),
    )


def constraints_for(
    params: SamplingParams,
    bans: list[Bias],
    words: Collection[tuple[int, ...]],
    vocab: int,
    *,
    processed: bool,
) -> Constraints | None:
    """None if nothing needs the tables or the history. A logits processor always does."""
    biases = [Bias(token, value) for token, value in (params.logit_bias or {}).items()] + bans
    biases += [Bias(ids[0], -math.inf) for ids in words if len(ids) == 1]
    phrases = tuple(ids for ids in words if len(ids) > 1)
    penalised = (
        params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    )
    if not (biases or phrases or penalised or processed or params.allowed_token_ids):
        return None
    args = tuple(params.processor_args or ())
    return _tables(vocab, tuple(biases), phrases, args, params.allowed_token_ids)
