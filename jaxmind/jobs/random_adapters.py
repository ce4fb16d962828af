"""Adapters with random factors on every projection, for benchmarks."""

import time
from functools import partial
from itertools import count

import jax
import jax.numpy as jnp

from jaxmind.api.llm import LLM
from jaxmind.checkpoint.adapter_factors import projection_shapes
from jaxmind.models.spec import ModelSpec
from jaxmind.sampling_params import SamplingParams

_TRIALS = 5


class RandomAdapters:
    def __init__(self, spec: ModelSpec, number: int, rank: int) -> None:
        self.names = [f"random-{i}" for i in range(number)]
        self._shapes, self._rank = projection_shapes(spec), rank
        self._config = {"lora_alpha": rank}

    def install(self, llm: LLM) -> float:
        """Returns the seconds of one update: from a trainer's arrays until a step can use them."""
        for seed, name in enumerate(self.names):
            llm.update_adapter(name, self._factors(seed), self._config)
        seeds = count(len(self.names))  # Factors that are in a place would not be written again.

        def seconds(*, updates: bool) -> float:
            factors = self._factors(next(seeds)) if updates else None
            start = time.perf_counter()
            if factors:
                llm.update_adapter(name, factors, self._config)
            # The adapter is written into its place before the first step that uses it.
            llm.generate([[0]], SamplingParams(max_tokens=1), False, lora_request=name)
            return time.perf_counter() - start

        with_update = min(seconds(updates=True) for _ in range(_TRIALS))
        return with_update - min(seconds(updates=False) for _ in range(_TRIALS))

    def choices(self, prompts: list[list[int]]) -> list[str]:
        """The adapters take turns. Equal prompts get the same one, as a group's samples would."""
        turns: dict[tuple[int, ...], int] = {}
        numbers = [turns.setdefault(tuple(prompt), len(turns)) for prompt in prompts]
        return [self.names[number % len(self.names)] for number in numbers]

    def _factors(self, seed: int) -> dict[str, jax.Array]:
        shapes = {}
        for module, (outputs, inputs) in self._shapes.items():
            shapes[f"{module}.lora_A"] = self._rank, inputs
            shapes[f"{module}.lora_B"] = outputs, self._rank
        numbered = enumerate(shapes.items(), seed * len(shapes))
        return jax.block_until_ready({name: _normal(i, shape) for i, (name, shape) in numbered})


@partial(jax.jit, static_argnums=1)
def _normal(seed: int, shape: tuple[int, int]) -> jax.Array:
    return 0.01 * jax.random.normal(jax.random.key(seed), shape, jnp.float32)
