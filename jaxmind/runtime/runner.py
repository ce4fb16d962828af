"""Owns the weights and the device state. `dispatch` starts a step; only `InFlight.read` waits."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxmind.config import EngineConfig
from jaxmind.models.decoder import Decoder
from jaxmind.runtime.devices import own_jax_settings
from jaxmind.runtime.memory import Limit, count_pages
from jaxmind.runtime.packing import Packer, pack_tokens
from jaxmind.runtime.programs import ORDINARY_TOP, SCORE_CHUNK, Key, Programs, Shapes
from jaxmind.runtime.steps import Samples
from jaxmind.sampling.constraints import Constraints
from jaxmind.sampling.sampler import Logprobs
from jaxmind.sampling.settings import Settings
from jaxmind.scheduling.sequence import Grant, Sequence, Step


@dataclass(frozen=True)
class Recipe:
    """What the device must know about a sequence besides its tokens."""

    settings: Settings[float]
    stretch: float
    constraints: Constraints | None
    top: int | None  # Alternatives to report for each sample; None reports no logprobs.
    prompt_top: int | None


class HasRecipe(Protocol):
    recipe: Recipe


class Scored(NamedTuple):
    """The logprobs of `size` prompt tokens, from the one after `start`."""

    seq: Sequence
    start: int
    size: int
    logprobs: Logprobs


class Results(NamedTuple):
    """A step's results, on the host."""

    tokens: list[list[int]]  # By row, then by draw.
    logprobs: Logprobs | None
    scored: list[Scored]


@dataclass
class InFlight:
    grants: list[Grant]
    tokens: jax.Array | None = None  # [rows, draws]
    logprobs: Logprobs | None = None
    scored: list[Scored] = field(default_factory=list)

    def read(self) -> Results:
        tokens = [] if self.tokens is None else np.asarray(self.tokens).tolist()
        scored = [s._replace(logprobs=jax.device_get(s.logprobs)) for s in self.scored]
        return Results(tokens, jax.device_get(self.logprobs), scored)


class Runner:
    def __init__(self, model: Decoder, config: EngineConfig) -> None:
        self.on, self._slot_count = model.on, config.slots
        self.limit = Limit(config.max_model_len, "max_model_len")
        self.limit = self.limit.capped(model.spec.max_len, "the model's context")
        self.pages, page_size = (
            count_pages(model, config, self.limit.tokens),
            config.kvcache_block_size,
        )
        self.limit = self.limit.capped(self.pages * page_size, "what the KV pool holds")

        self._weights = jax.tree.leaves(model)
        self._packer = Packer(config.slots, -(-self.limit.tokens // page_size))
        shapes = Shapes(self.pages + 1, self.limit.tokens, self._packer.width)
        self.programs = Programs(model, config, shapes)
        self.caches: list[jax.Array] = []
        # On a CPU, compiling on first use brings the first answer sooner.
        if config.enforce_eager or self.on.platform == "cpu":
            self.reset()
        else:
            self.warm_up()

    def reset(self) -> None:
        """Start afresh. A call that fails half-way takes its donated arrays with it."""
        _delete(self.caches)
        with own_jax_settings(self.on):
            self.caches, self._slots = jax.tree.map(
                lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding),
                (self.programs.caches, self.programs.slots),
            )

    def close(self) -> None:
        _delete([self.caches, self._slots, self._weights])

    def warm_up(self) -> None:
        """Compile while the pool's memory is free for tuning, then run each bucket on padding."""
        self.programs.compile_all(self.programs.ordinary())
        self.reset()
        buckets = self.programs.buckets
        for size in reversed(buckets.tokens.sizes):
            _, last_hidden = self._forward([], size)
        for size in buckets.sample_rows.sizes:
            self._sample([], size, last_hidden, ORDINARY_TOP)
        for size in buckets.decode_rows.sizes:
            self._decode([], size, ORDINARY_TOP)
        jax.block_until_ready(self.caches)

    def dispatch(self, step: Step, owners: Mapping[Sequence, HasRecipe]) -> InFlight:
        for seq in step.admitted:
            self._admit(seq, owners[seq].recipe)
        grants, buckets, flight = step.grants, self.programs.buckets, InFlight(step.grants)
        tops = [top for g in grants if g.draws and (top := owners[g.seq].recipe.top) is not None]
        top = _width(max(tops, default=0))

        samples = None
        if self._all_decode(grants):
            samples = self._decode(grants, buckets.decode_rows.fit(len(grants)), top)
        else:
            hidden, last_hidden = self._forward(
                grants, buckets.tokens.fit(sum(g.size for g in grants))
            )
            if any(grant.draws for grant in grants):
                samples = self._sample(
                    grants, buckets.sample_rows.fit(len(grants)), last_hidden, top
                )
            flight.scored = self._score(grants, hidden, owners)
        if samples is not None:
            flight.tokens, flight.logprobs = samples.tokens, samples.logprobs if tops else None
            # Asked for later, the copy would queue behind the next step.
            jax.copy_to_host_async((flight.tokens, flight.logprobs))
        for pages in step.copies:
            self.caches = self.programs[Key("copy_page")](self.caches, np.array(pages, np.int32))
        return flight

    def _all_decode(self, grants: list[Grant]) -> bool:
        """Whether the step is exactly what a decode program does, a burst's length included."""
        if any(g.size > 1 or not g.draws for g in grants):
            return False
        return max(g.draws for g in grants) == self.programs.burst(len(grants))

    def _admit(self, seq: Sequence, recipe: Recipe) -> None:
        self._packer.assign(seq.slot, recipe.settings, recipe.stretch)
        if recipe.constraints is not None:
            history = np.zeros(self.limit.tokens, np.int32)
            history[: len(seq.tokens)] = seq.tokens
            row = history, recipe.constraints
            self._slots = self.programs[Key("install")](self._slots, np.int32(seq.slot), row)

    def _forward(self, grants: list[Grant], bucket: int) -> tuple[jax.Array, jax.Array]:
        rows = self._packer.rows(grants, min(bucket, self._slot_count))
        self.caches, hidden, last_hidden = self.programs[Key("forward", bucket)](
            self._weights, self.caches, self._slots, rows, pack_tokens(grants, bucket)
        )
        return hidden, last_hidden

    def _sample(
        self, grants: list[Grant], bucket: int, last_hidden: jax.Array, top: int
    ) -> Samples:
        self._slots, samples = self.programs[Key("sample", bucket, top)](
            self._weights, self._slots, self._packer.rows(grants, bucket), last_hidden
        )
        return samples

    def _decode(self, grants: list[Grant], bucket: int, top: int) -> Samples:
        self.caches, self._slots, samples = self.programs[Key("decode", bucket, top)](
            self._weights, self.caches, self._slots, self._packer.rows(grants, bucket)
        )
        return samples

    def _score(
        self, grants: list[Grant], hidden: jax.Array, owners: Mapping[Sequence, HasRecipe]
    ) -> list[Scored]:
        """Score prompts a chunk at a time, so that no array spans tokens and vocabulary."""
        scored, offset = [], 0
        for seq, start, size, _ in grants:
            if seq.score_from is not None:
                key = Key("score", len(hidden), _width(owners[seq].recipe.prompt_top or 0))
                stop = min(start + size, seq.prompt_len - 1)
                for first in range(max(start, seq.score_from), stop, SCORE_CHUNK):
                    count = min(SCORE_CHUNK, stop - first)
                    at, targets = np.zeros((2, SCORE_CHUNK), np.int32)
                    at[:count] = offset + first - start + np.arange(count)
                    targets[:count] = seq.tokens[first + 1 : first + 1 + count]
                    logprobs = self.programs[key](self._weights, hidden, at, targets)
                    scored.append(Scored(seq, first, count, logprobs))
            offset += size
        return scored


def _width(top: int) -> int:
    return ORDINARY_TOP if top <= ORDINARY_TOP else 1 << (top - 1).bit_length()


def _delete(arrays: object) -> None:
    for array in jax.tree.leaves(arrays):
        array.delete()
