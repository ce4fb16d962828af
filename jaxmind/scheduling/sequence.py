"""One sample of a request, as the scheduler sees it.

While it runs, its counts and its newest tokens are in the `SlotTable`.
"""

import sys
from array import array
from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass, field
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

import xxhash

from jaxmind.request import Adapter, OutputKind, Request, SessionKV

if TYPE_CHECKING:
    from jaxmind.engine.logs import RowLog
    from jaxmind.sampling.constraints import Constraints
    from jaxmind.sampling.settings import Settings
    from jaxmind.text.guide import BudgetGuide, Guide

NO_SLOT = -1
# At 128 bits a collision is out of reach, so hits need not compare tokens.
_digest = xxhash.xxh3_128_digest


class RopeSwitch(NamedTuple):
    """At `length` tokens a sequence outgrows its RoPE, and is computed again under this scale."""

    length: int
    rope_scale: float


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    max_len: int  # Of prompt plus output.
    _: KW_ONLY
    stop_tokens: frozenset[int] = frozenset()
    adapter: Adapter | None = None  # The request's, or the engine's default.
    rope_scale: float = 1.0
    rope_switch: RopeSwitch | None = None
    # For each kind of output that is wanted, the first position that has not been reported.
    missing_outputs: dict[OutputKind, int] = field(default_factory=dict)
    max_cached: int = sys.maxsize  # Positions from here on must be computed, even if cached.
    routed_experts: "RowLog | None" = (
        None  # The engine thread adds each step's, if they are wanted.
    )
    # The scheduler passes these on to the sampler.
    settings: "Settings[float] | None" = None
    constraints: "Constraints | None" = None
    guide: "Guide | BudgetGuide | None" = None

    id: int = field(default_factory=count().__next__, init=False)
    tokens: list[int] = field(init=False)  # The prompt, then the samples that have been read.
    # The weight version of each output token from before the latest update. A watched request
    # does not need this, since it gets each step's version with its tokens.
    old_versions: list[int] = field(default_factory=list, init=False)
    slot: int = field(default=NO_SLOT, init=False)
    num_in_flight: int = field(default=0, init=False)  # Unread samples, after a preemption.
    scheduled_at: float | None = field(default=None, init=False)  # Its first admission.
    num_cached_tokens: int = field(default=0, init=False)  # Found computed at that time.
    # A row of pages for each cache group.
    page_table: list[list[int]] = field(default_factory=list, init=False)
    session_kv: SessionKV | None = field(init=False)  # The request's, and at the end its own.
    run_key: Hashable = field(default=None, init=False)  # New at each admission.
    admitted_len: int = field(default=0, init=False)  # Its tokens at its latest admission.
    # Whether the weights have changed since then. No other sequence may then take its KV.
    has_stale_kv: bool = field(default=False, init=False)
    # Whether it has failed in a speculative step. It then gets a second try, without drafts.
    shuns_drafts: bool = field(default=False, init=False)
    # Equal for sequences that can fork from each other: samples, duplicates, and continuations of
    # one context.
    shared_prefix_key: Hashable = field(init=False)
    _page_keys: list[bytes] = field(init=False)

    def __post_init__(self) -> None:
        self.tokens, self.session_kv = list(self.request.prompt), self.request.session_kv
        if self.session_kv and self.session_kv.adapter_key != self.adapter_key:
            self.session_kv = None
        self._make_keys()

    @property
    def adapter_key(self) -> bytes:
        return self.adapter.key if self.adapter else b""

    @property
    def shared_prefix_len(self) -> int:
        return self.request.context_len or len(self.request.prompt)

    @property
    def is_shareable(self) -> bool:
        """Whether its tokens, its adapter and its RoPE scale alone decide its KV."""
        return not self.request.input_embeds

    @property
    def drops_samples(self) -> bool:
        """Whether its unread samples may follow a failed one, and so do not count."""
        return self.shuns_drafts and self.num_in_flight > 0

    @property
    def pause_len(self) -> int:
        """The length at which it ends, or has to switch its RoPE."""
        return min(self.rope_switch.length, self.max_len) if self.rope_switch else self.max_len

    @property
    def num_cacheable(self) -> int:
        """Leading positions that need no outputs. The last always does: it yields the sample."""
        return min([len(self.tokens) - 1, self.max_cached, *self.missing_outputs.values()])

    def switch_rope(self) -> None:
        """Its old KV is of no further use, so it must hold no pages."""
        assert self.rope_switch and not self.page_table
        self.rope_scale, self.rope_switch = self.rope_switch.rope_scale, None
        self._make_keys()

    def note_output(self, kind: OutputKind, end: int) -> None:
        """Outputs of this kind have been read up to position `end`."""
        if kind == "logprobs" and end == self.request.scored_positions.stop:
            self.missing_outputs.pop(kind, None)
        elif kind in self.missing_outputs:
            self.missing_outputs[kind] = max(self.missing_outputs[kind], end)

    def page_keys(self, count: int, page_size: int) -> list[bytes]:
        """Those of its first pages. Each identifies a full page by every token up to its end."""
        keys = self._page_keys
        if len(keys) < count:
            data = _as_bytes(self.tokens[len(keys) * page_size : count * page_size])
            key, page_bytes = keys[-1] if keys else self._salt, 4 * page_size
            for start in range(0, len(data), page_bytes):
                keys.append(key := _digest(key + data[start : start + page_bytes]))
        return keys[:count]

    @property
    def _salt(self) -> bytes:
        """Whatever shapes the KV besides the tokens."""
        return self.adapter_key + str(self.rope_scale).encode()

    def _make_keys(self) -> None:
        self._page_keys = []
        digest = _digest(self._salt + _as_bytes(self.tokens[: self.shared_prefix_len]))
        self.shared_prefix_key = ("prefix", digest) if self.is_shareable else object()


def _as_bytes(tokens: list[int]) -> bytes:
    return array("i", tokens).tobytes()
