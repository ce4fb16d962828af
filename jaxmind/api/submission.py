"""Turns the arguments of one call of `LLM` into batches of requests."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, TypeVar

from jaxmind.api.ordering import longest_first
from jaxmind.engine.collector import SampleGroups
from jaxmind.engine.input_processor import InputProcessor, Prompt
from jaxmind.request import Adapter, Request
from jaxmind.sampling_params import SamplingParams, submitted
from jaxmind.text.messages import is_conversation
from jaxmind.validation import brief, list_prompts

T = TypeVar("T")

# Prompts tokenized between two steps. The device waits for the first batch alone.
_FIRST_BATCH, _LATER_BATCH = 64, 256


def request_batches(
    inputs: InputProcessor,
    replicas: int,
    pairs: list[tuple[Prompt, SamplingParams]],
    adapters: Sequence[Adapter | None],
    *,
    streaming: bool = False,
    add_special_tokens: bool = True,
) -> Iterator[SampleGroups]:
    """Equal prompts go together, to share a prefill. If their parameters and adapters are equal
    too, they draw as further samples would."""
    streams_used: Counter[object] = Counter()
    for batch in in_batches(longest_first(pairs)):
        prompts = inputs.encode(
            [pairs[index][0] for index in batch],
            indexes=batch,
            add_special_tokens=add_special_tokens,
            params=[pairs[index][1] for index in batch],
        )
        duplicates: dict[tuple[int, ...], SampleGroups] = {}
        for index, prompt in zip(batch, prompts, strict=True):
            tokens, params = tuple(prompt), pairs[index][1]
            adapter = adapters[index]
            key = None if params.seed is None else (tokens, repr(params), adapter and adapter.key)
            request = Request(
                prompt,
                params,
                index,
                streaming=streaming,
                streams_used=streams_used[key],
                adapter=adapter,
            )
            streams_used[key] += params.n
            duplicates.setdefault(tokens, []).append(inputs.process(request))
        # No more than this many stay together, or other replicas would idle.
        share = math.ceil(len(batch) / replicas)
        yield [
            list(chain.from_iterable(group[start : start + share]))
            for group in duplicates.values()
            for start in range(0, len(group), share)
        ]


def with_params(
    batch: list[T], params: SamplingParams | Sequence[SamplingParams], kept: int | None = None
) -> list[tuple[T, SamplingParams]]:
    """Each item with the engine's own copy of its parameters. `kept` truncates them all."""
    each: Any = params if isinstance(params, list | tuple) else [params] * len(batch)
    if len(each) != len(batch):
        raise ValueError(
            f"{len(each)} sampling_params for {len(batch)} prompts: give one, or one each"
        )
    for item in each:
        if not isinstance(item, SamplingParams):
            raise ValueError(
                f"sampling_params={brief(item)} is invalid: use jaxmind.SamplingParams"
            )
    copies = {key: submitted(item) for key, item in {id(item): item for item in each}.items()}
    if kept is not None:
        for own in copies.values():
            own.truncate_prompt_tokens = kept
    return [(prompt, copies[id(item)]) for prompt, item in zip(batch, each, strict=True)]


def copied(params: Any) -> Any:
    if isinstance(params, list | tuple):
        return [copied(each) for each in params]
    return copy.copy(params) if isinstance(params, SamplingParams) else params


def as_prompts(given: Any) -> list[Any]:
    return [given] if isinstance(given, Mapping) else list_prompts("prompts", given)[0]


def in_batches(items: list[T]) -> Iterator[list[T]]:
    first = 0
    while batch := items[first : first + (_LATER_BATCH if first else _FIRST_BATCH)]:
        yield batch
        first += len(batch)


def as_conversations(messages: Any) -> list[Any]:
    if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
        return [messages]  # No conversation, which the template will say.
    items = list(messages)
    return [items] if is_conversation(items) else items
