"""Times workloads through the public API, and sets each against its roofline."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import jax

from jaxmind.api.llm import LLM
from jaxmind.checkpoint.source import Source
from jaxmind.config import EngineConfig
from jaxmind.jobs.roofline import Ceilings, measure_ceilings, roofline_seconds
from jaxmind.jobs.workloads import KINDS, SHAPES, Workload, make_workload
from jaxmind.models.families import read_spec
from jaxmind.runtime.devices import choose_dtype, start_backend
from jaxmind.sampling_params import SamplingParams
from jaxmind.shipped import CONFIGS
from jaxmind.validation import check_names


@dataclass(frozen=True)
class Result:
    workload: str
    tokens: int
    seconds: float
    roofline_seconds: float
    startup_seconds: float
    device: str
    ceilings: Ceilings


def run_benchmarks(
    names: Sequence[str], model: str | None, settings: Mapping[str, Any]
) -> Iterator[Result]:
    """Names are like `mixed-8b`, run on random weights; or, with a `model`, like `mixed`."""
    valid = KINDS if model else [f"{kind}-{shape}" for kind in KINDS for shape in SHAPES]
    check_names(names, valid, "workload")
    settings = dict(settings) if model else {"load_format": "dummy", **settings}
    config = EngineConfig.from_keywords(settings)

    for shape, group in groupby(names, lambda name: name.partition("-")[2]):
        path = model or CONFIGS / "models" / shape
        hf_config = Source.find(path, config.revision, config.download_dir).read_json("config.json")
        spec = read_spec(hf_config)
        start_backend(config.gpu_memory_utilization)
        device = jax.local_devices()[0]
        dtype, on_cpu = choose_dtype(config.dtype, hf_config, device), device.platform == "cpu"
        one = measure_ceilings(device, dtype)
        shares = 1 if on_cpu else config.tensor_parallel_size  # Virtual devices share the cores.
        ceilings = Ceilings(one.bytes_per_second * shares, one.flops_per_second * shares)

        start = time.perf_counter()
        with LLM(path, **settings) as llm:
            startup = time.perf_counter() - start
            for name in group:
                workload = make_workload(name.partition("-")[0])
                # An engine that compiles on first use must meet every bucket beforehand.
                lazy = config.enforce_eager or on_cpu
                time_workload(llm, workload.rehearsal(whole=lazy))
                seconds = time_workload(llm, workload)
                floor = roofline_seconds(workload, spec, dtype.itemsize, ceilings)
                yield Result(
                    name, workload.tokens, seconds, floor, startup, device.device_kind, ceilings
                )


def time_workload(llm: LLM, workload: Workload) -> float:
    longest = max(len(p) + n for p, n in zip(workload.prompts, workload.output_lens, strict=True))
    if longest > llm.max_model_len:
        raise ValueError(
            f"this workload needs max_model_len={longest}, and it is {llm.max_model_len}"
        )
    params = [SamplingParams(0.6, length, ignore_eos=True) for length in workload.output_lens]
    start = time.perf_counter()
    outputs = llm.generate(workload.prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    if errors := [output.error for output in outputs if output.error]:
        raise ValueError(f"{len(errors)} requests failed: {errors[0]}")
    return seconds
