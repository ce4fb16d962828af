"""A sequence is its known tokens and a count of the computed ones; a step is a list of grants."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash


class SessionKV(NamedTuple):
    """The KV that a session's last turn left behind. It holds no page: it names them in the
    pool's index, where they last until they are evicted."""

    keys: tuple[object, ...]  # One for each page: by position, then by group.
    length: int  # Leading positions that are still the session's.
    salt: bytes


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]  # The prompt, then the samples that have reached the host.
    max_len: int
    salt: bytes = b""  # Whatever shapes the KV besides the tokens.
    # The first position whose outputs are wanted and missing. KV from there on is never borrowed.
    report_from: int | None = None
    plain_from: int = 0  # Before this position, steps need more from the host than a token.
    shareable: bool = True  # Whether tokens and salt say all that there is to say about the KV.
    context_len: int | None = None  # If a continuation is scored, the tokens before it.
    session_kv: SessionKV | None = None
    keeps_session_kv: bool = False

    prompt_len: int = field(init=False)
    shared_prefix_len: int = field(
        init=False
    )  # The context, or else the prompt: what twins have in common.
    shared_prefix_key: object = field(init=False)
    computed: int = field(default=0, init=False)  # Positions whose KV is written or scheduled.
    pending: int = field(default=0, init=False)  # Samples still on the device.
    slot: int = field(default=-1, init=False)
    # For each group of layers, the page of each column, which is a run of `page_size` positions.
    tables: list[list[int]] = field(default_factory=list, init=False)
    num_evicted_pages: int = field(
        default=0, init=False
    )  # Columns that have left the sliding window.
    published: int = field(default=0, init=False)  # Columns offered to the prefix index.
    tenure: object = field(default=None, init=False)  # New at each admission; in its memo's keys.
    num_cached_tokens: int = field(default=0, init=False)  # Positions found computed at admission.
    _page_keys: list[bytes] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.prompt_len = len(self.tokens)
        self.shared_prefix_len = self.context_len or self.prompt_len
        self.resalt(self.salt)

    def resalt(self, salt: bytes) -> None:
        """Ask for KV of another kind. Not while a scheduler has the sequence."""
        self.salt, self._page_keys = salt, []
        stem = self.tokens[: self.shared_prefix_len]
        self.shared_prefix_key = ("stem", _digest(salt, stem)) if self.shareable else object()

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def settled(self) -> int:
        """Positions computed from tokens that the host knows. Any further may be surplus."""
        return min(self.computed, len(self.tokens))

    @property
    def num_cacheable(self) -> int:
        """Leading positions that need no outputs. The last always does: it yields the sample."""
        last = len(self.tokens) - 1
        return last if self.report_from is None else min(self.report_from, last)

    def page_key(self, index: int, page_size: int) -> bytes:
        """Identifies a full page by every token up to its end."""
        keys = self._page_keys
        while len(keys) <= index:
            start = len(keys) * page_size
            keys.append(
                _digest(keys[-1] if keys else self.salt, self.tokens[start : start + page_size])
            )
        return keys[index]


class ScheduledSeq(NamedTuple):
    """Compute `size` tokens from position `start`, then sample `draws` tokens, one by one."""

    seq: Sequence
    start: int
    size: int
    draws: int  # 0 in the middle of a prompt; above 1 in a burst.

    @property
    def only_decodes(self) -> bool:
        """Whether a token goes in and a token comes out, and nothing else."""
        seq = self.seq  # By name: unpacking a named tuple is slower.
        one_for_one = self.size == 1 and self.draws > 0
        return one_for_one and seq.report_from is None and self.start >= seq.plain_from


@dataclass
class SchedulerOutput:
    grants: list[ScheduledSeq] = field(default_factory=list)
    only_decodes: bool = False  # As every grant does.
    admitted: list[Sequence] = field(default_factory=list)  # These have just taken their slots.
    # Pages to copy, as (from, to) and in order.
    copies_before: list[tuple[int, int]] = field(default_factory=list)
    copies_after: list[tuple[int, int]] = field(default_factory=list)


def _digest(prefix: bytes, tokens: list[int]) -> bytes:
    # At 128 bits a collision is out of reach, so hits need not compare tokens.
    return xxhash.xxh3_128_digest(prefix + array("i", tokens).tobytes())
