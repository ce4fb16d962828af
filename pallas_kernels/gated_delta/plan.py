"""Sorts a batch's rows into those of one token, which take one step of the recurrence, and longer
ones, which are cut into chunks. A step plans once, and all its layers share the plan."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

CHUNK = 64  # Tensor cores multiply 64 rows at a time.
PADDING_ENTRY = 0


class Runs(NamedTuple):
    """Runs of consecutive tokens, each from one row."""

    start: Int32[Array, " runs"]  # Index of the first token in the batch.
    length: Int32[Array, " runs"]  # 0 marks a spare run, whose other fields mean nothing.
    entry: Int32[Array, " runs"]
    is_fresh: Bool[Array, " runs"]  # Whether nothing comes before the run's first token.

    def table(self) -> Int32[Array, "runs 4"]:
        """What a kernel reads: the four fields in order."""
        return jnp.stack(self, axis=1, dtype=jnp.int32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DeltaPlan:
    """When every row decodes, single i is token i, and there are no long rows or chunks."""

    is_live: Bool[Array, " tokens"]  # False for padding.
    singles: Runs  # The rows of one token.
    long_rows: Runs | None = None  # The others, longest first.
    # Each long row's chunks in turn, then spare ones. Only a row's last may be short of CHUNK.
    chunks: Runs | None = None
    first_chunk: Int32[Array, " long_rows"] | None = None
    chunk_offset: Int32[Array, " chunks"] | None = None  # The row's tokens in earlier chunks.


class VerifyPlan(NamedTuple):
    is_live: Bool[Array, " tokens"]  # False for padding.
    runs: Runs  # Each row's new tokens. A row without any still names its entry.
    accepted: Int32[Array, " rows"]  # How many of its pending tokens the entry takes in first.

    def table(self) -> Int32[Array, "rows 5"]:
        """What a kernel reads: the fields of the runs, and then `accepted`."""
        return jnp.column_stack([self.runs.table(), self.accepted])


def plan_delta(
    query_lens: Int32[Array, " rows"] | None,
    entry: Int32[Array, " rows"],
    is_fresh: Bool[Array, " rows"],
    *,
    tokens: int,
) -> DeltaPlan:
    """The batch holds each row's `query_lens` tokens in turn, then padding. With None, token i is
    the one token of row i.

    A row continues from its `entry`, or from zeros if it `is_fresh`, and leaves its state there.
    Rows with PADDING_ENTRY or without tokens are padding. No two others may share an entry.
    """
    if query_lens is None:
        is_live = entry != PADDING_ENTRY
        start = jnp.arange(tokens, dtype=jnp.int32)
        return DeltaPlan(is_live, Runs(start, is_live.astype(jnp.int32), entry, is_fresh))

    start = jnp.cumsum(query_lens) - query_lens
    length = jnp.where(entry == PADDING_ENTRY, 0, query_lens)
    is_live = _covered(start, length, tokens)

    def longest(length: Array, most: int) -> Runs:
        order = jnp.argsort(-length)[:most]
        return Runs(start[order], length[order], entry[order], is_fresh[order])

    singles = longest(jnp.where(length == 1, 1, 0), tokens)
    if tokens == 1:
        return DeltaPlan(is_live, singles)
    rows = longest(jnp.where(length > 1, length, 0), tokens // 2)

    counts = -(-rows.length // CHUNK)
    first_chunk = jnp.cumsum(counts) - counts
    chunk = jnp.arange(len(counts) + (tokens - len(counts)) // CHUNK, dtype=jnp.int32)
    row = (chunk[:, None] >= first_chunk[1:]).sum(axis=1)
    offset = (chunk - first_chunk[row]) * CHUNK
    chunks = Runs(
        start=rows.start[row] + offset,
        length=jnp.clip(rows.length[row] - offset, 0, CHUNK),
        entry=rows.entry[row],
        is_fresh=rows.is_fresh[row] & (offset == 0),
    )
    return DeltaPlan(is_live, singles, rows, chunks, first_chunk, offset)


def plan_verify(runs: Runs, accepted: Int32[Array, " rows"], *, tokens: int) -> VerifyPlan:
    """Rows with PADDING_ENTRY are padding. No two others may share an entry or a token."""
    is_padding = runs.entry == PADDING_ENTRY
    length = jnp.where(is_padding, 0, runs.length)
    runs = runs._replace(length=length, is_fresh=runs.is_fresh & (length > 0))
    accepted = jnp.where(is_padding | runs.is_fresh, 0, accepted)
    return VerifyPlan(_covered(runs.start, length, tokens), runs, accepted)


def _covered(start: Array, length: Array, tokens: int) -> Bool[Array, " tokens"]:
    edges = jnp.zeros(tokens + 1, jnp.int32).at[start].add(1).at[start + length].add(-1)
    return jnp.cumsum(edges[:-1]) > 0
