"""Times the host's own work in a decode step: scheduling, packing and taking in the results.

Usage: python scripts/bench_host.py   (needs no GPU: the device's time is left out)
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

from jaxmind import LLM, SamplingParams
from jaxmind._package import CONFIGS

TINY = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "vocab_size": 512}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
BURST = 4  # As on a GPU.


def millis_per_step(running: int, waiting: int) -> float:
    spent = [0.0]

    def clocked(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = jax.block_until_ready(function(*arguments))
            spent[-1] += time.perf_counter() - start
            return result

        return call

    settings: Any = {"max_num_seqs": running, "decode_burst": BURST, "hf_overrides": TINY}
    with LLM(CONFIGS / "models" / "0.6b", load_format="dummy", **settings) as llm:
        for index in range(running + waiting):
            llm.add_request([index % 512, index // 512], SamplingParams(0.6, 400, ignore_eos=True))
        for _ in range(4):
            llm.step()
        # The whole step, less the call of the compiled program, which is JAX's work.
        programs: Any = llm._client.cores[0].runner.programs
        programs.compiled = {key: clocked(program) for key, program in programs.compiled.items()}
        steps = []
        for _ in range(40):
            spent.append(0)
            start = time.perf_counter()
            llm.step()
            steps.append(time.perf_counter() - start - spent[-1])
    return statistics.median(steps) * 1e3


if __name__ == "__main__":
    for running, waiting in ((64, 0), (256, 0), (1024, 0), (256, 100_000)):
        took = millis_per_step(running, waiting)
        print(f"{running} running, {waiting:,} waiting: {took:.2f} ms for {BURST} tokens each")
