"""The benchmark's workloads. `mixed` draws the very requests of nano-vllm's own benchmark."""

import random
from dataclasses import dataclass

KINDS = ("mixed", "single", "prefill")
SHAPES = ("0.6b", "8b", "8b-int4")
STANDARD = ("mixed-0.6b", "single-0.6b", "mixed-8b", "single-8b", "prefill-8b")
HIGHEST_ID = 10000


@dataclass(frozen=True)
class Workload:
    prompts: list[list[int]]
    output_lens: list[int]
    counts_input: bool = False

    @property
    def tokens(self) -> int:
        """What the rate is counted in."""
        return sum(map(len, self.prompts)) if self.counts_input else sum(self.output_lens)

    def rehearsal(self, *, whole: bool) -> "Workload":
        """The same lengths, or a short sample of them, on prompts that share no prefix."""
        prompts = [[(token + 1) % HIGHEST_ID for token in prompt] for prompt in self.prompts]
        if whole:
            return Workload(prompts, self.output_lens)
        return Workload(prompts[:8], [min(16, length) for length in self.output_lens[:8]])


def make_workload(kind: str) -> Workload:
    rng = random.Random(KINDS.index(kind))  # Distinct, or one would hit another's cached pages.

    def prompt(length: int) -> list[int]:
        return [rng.randint(0, HIGHEST_ID) for _ in range(length)]

    if kind == "mixed":
        prompts = [prompt(rng.randint(100, 1024)) for _ in range(256)]
        return Workload(prompts, [rng.randint(100, 1024) for _ in prompts])
    if kind == "single":
        return Workload([prompt(128)], [512])
    assert kind == "prefill"
    return Workload([prompt(2048) for _ in range(64)], [1] * 64, counts_input=True)
