"""What runs on the device: pure functions that take the state and return it."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxmind.layers.batch import PagedBatch
from jaxmind.models.decoder import Decoder
from jaxmind.runtime.packing import ON_DEVICE, Rows, unpack
from jaxmind.sampling import sampler
from jaxmind.sampling.constraints import Constraints, constrain
from jaxmind.sampling.processor import Processor, SequenceState, process
from jaxmind.sampling.sampler import Logprobs
from pallas_kernels.paged_attention import Cache, unravel


class Slots(NamedTuple):
    """Each running sequence's row. Samples are fed back from `history` without a host trip."""

    history: Int32[Array, "slots max_len"]
    constraints: Constraints


class Samples(NamedTuple):
    tokens: Int32[Array, "rows draws"]
    logprobs: Logprobs


Decoded = tuple[list[Cache], Slots, Samples]


def forward(
    model: Decoder,
    caches: list[Cache],
    slots: Slots,
    packed: Int32[Array, "rows width"],
    tokens: Int32[Array, " tokens"],
    input_embeds: Float[Array, "tokens hidden"] | None = None,
    *,
    page_size: int,
    layers: Sequence[int],
) -> tuple[list[Cache], Float[Array, "tokens states"], Float[Array, "slots hidden"]]:
    """Run a ragged batch. Returns every token's final hidden state with those of `layers` beside
    it, and each row's last."""
    rows, index = _unpack(model, packed), jnp.arange(len(tokens))
    row, offset = unravel(rows.size, index)
    batch = PagedBatch(
        position=rows.start[row] + offset,
        rope_scale=rows.rope_scale[row],
        row=row,
        live=index < rows.size.sum(),
        query_lens=rows.size,
        kv_lens=rows.start + rows.size,
        page_tables=tuple(rows.page_tables),
        page_size=page_size,
    )
    hidden, caches = model(_fill_tokens(tokens, slots, rows, batch), caches, batch, input_embeds)
    last = jnp.pad(jnp.cumsum(rows.size) - 1, (0, len(slots.history) - len(packed)))
    return caches, jnp.hstack([hidden[layer] for layer in (-1, *layers)]), hidden[-1][last]


def sample(
    model: Decoder,
    slots: Slots,
    packed: Int32[Array, "rows width"],
    last_hidden: Float[Array, "slots hidden"],
    masks: Int32[Array, "rows words"],
    *,
    top: int,
    processor: Processor | None,
) -> tuple[Slots, Samples]:
    """Draw a token for the rows of a ragged batch that have caught up."""
    rows = _unpack(model, packed)
    logits = model.logits(last_hidden[: len(packed)])
    position = rows.start + rows.size
    slots, drawn = _draw(slots, rows, logits, position, rows.draws > 0, top, processor, masks)
    return slots, jax.tree.map(lambda x: x[:, None], drawn)


def decode(
    model: Decoder,
    caches: list[Cache],
    slots: Slots,
    packed: Int32[Array, "rows width"],
    *,
    page_size: int,
    burst: int,
    top: int,
    processor: Processor | None,
) -> Decoded:
    """Decode `burst` tokens for every row. A row becomes padding once it has had its draws."""
    rows, row = _unpack(model, packed), jnp.arange(len(packed))

    def one_token(i: Array, state: Decoded) -> Decoded:
        caches, slots, samples = state
        live, position = i < rows.draws, rows.start + i
        batch = PagedBatch(
            position=position,
            rope_scale=rows.rope_scale[row],
            row=row,
            live=live,
            query_lens=None,
            kv_lens=jnp.where(live, position + 1, 0),
            page_tables=tuple(rows.page_tables),
            page_size=page_size,
        )
        tokens = jnp.where(i == 0, rows.first_token, ON_DEVICE)
        hidden, caches = model(_fill_tokens(tokens, slots, rows, batch), caches, batch)
        logits = model.logits(hidden[-1])
        slots, drawn = _draw(slots, rows, logits, position + 1, live, top, processor)
        # A write at offset i would make XLA patch its CUDA graph on every turn; a select does not.
        return caches, slots, jax.tree.map(partial(_put_column, i), drawn, samples)

    shape = len(packed), burst
    empty = Samples(jnp.zeros(shape, jnp.int32), Logprobs.zeros(*shape, top=top))
    # The length is static: a GPU would report to the host after each turn of a dynamic loop.
    return lax.fori_loop(0, burst, one_token, (caches, slots, empty))


def score(
    model: Decoder,
    hidden: Float[Array, "chunk states"],
    targets: Int32[Array, " rows"],
    *,
    top: int,
) -> Logprobs:
    """The log-probability of each target, as the token after its row."""
    return sampler.logprobs_of(
        model.logits(hidden[: len(targets), : model.spec.hidden]), targets, top
    )


def gather(
    hidden: Float[Array, "tokens states"], at: Int32[Array, " chunk"]
) -> Float[Array, "chunk states"]:
    return hidden[at]


def logits(
    model: Decoder, hidden: Float[Array, "chunk states"], *, rows: int
) -> Float[Array, "rows vocab"]:
    return model.logits(hidden[:rows, : model.spec.hidden]).astype(model.placement.dtype)


def install(slots: Slots, slot: Int32[Array, ""], row: tuple[Array, Constraints]) -> Slots:
    return jax.tree.map(lambda table, entry: table.at[slot].set(entry), slots, Slots(*row))


def copy_page(caches: list[Cache], pages: Int32[Array, "2"], *, page_size: int) -> list[Cache]:
    source, target = pages * page_size
    read = jax.tree.map(lambda pool: lax.dynamic_slice_in_dim(pool, source, page_size), caches)
    # Without the barrier XLA may fuse the read into the write, and copy the pool to be safe.
    write = partial(lax.dynamic_update_slice_in_dim, start_index=target, axis=0)
    return jax.tree.map(write, caches, lax.optimization_barrier(read))


def _unpack(model: Decoder, packed: Int32[Array, "rows width"]) -> Rows:
    return unpack(packed, len(model.spec.cache_groups.windows))


def _fill_tokens(
    tokens: Int32[Array, " tokens"], slots: Slots, rows: Rows, batch: PagedBatch
) -> Int32[Array, " tokens"]:
    """Take the tokens that the host has not seen yet from the history."""
    sampled = slots.history[rows.slot[batch.row], batch.position]
    return jnp.where(tokens == ON_DEVICE, sampled, tokens)


def _draw(
    slots: Slots,
    rows: Rows,
    logits: Array,
    position: Array,
    live: Array,
    top: int,
    processor: Processor | None,
    masks: Array | None = None,
) -> tuple[Slots, Samples]:
    def constrained(logits: Array) -> Array:
        own = jax.tree.map(lambda table: table[rows.slot], slots)
        if processor:  # First, so that it cannot lift a ban.
            args = own.constraints.processor_args
            state = SequenceState(own.history, position, rows.settings.prompt_len, args)
            logits = process(processor, logits, state)
        return constrain(logits, rows.settings, own.constraints, own.history, position)

    tokens, logprobs = sampler.sample(logits, rows.settings, position, constrained, masks, top=top)
    slot = jnp.where(live, rows.slot, len(slots.history))
    history = slots.history.at[slot, position].set(tokens, mode="drop")
    return slots._replace(history=history), Samples(tokens, logprobs)


def _put_column(i: Array, column: Array, table: Array) -> Array:
    return jnp.where(lax.broadcasted_iota(jnp.int32, table.shape, 1) == i, column[:, None], table)
