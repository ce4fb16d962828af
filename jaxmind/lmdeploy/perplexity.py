"""Scores whole sequences, for `get_ppl`."""

import statistics
from queue import SimpleQueue

from jaxmind.engine.client import EngineClient
from jaxmind.engine.input_processor import InputProcessor
from jaxmind.engine.request_state import News
from jaxmind.sampling_params import SamplingParams


def cross_entropies(
    sequences: list[object], inputs: InputProcessor, client: EngineClient
) -> list[float]:
    params, finished = SamplingParams(0, 1, prompt_logprobs=0), SimpleQueue[News]()
    generations = []
    for i, given in enumerate(sequences):
        ids = inputs.token_ids(given, f"input_ids[{i}]")
        if not 1 < len(ids) <= inputs.length_limit.tokens:
            raise ValueError(
                f"input_ids[{i}] has {len(ids)} tokens: "
                f"use 2 to {inputs.length_limit.tokens} ({inputs.length_limit.reason})"
            )
        generations += inputs.generations(ids, params, i)
        generations[-1].listener = finished.put
    try:
        client.submit([generation] for generation in generations)
        for _ in generations:
            generation, completion = finished.get()
            if completion.error:
                raise RuntimeError(f"input_ids[{generation.index}]: {completion.error}")
    finally:
        client.cancel(generations)
    return [-statistics.fmean(g.prompt_logprobs.chosen) for g in generations if g.prompt_logprobs]
