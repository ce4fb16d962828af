"""Scores whole sequences, for `get_ppl`."""

import statistics
from contextlib import closing

from jaxmind.engine.client import EngineClient
from jaxmind.engine.collector import Collector
from jaxmind.engine.input_processor import InputProcessor
from jaxmind.request import Request
from jaxmind.sampling_params import SamplingParams

_PARAMS = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0)


def cross_entropies(
    sequences: list[object], inputs: InputProcessor, client: EngineClient
) -> list[float]:
    groups, entropies = [], [0.0] * len(sequences)
    for i, given in enumerate(sequences):
        ids = inputs.token_ids(given, f"input_ids[{i}]")
        if not 1 < len(ids) <= inputs.length_limit.tokens:
            raise ValueError(
                f"input_ids[{i}] has {len(ids)} tokens: "
                f"use 2 to {inputs.length_limit.tokens} ({inputs.length_limit.reason})"
            )
        groups.append(inputs.process(Request(ids, _PARAMS, i)))
    with closing(Collector(client).run([groups])) as updates:
        for update in updates:
            index, log = update.state.request.index, update.state.prompt_logprobs
            if update.error or log is None:
                raise RuntimeError(f"input_ids[{index}]: {update.error}")
            entropies[index] = -statistics.fmean(log.chosen())
    return entropies
