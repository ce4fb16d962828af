"""Turns contexts and continuations into generations that only score their prompts."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from numbers import Integral
from typing import Any, NamedTuple

from jaxmind.engine.generation import Generation
from jaxmind.engine.intake import Extras, Intake, Prompt
from jaxmind.outputs import Score
from jaxmind.sampling_params import SamplingParams
from jaxmind.validation import brief

# One alternative tells whether a token is the likeliest. The sample only ends the generation.
_PARAMS = SamplingParams(temperature=0, max_tokens=1, ignore_eos=True, prompt_logprobs=1)
_GROUP = 32  # So that several replicas can share the continuations of one context.


class Pair(NamedTuple):
    context: list[int]
    continuation: list[int]
    place: int


def encode_pairs(intake: Intake, contexts: object, continuations: object) -> list[Pair]:
    lefts, lone_left = _listed("contexts", contexts)
    rights, lone_right = _listed("continuations", continuations)
    lefts = lefts * len(rights) if lone_left else lefts
    rights = rights * len(lefts) if lone_right else rights
    if len(lefts) != len(rights):
        raise ValueError(
            f"{len(lefts)} contexts for {len(rights)} continuations: give one each, or one for all"
        )
    texts = list(zip(lefts, rights, strict=True))
    whole = (a + b for a, b in texts if isinstance(a, str) and isinstance(b, str))
    known = _encode_texts(intake, {*(a for a in lefts if isinstance(a, str)), *whole})
    return [_pair(intake, known, a, b, place) for place, (a, b) in enumerate(texts)]


def in_groups(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    """Each has one context. Sorted, they find shared openings still cached."""
    for _, alike in groupby(sorted(p for p in pairs if p.continuation), lambda p: p.context):
        while group := list(islice(alike, _GROUP)):
            yield group


def generation_for(intake: Intake, pair: Pair) -> Generation:
    *prompt, last = pair.context + pair.continuation
    extras = Extras(context_len=len(pair.context), coda=(last,))
    return intake.generations(prompt, _PARAMS, pair.place, extras)[0]


def score_of(generation: Generation) -> Score:
    log = generation.prompt_logprobs
    assert log
    if generation.error or any(map(math.isnan, log.chosen)):
        raise RuntimeError(
            f"pair {generation.index} failed: {generation.error or 'the logits are not finite'}"
        )
    return Score(math.fsum(log.chosen), log.chosen, all(len(top) == 1 for top in log.alternatives))


def _listed(name: str, given: Any) -> tuple[list[Any], bool]:
    """And whether it was a single text or list of ids."""
    if isinstance(given, Mapping | bytes) or not isinstance(given, Iterable):
        raise ValueError(f"{name}={brief(given)} is invalid: use strings or lists of token ids")
    items = [] if isinstance(given, str) else list(given)
    if isinstance(given, str) or (items and all(isinstance(item, Integral) for item in items)):
        return [items or given], True
    return items, False


def _encode_texts(intake: Intake, distinct: set[str]) -> dict[str, list[int]]:
    """Those that might fit."""
    texts = [text for text in distinct if intake.might_fit(text)]
    ids = intake.require_tokenizer("text").encode(texts) if texts else []
    return dict(zip(texts, ids, strict=True))


def _pair(
    intake: Intake, known: dict[str, list[int]], left: Prompt, right: Prompt, place: int
) -> Pair:
    def refuse(size: str) -> ValueError:
        return ValueError(
            f"pair {place} has {size}, and all but its last token must fit in "
            f"{intake.limit.tokens} ({intake.limit.reason}): shorten it, or raise that limit"
        )

    text = "".join(part for part in (left, right) if isinstance(part, str))
    if text and not intake.might_fit(text):
        raise refuse(f"{len(text)} characters")
    context = known[left] if isinstance(left, str) else intake.token_ids(left, f"context {place}")
    if not isinstance(right, str):
        continuation = intake.token_ids(right, f"continuation {place}")
    elif isinstance(left, str) and (shared := _shared_length(context, known[text])):
        # Together, as the model would have seen them. A token that spans both is scored.
        context, continuation = context[:shared], known[text][shared:]
    else:
        [continuation] = intake.require_tokenizer("text").encode([right], add_special_tokens=False)
    if not context:
        raise ValueError(f"context {place} is empty: give at least one token, such as BOS")
    if (length := len(context) + len(continuation)) > intake.limit.tokens + 1:
        raise refuse(f"{length} tokens")
    return Pair(context, continuation, place)


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))
