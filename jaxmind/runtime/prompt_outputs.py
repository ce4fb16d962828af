"""Outputs by position, for the few requests that ask: prompt logprobs, logits, hidden states.

They are taken a chunk at a time, so that no array on the device spans tokens and vocabulary.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import jax
import numpy as np

from jaxmind.runtime.buckets import REPORT_ROWS
from jaxmind.runtime.programs import Key, Programs, top_width
from jaxmind.runtime.recipe import OutputKind, Owners
from jaxmind.sampling.sampler import Logprobs
from jaxmind.scheduling.sequence import ScheduledSeq, Sequence

_CHUNK = REPORT_ROWS.sizes[-1]


class Scored(NamedTuple):
    """The logprobs of `size` prompt tokens, from the one after `start`."""

    seq: Sequence
    start: int
    size: int
    logprobs: Logprobs


class Tapped(NamedTuple):
    """A row for each position from `start`."""

    seq: Sequence
    start: int
    tap: OutputKind
    rows: np.ndarray


class _Run(NamedTuple):
    """Consecutive positions of one sequence."""

    seq: Sequence
    start: int
    at: range  # Their places in the batch.


class PromptOutputs:
    """One step's. Creating them starts the work, and `read` waits for it."""

    def __init__(
        self,
        programs: Programs,
        weights: list[jax.Array],
        hidden: jax.Array,
        grants: list[ScheduledSeq],
        owners: Owners,
    ) -> None:
        self._programs, self._weights = programs, weights
        self._columns: dict[OutputKind, slice] = {
            "logits": slice(None),
            "last_hidden_state": slice(programs.hidden),
            "hidden_states": slice(programs.hidden, None),
        }
        scored: list[_Run] = []
        tapped: dict[OutputKind, list[_Run]] = {}
        for (seq, start, size, _), end in zip(
            grants, accumulate(grant.size for grant in grants), strict=True
        ):
            if seq.report_from is None:
                continue
            recipe, run = owners[seq].recipe, _Run(seq, start, range(end - size, end))
            run = _part(run, seq.report_from, start + size)
            if recipe.prompt_top is not None:
                scored.append(_part(run, start, seq.prompt_len - 1 + len(recipe.last_target)))
            for tap, first in recipe.taps.items():
                tapped.setdefault(tap, []).append(_part(run, first, start + size))

        self._scores = [(chunk, self._score(chunk, hidden, owners)) for chunk in _in_chunks(scored)]
        self._chunks: list[tuple[OutputKind, list[_Run], jax.Array, bool]] = []
        for tap, runs in tapped.items():
            for i, chunk in enumerate(_in_chunks(runs)):
                rows = self._gather(hidden, chunk)
                # A long prompt's logits would not fit at once, so later chunks wait for `read`.
                postponed = tap == "logits" and i > 0
                if not postponed:
                    rows = self._logits(rows, chunk) if tap == "logits" else rows
                    rows.copy_to_host_async()
                self._chunks.append((tap, chunk, rows, postponed))

    def read(self) -> tuple[list[Scored], list[Tapped]]:
        scored, tapped = [], []
        for chunk, pending in self._scores:
            logprobs = jax.device_get(pending)
            for seq, start, at in chunk:
                scored.append(Scored(seq, start, len(at), logprobs))
                logprobs = Logprobs(*(x[len(at) :] for x in logprobs))
        for tap, chunk, on_device, postponed in self._chunks:
            # A copy, since a view would keep the device's buffer alive.
            rows = np.array(self._logits(on_device, chunk) if postponed else on_device)
            rows = rows[:, self._columns[tap]]
            for seq, start, at in chunk:
                tapped.append(Tapped(seq, start, tap, rows[: len(at)]))
                rows = rows[len(at) :]
        return scored, tapped

    def _gather(self, hidden: jax.Array, chunk: list[_Run]) -> jax.Array:
        places = [place for run in chunk for place in run.at]
        return self._programs[Key("gather", len(hidden))](hidden, _padded(places, _CHUNK))

    def _score(self, chunk: list[_Run], hidden: jax.Array, owners: Owners) -> Logprobs:
        targets, top = [], 0
        for seq, start, at in chunk:
            recipe = owners[seq].recipe
            targets += recipe.scored_tokens(seq, start, start + len(at))
            top = max(top, recipe.prompt_top or 0)
        bucket = REPORT_ROWS.fit(len(targets))
        score = self._programs[Key("score", bucket, top_width(top))]
        logprobs = score(self._weights, self._gather(hidden, chunk), _padded(targets, bucket))
        return jax.copy_to_host_async(logprobs)

    def _logits(self, gathered: jax.Array, chunk: list[_Run]) -> jax.Array:
        bucket = REPORT_ROWS.fit(sum(len(run.at) for run in chunk))
        return self._programs[Key("logits", bucket)](self._weights, gathered)


def _part(run: _Run, start: int, end: int) -> _Run:
    start = max(start, run.start)
    return _Run(run.seq, start, run.at[start - run.start : max(0, end - run.start)])


def _in_chunks(runs: list[_Run]) -> Iterator[list[_Run]]:
    chunk, room = [], _CHUNK
    for seq, start, at in runs:
        while taken := at[:room]:
            chunk.append(_Run(seq, start, taken))
            start, at, room = start + len(taken), at[room:], room - len(taken)
            if not room:
                yield chunk
                chunk, room = [], _CHUNK
    if chunk:
        yield chunk


def _padded(values: list[int], size: int) -> np.ndarray:
    return np.array(values + [0] * (size - len(values)), np.int32)
