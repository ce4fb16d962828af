"""Runs a workload through either front door, with the same sampling."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, NamedTuple

from jaxmind.api.llm import LLM
from jaxmind.jobs.workloads import TEMPERATURE, Run, Workload
from jaxmind.lmdeploy.engine_config import OWN_SETTINGS, TurbomindEngineConfig
from jaxmind.lmdeploy.generation_config import GenerationConfig
from jaxmind.lmdeploy.pipeline import pipeline
from jaxmind.sampling_params import SamplingParams

_TURBOMIND_NAMES = {
    "tensor_parallel_size": "tp",
    "data_parallel_size": "dp",
    "max_model_len": "session_len",
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "max_prefill_token_num",
    "kvcache_block_size": "cache_block_seq_len",
    "kvcache_memory_fraction": "cache_max_entry_count",
    "num_kvcache_blocks": "cache_max_entry_count",
    "async_scheduling": "async_",
}
_SIZE_THE_POOL = "size the KV pool with --kvcache-memory-fraction, below 1, or --num-kvcache-blocks"
_PIPELINE_REMEDIES = {
    "gpu_memory_utilization": _SIZE_THE_POOL,
    "kv_cache_memory_bytes": _SIZE_THE_POOL,
    "kvcache_memory_fraction": _SIZE_THE_POOL,
}


class BenchEngine(NamedTuple):
    max_len: int
    run: Run


@contextmanager
def open_llm(model: str | os.PathLike[str], settings: Mapping[str, Any]) -> Iterator[BenchEngine]:
    def run(workload: Workload) -> list[int]:
        params = [SamplingParams(TEMPERATURE, n, **workload.sampling) for n in workload.output_lens]
        outputs = llm.generate(workload.prompts, params, use_tqdm=False)
        _raise_the_first([output.error for output in outputs if output.error])
        return [len(output.token_ids) for output in outputs]

    with LLM(model, **settings) as llm:
        yield BenchEngine(llm.max_model_len, run)


@contextmanager
def open_pipeline(
    model: str | os.PathLike[str], settings: Mapping[str, Any]
) -> Iterator[BenchEngine]:
    def run(workload: Workload) -> list[int]:
        sampling: Any = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0}
        sampling |= workload.sampling
        configs = [GenerationConfig(max_new_tokens=n, **sampling) for n in workload.output_lens]
        responses = pipe(workload.prompts, configs)
        _raise_the_first([r.error_message for r in responses if r.error_message])
        return [response.generate_token_len for response in responses]

    backend_config, keywords = pipeline_arguments(settings)
    with pipeline(model, backend_config, **keywords) as pipe:
        yield BenchEngine(pipe.engine.dispatcher.inputs.length_limit.tokens, run)


def pipeline_arguments(settings: Mapping[str, Any]) -> tuple[TurbomindEngineConfig, dict[str, Any]]:
    """What asks `pipeline` for these settings of `LLM`'s: its backend_config, and its keywords."""
    known = {field.name for field in fields(TurbomindEngineConfig)}
    backend, keywords = {}, {}
    for name, value in settings.items():
        # TurboMind would read a cache_max_entry_count of 1 as one block.
        is_whole_memory = name == "kvcache_memory_fraction" and value == 1
        if name in OWN_SETTINGS:
            keywords[name] = value
        elif name == "allow_long_max_model_len" and value:
            continue  # A pipeline always allows it.
        elif (renamed := _TURBOMIND_NAMES.get(name, name)) in known and not is_whole_memory:
            backend[renamed] = value
        else:
            remedy = _PIPELINE_REMEDIES.get(name, "leave it out")
            raise ValueError(f"--pipeline has no setting for {name}={value!r}: {remedy}")
    return TurbomindEngineConfig(**backend), keywords


def _raise_the_first(errors: list[str]) -> None:
    if errors:
        raise ValueError(f"{len(errors)} requests failed: {errors[0]}")
