"""Outputs by position, for the few requests that ask: prompt logprobs, logits, hidden states.

They are taken a chunk at a time, so that no array on the device spans a whole step's tokens and
the vocabulary.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmind.request import OutputKind
from jaxmind.runtime.buckets import REPORT_ROWS
from jaxmind.runtime.programs import Key, Programs, score_key
from jaxmind.runtime.reserved import SPARE_ROWS
from jaxmind.sampling.logprobs import Logprobs
from jaxmind.scheduling.step import OutputRange


class _Chunk(NamedTuple):
    parts: list[OutputRange]  # Of one kind.
    on_device: Any
    lacks_head: bool  # Whether it still holds the hidden states from which its logits come.


class PromptOutputs:
    """One step's. Creating them starts the work, and `read` waits for it."""

    def __init__(
        self,
        programs: Programs,
        weights: list[jax.Array],
        hidden: jax.Array,
        ranges: list[OutputRange],
    ) -> None:
        self._programs, self._weights = programs, weights
        self._chunks: list[_Chunk] = []
        by_kind: dict[OutputKind, list[OutputRange]] = {}
        for part in ranges:
            by_kind.setdefault(part.kind, []).append(part)
        tokens = len(hidden) - SPARE_ROWS
        for kind, alike in by_kind.items():
            ladder, gather = REPORT_ROWS, Key("gather", tokens)
            if kind == "logprobs":
                ladder, gather = programs.buckets.score_rows, Key("gather_scored", tokens)
            for i, parts in enumerate(_in_chunks(alike, ladder.sizes[-1])):
                places = [np.arange(part.offset, part.offset + part.size) for part in parts]
                result: Any = programs[gather](hidden, _padded(places, ladder.sizes[-1]))
                # A long prompt's logits would not fit at once, so later chunks wait for `read`.
                lacks_head = kind == "logits" and i > 0
                if kind == "logprobs":
                    result = self._score(result, parts)
                elif kind == "logits" and not lacks_head:
                    result = self._logits(result, parts)
                if not lacks_head:
                    jax.copy_to_host_async(result)
                self._chunks.append(_Chunk(parts, result, lacks_head))

    def read(self) -> Iterator[tuple[OutputRange, Logprobs | np.ndarray]]:
        width = self._programs.hidden
        columns = {"last_hidden_state": slice(width), "hidden_states": slice(width, None)}
        for parts, result, lacks_head in self._chunks:
            # Copies, since a view would keep the device's buffer alive.
            values = jax.tree.map(np.array, self._logits(result, parts) if lacks_head else result)
            end = 0
            for part in parts:
                rows = slice(end, end := end + part.size)
                if part.kind == "logprobs":
                    yield part, Logprobs(*(array[rows] for array in values))
                else:
                    yield part, values[rows, columns.get(part.kind, slice(None))]

    def _score(self, gathered: jax.Array, parts: list[OutputRange]) -> Logprobs:
        bucket = self._programs.buckets.score_rows.fit(sum(part.size for part in parts))
        score = self._programs[score_key(bucket, max(part.num_logprobs for part in parts))]
        return score(self._weights, gathered, _padded([part.targets for part in parts], bucket))

    def _logits(self, gathered: jax.Array, parts: list[OutputRange]) -> jax.Array:
        bucket = REPORT_ROWS.fit(sum(part.size for part in parts))
        return self._programs[Key("logits", bucket)](self._weights, gathered)


def _in_chunks(ranges: list[OutputRange], limit: int) -> Iterator[list[OutputRange]]:
    chunk, room = [], limit
    for whole in ranges:
        done = 0
        while size := min(room, whole.size - done):
            start, offset = whole.start + done, whole.offset + done
            targets = whole.targets[done : done + size]
            chunk.append(whole._replace(start=start, offset=offset, size=size, targets=targets))
            done, room = done + size, room - size
            if not room:
                yield chunk
                chunk, room = [], limit
    if chunk:
        yield chunk


def _padded(pieces: list[Any], size: int) -> np.ndarray:
    values = np.concatenate(pieces, dtype=np.int32)
    return np.concatenate([values, np.zeros(size - len(values), np.int32)])
