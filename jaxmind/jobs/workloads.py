"""The benchmark's workloads. `mixed` has exactly the requests of nano-vllm's own benchmark."""

import math
import random
from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any, NamedTuple

from jaxmind._package import CONFIGS
from jaxmind.validation import check_names

# A kind's place here decides its random numbers, so new ones go last.
KINDS = (
    *("mixed", "single", "prefill", "filtered", "schema"),
    *("few", "some", "rollout", "shared", "score", "long"),
)
BASIC_KINDS = KINDS[:3]
_DENSE_SHAPES = ("0.6b", "8b", "9b", "30b-a3b", "gemma4-26b-a4b", "glm-4.7-flash")
QUANTIZED_SHAPES = (
    *(f"{shape}-fp8" for shape in _DENSE_SHAPES),
    *("8b-int4", "30b-a3b-int4", "gpt-oss-20b"),
)
SHAPES = (*_DENSE_SHAPES, *QUANTIZED_SHAPES)
STANDARD = ("mixed-0.6b", "single-0.6b", "mixed-8b", "single-8b", "prefill-8b", "single-8b-int4")
HIGHEST_ID = 10000
TEMPERATURE = 0.6
_LONG_MAX_LEN = 32768

_REHEARSAL_PROMPT_TOKENS = 32768  # Two full steps of jaxmind or vLLM.
_REHEARSAL_STEPS = 16

_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
_ENDLESS = {"type": "array", "items": _PERSON, "minItems": 256}
# The fields besides the temperature and the length, under the names that vLLM has for them too.
_SAMPLING: dict[str, dict[str, Any]] = {
    "rollout": {"ignore_eos": True, "logprobs": 0},
    "score": {"ignore_eos": True, "prompt_logprobs": 0},
    "filtered": {"ignore_eos": True, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": _ENDLESS}}},
}
# How many requests, and the tokens that each has in and out.
_UNIFORM = {
    "single": (1, 128, 512),
    "few": (8, 512, 512),
    "some": (32, 512, 256),
    "prefill": (64, 2048, 1),
    "score": (32, 2048, 1),
    "long": (2, 32000, 256),
}


@dataclass(frozen=True)
class Workload:
    prompts: list[list[int]]
    output_lens: list[int]
    counts_input: bool = False
    sampling: Mapping[str, Any] = field(default_factory=lambda: {"ignore_eos": True})

    @property
    def tokens(self) -> int:
        """The tokens that count as throughput: input for prefill and scoring, or else output."""
        return sum(map(len, self.prompts)) if self.counts_input else sum(self.output_lens)

    def shifted(self, by: int) -> "Workload":
        """The same lengths, on prompts that share no prefix with these."""
        return replace(self, prompts=[[(t + by) % HIGHEST_ID for t in p] for p in self.prompts])

    def shared_lens(self) -> list[int]:
        """For each prompt, how many leading tokens another request holds too, and for at least as
        long. An ideal engine computes and reads those only once."""
        shared = [0] * len(self.prompts)
        held: list[list[int]] = []  # Sorted, so the longest match is a neighbour.
        for index in sorted(range(len(shared)), key=lambda index: -self.output_lens[index]):
            prompt = self.prompts[index]
            at = bisect(held, prompt)
            neighbours = held[max(0, at - 1) : at + 1]
            matches = (sum(takewhile(bool, map(eq, prompt, other))) for other in neighbours)
            shared[index] = max(matches, default=0)
            held.insert(at, prompt)
        return shared

    def for_warm_up(self, *, full_length: bool) -> "Workload":
        """A workload to run before timing this one. Its prompts differ, to avoid cache hits.

        Short of `full_length`, it has what makes an engine compile: the same sampling, as many
        requests, the same sharing, a full step of prompts, and a batch that shrinks to one row.
        """
        other = self.shifted(1)
        if full_length:
            return other
        computed = sum(map(len, self.prompts)) - sum(self.shared_lens())
        stride, longest = math.ceil(computed / _REHEARSAL_PROMPT_TOKENS), max(self.output_lens)
        lens = [min(n, math.ceil(_REHEARSAL_STEPS * n / longest)) for n in self.output_lens]
        lens[0] = min(self.output_lens[0], _REHEARSAL_STEPS * 3 // 2)
        return replace(other, prompts=[p[::stride] for p in other.prompts], output_lens=lens)


class EnginePlan(NamedTuple):
    """Workloads that share one engine, since starting it takes longer than running them."""

    names: list[str]
    folder: Path | None  # Has the shape's config.json. None if the user has given a model.
    settings: dict[str, Any]  # Under the names that jaxmind and vLLM have in common.

    @property
    def needs_tokenizer(self) -> bool:
        return self.folder is not None and kind_of(self.names[0]) == "schema"


Run = Callable[[Workload], list[int]]  # Returns each output's length.


def check_workloads(names: Sequence[str], *, with_shape: bool) -> None:
    valid = [f"{kind}-{shape}" for kind in KINDS for shape in SHAPES] if with_shape else KINDS
    check_names(names, valid, "workload")
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{twice[0]} would find its prompts cached the second time: name it once")


def plan_engines(names: Sequence[str], settings: Mapping[str, Any]) -> list[EnginePlan]:
    """One for each shape, and one more for its `schema`. Unless `settings` gives a context, an
    engine that runs `long` has that workload's for all."""
    groups: dict[tuple[str, bool], list[str]] = {}
    for name in names:
        kind, _, shape = name.partition("-")
        groups.setdefault((shape, bool(shape) and kind == "schema"), []).append(name)
    plans = []
    for (shape, _), group in groups.items():
        own: dict[str, Any] = {"load_format": "dummy"} if shape else {}
        if "long" in map(kind_of, group):
            own["max_model_len"] = _LONG_MAX_LEN
        if shape.endswith("-fp8"):
            own["quantization"] = "fp8"
        folder = CONFIGS / "models" / shape.removesuffix("-fp8") if shape else None
        plans.append(EnginePlan(group, folder, {**own, **settings}))
    return plans


def kind_of(name: str) -> str:
    return name.partition("-")[0]


def sampling_of(kind: str) -> Mapping[str, Any]:
    return _SAMPLING.get(kind, {"ignore_eos": True})


def make_workload(kind: str) -> Workload:
    if kind in ("filtered", "schema"):
        workload = make_workload("mixed").shifted(2 * KINDS.index(kind))
    else:
        # Each kind has its own seed, so that none hits the prefix cache of another.
        requests = _requests(kind, random.Random(KINDS.index(kind)))
        workload = Workload(*requests, counts_input=kind in ("prefill", "score"))
    return replace(workload, sampling=sampling_of(kind))


def _requests(kind: str, rng: random.Random) -> tuple[list[list[int]], list[int]]:
    """The prompts, and the lengths of their outputs."""

    def prompt(length: int) -> list[int]:
        return [rng.randint(0, HIGHEST_ID) for _ in range(length)]

    if kind == "mixed":
        prompts = [prompt(rng.randint(100, 1024)) for _ in range(256)]
        return prompts, [rng.randint(100, 1024) for _ in prompts]
    if kind == "rollout":
        prompts = [list(each) for each in map(prompt, [1000] * 16) for _ in range(16)]
        return prompts, [min(2048, 64 + int(rng.expovariate(1 / 400))) for _ in prompts]
    if kind == "shared":
        instruction = prompt(3000)
        return [instruction + prompt(100) for _ in range(512)], [128] * 512
    count, tokens_in, tokens_out = _UNIFORM[kind]
    return [prompt(tokens_in) for _ in range(count)], [tokens_out] * count
