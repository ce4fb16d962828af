"""Times workloads through the public API, and sets each against its roofline."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import jax

from jaxmind.checkpoint.finding import find_model
from jaxmind.config import EngineConfig
from jaxmind.jobs.doors import Door, open_llm, open_pipeline
from jaxmind.jobs.roofline import Ceilings, measure_ceilings, roofline_seconds
from jaxmind.jobs.workloads import KINDS, SHAPES, Workload, make_workload
from jaxmind.models.families import read_spec
from jaxmind.runtime.devices import MAX_FRACTION, choose_dtype, start_backend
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
    names: Sequence[str], model: str | None, settings: Mapping[str, Any], *, pipeline: bool = False
) -> Iterator[Result]:
    """Names are like `mixed-8b`, run on random weights; or, with a `model`, like `mixed`."""
    valid = KINDS if model else [f"{kind}-{shape}" for kind in KINDS for shape in SHAPES]
    check_names(names, valid, "workload")
    settings = dict(settings) if model else {"load_format": "dummy", **settings}
    config = EngineConfig.from_keywords(settings)

    for shape, group in groupby(names, lambda name: name.partition("-")[2]):
        path = model or CONFIGS / "models" / shape
        _, hf_config = find_model(path, config)
        spec = read_spec(hf_config)
        # As the front door would have.
        start_backend(
            MAX_FRACTION if pipeline else config.gpu_memory_utilization, preallocate=not pipeline
        )
        device = jax.local_devices()[0]
        dtype, on_cpu = choose_dtype(config.dtype, hf_config, device), device.platform == "cpu"
        one = measure_ceilings(device, dtype)
        # Virtual devices share the cores.
        shares = 1 if on_cpu else config.tensor_parallel_size * config.data_parallel_size
        ceilings = Ceilings(one.bytes_per_second * shares, one.flops_per_second * shares)

        start = time.perf_counter()
        with (open_pipeline if pipeline else open_llm)(path, settings) as door:
            startup = time.perf_counter() - start
            for name in group:
                workload = make_workload(name.partition("-")[0])
                # An engine that compiles on first use must meet every bucket beforehand.
                lazy = config.enforce_eager or on_cpu
                time_workload(door, workload.rehearsal(whole=lazy))
                seconds = time_workload(door, workload)
                floor = roofline_seconds(
                    workload, spec, dtype.itemsize, ceilings, config.quant_policy
                )
                yield Result(
                    name, workload.tokens, seconds, floor, startup, device.device_kind, ceilings
                )


def time_workload(door: Door, workload: Workload) -> float:
    longest = max(len(p) + n for p, n in zip(workload.prompts, workload.output_lens, strict=True))
    if longest > door.max_len:
        raise ValueError(f"this workload needs max_model_len={longest}, and it is {door.max_len}")
    start = time.perf_counter()
    errors = door.run(workload)
    seconds = time.perf_counter() - start
    if errors:
        raise ValueError(f"{len(errors)} requests failed: {errors[0]}")
    return seconds
