"""Runs a workload through either front door, with the same sampling."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from jaxmind.api.llm import LLM
from jaxmind.api.turbomind.engine_config import TurbomindEngineConfig
from jaxmind.api.turbomind.generation_config import GenerationConfig
from jaxmind.api.turbomind.pipeline import pipeline
from jaxmind.jobs.workloads import TEMPERATURE, Run, Workload
from jaxmind.sampling_params import SamplingParams

_TURBOMIND_NAMES = {
    "dtype": "dtype",
    "tensor_parallel_size": "tp",
    "data_parallel_size": "dp",
    "max_model_len": "session_len",
    "quant_policy": "quant_policy",
    "model_format": "model_format",
    "hf_overrides": "hf_overrides",
    "revision": "revision",
    "download_dir": "download_dir",
}


class Door(NamedTuple):
    max_len: int
    run: Run


@contextmanager
def open_llm(model: str | os.PathLike[str], settings: Mapping[str, Any]) -> Iterator[Door]:
    def run(workload: Workload) -> list[int]:
        params = [SamplingParams(TEMPERATURE, n, **workload.sampling) for n in workload.output_lens]
        outputs = llm.generate(workload.prompts, params, use_tqdm=False)
        _raise_the_first([output.error for output in outputs if output.error])
        return [len(output.token_ids) for output in outputs]

    with LLM(model, **settings) as llm:
        yield Door(llm.max_model_len, run)


@contextmanager
def open_pipeline(model: str | os.PathLike[str], settings: Mapping[str, Any]) -> Iterator[Door]:
    def run(workload: Workload) -> list[int]:
        sampling: Any = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0}
        sampling |= workload.sampling
        configs = [GenerationConfig(max_new_tokens=n, **sampling) for n in workload.output_lens]
        responses = pipe(workload.prompts, configs)
        _raise_the_first([r.text for r in responses if r.finish_reason == "error"])
        return [response.generate_token_len for response in responses]

    renamed = {new: settings[old] for old, new in _TURBOMIND_NAMES.items() if old in settings}
    rest = {name: value for name, value in settings.items() if name not in _TURBOMIND_NAMES}
    with pipeline(model, TurbomindEngineConfig(**renamed), **rest) as pipe:
        yield Door(pipe.engine.dispatcher.intake.length_limit.tokens, run)


def _raise_the_first(errors: list[str]) -> None:
    if errors:
        raise ValueError(f"{len(errors)} requests failed: {errors[0]}")
