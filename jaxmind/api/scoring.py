"""Scores continuations after their contexts, with requests that only score their prompts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby, islice
from typing import Any, NamedTuple

from tqdm import tqdm

from jaxmind.api import submission
from jaxmind.api.results import raise_engine_error
from jaxmind.engine.client import EngineClient
from jaxmind.engine.collector import Collector
from jaxmind.engine.input_processor import InputProcessor, Prompt
from jaxmind.engine.request_state import RequestState
from jaxmind.outputs import Score
from jaxmind.request import Adapter, Request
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


def score_pairs(
    inputs: InputProcessor,
    client: EngineClient,
    pairs: list[Pair],
    adapters: Sequence[Adapter | None],
    *,
    backlog: int,
    use_tqdm: bool,
) -> list[Score]:
    """A score for each pair. No further batch is submitted while `backlog` pairs are open."""
    groups, scores = list(in_groups(pairs)), [Score(0.0, [], True) for _ in pairs]
    client.agree("score()", pairs=len(pairs), contexts=len(groups))
    batches = (
        [process_group(inputs, group, adapters) for group in batch]
        for batch in submission.in_batches(groups)
    )
    with (
        closing(Collector(client).run(batches, backlog=backlog)) as finished,
        tqdm(finished, "Scoring", sum(map(len, groups)), disable=not use_tqdm) as bar,
    ):
        for update in bar:
            raise_engine_error(update)
            scores[update.state.request.index] = score_of(update.state)
    return scores


def in_groups(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    """Each has one context. Sorted, they find shared openings still cached."""
    for _, alike in groupby(sorted(p for p in pairs if p.continuation), lambda p: p.context):
        while group := list(islice(alike, _GROUP)):
            yield group


def process_group(
    inputs: InputProcessor, group: list[Pair], adapters: Sequence[Adapter | None]
) -> list[RequestState]:
    states = []
    for context, continuation, place in group:
        *prompt, last = context + continuation
        request = Request(
            prompt,
            _PARAMS,
            place,
            context_len=len(context),
            last_target=last,
            adapter=adapters[place],
        )
        states += inputs.process(request)
    return states


def score_of(state: RequestState) -> Score:
    request, log = state.request, state.prompt_logprobs
    assert log is not None
    logprobs, positions = log.chosen(), request.scored_positions
    if state.finish_reason == "abort" and not state.error:
        raise RuntimeError(f"pair {request.index} was aborted, and has no score")
    if state.error or any(map(math.isnan, logprobs)):
        cause = state.error or "the logits are not finite"
        raise RuntimeError(f"pair {request.index} failed: {cause}")
    is_greedy = log.likeliest() == request.targets(positions.start, positions.stop)
    return Score(math.fsum(logprobs), logprobs, is_greedy)


def _listed(name: str, given: Any) -> tuple[list[Any], bool]:
    """A row of integers is one prompt, even if it is empty, or JAX's or PyTorch's."""
    if getattr(given, "ndim", 0) == 1 and as_array(given).dtype.kind in "iu":
        return [given], True
    return list_prompts(name, given)


class _Encoder:
    """Tokenizes pairs. Those with the same context share one list of ids, to save memory."""

    def __init__(self, inputs: InputProcessor) -> None:
        self._inputs = inputs
        self._contexts: dict[object, list[int]] = {}

    def encode(self, pairs: list[tuple[Prompt, Prompt]], first_index: int) -> Iterator[Pair]:
        inputs, unique_texts = self._inputs, set()
        for index, (left, right) in enumerate(pairs, first_index):
            text = "".join(part for part in (left, right) if isinstance(part, str))
            if text and not inputs.might_fit(text):
                raise self._too_long(index, f"{len(text)} characters")
            if isinstance(left, str):
                unique_texts |= {left, text}
        texts = list(unique_texts)
        ids = inputs.require_tokenizer("text").encode_openings(texts) if texts else []
        ids_of = dict(zip(texts, ids, strict=True))
        for index, (left, right) in enumerate(pairs, first_index):
            context, continuation = self._split(left, right, ids_of, index)
            if not context:
                raise ValueError(f"context {index} is empty: give at least one token, such as BOS")
            if (length := len(context) + len(continuation)) > inputs.length_limit.tokens + 1:
                raise self._too_long(index, f"{length} tokens")
            yield Pair(context, continuation, index)

    def _split(
        self, left: Prompt, right: Prompt, ids_of: dict[str, list[int]], index: int
    ) -> tuple[list[int], list[int]]:
        if not isinstance(left, str):
            if id(left) not in self._contexts:
                self._contexts[id(left)] = self._inputs.token_ids(left, f"context {index}")
            context = self._contexts[id(left)]
        elif isinstance(right, str) and (n := shared_length(ids_of[left], ids_of[left + right])):
            # The two texts were tokenized together, as the model would see them. A token that spans
            # the boundary belongs to the continuation, and so is scored.
            return self._contexts.setdefault((left, n), ids_of[left][:n]), ids_of[left + right][n:]
        else:
            context = self._contexts.setdefault((left, len(ids_of[left])), ids_of[left])
        if isinstance(right, str):
            return context, self._following(context, right)
        return context, self._inputs.token_ids(right, f"continuation {index}")

    def _following(self, context: list[int], text: str) -> list[int]:
        """Tokenize `text` as it would follow `context`. Tokenized alone, it would get the leading
        space that some tokenizers add."""
        tokenizer = self._inputs.require_tokenizer("text")
        tail = tokenizer.decode_with_special(context[-_RUN_UP:])
        before, both, alone = tokenizer.encode([tail, tail + text, text], add_special_tokens=False)
        return both[len(before) :] if both[: len(before)] == before else alone

    def _too_long(self, index: int, size: str) -> ValueError:
        limit = self._inputs.length_limit
        return ValueError(
            f"pair {index} has {size}, and all but its last token must fit in "
            f"{limit.tokens} ({limit.reason}): shorten it, or change {limit.remedy}"
        )
