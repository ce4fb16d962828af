"""Times what speculation costs, apart from what it gains: tokens are random, so no draft is kept.

"verify" is a pass that verifies every row's drafts, in plain passes of the same rows. "backed off"
is the time of a whole answer under the default back-off, against none. Prompts are not timed.

Usage: python scripts/bench_speculation.py [MODEL] [--rows 1 4 8] [--drafts 4] [--tokens 512]
MODEL is a folder or a hub id, by default the 8b shape. Its weights are random.
"""

import argparse
import time
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from jaxmind import LLM, SamplingParams
from jaxmind._package import CONFIGS
from jaxmind.speculative_config import SpeculativeConfig

PROMPT_LEN, REPEATS = 128, 3
TEMPERATURE = 100.0  # Every token is then about as likely as any other.


class Timing(NamedTuple):
    seconds: float
    draft_tokens: int
    accepted_draft_tokens: int


def time_decoding(llm: LLM, rows: int, tokens: int) -> Timing:
    """The best of a few runs, less the time of the prompts and their first tokens."""
    rng = np.random.default_rng(rows)

    def run(length: int) -> Timing:
        prompts = rng.integers(0, 256, (rows, PROMPT_LEN)).tolist()
        params = SamplingParams(TEMPERATURE, length, ignore_eos=True)
        before, start = llm.metrics(), time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        seconds, after = time.perf_counter() - start, llm.metrics()
        drafted = after.draft_tokens - before.draft_tokens
        return Timing(seconds, drafted, after.accepted_draft_tokens - before.accepted_draft_tokens)

    run(1 + tokens)  # On a CPU, this compiles.
    first, whole = (min(run(length) for _ in range(REPEATS)) for length in (1, 1 + tokens))
    return whole._replace(seconds=whole.seconds - first.seconds)


def measure(
    model: str, rows: list[int], tokens: int, drafting: Any, **settings: Any
) -> list[Timing]:
    with LLM(model, load_format="dummy", speculative_config=drafting, **settings) as llm:
        return [time_decoding(llm, count, tokens) for count in rows]


def compare(
    model: str, rows: list[int], drafts: int, tokens: int, method: str = "suffix", **settings: Any
) -> dict[str, list[Timing]]:
    """One engine at a time, since each takes the device's memory."""
    default = {"method": method, "num_speculative_tokens": drafts}
    timings = {"plain": measure(model, rows, tokens, None, **settings)}
    timings["backed off"] = measure(model, rows, tokens, default, **settings)
    # A match of no tokens is always found, so each row has all its drafts in every pass.
    with mock.patch.object(SpeculativeConfig, "match_lengths", (0, 16)):
        always = default | {"adaptive": False, "disable_by_batch_size": max(rows)}
        timings["verify"] = measure(model, rows, tokens, always, **settings)
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=str(CONFIGS / "models" / "8b"))
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 8])
    parser.add_argument("--drafts", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--method", default="suffix")
    asked = parser.parse_args()
    timings = compare(**vars(asked), max_num_seqs=max(asked.rows))
    for index, rows in enumerate(asked.rows):
        plain = timings["plain"][index].seconds
        print(f"{rows} rows: a plain pass takes {1000 * plain / asked.tokens:.2f} ms")
        for name in ("verify", "backed off"):
            seconds, drafted, accepted = timings[name][index]
            each = drafted / (rows * asked.tokens)
            print(f"  {name}: {seconds / plain:.3f}x, {each:.2f} drafts a token, {accepted} kept")


if __name__ == "__main__":
    main()
