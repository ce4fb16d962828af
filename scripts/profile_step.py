"""Where a step's time goes: the GPU's kernels, summed by name, while a fixed batch decodes.

Usage: python scripts/profile_step.py SHAPE ROWS:CONTEXT...   (as in 8b 1:400 256:900)
"""

import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from jaxmind import LLM, SamplingParams
from jaxmind.shipped import CONFIGS


def print_kernels(work: Callable[[], float]) -> None:
    """`work` returns how many forward passes it has run."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            passes = work()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.pb"))))
    micros: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    for plane in profile.planes:
        if "GPU" in plane.name:
            for event in (event for line in plane.lines for event in line.events):
                name = re.sub(r"[._]\d+$", "", event.name)[:48]
                micros[name] += event.duration_ns / 1e3 / passes
                launches[name] += 1
    print(f"{micros.total():9.0f} us {launches.total() / passes:5.0f} x  in all, per pass")
    for name, spent in micros.most_common(16):
        print(f"{spent:9.0f} us {launches[name] / passes:5.0f} x  {name}")


def profile_decode(llm: LLM, rows: int, context: int) -> None:
    for prompt in np.random.default_rng().integers(0, 10000, (rows, context)):
        llm.add_request(prompt, SamplingParams(0.6, 96, ignore_eos=True))
    while llm.step()[1] > 0:
        pass
    print(f"{rows} rows of {context} tokens")
    # Neither end of the trace is idle, so it spans about as many steps as are read.
    print_kernels(lambda: -sum(llm.step()[1] for _ in range(8)) / rows)
    while not llm.is_finished():
        llm.step()


if __name__ == "__main__":
    shape, *batches = sys.argv[1:]
    with LLM(CONFIGS / "models" / shape, load_format="dummy") as llm:
        for batch in batches:
            profile_decode(llm, *map(int, batch.split(":")))
