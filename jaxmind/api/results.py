"""Puts what generations report together into the records that `LLM` returns."""

from typing import Any

from jaxmind.engine.request_state import News, RequestState
from jaxmind.outputs import Completion, Delta, Output


def delta_of(generation: RequestState, news: Completion, reported: set[int]) -> Delta:
    """`reported` holds the prompts whose own outputs have gone out."""
    first = generation.sample == 0 and generation.index not in reported
    if first:
        reported.add(generation.index)
    return Delta(
        **vars(news),
        **_about_prompt(generation if first else None),
        index=generation.index,
        sample=generation.sample,
    )


def output_of(samples: dict[int, News]) -> Output:
    generation, first = samples[0]
    return Output(
        **vars(first),
        **_about_prompt(generation),
        prompt_token_ids=generation.seq.tokens[: generation.seq.prompt_len],
        samples=[samples[sample][1] for sample in range(len(samples))],
    )


def _about_prompt(generation: RequestState | None) -> dict[str, Any]:
    scores = generation and generation.prompt_logprobs
    return {
        "prompt_logprobs": scores and scores.chosen,
        "prompt_top_logprobs": scores and scores.alternatives,
        "prompt_hidden_states": generation and generation.prompt_hidden_states(),
    }
