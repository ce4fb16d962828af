"""Owns the weights and the device state. `execute` starts a step; only `InFlight.read` waits."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import jax
import numpy as np

from jaxmind.config import EngineConfig
from jaxmind.layers.sharding import upload, zeros_like
from jaxmind.models.decoder import Decoder
from jaxmind.request import EmbedSpan
from jaxmind.runtime.adapter_store import AdapterStore
from jaxmind.runtime.devices import allow_host_transfers, own_jax_settings
from jaxmind.runtime.engine_limits import engine_limits
from jaxmind.runtime.length_limit import length_limit
from jaxmind.runtime.lowering_pool import LoweringPool
from jaxmind.runtime.memory import PoolSizes
from jaxmind.runtime.platforms import platform_defaults
from jaxmind.runtime.programs import Key, Programs, top_width
from jaxmind.runtime.prompt_outputs import PromptOutputs
from jaxmind.runtime.shared_tiles import PackedPrefixes, PrefixUploads
from jaxmind.runtime.slot_state import pack_admissions, page_entries, token_entries
from jaxmind.runtime.steps import InputEmbeds, Samples
from jaxmind.sampling.gumbel import FAILED
from jaxmind.sampling.logprobs import Logprobs
from jaxmind.sampling.sampler import is_plain
from jaxmind.scheduling.limits import capacity
from jaxmind.scheduling.step import (
    DraftTally,
    OutputRange,
    PageCopy,
    SchedulerOutput,
    SharingPlan,
    StepOutput,
)
from pallas_kernels.paged_attention import Cache


@dataclass
class InFlight:
    """A step that the device has been given."""

    step: SchedulerOutput
    weight_version: int
    last_hidden: jax.Array | None = None  # Kept until the step has sampled.
    masks: np.ndarray | None = None  # For its guided rows.
    samples: Samples | None = None
    prompt_outputs: PromptOutputs | None = None
    experts: jax.Array | None = None  # Of each token that it computes, if the engine reports them.
    tally: jax.Array | None = None  # Of the drafts that it verifies or reviews.

    @property
    def awaits_sampling(self) -> bool:
        return self.last_hidden is not None

    def set_samples(self, samples: Samples) -> None:
        logprobs = samples.logprobs
        if not self.step.num_logprobs:  # Each array would cost a copy.
            none: Any = np.empty((*logprobs.chosen.shape, 0), np.int32)
            logprobs = Logprobs(logprobs.chosen, none, none.view(np.float32))
        self.last_hidden, self.samples = None, samples._replace(logprobs=logprobs)
        # Asked for later, the copies would queue behind the next step.
        samples.counts_and_tokens.copy_to_host_async()
        if self.step.num_logprobs is not None:
            jax.copy_to_host_async(logprobs)

    def set_tally(self, tally: jax.Array) -> None:
        self.tally = tally
        tally.copy_to_host_async()

    def read(self) -> StepOutput:
        assert not self.awaits_sampling
        rows, logprobs = len(self.step.slots), None
        if (samples := self.samples) is None:
            tokens, counts = np.zeros((rows, 1), np.int32), np.zeros(rows, np.int32)
        else:
            if self.masks is not None:
                # The copy below waits for one device. All must be done before the buffer is reused.
                samples.counts_and_tokens.block_until_ready()
            packed = np.asarray(samples.counts_and_tokens)
            counts, tokens = packed[:rows, 0], packed[:rows, 1:]
            if self.step.num_logprobs is not None:
                logprobs = Logprobs(*(np.asarray(x)[:rows] for x in samples.logprobs))  # type: ignore[arg-type]
        is_failure = tokens == FAILED
        failed = is_failure.any(axis=1)
        counts = np.where(failed, is_failure.argmax(axis=1), counts)
        prompt_outputs = tuple(self.prompt_outputs.read()) if self.prompt_outputs else ()
        tally = None if self.tally is None else DraftTally(*np.asarray(self.tally)[:rows].T)
        return StepOutput(
            tokens, counts, failed, self.weight_version, logprobs, prompt_outputs, tally
        )


class Followers(Protocol):
    """The runners of the same replica in other processes."""

    def execute(self, step: SchedulerOutput) -> None: ...

    def sample(self, flight: InFlight) -> None: ...


class Runner:
    """The thread that calls `execute`, `sample` and `read` must allow transfers to and from the
    host."""

    def __init__(
        self,
        model: Decoder,
        config: EngineConfig,
        pools: PoolSizes,
        workers: LoweringPool,
        adapters: AdapterStore | None = None,
    ) -> None:
        self.model, self.placement, self._adapters = model, model.placement, adapters
        limit = length_limit(model.spec, config)
        self.limits = engine_limits(model, config, *pools)
        self.followers: Followers | None = None
        self.after_launch: Callable[[], None] | None = None  # Ends `execute` and `sample`.
        if adapters:
            self.limits = replace(self.limits, adapter_places=adapters.room.places)
        # A second way to size the pool would clash with the one that was given.
        remedy = config.with_aliases(next(iter(config.pool_settings), "num_kvcache_blocks"))
        self.length_limit = limit.capped(capacity(self.limits), "what the KV pool holds", remedy)

        self.weight_version, self._weights = 0, jax.tree.leaves(model)
        self.programs = Programs(model, config, self.limits, self.length_limit.tokens)
        self.caches: list[Cache] = []
        self._no_masks: dict[int, jax.Array] = {}  # Resident, so only grammars pay for an upload.
        sharing = self.limits.sharing
        self._uploads = sharing and PrefixUploads(sharing, self.placement)
        # Reused, since touching fresh megabytes takes longer than filling them.
        self._masks = np.zeros((config.slots, self.programs.mask_words), np.int32)
        self._is_plain = np.zeros(self.limits.slots, bool)  # Kept only for sharded sampling.
        defaults = platform_defaults(self.placement.platform)
        self._warms_up = defaults.warms_up and not config.enforce_eager
        if self._warms_up:  # While the pool's memory is free for tuning.
            self.programs.compile_all(self.programs.ordinary(), workers)

    def start(self) -> None:
        """Take the pool's memory. Before this, no program has run."""
        if self._warms_up:
            self.warm_up()
        else:
            self.reset()

    def execute(self, step: SchedulerOutput) -> InFlight:
        """Start a step. If it has guided rows it stops short of sampling, until `sample`."""
        if self.followers:
            self.followers.execute(step)
        self._update_slots(step)
        if self._adapters and step.adapters:
            self._adapters.apply(step.adapters, self._weights)
        self._copy("copy_page", step.copies_before)
        if step.state_copies:
            self._copy("copy_state", step.state_copies.before)
        flight = InFlight(step, self.weight_version)
        if step.speculates:
            self._start_rounds(flight)
        elif step.is_burst:
            self._start_burst(flight)
        else:
            self._start_pass(flight)
        if step.reviews:
            self._start_review(flight)
        self._copy("copy_page", step.copies_after)
        if step.state_copies:
            self._copy("copy_state", step.state_copies.after)
        if self.after_launch:
            self.after_launch()
        return flight

    def mask_buffer(self, flight: InFlight) -> np.ndarray:
        """A row for each of the step's, and then padding. Every earlier step must have been read.

        Rows hold leftovers, which the sampler ignores unless a row is guided.
        """
        return self._masks[: self._sample_bucket(flight.step)]

    def sample(self, flight: InFlight) -> None:
        """Complete a step. This must precede the next `execute`, which feeds on its samples."""
        step, last_hidden = flight.step, flight.last_hidden
        assert last_hidden is not None
        if self.followers and flight.masks is not None:  # Any other step samples by itself.
            self.followers.sample(flight)
        size, top = self._sample_bucket(step), top_width(step.num_logprobs)
        key = Key("sample", size, top, sharded=self._stays_sharded(step))
        flight.set_samples(self._sample(key, self._rows(step, size), last_hidden, flight.masks))
        if self.after_launch:
            self.after_launch()

    def take_weights(self) -> None:
        """Follow the model's parameters, which an update has replaced."""
        self._weights = jax.tree.leaves(self.model)

    def reset(self) -> None:
        """Start afresh. A call that fails half-way takes its donated arrays with it."""
        if self.caches:
            self.free_pool()
        with own_jax_settings(self.placement):
            self.caches, self.state = zeros_like((self.programs.caches, self.programs.state))
        if self._adapters:
            self._adapters.restore(self._weights)
        jax.block_until_ready(self.caches)  # So that a lost device shows here.

    def free_pool(self) -> None:
        """Until `reset`. The steps under way are awaited, since they hold on to it."""
        with suppress(RuntimeError, ValueError):  # One that failed has lost its arrays already.
            jax.block_until_ready(self.caches)
        _delete([self.caches, self.state])

    def free_adapters(self) -> None:
        """Their places on the devices, until `reset`."""
        if self._adapters:
            self._adapters.free()

    def close(self) -> None:
        if self._uploads:
            self._uploads.clear()
        _delete([self.caches, self.state, self.model, self._no_masks])

    @allow_host_transfers()
    def warm_up(self) -> None:
        """Run each bucket on padding."""
        keys = self.programs.ordinary()
        self.programs.compile_all(keys)
        self.reset()
        if self._adapters:
            self._adapters.warm_up(self._weights)
        groups = np.zeros(self.limits.slots, np.int32)
        for key in sorted(keys, key=lambda key: key.kind == "sample"):  # After a forward pass.
            rows = self._padding(min(key.size, self.limits.slots))
            if key.kind in ("forward", "decode_forward"):
                _, last_hidden, _ = self._forward(key, rows)
            elif key.kind == "sample":
                self._sample(key, rows, last_hidden, None)
            elif key.kind == "decode":
                self._decode(key, rows)
            elif key.kind == "speculate":
                self._speculate(key, rows, groups)
            elif key.kind == "review":
                self._review(key, rows, groups)
        jax.block_until_ready(self.caches)

    # The kinds of step. Each leaves its results in the flight.

    def _start_pass(self, flight: InFlight) -> None:
        step = flight.step
        inputs = self._forward_inputs(step)
        hidden, last_hidden, flight.experts = self._forward(*inputs, step.shared)
        if step.max_samples.any():
            flight.last_hidden = last_hidden
            if not len(step.guided_rows):
                self.sample(flight)
        if ranges := step.output_ranges:
            flight.prompt_outputs = self._prompt_outputs(hidden, ranges)

    def _start_burst(self, flight: InFlight) -> None:
        step = flight.step
        key = self.programs.step_key("decode", len(step.slots), shares=bool(step.shared))
        key = key._replace(top=top_width(step.num_logprobs), sharded=self._stays_sharded(step))
        samples = self._decode(key, self._rows(step, key.size), step.shared)
        flight.set_samples(samples)
        flight.experts = samples.experts

    def _start_rounds(self, flight: InFlight) -> None:
        step = flight.step
        size, top = self.programs.draft_rows.fit(len(step.slots)), top_width(step.num_logprobs)
        key = Key("speculate", size, top, sharded=self._stays_sharded(step))
        samples, tally = self._speculate(key, self._rows(step, size), step.draft_groups)
        flight.set_samples(samples)
        flight.experts = samples.experts
        flight.set_tally(tally)

    def _start_review(self, flight: InFlight) -> None:
        step = flight.step
        key = Key("review", self.programs.draft_rows.fit(len(step.slots)))
        flight.set_tally(self._review(key, self._rows(step, key.size), step.draft_groups))

    # What the host sends.

    def _update_slots(self, step: SchedulerOutput) -> None:
        if admissions := step.admissions:
            packed = pack_admissions(admissions, self.limits.slots)
            self.state = self.programs[Key("admit")](self.state, packed)
            speculates = self.limits.speculation is not None
            self._write("history", token_entries(admissions, for_drafts=speculates))
        for slot, _, tokens, _, settings, constraints in admissions:
            if settings and self.programs.has_sharded_twins:
                self._is_plain[slot] = is_plain(settings)
            if settings and constraints:
                place = np.array([slot, len(tokens), settings.prompt_len], np.int32)
                install = self.programs[Key("install_constraints")]
                self.state = install(self.state, place, constraints)
        if step.new_pages:
            self._write("page_table", page_entries(step.new_pages, self.programs.max_pages))

    def _write(self, table: str, entries: np.ndarray) -> None:
        key = self.programs.write_key(table)
        for first in range(0, len(entries), key.size):
            some, padded = entries[first : first + key.size], self._padding(key.size)
            padded[: len(some)] = some
            written = self.programs[key](getattr(self.state, table), padded)
            self.state = self.state._replace(**{table: written})

    def _copy(self, kind: Literal["copy_page", "copy_state"], pairs: list[PageCopy]) -> None:
        pools = self.programs.copied_pools[kind]
        for pair in pairs:
            copy = self.programs[Key(kind)]
            self.caches[pools] = copy(self.caches[pools], np.array(pair, np.int32))

    def _padding(self, size: int) -> np.ndarray:
        rows = np.zeros((size, 3), np.int32)
        rows[:, 0] = self.limits.slots
        return rows

    def _rows(self, step: SchedulerOutput, bucket: int) -> np.ndarray:
        rows = self._padding(bucket)
        rows[: len(step.slots)].T[:] = step.slots, step.num_tokens, step.max_samples
        return rows

    def _sample_bucket(self, step: SchedulerOutput) -> int:
        return self.programs.buckets.sample_rows.fit(len(step.slots))

    def _stays_sharded(self, step: SchedulerOutput) -> bool:
        if not self.programs.has_sharded_twins:
            return False
        return bool(self._is_plain[step.slots[step.max_samples > 0]].all())

    def _forward_inputs(self, step: SchedulerOutput) -> tuple[Key, np.ndarray, InputEmbeds | None]:
        total, slots = int(step.num_tokens.sum()), self.limits.slots
        if step.input_embeds:
            key = Key("embedded_forward", self.programs.buckets.tokens.fit(total))
            embeds = _pack_embeds(step.input_embeds, key.size)
            return key, self._rows(step, min(key.size, slots)), embeds
        kind: Any = "decode_forward" if total == len(step.slots) else "forward"
        key = self.programs.step_key(kind, total, shares=bool(step.shared))
        return key, self._rows(step, min(key.size, slots)), None

    def _prefixes(
        self, key: Key, rows: np.ndarray, shared: SharingPlan | None
    ) -> PackedPrefixes | None:
        return self._uploads.get(shared, len(rows)) if self._uploads and key.shares else None

    # The programs. Each rebinds the state that it donates.

    def _forward(
        self,
        key: Key,
        rows: np.ndarray,
        embeds: InputEmbeds | None = None,
        shared: SharingPlan | None = None,
    ) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        self.caches, self.state, hidden, last_hidden, experts = self.programs[key](
            self._weights, self.caches, self.state, rows, embeds, self._prefixes(key, rows, shared)
        )
        return hidden, last_hidden, experts

    def _sample(
        self, key: Key, rows: np.ndarray, last_hidden: jax.Array, masks: np.ndarray | None
    ) -> Samples:
        bucket = len(rows)
        if masks is None and bucket not in self._no_masks:
            blank = np.zeros((bucket, self.programs.mask_words), np.int32)
            self._no_masks[bucket] = upload(blank, self.placement.sharding())
        self.state, samples = self.programs[key](
            self._weights,
            self.state,
            rows,
            last_hidden,
            self._no_masks[bucket] if masks is None else masks,
        )
        return samples

    def _prompt_outputs(self, hidden: jax.Array, ranges: list[OutputRange]) -> PromptOutputs:
        if self._warms_up:  # One stall for all sizes, so that later batches meet none.
            for top in {part.num_logprobs for part in ranges if part.kind == "logprobs"}:
                self.programs.compile_all(self.programs.scoring(top), quiet=True)
        return PromptOutputs(self.programs, self._weights, hidden, ranges)

    def _decode(self, key: Key, rows: np.ndarray, shared: SharingPlan | None = None) -> Samples:
        self.caches, self.state, samples = self.programs[key](
            self._weights, self.caches, self.state, rows, self._prefixes(key, rows, shared)
        )
        return samples

    def _speculate(
        self, key: Key, rows: np.ndarray, groups: np.ndarray | None
    ) -> tuple[Samples, jax.Array]:
        self.caches, self.state, samples, tally = self.programs[key](
            self._weights, self.caches, self.state, rows, groups
        )
        return samples, tally

    def _review(self, key: Key, rows: np.ndarray, groups: np.ndarray | None) -> jax.Array:
        return self.programs[key](self.state, rows, groups)


def _pack_embeds(spans: list[EmbedSpan], size: int) -> InputEmbeds:
    is_given = np.zeros(size, bool)
    vectors = np.zeros((size, spans[0].rows.shape[1]), spans[0].rows.dtype)
    for span in spans:
        is_given[span.start : span.end], vectors[span.start : span.end] = True, span.rows
    return InputEmbeds(is_given, vectors)  # type: ignore[arg-type]


def _delete(arrays: object) -> None:
    for array in jax.tree.leaves(arrays):
        if isinstance(array, jax.Array):  # Weights that sleep has freed are abstract.
            array.delete()
