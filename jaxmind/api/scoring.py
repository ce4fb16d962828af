"""Turns contexts and continuations into requests that only score their prompts."""

import math
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import Any, NamedTuple

from jaxmind.engine.input_processor import InputProcessor, Prompt
from jaxmind.engine.request_state import RequestState
from jaxmind.outputs import Score
from jaxmind.request import Request
from jaxmind.sampling_params import SamplingParams
from jaxmind.text.tokenizer import shared_length
from jaxmind.validation import as_array, list_prompts

# One alternative tells whether a token is the likeliest. The sample only ends the request.
_PARAMS = SamplingParams(temperature=0, max_tokens=1, ignore_eos=True, prompt_logprobs=1)
_GROUP = 32  # So that several replicas can share the continuations of one context.
_ENCODED_AT_ONCE = 64  # A tokenizer needs hundreds of bytes for each token of a batch.
_RUN_UP = 8  # Tokens of a context that can change how the text after it is cut.


class Pair(NamedTuple):
    context: list[int]
    continuation: list[int]
    place: int


def encode_pairs(inputs: InputProcessor, contexts: object, continuations: object) -> list[Pair]:
    lefts, lone_left = _listed("contexts", contexts)
    rights, lone_right = _listed("continuations", continuations)
    lefts = lefts * len(rights) if lone_left else lefts
    rights = rights * len(lefts) if lone_right else rights
    if len(lefts) != len(rights):
        raise ValueError(
            f"{len(lefts)} contexts for {len(rights)} continuations: give one each, or one for all"
        )
    encoder = _Encoder(inputs)
    pairs: list[Pair] = []
    for first in range(0, len(lefts), _ENCODED_AT_ONCE):
        some = slice(first, first + _ENCODED_AT_ONCE)
        pairs += encoder.encode(list(zip(lefts[some], rights[some], strict=True)), first)
    return pairs


def in_groups(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    """Each has one context. Sorted, they find shared openings still cached."""
    for _, alike in groupby(sorted(p for p in pairs if p.continuation), lambda p: p.context):
        while group := list(islice(alike, _GROUP)):
            yield group


def process_group(inputs: InputProcessor, group: list[Pair]) -> list[RequestState]:
    states = []
    for context, continuation, place in group:
        *prompt, last = context + continuation
        request = Request(prompt, _PARAMS, place, context_len=len(context), last_target=last)
        states += inputs.process(request)
    return states


def score_of(state: RequestState) -> Score:
    request, log = state.request, state.prompt_logprobs
    assert log is not None
    logprobs, positions = log.chosen(), request.scored_positions
    if state.error or any(map(math.isnan, logprobs)):
        cause = state.error or "the logits are not finite"
        raise RuntimeError(f"pair {request.index} failed: {cause}")
    tops = log.alternatives(request.targets(positions.start, positions.stop))
    return Score(math.fsum(logprobs), logprobs, all(len(top) == 1 for top in tops))


def _listed(name: str, given: Any) -> tuple[list[Any], bool]:
    """A row of integers is one prompt, even if it is empty, or JAX's or PyTorch's."""
    if getattr(given, "ndim", 0) == 1 and as_array(given).dtype.kind in "iu":
        return [given], True
    return list_prompts(name, given)


class _Encoder:
    """Pairs with one context share one list for it."""

    def __init__(self, inputs: InputProcessor) -> None:
        self._inputs = inputs
        self._contexts: dict[object, list[int]] = {}

    def encode(self, pairs: list[tuple[Prompt, Prompt]], first: int) -> Iterator[Pair]:
        inputs, wanted = self._inputs, set()
        for place, (left, right) in enumerate(pairs, first):
            text = "".join(part for part in (left, right) if isinstance(part, str))
            if text and not inputs.might_fit(text):
                raise self._too_long(place, f"{len(text)} characters")
            if isinstance(left, str):
                wanted |= {left, text}
        texts = list(wanted)
        ids = inputs.require_tokenizer("text").encode_openings(texts) if texts else []
        known = dict(zip(texts, ids, strict=True))
        for place, (left, right) in enumerate(pairs, first):
            context, continuation = self._split(left, right, known, place)
            if not context:
                raise ValueError(f"context {place} is empty: give at least one token, such as BOS")
            if (length := len(context) + len(continuation)) > inputs.length_limit.tokens + 1:
                raise self._too_long(place, f"{length} tokens")
            yield Pair(context, continuation, place)

    def _split(
        self, left: Prompt, right: Prompt, known: dict[str, list[int]], place: int
    ) -> tuple[list[int], list[int]]:
        if not isinstance(left, str):
            if id(left) not in self._contexts:
                self._contexts[id(left)] = self._inputs.token_ids(left, f"context {place}")
            context = self._contexts[id(left)]
        elif isinstance(right, str) and (n := shared_length(known[left], known[left + right])):
            # Together, as the model would have seen them. A token that spans both is scored.
            return self._contexts.setdefault((left, n), known[left][:n]), known[left + right][n:]
        else:
            context = self._contexts.setdefault((left, len(known[left])), known[left])
        if isinstance(right, str):
            return context, self._following(context, right)
        return context, self._inputs.token_ids(right, f"continuation {place}")

    def _following(self, context: list[int], text: str) -> list[int]:
        """Alone, the text would get the space that some tokenizers put first."""
        tokenizer = self._inputs.require_tokenizer("text")
        end = tokenizer.decode_with_special(context[-_RUN_UP:])
        before, both, alone = tokenizer.encode([end, end + text, text], add_special_tokens=False)
        return both[len(before) :] if both[: len(before)] == before else alone

    def _too_long(self, place: int, size: str) -> ValueError:
        limit = self._inputs.length_limit
        return ValueError(
            f"pair {place} has {size}, and all but its last token must fit in "
            f"{limit.tokens} ({limit.reason}): shorten it, or change {limit.remedy}"
        )
