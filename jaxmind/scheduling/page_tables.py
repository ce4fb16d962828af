"""Which pages each running sequence holds, and the keys under which others find them again.

A sequence has a table for each group of layers, all of one length. It holds every page that they
name. In a sliding group, the columns before `seq.behind` have left the window, and name page 0.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from jaxmind.scheduling.block_pool import BlockPool
from jaxmind.scheduling.limits import Limits
from jaxmind.scheduling.sequence import Sequence, SessionKV


class PrefixHit(NamedTuple):
    """Pages that already hold all that a query at position `length` sees before itself."""

    tables: list[list[int]]
    length: int


class PageTables:
    def __init__(self, limits: Limits) -> None:
        self.limits, self.pool = limits, BlockPool(limits.pages)
        self._groups = range(len(limits.windows))

    # Finding pages that are already computed.

    def best_hit(self, seq: Sequence) -> PrefixHit:
        """What is left of the session's last turn, or a cached prefix if that is longer."""
        hit, session_kv = self._cached_prefix(seq), seq.session_kv
        if session_kv and session_kv.salt == seq.salt:
            turn = self._find(
                lambda group, page_index: session_kv.keys[page_index * len(self._groups) + group],
                min(session_kv.length, seq.num_cacheable),
            )
            if turn.length > hit.length:
                return turn
        return hit

    def _cached_prefix(self, seq: Sequence) -> PrefixHit:
        size = self.limits.page_size
        length = seq.num_cacheable if self._is_cacheable(seq) else 0
        whole = length // size

        def key(group: int, page_index: int) -> Hashable:
            return group, seq.page_key(
                page_index, size
            ) if page_index < whole else seq.shared_prefix_key

        # Only the end of a stem is indexed in a partial page.
        return self._find(key, length if length == seq.shared_prefix_len - 1 else whole * size)

    def _find(self, key: Callable[[int, int], Hashable], longest: int) -> PrefixHit:
        """A gap in a full group ends the search; one in a sliding group can be left behind."""
        limits = self.limits
        tables: list[list[int]] = [[] for _ in self._groups]
        length = unbroken_from = 0
        for page_index in range(limits.columns(longest)):
            end = min((page_index + 1) * limits.page_size, longest)
            for group, table in enumerate(tables):
                table.append(page := self.pool.find(key(group, page_index)))
                if not page:
                    if not limits.windows[group]:
                        return PrefixHit(tables, length)
                    unbroken_from = page_index + 1
            if unbroken_from <= min(page_index, limits.first_visible(end)):
                length = end
        return PrefixHit(tables, length)

    # Taking pages.

    def cost(self, seq: Sequence, hit: PrefixHit) -> int:
        """The available pages that `seq` needs to get from `loan` through its known tokens."""
        limits, columns = self.limits, self.limits.columns(seq.length)
        shared = self._shared(hit)
        revived = sum(page in self.pool.cached for table in shared for page in table)
        fresh = limits.pages_to_compute(columns - len(shared[0]))
        # Revived pages come back as they leave the window, so never more than with no loan.
        return min(revived + fresh, limits.pages_to_compute(columns))

    def owed(self, seq: Sequence) -> int:
        """The further pages that a running `seq` needs to catch up and to keep its window moving.
        Borrowed ones are no help, since others may hold on to them."""
        limits, num_cached_tokens = self.limits, seq.num_cached_tokens // self.limits.page_size
        if not limits.window:
            return 0  # It took them all at admission.
        own = (len(seq.tables[0]) - num_cached_tokens) * len(self._groups)
        own -= max(0, seq.num_evicted_pages - num_cached_tokens) * len(limits.sliding_groups)
        return max(0, limits.pages_to_compute(limits.columns(seq.length) - num_cached_tokens) - own)

    def open(self, seq: Sequence, hit: PrefixHit) -> list[tuple[int, int]]:
        """Share the loan's whole pages. Returns the copies of its partial ones, which `seq` is
        going to write."""
        whole, rest = divmod(hit.length, self.limits.page_size)
        seq.tables, seq.num_evicted_pages = self._shared(hit), self.limits.first_visible(hit.length)
        seq.published, seq.computed, seq.num_cached_tokens = whole, hit.length, hit.length
        seq.tenure = object()
        self.pool.share(_held(seq))
        copies = self._copy_column(seq, [table[whole] for table in hit.tables]) if rest else []
        if not self.limits.window:  # No page will come back, so there is no gain in waiting.
            self.grow(seq, self.missing_columns(seq, seq.length))
        return copies

    @property
    def spare_columns(self) -> int:
        return self.pool.available // len(self._groups)

    def missing_columns(self, seq: Sequence, positions: int) -> int:
        return self.limits.columns(positions) - len(seq.tables[0])

    def grow(self, seq: Sequence, columns: int) -> None:
        for _ in range(columns):
            for table in seq.tables:
                table.append(self.pool.take())

    def _shared(self, hit: PrefixHit) -> list[list[int]]:
        whole, num_evicted_pages = (
            hit.length // self.limits.page_size,
            self.limits.first_visible(hit.length),
        )
        return [
            [0] * num_evicted_pages + table[num_evicted_pages:whole] if window else table[:whole]
            for table, window in zip(hit.tables, self.limits.windows, strict=True)
        ]

    def _copy_column(self, seq: Sequence, sources: list[int]) -> list[tuple[int, int]]:
        # Allocating may evict a source. It then stays in its group, or another group's copy could
        # overwrite it before it is read. A later eviction is harmless: the copies come first.
        fresh = self.pool.allocate(len(sources))
        others = (page for page in fresh if page not in sources)
        targets = [source if source in fresh else next(others) for source in sources]
        for table, target in zip(seq.tables, targets, strict=True):
            table.append(target)
        return list(zip(sources, targets, strict=True))

    # Giving pages back.

    def slide(self, seqs: Iterable[Sequence]) -> None:
        """Release what no later query sees. Every step so far must have been dispatched."""
        if window := self.limits.window:
            size = self.limits.page_size
            for seq in seqs:
                # Spelled out, since this runs for every row of every step.
                if (
                    num_evicted_pages := (seq.computed - window + 1) // size
                ) > seq.num_evicted_pages:
                    self._evict_behind_window(seq, num_evicted_pages)

    def _evict_behind_window(self, seq: Sequence, num_evicted_pages: int) -> None:
        self.publish(seq)
        for page_index in range(
            seq.num_evicted_pages, num_evicted_pages
        ):  # So the oldest are evicted first.
            if page_index == (seq.shared_prefix_len - 1) // self.limits.page_size:
                self._publish_context(seq)
            for group in self.limits.sliding_groups:
                page, seq.tables[group][page_index] = seq.tables[group][page_index], 0
                if (
                    seq.keeps_session_kv
                ):  # Stops are seen late, so the turn may yet end in sight of it.
                    self.pool.publish(page, (seq.tenure, group, page_index))
                self.pool.release([page])
        seq.num_evicted_pages = num_evicted_pages

    def close(self, seq: Sequence, *, tainted: bool = False, session_kv: bool = False) -> None:
        """Release every page. They stay indexed unless `tainted`, also as a `memo` if asked."""
        remembered = 0
        if tainted:
            self._withdraw(seq)
        else:
            self.publish(seq)
            self._publish_context(seq)
            if session_kv:
                remembered = self.limits.columns(seq.settled)
                self._keep_session_kv(seq, remembered)
        if seq.keeps_session_kv:
            self.pool.forget(self._session_keys(seq, range(remembered, seq.num_evicted_pages)))
        self.pool.release(_held(seq))
        seq.tables, seq.computed = [], 0

    # Indexing pages.

    def publish(self, seq: Sequence) -> None:
        """Index the pages that are full of computed tokens which the host knows."""
        size = self.limits.page_size
        full = seq.settled // size if self._is_cacheable(seq) else 0
        while seq.published < full:
            self._publish_column(seq, seq.published, seq.page_key(seq.published, size))
            seq.published += 1

    def _publish_context(self, seq: Sequence) -> None:
        """Index the partial page that a context ends in, for continuations that come later."""
        page_index, rest = divmod(seq.shared_prefix_len - 1, self.limits.page_size)
        if (
            seq.context_len
            and self._is_cacheable(seq)
            and rest
            and seq.settled >= seq.shared_prefix_len
        ):
            self._publish_column(seq, page_index, seq.shared_prefix_key)

    def _publish_column(self, seq: Sequence, page_index: int, key: Hashable) -> None:
        for group, table in enumerate(seq.tables):
            if table[page_index]:
                self.pool.publish(table[page_index], (group, key))

    def _keep_session_kv(self, seq: Sequence, columns: int) -> None:
        """Index the pages under keys that only the session knows, in place of its earlier ones."""
        keys = self._session_keys(seq, range(columns))
        for key in keys:
            _, group, page_index = key
            if page := seq.tables[group][page_index]:
                self.pool.publish(page, key)
        self.pool.forget(seq.session_kv.keys if seq.session_kv else ())
        seq.session_kv = SessionKV(keys, seq.settled, seq.salt)

    def _session_keys(self, seq: Sequence, columns: range) -> tuple[tuple[object, int, int], ...]:
        return tuple(
            (seq.tenure, group, page_index) for page_index in columns for group in self._groups
        )

    def _withdraw(self, seq: Sequence) -> None:
        """Take the pages out of the index. Those behind the window are known only by their keys."""
        self.pool.withdraw(_held(seq))
        if seq.num_evicted_pages:
            columns = range(min(seq.num_evicted_pages, seq.published))
            keys = [
                seq.shared_prefix_key,
                *(seq.page_key(i, self.limits.page_size) for i in columns),
            ]
            self.pool.forget((group, key) for key in keys for group in self.limits.sliding_groups)
            self.pool.forget(seq.session_kv.keys if seq.session_kv else ())

    def _is_cacheable(self, seq: Sequence) -> bool:
        return self.limits.prefix_caching and seq.shareable


def _held(seq: Sequence) -> list[int]:
    """In order of position, so that eviction shortens all groups alike."""
    return [page for page_index in zip(*seq.tables, strict=True) for page in page_index if page]
