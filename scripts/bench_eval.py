"""Times scoring four choices against one, and lm-eval's requests on our backend and on `hf`.

Usage: python scripts/bench_eval.py [MODEL]   (needs the extra integration-test)
"""

import random
import statistics
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM

from jaxmind import LLM
from jaxmind.integrations.lm_eval import JaxmindLM

rng = random.Random(0)


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def time_choices(llm: LLM, choices: int) -> float:
    context = rng.choices(range(1000), k=1000)
    continuations = [rng.choices(range(1000), k=5) for _ in range(choices)]
    return seconds(llm.score, context, continuations, False)


def questions(count: int) -> list[Any]:
    """Multiple-choice requests: five shared examples, then a question, with four answers each."""

    def ask() -> str:
        a, b = rng.randrange(100), rng.randrange(100)
        return f"Question: A town has {a} owls and gets {b} more. How many has it now?\nAnswer:"

    shots = "".join(f"{ask()} It has {rng.randrange(200)} owls\n\n" for _ in range(5))
    contexts = [shots + ask() for _ in range(count)]
    pairs = [(c, f" It has {n} owls") for c in contexts for n in rng.sample(range(200), 4)]
    return [SimpleNamespace(args=pair) for pair in pairs]


if __name__ == "__main__":
    model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    with LLM(model, dtype="float32") as llm:
        rounds = [(time_choices(llm, 1), time_choices(llm, 4)) for _ in range(4)][1:]
        one, four = map(statistics.median, zip(*rounds, strict=True))
        print(f"After 1,000 tokens: one choice {one:.2f} s, four {four:.2f} s, {four / one:.2f}x")
    requests = questions(50)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ours = JaxmindLM(model, dtype="float32")
    theirs = HFLM(model, dtype="float32", batch_size=8, device=device)
    for name, backend in (("jaxmind, compiling included", ours), ("hf", theirs)):
        print(f"{len(requests)} requests, {name}: {seconds(backend.loglikelihood, requests):.1f} s")
