"""Builds a forward pass's input from the slot state, on the device."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int32

from jaxmind.layers.batch import PagedBatch
from jaxmind.layers.lora import with_places
from jaxmind.models.decoder import Decoder
from jaxmind.runtime.slot_state import SlotState
from pallas_kernels.paged_attention import unravel


class Tables(NamedTuple):
    pages: tuple[Array, ...]  # For each cache group.
    state_entries: Array | None


def locate(model: Decoder, state: SlotState, slot: Array) -> tuple[Array, Array, Tables]:
    """Each row's length and RoPE scale, and where its caches are."""

    def read(table: Array, for_padding: float) -> Array:
        return table.at[slot].get(mode="fill", fill_value=for_padding)

    groups, table, entries = model.spec.cache_groups, read(state.page_table, 0), None
    if groups.states:
        table, entries = table[:, :-1], table[:, -1]
    tables = Tables(tuple(jnp.split(table, len(groups.windows), axis=1)), entries)
    return read(state.num_computed, 0), read(state.rope_scale, 1), tables


def input_tokens(state: SlotState, slot: Array, batch: PagedBatch) -> Int32[Array, " tokens"]:
    # Padding gets a fixed token, so that it cannot carry one request's NaN into page 0.
    return jnp.where(batch.live, state.history[slot[batch.row], batch.position], 0)


def with_adapters(model: Decoder, slot: Array, batch: PagedBatch) -> Decoder:
    if (places := model.adapter_places) is None:
        return model
    return with_places(model, jnp.where(batch.live, places[...][slot[batch.row]], -1))


def advance(state: SlotState, slot: Array, num_tokens: Array) -> SlotState:
    return state._replace(num_computed=state.num_computed.at[slot].add(num_tokens, mode="drop"))


def decode_batch(
    position: Array, live: Array, rope_scale: Array, tables: Tables, page_size: int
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


def ragged_batch(
    start: Array, num_tokens: Array, rope_scale: Array, tables: Tables, page_size: int, size: int
) -> PagedBatch:
    """Each row's tokens in turn, padded to `size`."""
    row, offset = unravel(num_tokens, jnp.arange(size))
    return PagedBatch(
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
