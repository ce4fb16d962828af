"""Owns the weights and the device state. `dispatch` starts a step; only `InFlight.read` waits."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from jaxmind.config import EngineConfig
from jaxmind.layers.sharding import zeros_like
from jaxmind.models.decoder import Decoder
from jaxmind.runtime.devices import allow_host_transfers, own_jax_settings
from jaxmind.runtime.length_limit import length_limit
from jaxmind.runtime.memory import count_pages
from jaxmind.runtime.packing import Packer, pack_input_embeds, pack_tokens
from jaxmind.runtime.platforms import platform_defaults
from jaxmind.runtime.programs import Key, Programs, Shapes, top_width
from jaxmind.runtime.prompt_outputs import PromptOutputs, Scored, Tapped
from jaxmind.runtime.recipe import Owners, Recipe
from jaxmind.runtime.steps import Samples
from jaxmind.sampling.sampler import Logprobs
from jaxmind.scheduling.limits import Limits, capacity
from jaxmind.scheduling.sequence import ScheduledSeq, SchedulerOutput, Sequence
from pallas_kernels.paged_attention import Cache


class Results(NamedTuple):
    """A step's results, on the host."""

    tokens: list[list[int]]  # By row, then by draw.
    logprobs: Logprobs | None
    scored: list[Scored]
    tapped: list[Tapped]


class Unsampled(NamedTuple):
    """A forward pass, and what it takes to sample from it."""

    rows: np.ndarray
    last_hidden: jax.Array


@dataclass
class InFlight:
    grants: list[ScheduledSeq]
    top: int | None  # The most alternatives that a row wants; None if none wants logprobs.
    unsampled: Unsampled | None = None  # Until `Runner.sample` has been given grammars' masks.
    tokens: jax.Array | None = None  # [rows, draws]
    logprobs: Logprobs | None = None
    reports: PromptOutputs | None = None

    def expect(self, samples: Samples) -> None:
        self.unsampled, self.tokens = None, samples.tokens
        self.logprobs = None if self.top is None else samples.logprobs
        # Asked for later, the copy would queue behind the next step.
        jax.copy_to_host_async((self.tokens, self.logprobs))

    @allow_host_transfers()
    def read(self) -> Results:
        assert self.unsampled is None
        tokens = [] if self.tokens is None else np.asarray(self.tokens).tolist()
        scored, tapped = self.reports.read() if self.reports else ([], [])
        return Results(tokens, jax.device_get(self.logprobs), scored, tapped)


class Runner:
    def __init__(self, model: Decoder, config: EngineConfig) -> None:
        self.model, self.placement = model, model.placement
        page_size, limit = config.kvcache_block_size, length_limit(model.spec, config)
        windows = model.spec.cache_groups.windows
        limits = Limits(
            tokens=config.max_num_batched_tokens,
            slots=config.slots,
            pages=count_pages(model, config, limit.tokens) * len(windows),
            page_size=page_size,
            prefix_caching=config.enable_prefix_caching,
            windows=windows,
        )
        # A second way to size the pool would clash with the one that was given.
        remedy = config.with_aliases(next(iter(config.pool_settings), "num_kvcache_blocks"))
        self.length_limit = limit.capped(capacity(limits), "what the KV pool holds", remedy)

        self.take_weights()
        self._packer = Packer(config.slots, len(windows), -(-self.length_limit.tokens // page_size))
        shapes = Shapes(limits.pages + 1, self.length_limit.tokens, self._packer.width)
        self.programs = Programs(model, config, shapes)
        self.limits = replace(limits, burst=self.programs.burst)
        self.caches: list[Cache] = []
        self._no_masks: dict[int, jax.Array] = {}  # Resident, so only grammars pay for an upload.
        # Reused, since touching fresh megabytes takes longer than filling them.
        self._masks = np.zeros((config.slots, self.programs.mask_words), np.int32)
        if config.enforce_eager or not platform_defaults(self.placement.platform).warms_up:
            self.reset()
        else:
            self.warm_up()

    def take_weights(self) -> None:
        """Follow the model's parameters, which an update replaces."""
        self._weights = jax.tree.leaves(self.model)

    def reset(self) -> None:
        """Start afresh. A call that fails half-way takes its donated arrays with it."""
        _delete(self.caches)
        with own_jax_settings(self.placement):
            self.caches, self._slots = zeros_like((self.programs.caches, self.programs.slots))

    def free_pool(self) -> None:
        """Until `reset`. The steps under way are awaited, since they hold on to it."""
        with suppress(RuntimeError, ValueError):  # One that failed has lost its arrays already.
            jax.block_until_ready(self.caches)
        _delete([self.caches, self._slots])

    def close(self) -> None:
        _delete([self.caches, self._slots, self._weights, self._no_masks])

    def warm_up(self) -> None:
        """Compile while the pool's memory is free for tuning, then run each bucket on padding."""
        self.programs.compile_all(self.programs.ordinary())
        self.reset()
        buckets, padding = self.programs.buckets, self._packer.rows([], self.limits.slots)
        for size in reversed(buckets.tokens.sizes):
            _, last_hidden = self._forward([], padding[:size], size, {})
        for size in buckets.sample_rows.sizes:
            self._sample(Unsampled(padding[:size], last_hidden), None)
        for size in buckets.decode_rows.sizes:
            self._decode([], size, None)
        jax.block_until_ready(self.caches)

    @allow_host_transfers()
    def dispatch(self, step: SchedulerOutput, owners: Owners) -> InFlight:
        """Start a step. If a grammar guides one of its draws, it stops short of sampling."""
        for seq in step.admitted:
            self._admit(seq, owners[seq].recipe)
        self._copy_pages(step.copies_before)
        grants, buckets = step.grants, self.programs.buckets
        drawing = [owners[grant.seq].recipe for grant in grants if grant.draws]
        flight = InFlight(grants, max([r.top for r in drawing if r.top is not None], default=None))

        # A decode program does exactly one thing, the length of its burst included.
        if step.only_decodes and self.programs.burst(len(grants)) in [g.draws for g in grants]:
            flight.expect(self._decode(grants, buckets.decode_rows.fit(len(grants)), flight.top))
        else:
            bucket = buckets.tokens.fit(sum(grant.size for grant in grants))
            sample_bucket = buckets.sample_rows.fit(len(grants))
            rows = self._packer.rows(grants, max(min(bucket, self.limits.slots), sample_bucket))
            hidden, last_hidden = self._forward(grants, rows[:bucket], bucket, owners)
            if drawing:
                flight.unsampled = Unsampled(rows[:sample_bucket], last_hidden)
                if not any(recipe.settings.guided for recipe in drawing):
                    self.sample(flight)
            if any(grant.seq.report_from is not None for grant in grants):
                flight.reports = PromptOutputs(self.programs, self._weights, hidden, grants, owners)
        self._copy_pages(step.copies_after)
        return flight

    def room_for_masks(self, flight: InFlight) -> np.ndarray:
        """A row for each grant, and then padding. Every earlier flight must have been read.

        Rows hold leftovers, which the sampler ignores unless a row is guided.
        """
        assert flight.unsampled
        return self._masks[: len(flight.unsampled.rows)]

    @allow_host_transfers()
    def sample(self, flight: InFlight, masks: np.ndarray | None = None) -> None:
        """Complete a flight. This must precede the next dispatch, which feeds on its samples."""
        assert flight.unsampled
        flight.expect(self._sample(flight.unsampled, flight.top, masks))

    def _admit(self, seq: Sequence, recipe: Recipe) -> None:
        self._packer.assign(seq.slot, recipe.settings, recipe.rope_scale)
        if recipe.constraints is not None:
            history = np.zeros(self.length_limit.tokens, np.int32)
            history[: len(seq.tokens)] = seq.tokens
            row = history, recipe.constraints
            self._slots = self.programs[Key("install")](self._slots, np.int32(seq.slot), row)

    def _copy_pages(self, pairs: list[tuple[int, int]]) -> None:
        for pair in pairs:
            self.caches = self.programs[Key("copy_page")](self.caches, np.array(pair, np.int32))

    def _forward(
        self, grants: list[ScheduledSeq], rows: np.ndarray, bucket: int, owners: Owners
    ) -> tuple[jax.Array, jax.Array]:
        key, inputs = Key("forward", bucket), [pack_tokens(grants, bucket)]
        if (input_embeds := pack_input_embeds(grants, owners, inputs[0])) is not None:
            key, inputs = Key("embedded_forward", bucket), [*inputs, input_embeds]
        self.caches, hidden, last_hidden = self.programs[key](
            self._weights, self.caches, self._slots, rows, *inputs
        )
        return hidden, last_hidden

    def _sample(
        self, unsampled: Unsampled, top: int | None, masks: np.ndarray | None = None
    ) -> Samples:
        bucket = len(unsampled.rows)
        if masks is None and bucket not in self._no_masks:
            blank = np.zeros((bucket, self.programs.mask_words), np.int32)
            self._no_masks[bucket] = jax.device_put(blank, self.placement.sharding())
        self._slots, samples = self.programs[Key("sample", bucket, top_width(top))](
            self._weights,
            self._slots,
            *unsampled,
            self._no_masks[bucket] if masks is None else masks,
        )
        return samples

    def _decode(self, grants: list[ScheduledSeq], bucket: int, top: int | None) -> Samples:
        self.caches, self._slots, samples = self.programs[Key("decode", bucket, top_width(top))](
            self._weights, self.caches, self._slots, self._packer.rows(grants, bucket)
        )
        return samples


def _delete(arrays: object) -> None:
    for array in jax.tree.leaves(arrays):
        array.delete()
