"""Packs a step into int32 arrays on the host, and unpacks them on the device.

A row of padding has size 0 and draws 0: it reads nothing, and writes only to page 0.
Every step gets fresh arrays, because JAX on a CPU may alias the ones that it is given.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from jaxmind.models.decoder import EMBEDDED
from jaxmind.runtime.embeddings import clip_spans
from jaxmind.runtime.recipe import Owners
from jaxmind.sampling.settings import GREEDY, Settings
from jaxmind.scheduling.sequence import ScheduledSeq, Sequence

ON_DEVICE = -1  # In place of a token that the host has not read yet.


class Rows(NamedTuple):
    slot: Int32[Array, " rows"]
    start: Int32[Array, " rows"]
    size: Int32[Array, " rows"]
    draws: Int32[Array, " rows"]
    first_token: Int32[Array, " rows"]
    rope_scale: Float[Array, " rows"]
    settings: Settings[Array]
    page_tables: list[Int32[Array, "rows max_pages"]]  # One for each cache group.


_ROPE_SCALE = Rows._fields.index("rope_scale")
_SETTINGS = slice(_ROPE_SCALE + 1, _ROPE_SCALE + 1 + len(GREEDY))
_IS_FLOAT = [isinstance(value, float) for value in GREEDY]


class Packer:
    """Keeps a row for each slot, so that a step rewrites only what has changed."""

    def __init__(self, slots: int, groups: int, max_pages: int) -> None:
        self.width = _SETTINGS.stop + groups * max_pages
        self._table = np.zeros((slots + 1, self.width), np.int32)
        self._pages_written = [0] * (slots + 1)
        self._padding = slots
        self.assign(self._padding, GREEDY, 1.0)

    def assign(self, slot: int, settings: Settings[float], rope_scale: float) -> None:
        row = self._table[slot]
        row[:] = 0
        floats = row.view(np.float32)
        floats[_ROPE_SCALE] = rope_scale
        for i, value in enumerate(settings):
            (floats if _IS_FLOAT[i] else row)[_SETTINGS.start + i] = value
        self._pages_written[slot] = 0

    def rows(self, grants: list[ScheduledSeq], bucket: int) -> np.ndarray:
        columns: list[int] = []
        for seq, start, size, draws in grants:
            if len(seq.tables[0]) > self._pages_written[seq.slot]:
                self._write_pages(seq)
            token = seq.tokens[start] if start < len(seq.tokens) else ON_DEVICE
            columns += seq.slot, start, size, draws, token
        columns += [self._padding, 0, 0, 0, 0] * (bucket - len(grants))
        changing = np.array(columns, np.int32).reshape(bucket, -1)
        rows = self._table[changing[:, 0]]
        rows[:, :_ROPE_SCALE] = changing
        return rows

    def _write_pages(self, seq: Sequence) -> None:
        written = self._pages_written[seq.slot]
        tables = self._table[seq.slot, _SETTINGS.stop :].reshape(len(seq.tables), -1)
        for table, pages in zip(tables, seq.tables, strict=True):
            table[written : len(pages)] = pages[written:]
        self._pages_written[seq.slot] = len(seq.tables[0])


def pack_tokens(grants: list[ScheduledSeq], bucket: int) -> np.ndarray:
    tokens, at = np.zeros(bucket, np.int32), 0
    for seq, start, size, _ in grants:
        tokens[at : at + size] = seq.tokens[start : start + size] or ON_DEVICE
        at += size
    return tokens


def pack_input_embeds(
    grants: list[ScheduledSeq], owners: Owners, tokens: np.ndarray
) -> np.ndarray | None:
    """The supplied embeddings that fall in this step, if any. Marks their places in `tokens`."""
    input_embeds, at = None, 0
    for seq, start, size, _ in grants:
        spans = owners[seq].recipe.spans
        for span in clip_spans(spans, start, start + size) if spans else ():
            if input_embeds is None:
                input_embeds = np.zeros((len(tokens), span.rows.shape[1]), span.rows.dtype)
            place = slice(at + span.start - start, at + span.end - start)
            input_embeds[place], tokens[place] = span.rows, EMBEDDED
        at += size
    return input_embeds


def unpack(packed: Int32[Array, "rows width"], groups: int) -> Rows:
    slot, start, size, draws, first_token = packed[:, :_ROPE_SCALE].T
    columns = zip(packed[:, _SETTINGS].T, _IS_FLOAT, strict=True)
    settings = Settings(*(x.view(jnp.float32) if is_float else x for x, is_float in columns))
    rope_scale = packed[:, _ROPE_SCALE].view(jnp.float32)
    tables = jnp.split(packed[:, _SETTINGS.stop :], groups, axis=1)
    return Rows(slot, start, size, draws, first_token, rope_scale, settings, tables)
