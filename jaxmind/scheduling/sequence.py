"""A sequence is its known tokens and a count of the computed ones; a step is a list of grants."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # The prompt, then the samples that have reached the host.
    max_len: int
    salt: bytes = b""  # Whatever shapes the KV besides the tokens.
    # The first position whose logits are wanted and missing. KV from there on is never borrowed.
    score_from: int | None = None

    computed: int = field(default=0, init=False)  # Positions whose KV is written or scheduled.
    pending: int = field(default=0, init=False)  # Samples still on the device.
    slot: int = field(default=-1, init=False)
    pages: list[int] = field(default_factory=list, init=False)
    published: int = field(default=0, init=False)  # Pages offered to the prefix index.
    _page_keys: list[bytes] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.prompt_len = len(self.tokens)
        self.prompt_key = _digest(self.salt, self.tokens)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def borrowable(self) -> int:
        """Leading positions that need no logits. The last always does: it yields the sample."""
        return len(self.tokens) - 1 if self.score_from is None else self.score_from

    def page_key(self, index: int, page_size: int) -> bytes:
        """Identifies a full page by every token up to its end."""
        keys = self._page_keys
        while len(keys) <= index:
            start = len(keys) * page_size
            keys.append(
                _digest(keys[-1] if keys else self.salt, self.tokens[start : start + page_size])
            )
        return keys[index]


class Grant(NamedTuple):
    """Compute `size` tokens from position `start`, then sample `draws` tokens, one by one."""

    seq: Sequence
    start: int
    size: int
    draws: int  # 0 in the middle of a prompt; above 1 in a burst.


@dataclass
class Step:
    grants: list[Grant] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)  # These have just taken their slots.
    copies: list[tuple[int, int]] = field(default_factory=list)  # (from, to) pages, afterwards.


def _digest(prefix: bytes, tokens: list[int]) -> bytes:
    # At 128 bits a collision is out of reach, so hits need not compare tokens.
    return xxhash.xxh3_128_digest(prefix + array("i", tokens).tobytes())
