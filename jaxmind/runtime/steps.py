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

from jaxmind.layers.batch import PagedBatch
from jaxmind.layers.lora import with_places
from jaxmind.layers.sharding import TP, partition
from jaxmind.models.decoder import EMBEDDED, Decoder
from jaxmind.models.routed_experts import choices_by_layer, row_shape, table_of
from jaxmind.runtime.shared_tiles import PackedPrefixes
from jaxmind.runtime.slot_state import SlotState
from jaxmind.sampling import sampler
from jaxmind.sampling.constraints import GENERATED, MAX_PHRASE_LEN, constrain
from jaxmind.sampling.logprobs import Logprobs, sharded_logprobs
from jaxmind.sampling.processor import Processor, SequenceState, process
from jaxmind.sampling.settings import Settings
from jaxmind.sampling.sharded import sample_sharded
from pallas_kernels.paged_attention import Cache, unravel


class Samples(NamedTuple):
    # Each row's count, its tokens, and then zeros. One array makes one copy to the host.
    counts_and_tokens: Int32[Array, "rows width"]
    logprobs: Logprobs
    experts: Int16[Array, "rows burst layers top_k"] | None = None  # Of a burst's input tokens.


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
) -> tuple[
    list[Cache],
    SlotState,
    Float[Array, "tokens states"],
    Float[Array, "slots hidden"],
    Int16[Array, "tokens layers top_k"] | None,
]:
    """Run a ragged batch, padded to `size` tokens. None means one token for each row, and takes
    the decode kernel.

    Returns every token's final hidden state with those of `layers` beside it, each row's last,
    and every token's experts if it `reports_experts`.
    """
    slot, num_tokens, _ = rows.T
    start, rope_scale, tables = _locate(model, state, slot)
    if size is None:
        batch = _decode_batch(start, num_tokens > 0, rope_scale, tables, page_size)
    else:
        row, offset = unravel(num_tokens, jnp.arange(size))
        batch = PagedBatch(
            position=start[row] + offset,
            rope_scale=rope_scale[row],
            row=row,
            live=jnp.arange(size) < num_tokens.sum(),
            query_lens=num_tokens,
            kv_lens=start + num_tokens,
            page_tables=tables.pages,
            page_size=page_size,
            state_entries=tables.state_entries,
        )
    batch = replace(batch, shared=shared and shared.unpack())
    tokens = _input_tokens(state, slot, batch)
    model = _with_adapters(model, slot, batch)
    choices = choices_by_layer(model.spec) if reports_experts else None
    if embeds is None:
        hidden, caches = model(tokens, caches, batch, choices=choices)
    else:
        tokens = jnp.where(embeds.is_given, EMBEDDED, tokens)
        hidden, caches = model(tokens, caches, batch, embeds.vectors, choices)
    last = jnp.pad(jnp.cumsum(num_tokens) - 1, (0, len(state.history) - len(rows)))
    states = jnp.hstack([hidden[layer] for layer in (-1, *layers)])
    experts = table_of(choices) if choices else None
    return caches, _advance(state, slot, num_tokens), states, hidden[-1][last], experts


def sample(
    model: Decoder,
    state: SlotState,
    rows: Int32[Array, "rows 3"],
    last_hidden: Float[Array, "slots hidden"],
    masks: Int32[Array, "rows words"],
    *,
    top: int,
    processor: Processor | None,
    sharded: bool,
) -> tuple[SlotState, Samples]:
    """After `forward`, sample a token for each row that has caught up. If all of those are plain,
    the logits may stay `sharded`."""
    slot, _, max_samples = rows.T
    live, position = max_samples > 0, state.num_computed[slot]
    head = model.sharded_logits if sharded else model.logits
    logits, settings = head(last_hidden[: len(rows)]), state.settings_of(slot, live)
    if sharded:
        drawn = _draw_sharded(model, settings, logits, position, top)
    else:
        drawn = _draw(state, slot, settings, logits, position, top, processor, masks)
    state, drawn = _record(state, slot, position, live, *drawn)
    tokens, logprobs = jax.tree.map(lambda column: column[:, None], drawn)
    return state, Samples(jnp.column_stack([live.astype(jnp.int32), tokens]), logprobs)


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
) -> tuple[list[Cache], SlotState, Samples]:
    """Decode `burst` tokens for every row. A row becomes padding once it has all its samples."""
    slot, _, max_samples = rows.T
    start, rope_scale, tables = _locate(model, state, slot)
    settings, prefixes = state.settings_of(slot, max_samples > 0), shared and shared.unpack()
    if model.spec.cache_groups.states:  # That saves three launches in each such layer.
        model = model.precomputed()
    Carry = tuple[list[Cache], SlotState, Samples]

    def one_token(i: Array, carry: Carry) -> Carry:
        caches, state, samples = carry
        live, position = i < max_samples, start + i
        batch = _decode_batch(position, live, rope_scale, tables, page_size)
        batch = replace(batch, shared=prefixes)
        adapted = _with_adapters(model, slot, batch)
        choices = choices_by_layer(model.spec) if reports_experts else None
        hidden, caches = adapted(_input_tokens(state, slot, batch), caches, batch, choices=choices)
        logits = (model.sharded_logits if sharded else model.logits)(hidden[-1])
        following = position + 1
        if sharded:
            drawn = _draw_sharded(model, settings, logits, following, top)
        else:
            drawn = _draw(state, slot, settings, logits, following, top, processor)
        state, (tokens, logprobs) = _record(state, slot, following, live, *drawn)
        # A write at offset i would make XLA patch its CUDA graph on every turn; a select does not.
        samples = Samples(
            _put_column(1 + i, tokens, samples.counts_and_tokens),
            jax.tree.map(partial(_put_column, i), logprobs, samples.logprobs),
            jax.tree.map(partial(_put_column, i), choices and table_of(choices), samples.experts),
        )
        return caches, state, samples

    # Every output goes through the loop. XLA would otherwise lend its buffer to the layers, and
    # patch all their kernels in the CUDA graph on each call, since outputs get new addresses.
    counts = jnp.minimum(max_samples, burst)
    empty = Samples(
        jnp.pad(counts[:, None], ((0, 0), (0, burst))), Logprobs.zeros(len(rows), burst, top=top)
    )
    if reports_experts:
        experts = jnp.zeros((len(rows), burst, *row_shape(model.spec)), jnp.int16)
        empty = empty._replace(experts=experts)
    # The length is static: a GPU would report to the host after each turn of a dynamic loop.
    caches, state, samples = lax.fori_loop(0, burst, one_token, (caches, state, empty))
    return caches, _advance(state, slot, counts), samples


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
    hidden: Float[Array, "tokens states"], at: Int32[Array, " chunk"]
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


class _Tables(NamedTuple):
    pages: tuple[Array, ...]  # For each cache group.
    state_entries: Array | None


def _locate(model: Decoder, state: SlotState, slot: Array) -> tuple[Array, Array, _Tables]:
    """Each row's length and RoPE scale, and where its caches are."""

    def read(table: Array, for_padding: float) -> Array:
        return table.at[slot].get(mode="fill", fill_value=for_padding)

    groups, table, entries = model.spec.cache_groups, read(state.page_table, 0), None
    if groups.states:
        table, entries = table[:, :-1], table[:, -1]
    tables = _Tables(tuple(jnp.split(table, len(groups.windows), axis=1)), entries)
    return read(state.num_computed, 0), read(state.rope_scale, 1), tables


def _input_tokens(state: SlotState, slot: Array, batch: PagedBatch) -> Int32[Array, " tokens"]:
    # Padding gets a fixed token, so that it cannot carry one request's NaN into page 0.
    return jnp.where(batch.live, state.history[slot[batch.row], batch.position], 0)


def _with_adapters(model: Decoder, slot: Array, batch: PagedBatch) -> Decoder:
    if (places := model.adapter_places) is None:
        return model
    return with_places(model, jnp.where(batch.live, places[...][slot[batch.row]], -1))


def _advance(state: SlotState, slot: Array, num_tokens: Array) -> SlotState:
    return state._replace(num_computed=state.num_computed.at[slot].add(num_tokens, mode="drop"))


def _decode_batch(
    position: Array, live: Array, rope_scale: Array, tables: _Tables, page_size: int
) -> PagedBatch:
    entries = tables.state_entries
    return PagedBatch(
        position=position,
        rope_scale=rope_scale,
        row=jnp.arange(len(position)),
        live=live,
        query_lens=None,
        kv_lens=jnp.where(live, position + 1, 0),
        page_tables=tables.pages,
        page_size=page_size,
        state_entries=None if entries is None else jnp.where(live, entries, 0),
    )


def _draw(
    state: SlotState,
    slot: Array,
    settings: Settings[Array],
    logits: Array,
    position: Array,
    top: int,
    processor: Processor | None,
    masks: Array | None = None,
) -> tuple[Array, Logprobs]:
    """Sample the token at `position`."""

    def constrained(logits: Array) -> Array:
        constraints = jax.tree.map(lambda table: table[slot], state.constraints)
        if processor:  # First, so that it cannot lift a ban.
            args = constraints.processor_args
            own = SequenceState(state.history[slot], position, settings.prompt_len, args)
            logits = process(processor, logits, own)
        before = position[:, None] + jnp.arange(1 - MAX_PHRASE_LEN, 0)
        is_output = before >= settings.prompt_len[:, None]
        recent = jnp.where(is_output, state.history[slot[:, None], before], -1)
        return constrain(logits, settings, constraints, state.token_counts[slot], recent, position)

    return sampler.sample(logits, settings, position, constrained, masks, top=top)


def _draw_sharded(
    model: Decoder, settings: Settings[Array], logits: Array, position: Array, top: int
) -> tuple[Array, Logprobs]:
    draw = partial(sample_sharded, top=top, vocab=model.spec.vocab, axis=TP)
    inputs = partition("rows", "vocab"), partition(), partition()
    return model.placement.on_each_device(draw, inputs, partition())(logits, settings, position)


def _record(
    state: SlotState, slot: Array, position: Array, live: Array, tokens: Array, logprobs: Logprobs
) -> tuple[SlotState, tuple[Array, Logprobs]]:
    """Add the tokens to the live rows' history and counts."""
    written = jnp.where(live, slot, len(state.history))
    state = state._replace(
        history=state.history.at[written, position].set(tokens, mode="drop"),
        token_counts=state.token_counts.at[written, tokens].add(GENERATED, mode="drop"),
    )
    return state, (jnp.where(live, tokens, 0), logprobs)


def _put_column(i: Array, column: Array, table: Array) -> Array:
    return jnp.where(lax.broadcasted_iota(jnp.int32, table.shape, 1) == i, column[:, None], table)
