"""Times the host's own work for one step of four tokens a row, without the device's.

"loop" is how long the step holds the engine's thread: scheduling, packing and updating. "outputs"
is the output thread's share, such as detokenizing. Both are the thread's CPU time, less its calls
of compiled programs, and the median of 40 steps.

Usage: python scripts/bench_host.py   (needs no GPU)
"""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmind import LLM, SamplingParams
from jaxmind.engine.collector import Collector
from jaxmind.request import Request

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # For its tokenizer.
VOCAB, BURST, STEPS = 2048, 4, 40  # The burst is a GPU's.
TINY = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "vocab_size": VOCAB}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1}
TINY |= {"max_position_embeddings": 131072}


class Case(NamedTuple):
    name: str
    rows: int = 1024
    waiting: int = 0
    logprobs: int | None = None
    streaming: bool = False
    context: int = 4096


CASES = [
    Case("64 rows", rows=64),
    Case("256 rows", rows=256),
    Case("256 rows, 100,000 waiting", rows=256, waiting=100_000),
    Case("1,024 rows"),
    Case("1,024 rows, logprobs=0", logprobs=0),
    Case("1,024 rows, logprobs=0, streamed", logprobs=0, streaming=True),
    Case("1,024 rows, 128k context", context=131072),
]


class Clock:
    """Adds up the CPU time that the calling threads spend in the functions that it wraps."""

    def __init__(self) -> None:
        self._seconds = 0.0

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            start = time.thread_time()
            result = function(*arguments)
            self._seconds += time.thread_time() - start
            return result

        return timed

    def take_millis(self) -> float:
        seconds, self._seconds = self._seconds, 0.0
        return seconds * 1e3


def finished(program: Callable[..., Any]) -> Callable[..., Any]:
    """Or a CPU would run the program while the loop is timed, and slow it."""
    return lambda *arguments: jax.block_until_ready(program(*arguments))


def measure(case: Case) -> tuple[float, float]:
    """Milliseconds in the engine's loop, and in the output thread."""
    settings: Any = {"max_num_seqs": case.rows, "max_model_len": case.context}
    settings |= {"decode_burst": BURST, "num_kvcache_blocks": 4 * case.rows, "hf_overrides": TINY}
    with LLM(MODEL, load_format="dummy", **settings) as llm:
        params = SamplingParams(0.6, 1000, ignore_eos=True, logprobs=case.logprobs)
        rng, collector = np.random.default_rng(0), Collector(llm._client)
        for _ in range(case.rows + case.waiting):
            # Of many lengths, so that some row crosses a page in most steps.
            prompt = rng.integers(VOCAB, size=rng.integers(2, 256)).tolist()
            states = llm._inputs.process(Request(prompt, params, streaming=case.streaming))
            collector.submit([states], background=False)
        while llm.step()[1] != -case.rows * BURST:
            pass

        loop, programs, outputs = Clock(), Clock(), Clock()
        replica: Any = llm._client.replicas[0]
        compiled = replica.core.runner.programs.compiled
        compiled.update({key: programs.wrap(finished(each)) for key, each in compiled.items()})
        replica._step = loop.wrap(replica._step)
        replica.outputs._process = outputs.wrap(replica.outputs._process)
        times = []
        for _ in range(STEPS):
            llm.step()
            times.append((loop.take_millis() - programs.take_millis(), outputs.take_millis()))
            list(collector.ready())
    in_loop, in_outputs = map(statistics.median, zip(*times, strict=True))
    return in_loop, in_outputs


if __name__ == "__main__":
    for case in CASES:
        in_loop, in_outputs = measure(case)
        print(f"{case.name}: loop {in_loop:.2f} ms, outputs {in_outputs:.2f} ms", flush=True)
