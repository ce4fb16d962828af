"""Runs a workload through either front door, with the same sampling."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from jaxmind.api.llm import LLM
from jaxmind.api.turbomind.engine_config import TurbomindEngineConfig
from jaxmind.api.turbomind.generation_config import GenerationConfig
from jaxmind.api.turbomind.pipeline import pipeline
from jaxmind.jobs.workloads import Workload
from jaxmind.sampling_params import SamplingParams

_TEMPERATURE = 0.6
_TURBOMIND_NAMES = {
    "dtype": "dtype",
    "tensor_parallel_size": "tp",
    "data_parallel_size": "dp",
    "max_model_len": "session_len",
    "quant_policy": "quant_policy",
    "model_format": "model_format",
    "revision": "revision",
    "download_dir": "download_dir",
}


class Door(NamedTuple):
    max_len: int
    run: Callable[[Workload], list[str]]  # Returns the errors.


@contextmanager
def open_llm(model: str | os.PathLike[str], settings: Mapping[str, Any]) -> Iterator[Door]:
    def run(workload: Workload) -> list[str]:
        params = [SamplingParams(_TEMPERATURE, n, ignore_eos=True) for n in workload.output_lens]
        outputs = llm.generate(workload.prompts, params, use_tqdm=False)
        return [output.error for output in outputs if output.error]

    with LLM(model, **settings) as llm:
        yield Door(llm.max_model_len, run)


@contextmanager
def open_pipeline(model: str | os.PathLike[str], settings: Mapping[str, Any]) -> Iterator[Door]:
    def run(workload: Workload) -> list[str]:
        sampling: Any = {"do_sample": True, "temperature": _TEMPERATURE, "top_k": 0}
        configs = [
            GenerationConfig(max_new_tokens=n, ignore_eos=True, **sampling)
            for n in workload.output_lens
        ]
        return [r.text for r in pipe(workload.prompts, configs) if r.finish_reason == "error"]

    renamed = {new: settings[old] for old, new in _TURBOMIND_NAMES.items() if old in settings}
    rest = {name: value for name, value in settings.items() if name not in _TURBOMIND_NAMES}
    with pipeline(model, TurbomindEngineConfig(**renamed), **rest) as pipe:
        yield Door(pipe.engine.dispatcher.intake.limit.tokens, run)
