"""Scores whole sequences, for `get_ppl`."""

import statistics
from queue import SimpleQueue

from jaxmind.engine.client import Gateway
from jaxmind.engine.input_processor import Intake
from jaxmind.engine.request_state import News
from jaxmind.sampling_params import SamplingParams


def cross_entropies(sequences: list[object], intake: Intake, gateway: Gateway) -> list[float]:
    params, finished = SamplingParams(0, 1, prompt_logprobs=0), SimpleQueue[News]()
    generations = []
    for i, given in enumerate(sequences):
        ids = intake.token_ids(given, f"input_ids[{i}]")
        if not 1 < len(ids) <= intake.length_limit.tokens:
            raise ValueError(
                f"input_ids[{i}] has {len(ids)} tokens: "
                f"use 2 to {intake.length_limit.tokens} ({intake.length_limit.reason})"
            )
        generations += intake.generations(ids, params, i)
        generations[-1].listener = finished.put
    try:
        gateway.submit([generation] for generation in generations)
        for _ in generations:
            generation, completion = finished.get()
            if completion.error:
                raise RuntimeError(f"input_ids[{generation.index}]: {completion.error}")
    finally:
        gateway.cancel(generations)
    return [-statistics.fmean(g.prompt_logprobs.chosen) for g in generations if g.prompt_logprobs]
