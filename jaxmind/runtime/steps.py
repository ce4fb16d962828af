"""What runs on the device: pure functions that take the state and return it.

A step's input from the host is `rows`: for each row its slot, the tokens to compute and the most to
sample. A row of padding computes none: it reads nothing, and writes only to page 0
and to entry 0 of the recurrent states.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int16, Int32

from jaxmind.layers.sharding import TP, partition
from jaxmind.models.decoder import EMBEDDED, Decoder
from jaxmind.models.routed_experts import choices_by_layer, row_shape, table_of
from jaxmind.runtime.drawing import draw, draw_sharded, record
from jaxmind.runtime.reserved import fill, reserve
from jaxmind.runtime.shared_tiles import PackedPrefixes
from jaxmind.runtime.slot_state import SlotState
from jaxmind.runtime.speculation.drafter import Drafter
from jaxmind.runtime.step_inputs import (
    advance,
    decode_batch,
    input_tokens,
    locate,
    ragged_batch,
    with_adapters,
)
from jaxmind.sampling.logprobs import Logprobs, sharded_logprobs
from jaxmind.sampling.processor import Processor
from pallas_kernels.paged_attention import Cache


class Samples(NamedTuple):
    # Each row's count, its tokens, and then zeros. One array makes one copy to the host.
    counts_and_tokens: Int32[Array, "rows width"]
    logprobs: Logprobs
    experts: Int16[Array, "rows burst layers top_k"] | None = None  # Of a burst's input tokens.

    @classmethod
    def zeros(cls, rows: int, burst: int, top: int) -> "Samples":
        return cls(jnp.zeros((rows, 1 + burst), jnp.int32), Logprobs.zeros(rows, burst, top=top))


class InputEmbeds(NamedTuple):
    is_given: Bool[Array, " tokens"]
    vectors: Float[Array, "tokens hidden"]


def forward(
    model: Decoder,
    caches: list[Cache],
    state: SlotState,
    rows: Int32[Array, "rows 3"],
    embeds: InputEmbeds | None = None,
    shared: PackedPrefixes | None = None,
    *,
    size: int | None,
    page_size: int,
    layers: Sequence[int],
    reports_experts: bool,
    observer: Drafter | None,
) -> tuple[
    list[Cache],
    SlotState,
    Float[Array, "more_tokens states"],
    Float[Array, "more_slots hidden"],
    Int16[Array, "tokens layers top_k"] | None,
]:
    """Run a ragged batch, padded to `size` tokens. None means one token for each row, and takes
    the decode kernel.

    Returns every token's final hidden state with those of `layers` beside it, each row's last,
    and every token's experts if it `reports_experts`. The first two are reserved.
    """
    like, width = partial(jax.ShapeDtypeStruct, dtype=model.placement.dtype), model.spec.hidden
    outputs = (
        like((size or len(rows), (1 + len(layers)) * width)),
        like((len(state.history), width)),
    )
    reserved, rows = reserve(outputs, rows)
    slot, num_tokens, _ = rows.T
    start, rope_scale, tables = locate(model, state, slot)
    if size is None:
        batch = decode_batch(start, num_tokens > 0, rope_scale, tables, page_size)
    else:
        batch = ragged_batch(start, num_tokens, rope_scale, tables, page_size, size)
    batch = replace(batch, shared=shared and shared.unpack())
    tokens = input_tokens(state, slot, batch)
    adapted = with_adapters(model, slot, batch)
    choices = choices_by_layer(model.spec) if reports_experts else None
    if embeds is None:
        hidden, caches = adapted(tokens, caches, batch, choices=choices)
    else:
        tokens = jnp.where(embeds.is_given, EMBEDDED, tokens)
        hidden, caches = adapted(tokens, caches, batch, embeds.vectors, choices)
    if observer:
        caches, state = observer.observe(model, caches, state, slot, batch, hidden[-1], num_tokens)
    states = jnp.hstack([hidden[layer] for layer in (-1, *layers)])
    states, last = fill(reserved, (states, hidden[-1][jnp.cumsum(num_tokens) - 1]))
    experts = table_of(choices) if choices else None
    return caches, advance(state, slot, num_tokens), states, last, experts


def sample(
    model: Decoder,
    state: SlotState,
    rows: Int32[Array, "rows 3"],
    last_hidden: Float[Array, "more_slots hidden"],
    masks: Int32[Array, "rows words"],
    *,
    top: int,
    processor: Processor | None,
    sharded: bool,
) -> tuple[SlotState, Samples]:
    """After `forward`, sample a token for each row that has caught up. If all of those are plain,
    the logits may stay `sharded`. The samples are reserved."""
    reserved, rows = reserve(Samples.zeros(len(rows), 1, top), rows)
    slot, _, max_samples = rows.T
    live, position = max_samples > 0, state.num_computed[slot]
    head = model.sharded_logits if sharded else model.logits
    logits, settings = head(last_hidden[: len(rows)]), state.settings_of(slot, live)
    if sharded:
        drawn = draw_sharded(model, settings, logits, position, top)
    else:
        drawn = draw(state, slot, settings, logits, position, top, processor, masks)
    state, drawn = record(state, slot, position, live, *drawn)
    tokens, logprobs = jax.tree.map(lambda column: column[:, None], drawn)
    samples = Samples(jnp.column_stack([live.astype(jnp.int32), tokens]), logprobs)
    return state, fill(reserved, samples)


def decode(
    model: Decoder,
    caches: list[Cache],
    state: SlotState,
    rows: Int32[Array, "rows 3"],
    shared: PackedPrefixes | None = None,
    *,
    page_size: int,
    burst: int,
    top: int,
    processor: Processor | None,
    sharded: bool,
    reports_experts: bool,
    observer: Drafter | None,
) -> tuple[list[Cache], SlotState, Samples]:
    """Decode `burst` tokens for every row. A row becomes padding once it has all its samples."""
    slot, _, max_samples = rows.T
    start, rope_scale, tables = locate(model, state, slot)
    settings, prefixes = state.settings_of(slot, max_samples > 0), shared and shared.unpack()
    if model.spec.cache_groups.states:  # That saves three launches in each such layer.
        model = model.precomputed()
    Carry = tuple[list[Cache], SlotState, Samples]

    def one_token(i: Array, carry: Carry) -> Carry:
        caches, state, samples = carry
        live, position = i < max_samples, start + i
        batch = decode_batch(position, live, rope_scale, tables, page_size)
        batch = replace(batch, shared=prefixes)
        adapted = with_adapters(model, slot, batch)
        choices = choices_by_layer(model.spec) if reports_experts else None
        inputs = input_tokens(state, slot, batch)
        hidden, caches = adapted(inputs, caches, batch, choices=choices)
        logits = (model.sharded_logits if sharded else model.logits)(hidden[-1])
        following = position + 1
        if sharded:
            drawn = draw_sharded(model, settings, logits, following, top)
        else:
            drawn = draw(state, slot, settings, logits, following, top, processor)
        state, (tokens, logprobs) = record(state, slot, following, live, *drawn)
        if observer:
            caches, state = observer.observe(
                model, caches, state, slot, batch, hidden[-1], live.astype(jnp.int32)
            )
        # A write at offset i would make XLA patch its CUDA graph on every turn; a select does not.
        samples = Samples(
            _put_column(1 + i, tokens, samples.counts_and_tokens),
            jax.tree.map(partial(_put_column, i), logprobs, samples.logprobs),
            jax.tree.map(partial(_put_column, i), choices and table_of(choices), samples.experts),
        )
        return caches, state, samples

    # Every output goes through the loop, which reserves it.
    counts = jnp.minimum(max_samples, burst)
    empty = Samples.zeros(len(rows), burst, top)
    empty = empty._replace(counts_and_tokens=empty.counts_and_tokens.at[:, 0].set(counts))
    if reports_experts:
        experts = jnp.zeros((len(rows), burst, *row_shape(model.spec)), jnp.int16)
        empty = empty._replace(experts=experts)
    # The length is static: a GPU would report to the host after each turn of a dynamic loop.
    caches, state, samples = lax.fori_loop(0, burst, one_token, (caches, state, empty))
    return caches, advance(state, slot, counts), samples


def score(
    model: Decoder,
    hidden: Float[Array, "chunk states"],
    targets: Int32[Array, " rows"],
    *,
    top: int,
) -> Logprobs:
    """The log-probability of each target, as the token after its row."""
    logits = model.sharded_logits(hidden[: len(targets), : model.spec.hidden])
    report = partial(sharded_logprobs, top=top, vocab=model.spec.vocab, axis=TP)
    inputs = partition("rows", "vocab"), partition()
    return model.placement.on_each_device(report, inputs, partition())(logits, targets)


def gather(
    hidden: Float[Array, "more_tokens states"], at: Int32[Array, " chunk"]
) -> Float[Array, "chunk states"]:
    return hidden[at]


def logits(
    model: Decoder, hidden: Float[Array, "chunk states"], *, rows: int
) -> Float[Array, "rows vocab"]:
    return model.logits(hidden[:rows, : model.spec.hidden]).astype(model.placement.dtype)


def copy_page(caches: list[Cache], pages: Int32[Array, "2"], *, page_size: int) -> list[Cache]:
    source, target = pages * page_size
    read = jax.tree.map(lambda pool: lax.dynamic_slice_in_dim(pool, source, page_size), caches)
    # Without the barrier XLA may fuse the read into the write, and copy the pool to be safe.
    write = partial(lax.dynamic_update_slice_in_dim, start_index=target, axis=0)
    return jax.tree.map(write, caches, lax.optimization_barrier(read))


def _put_column(i: Array, column: Array, table: Array) -> Array:
    return jnp.where(lax.broadcasted_iota(jnp.int32, table.shape, 1) == i, column[:, None], table)
