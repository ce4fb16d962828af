"""jaxmind beside transformers on this machine's CPU, in float32. Needs the `test` extra.

Usage: python scripts/compare_cpu.py [MODEL]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
import torch
import transformers

from jaxmind import LLM, SamplingParams

PROMPT_LEN, OUTPUT_LEN, ROUNDS = 32, 64, 3


def seconds_to_first_token(model: str, program_cache: str) -> float:
    command = [sys.executable, "-m", "jaxmind", "generate", model, "--prompt", "Hello, my name is"]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": program_cache}
    start = time.perf_counter()
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        assert process.stdout
        if not process.stdout.read(1):
            sys.exit(f"{' '.join(command)} printed nothing")
        seconds = time.perf_counter() - start
        process.communicate()
    return seconds


def compare_throughput(model: str) -> None:
    ours = LLM(model)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def with_jaxmind(prompts: np.ndarray) -> None:
        ours.generate(prompts, SamplingParams(0, OUTPUT_LEN, ignore_eos=True), use_tqdm=False)

    def with_transformers(prompts: np.ndarray) -> None:
        ids = torch.tensor(prompts)
        lengths = {"min_new_tokens": OUTPUT_LEN, "max_new_tokens": OUTPUT_LEN}
        theirs.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)

    rng = np.random.default_rng(0)
    for batch in (1, 32):
        rates: dict[str, list[float]] = {"jaxmind": [], "transformers": []}
        for _ in range(1 + ROUNDS):  # The first round warms up.
            prompts = rng.integers(100, 10000, (batch, PROMPT_LEN))
            for name, run in zip(rates, (with_jaxmind, with_transformers), strict=True):
                start = time.perf_counter()
                run(prompts)
                rates[name].append(batch * OUTPUT_LEN / (time.perf_counter() - start))
        medians = (f"{name} {statistics.median(seen[1:]):.1f}" for name, seen in rates.items())
        print(f"Batch {batch}, tokens/s: {', '.join(medians)}")


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "warm"):
            seconds = seconds_to_first_token(name, cache)
            print(f"First token, {state} compilation cache: {seconds:.1f} s")
    compare_throughput(name)
