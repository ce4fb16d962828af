"""The benchmark's workloads. `mixed` has exactly the requests of nano-vllm's own benchmark."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxmind.validation import check_names

KINDS = ("mixed", "single", "prefill", "filtered", "schema")
BASIC_KINDS = KINDS[:3]  # These need nothing but a temperature, so every engine runs them.
SHAPES = ("0.6b", "8b", "8b-int4", "30b-a3b")
STANDARD = ("mixed-0.6b", "single-0.6b", "mixed-8b", "single-8b", "prefill-8b", "single-8b-int4")
HIGHEST_ID = 10000
TEMPERATURE = 0.6

_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
_ENDLESS = {"type": "array", "items": _PERSON, "minItems": 256}
_VARIANTS: dict[str, dict[str, Any]] = {
    "filtered": {"ignore_eos": True, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": _ENDLESS}}},
}


@dataclass(frozen=True)
class Workload:
    prompts: list[list[int]]
    output_lens: list[int]
    counts_input: bool = False
    sampling: Mapping[str, Any] = field(default_factory=lambda: {"ignore_eos": True})

    @property
    def tokens(self) -> int:
        """The tokens that count as throughput: input for prefill, and otherwise output."""
        return sum(map(len, self.prompts)) if self.counts_input else sum(self.output_lens)

    def shifted(self, by: int) -> "Workload":
        """The same lengths, on prompts that share no prefix with these."""
        return replace(self, prompts=[[(t + by) % HIGHEST_ID for t in p] for p in self.prompts])

    def for_warm_up(self, *, full_length: bool) -> "Workload":
        """A workload to run before timing this one. Its prompts differ, to avoid cache hits."""
        other = self.shifted(1)
        if full_length:
            return other
        # Shorten the outputs but keep every prompt, since some engines compile for each shape.
        return replace(other, output_lens=[min(16, length) for length in self.output_lens])


Run = Callable[[Workload], list[int]]  # Returns each output's length.


def check_workloads(names: Sequence[str], *, with_shape: bool) -> None:
    valid = [f"{kind}-{shape}" for kind in KINDS for shape in SHAPES] if with_shape else KINDS
    check_names(names, valid, "workload")
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{twice[0]} would find its prompts cached the second time: name it once")


def kind_of(name: str) -> str:
    return name.partition("-")[0]


def shape_of(name: str) -> str:
    return name.partition("-")[2]


def make_workload(kind: str) -> Workload:
    if kind in _VARIANTS:
        mixed = make_workload("mixed").shifted(2 * KINDS.index(kind))
        return replace(mixed, sampling=_VARIANTS[kind])
    # Each kind has its own seed, so that none hits the prefix cache of another.
    rng = random.Random(KINDS.index(kind))

    def prompt(length: int) -> list[int]:
        return [rng.randint(0, HIGHEST_ID) for _ in range(length)]

    if kind == "mixed":
        prompts = [prompt(rng.randint(100, 1024)) for _ in range(256)]
        return Workload(prompts, [rng.randint(100, 1024) for _ in prompts])
    if kind == "single":
        return Workload([prompt(128)], [512])
    assert kind == "prefill"
    return Workload([prompt(2048) for _ in range(64)], [1] * 64, counts_input=True)
