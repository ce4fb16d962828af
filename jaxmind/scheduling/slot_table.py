"""The running sequences, as NumPy columns with a row for each slot.

The device knows each sequence's true length. While steps are in flight, the host knows only two
bounds on it: it allocates pages by the upper one, and shares or frees them by the lower one.
"""

import sys
from collections.abc import Iterator

import numpy as np

from jaxmind.scheduling.limits import Limits
from jaxmind.scheduling.sequence import NO_SLOT, Sequence

Slots = int | np.ndarray  # One slot, or several.
NO_LOGPROBS = -1
_NEVER = sys.maxsize


class SlotTable:
    def __init__(self, limits: Limits) -> None:
        def column() -> np.ndarray:
            return np.zeros(limits.slots, np.int64)

        self.seq_id = column() - 1
        self.num_known = column()  # Tokens that the host has: the prompt, and the samples read.
        self.num_in_flight = column()  # The most samples that the unread steps can add.
        self.num_reserved = column()  # The most positions that have KV once those steps have run.
        self.num_confirmed = column()  # The fewest.
        self.prompt_len = column()
        self.pause_len = column()
        self.plain_from = column()  # Before this position, a step takes or yields more than tokens.
        self.num_logprobs = column()
        self.is_guided = column().astype(bool)
        self.is_watched = column().astype(bool)

        # These count the pages in one row of the sequence's page table.
        self.num_pages = column()
        self.num_hit_pages = column()  # Shared with others at admission.
        self.num_evicted_pages = column()  # Given back by the sliding groups.
        self.num_published_pages = column()  # Offered to the prefix index.

        # Samples gather here, and join `Sequence.tokens` about once a block.
        self._block_size = size = limits.page_size * limits.pages_per_block
        self._recent = np.zeros((limits.slots, size + limits.longest_burst), np.int32)
        self._num_recent = column()

        self._speculates = limits.speculation is not None
        self._seqs: dict[int, Sequence] = {}  # By slot, oldest first.
        self._order: np.ndarray | None = None
        self._free = list(reversed(range(limits.seats)))

    def __len__(self) -> int:
        return len(self._seqs)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._seqs.values())

    def __getitem__(self, slot: int) -> Sequence:
        """With its tokens up to date."""
        self._flush(slot)
        return self._seqs[slot]

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def oldest_first(self) -> np.ndarray:
        """The slots in use."""
        if self._order is None:
            self._order = np.fromiter(self._seqs, np.int64, len(self._seqs))
        return self._order

    @property
    def newest(self) -> Sequence:
        return self[next(reversed(self._seqs))]

    def add(self, seq: Sequence, num_computed: int) -> None:
        slot = seq.slot = self._free.pop()
        self._seqs[slot], self._order = seq, None
        request = seq.request
        self.seq_id[slot] = seq.id
        self.num_known[slot], self.num_in_flight[slot] = len(seq.tokens), 0
        self.num_reserved[slot] = self.num_confirmed[slot] = num_computed
        self.prompt_len[slot], self.pause_len[slot] = len(request.prompt), seq.pause_len
        logprobs = request.params.logprobs
        self.num_logprobs[slot] = NO_LOGPROBS if logprobs is None else logprobs
        self.is_guided[slot], self.is_watched[slot] = seq.guide is not None, request.is_watched
        self.note_missing_outputs(seq)

    def remove(self, seq: Sequence) -> None:
        """Its tokens are brought up to date."""
        self._flush(slot := seq.slot)
        seq.slot, seq.num_in_flight = NO_SLOT, int(self.num_in_flight[slot])
        seq.has_stale_kv = False
        del self._seqs[slot]
        self.seq_id[slot], self._order = -1, None
        self._free.append(slot)

    def note_missing_outputs(self, seq: Sequence) -> None:
        embeds = seq.request.input_embeds
        last_embedded = embeds[-1].end if embeds else 0
        self.plain_from[seq.slot] = _NEVER if seq.missing_outputs else last_embedded

    def length(self, slots: Slots) -> np.ndarray:
        """The most tokens that these have once the steps in flight have run."""
        return self.num_known[slots] + self.num_in_flight[slots]

    def num_reusable(self, slots: Slots) -> np.ndarray:
        """Positions whose KV is sure to come from tokens that the host knows."""
        num_known = self.num_known[slots]
        if self._speculates:  # The last sample's KV may yet be spoilt by a draft that is NaN.
            num_known = np.maximum(num_known - 1, self.prompt_len[slots])
        return np.minimum(self.num_confirmed[slots], num_known)

    def reserve(self, slots: Slots, num_tokens: int | np.ndarray) -> None:
        """A step computes these tokens. Each sequence that catches up also samples one."""
        self.num_reserved[slots] += num_tokens
        self.num_confirmed[slots] += num_tokens
        self.num_in_flight[slots] += self.num_reserved[slots] == self.length(slots)

    def reserve_burst(self, slots: np.ndarray, num_extra: np.ndarray) -> None:
        """The same step may go on to feed back, and sample, so many more."""
        self.num_reserved[slots] += num_extra
        self.num_in_flight[slots] += num_extra

    def confirm(
        self, slots: np.ndarray, max_samples: np.ndarray, tokens: np.ndarray, counts: np.ndarray
    ) -> None:
        """Take in a step's samples: the first `counts[i]` of `tokens[i]` for `slots[i]`."""
        # The last sample of a step is computed only by the next.
        num_fed_back = np.maximum(counts - 1, 0)
        self.num_confirmed[slots] += num_fed_back
        self.num_reserved[slots] -= np.maximum(max_samples - 1, 0) - num_fed_back
        self.num_in_flight[slots] -= max_samples
        self.num_known[slots] += counts

        filled = self._num_recent[slots]
        self._recent[slots[:, None], filled[:, None] + np.arange(tokens.shape[1])] = tokens
        self._num_recent[slots] = filled = filled + counts
        for slot in slots[filled >= self._block_size].tolist():
            self._flush(slot)

    def _flush(self, slot: int) -> None:
        if count := self._num_recent[slot]:
            self._seqs[slot].tokens += self._recent[slot, :count].tolist()
            self._num_recent[slot] = 0
