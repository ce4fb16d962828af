"""Runs a workload through `LLM` or `pipeline`, with the same sampling."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, NamedTuple

from jaxmind.api.llm import LLM
from jaxmind.config import EngineConfig
from jaxmind.jobs.random_adapters import RandomAdapters
from jaxmind.jobs.workloads import TEMPERATURE, Run, Workload
from jaxmind.lmdeploy.engine_config import TurbomindEngineConfig
from jaxmind.lmdeploy.generation_config import GenerationConfig
from jaxmind.lmdeploy.pipeline import pipeline
from jaxmind.sampling_params import SamplingParams
from jaxmind.settings import settings_of

_SIZE_THE_POOL = "size the KV pool with --kvcache-memory-fraction, below 1, or --num-kvcache-blocks"


class BenchEngine(NamedTuple):
    max_len: int
    run: Run
    adapter_update_seconds: float | None = None


@contextmanager
def open_llm(
    model: str | os.PathLike[str],
    settings: Mapping[str, Any],
    adapters: RandomAdapters | None = None,
) -> Iterator[BenchEngine]:
    def run(workload: Workload) -> list[int]:
        params = [SamplingParams(TEMPERATURE, n, **workload.sampling) for n in workload.output_lens]
        choices = adapters.choices(workload.prompts) if adapters else None
        outputs = llm.generate(workload.prompts, params, use_tqdm=False, lora_request=choices)
        _raise_if_any([output.error for output in outputs if output.error])
        return [len(output.token_ids) for output in outputs]

    with LLM(model, **settings) as llm:
        yield BenchEngine(llm.max_model_len, run, adapters.install(llm) if adapters else None)


@contextmanager
def open_pipeline(
    model: str | os.PathLike[str], settings: Mapping[str, Any]
) -> Iterator[BenchEngine]:
    def run(workload: Workload) -> list[int]:
        sampling: Any = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0}
        sampling |= workload.sampling
        if sampling.get("logprobs") == 0:  # Here 0 means none.
            sampling["logprobs"] = 1
        configs = [GenerationConfig(max_new_tokens=n, **sampling) for n in workload.output_lens]
        responses = pipe(workload.prompts, configs)
        _raise_if_any([r.error_message for r in responses if r.error_message])
        return [response.generate_token_len for response in responses]

    backend_config, keywords = pipeline_arguments(settings)
    with pipeline(model, backend_config, **keywords) as pipe:
        yield BenchEngine(pipe.engine.dispatcher.inputs.length_limit.tokens, run)


def pipeline_arguments(settings: Mapping[str, Any]) -> tuple[TurbomindEngineConfig, dict[str, Any]]:
    """Translate `LLM`'s settings into the backend_config and the keywords of `pipeline`."""
    known = {field.name for field in fields(TurbomindEngineConfig)}
    backend, keywords = {}, {}
    for name, value in settings.items():
        declared = settings_of(EngineConfig)[name]
        turbomind_name = declared.lmdeploy_name or name
        # cache_max_entry_count is a share of the free memory, not of all, and 1 means one block.
        means_something_else = name == "gpu_memory_utilization" or (
            name == "kvcache_memory_fraction" and value == 1
        )
        if declared.pipeline_keyword:
            keywords[name] = value
        elif name == "allow_long_max_model_len" and value:
            continue  # A pipeline always allows it.
        elif turbomind_name in known and not means_something_else:
            backend[turbomind_name] = value
        else:
            is_about_pool = declared.sizes_pool or means_something_else
            remedy = _SIZE_THE_POOL if is_about_pool else "leave it out"
            raise ValueError(f"--pipeline has no setting for {name}={value!r}: {remedy}")
    return TurbomindEngineConfig(**backend), keywords


def _raise_if_any(errors: list[str]) -> None:
    if errors:
        raise ValueError(f"{len(errors)} requests failed: {errors[0]}")
