"""How many drafts a real model accepts, and what that gains on this machine.

Usage: python scripts/bench_acceptance.py [MODEL [METHOD]]
"""

import statistics
import sys
import time

from jaxmind import LLM, SamplingParams

ROUNDS = 3
PASSAGES = (
    "The ferry leaves the harbour at seven every morning and reaches the island about an hour "
    "later. Most of the pasengers are teachers and nurses who work there during the week. In "
    "winter the crossing is often rough, and the captain sometimes waits for the wind to drop. "
    "A small cafe on the upper deck sells tea, soup and fresh bread. Bicycles travel for free, "
    "but cars must be booked a day in advance. The last boat returns at nine in the evning, and "
    "anyone who misses it has to spend the night at the only hotel in the village.",
    "To repot a houseplant, first water it well and let it stand for an hour. Choose a new pot "
    "that is only slightly wider than the old one, and make sure that it has a hole in the botom. "
    "Turn the plant on its side and ease it out without pulling on the stem. Loosen the roots "
    "with your fingers, and cut away any that are soft or black. Fill the gaps with fresh soil, "
    "press it down gently, and water again. Keep the plant out of direct sunlite for a week.",
    "The library will be closed from Monday to Thursday while the heating system is replaced. "
    "Books that are due during this time can be returned the folowing week without a fine. The "
    "box beside the main entrance will stay open day and night. Reading groups will meet in the "
    "town hall instead, at their usual times. Members can still borrow electronic books through "
    "the website. We are sorry for the inconvenence, and look forward to a warmer winter.",
)
EDITS = [f"Copy this text, and correct its spelling.\n\n{passage}" for passage in PASSAGES]
PROBLEMS = [
    "A train travels 180 km in 3 hours, and then 100 km in 2 hours. What is its average speed? "
    "Think step by step.",
    "Write a Python function that tests whether a number is prime, and explain it.",
]
TOPICS = [
    "Write a short story about a lighthouse keeper.",
    "Explain why the seasons change.",
    "Describe a walk through a city at night.",
]
WORKLOADS = {
    "editing": (EDITS, SamplingParams(temperature=0, max_tokens=160)),
    "eight samples": (PROBLEMS, SamplingParams(temperature=0.6, max_tokens=192, n=8, seed=0)),
    "prose": (TOPICS, SamplingParams(temperature=0.8, max_tokens=160, seed=0)),
}


def run(llm: LLM, prompts: list[str], params: SamplingParams) -> tuple[list[list[int]], float]:
    """One prompt at a time. Returns each sample's tokens, and the seconds for all."""
    llm.reset_prefix_cache()
    began = time.perf_counter()
    chats = ([{"role": "user", "content": prompt}] for prompt in prompts)
    outputs = [output for chat in chats for output in llm.chat(chat, params, use_tqdm=False)]
    seconds = time.perf_counter() - began
    return [list(sample.token_ids) for output in outputs for sample in output.samples], seconds


def start(model: str, **speculative_config: object) -> LLM:
    config = speculative_config or None
    return LLM(model, max_model_len=2048, max_num_seqs=8, speculative_config=config)


def report_acceptance(model: str, method: str) -> None:
    """Without the back-off, which would count only the drafts that are likely to be accepted."""
    with start(model, method=method, adaptive=False) as llm:
        for name, workload in WORKLOADS.items():
            before = llm.metrics()
            tokens = sum(map(len, run(llm, *workload)[0]))
            drafts = llm.metrics().draft_tokens - before.draft_tokens
            accepted = llm.metrics().accepted_draft_tokens - before.accepted_draft_tokens
            print(
                f"{name}: {accepted} of {drafts} drafts accepted, "
                f"{tokens / (tokens - accepted):.2f} tokens for each pass of a sequence"
            )


def report_speed(model: str, method: str) -> None:
    with start(model) as plain, start(model, method=method) as drafting:
        for name, workload in WORKLOADS.items():
            is_same = run(drafting, *workload)[0] == run(plain, *workload)[0]  # This compiles.
            gains = [run(plain, *workload)[1] / run(drafting, *workload)[1] for _ in range(ROUNDS)]
            spread = f"{min(gains):.2f} to {max(gains):.2f}"
            tokens = "the same tokens" if is_same else "other tokens"
            print(f"{name}: {statistics.median(gains):.2f}x as fast ({spread}), {tokens}")


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", method: str = "suffix") -> None:
    report_acceptance(model, method)
    report_speed(model, method)


if __name__ == "__main__":
    main(*sys.argv[1:])
