"""Times workloads through the public API, and compares each with its roofline."""

import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax

from jaxmind.checkpoint.finding import find_model_or_base
from jaxmind.checkpoint.source import Source
from jaxmind.config import EngineConfig
from jaxmind.jobs.engines import BenchEngine, open_llm, open_pipeline, pipeline_arguments
from jaxmind.jobs.random_adapters import RandomAdapters
from jaxmind.jobs.roofline import Ceilings, measure_ceilings, roofline_seconds
from jaxmind.jobs.workloads import (
    HIGHEST_ID,
    Workload,
    check_workloads,
    kind_of,
    make_workload,
    plan_engines,
)
from jaxmind.models.families import read_spec
from jaxmind.runtime.devices import MAX_FRACTION, choose_dtype, start_backend

_SCHEMA_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ADAPTER_RANK = 32


@dataclass(frozen=True)
class BenchResult:
    engine: str
    workload: str
    device: str
    tokens: int
    seconds: float
    startup_seconds: float
    max_model_len: int
    # Both are None for another engine: measuring the ceilings would start JAX on its GPU.
    roofline_seconds: float | None = None
    ceilings: Ceilings | None = None
    adapter_update_seconds: float | None = None


def run_benchmarks(
    names: Sequence[str],
    model: str | None,
    settings: Mapping[str, Any],
    *,
    pipeline: bool = False,
    adapters: int = 0,
) -> Iterator[BenchResult]:
    """Names are like `mixed-8b`, run on random weights; or, with a `model`, like `mixed`.
    The requests are spread over so many random `adapters`."""
    check_workloads(names, with_shape=not model)
    if adapters:
        if pipeline:
            raise ValueError("--adapters runs through LLM: leave out --pipeline")
        usual = {"max_loras": adapters, "max_lora_rank": _ADAPTER_RANK}
        settings = {**usual, **settings, "enable_lora": True}
    config = EngineConfig.from_keywords(dict(settings))
    if config.lora_modules:
        raise ValueError("no workload chooses among lora_modules: use --lora-path or --adapters")
    if pipeline:
        # Reject bad settings before the slow measurement of the ceilings.
        pipeline_arguments(settings)
        if "score" in map(kind_of, names):
            raise ValueError("--pipeline cannot run score, since it has no prompt_logprobs")
    # Start JAX with the memory settings that `LLM` or `pipeline` would use.
    fraction = MAX_FRACTION if pipeline else config.gpu_memory_utilization
    start_backend(fraction, preallocate=not (pipeline or config.kvcache_memory_fraction))
    device = jax.local_devices()[0]
    on_cpu = device.platform == "cpu"
    # Virtual CPU devices share the same cores, so they count as one.
    num_devices = 1 if on_cpu else config.tensor_parallel_size * config.data_parallel_size

    for plan in plan_engines(names, settings):
        path = model or plan.folder
        assert path
        _, hf_config, _ = find_model_or_base(path, EngineConfig.from_keywords(plan.settings))
        spec, dtype = read_spec(hf_config), choose_dtype(config.dtype, hf_config, device)
        if spec.vocab <= HIGHEST_ID:
            raise ValueError(
                f"the workloads use token ids up to {HIGHEST_ID}, and this model has {spec.vocab}"
            )
        is_fp8 = spec.weight_format.name == "fp8"
        ceilings = measure_ceilings(device, dtype, is_fp8).times(num_devices)

        model_folder = (
            _with_tokenizer(Path(path), config) if plan.needs_tokenizer else nullcontext(path)
        )
        open_engine: Any = open_pipeline if pipeline else open_llm
        if adapters:
            random_adapters = RandomAdapters(spec, adapters, settings["max_lora_rank"])
            open_engine = partial(open_llm, adapters=random_adapters)
        with model_folder as folder:
            start = time.perf_counter()
            with open_engine(folder, plan.settings) as engine:
                startup = time.perf_counter() - start
                for name in plan.names:
                    workload = make_workload(kind_of(name))
                    # If the engine compiles on first use, its warm-up must reach every bucket.
                    seconds = time_workload(
                        engine, workload, compiles_lazily=config.enforce_eager or on_cpu
                    )
                    roofline = roofline_seconds(
                        workload, spec, dtype.itemsize, ceilings, config.quant_policy
                    )
                    figures = workload.tokens, seconds, startup, engine.max_len, roofline, ceilings
                    update = engine.adapter_update_seconds
                    yield BenchResult("jaxmind", name, device.device_kind, *figures, update)


def time_workload(engine: BenchEngine, workload: Workload, *, compiles_lazily: bool) -> float:
    longest = max(len(p) + n for p, n in zip(workload.prompts, workload.output_lens, strict=True))
    if longest > engine.max_len:
        raise ValueError(f"this workload needs max_model_len={longest}, and it is {engine.max_len}")
    engine.run(workload.for_warm_up(full_length=compiles_lazily))
    start = time.perf_counter()
    lengths = engine.run(workload)
    seconds = time.perf_counter() - start
    if lengths != workload.output_lens:
        raise ValueError(f"{sum(lengths):,} tokens came out, not {sum(workload.output_lens):,}")
    return seconds


@contextmanager
def _with_tokenizer(shape: Path, config: EngineConfig) -> Iterator[Path]:
    source = Source.find(_SCHEMA_TOKENIZER, None, config.download_dir).folder
    with tempfile.TemporaryDirectory() as folder:
        for path in (shape / "config.json", *source.glob("tokenizer*.json")):
            shutil.copy(path, folder)
        yield Path(folder)
