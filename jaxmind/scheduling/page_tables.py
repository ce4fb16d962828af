"""Which pages each running sequence holds, and the keys under which others find them again.

A sequence has a table for each group of layers, all of one length. It holds every page that they
name. In a sliding group, the columns before `seq.behind` have left the window, and name page 0.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from jaxmind.scheduling.block_pool import BlockPool
from jaxmind.scheduling.limits import Limits
from jaxmind.scheduling.sequence import Memo, Sequence


class Loan(NamedTuple):
    """Pages that already hold all that a query at position `length` sees before itself."""

    tables: list[list[int]]
    length: int


class PageTables:
    def __init__(self, limits: Limits) -> None:
        self.limits, self.pool = limits, BlockPool(limits.pages)
        self._groups = range(len(limits.windows))

    # Finding pages that are already computed.

    def best_loan(self, seq: Sequence) -> Loan:
        """What is left of the session's last turn, or a cached prefix if that is longer."""
        loan, memo = self._cached_prefix(seq), seq.memo
        if memo and memo.salt == seq.salt:
            turn = self._find(
                lambda group, column: memo.keys[column * len(self._groups) + group],
                min(memo.length, seq.borrowable),
            )
            if turn.length > loan.length:
                return turn
        return loan

    def _cached_prefix(self, seq: Sequence) -> Loan:
        size = self.limits.page_size
        length = seq.borrowable if self._is_cacheable(seq) else 0
        whole = length // size

        def key(group: int, column: int) -> Hashable:
            return group, seq.page_key(column, size) if column < whole else seq.stem_key

        # Only the end of a stem is indexed in a partial page.
        return self._find(key, length if length == seq.stem_len - 1 else whole * size)

    def _find(self, key: Callable[[int, int], Hashable], longest: int) -> Loan:
        """A gap in a full group ends the search; one in a sliding group can be left behind."""
        limits = self.limits
        tables: list[list[int]] = [[] for _ in self._groups]
        length = unbroken_from = 0
        for column in range(limits.columns(longest)):
            end = min((column + 1) * limits.page_size, longest)
            for group, table in enumerate(tables):
                table.append(page := self.pool.find(key(group, column)))
                if not page:
                    if not limits.windows[group]:
                        return Loan(tables, length)
                    unbroken_from = column + 1
            if unbroken_from <= min(column, limits.first_visible(end)):
                length = end
        return Loan(tables, length)

    # Taking pages.

    def cost(self, seq: Sequence, loan: Loan) -> int:
        """The available pages that `seq` needs to get from `loan` through its known tokens."""
        limits, columns = self.limits, self.limits.columns(seq.length)
        shared = self._shared(loan)
        revived = sum(page in self.pool.cached for table in shared for page in table)
        fresh = limits.pages_to_compute(columns - len(shared[0]))
        # Revived pages come back as they leave the window, so never more than with no loan.
        return min(revived + fresh, limits.pages_to_compute(columns))

    def owed(self, seq: Sequence) -> int:
        """The further pages that a running `seq` needs to catch up and to keep its window moving.
        Borrowed ones are no help, since others may hold on to them."""
        limits, borrowed = self.limits, seq.borrowed // self.limits.page_size
        if not limits.window:
            return 0  # It took them all at admission.
        own = (len(seq.tables[0]) - borrowed) * len(self._groups)
        own -= max(0, seq.behind - borrowed) * len(limits.sliding_groups)
        return max(0, limits.pages_to_compute(limits.columns(seq.length) - borrowed) - own)

    def open(self, seq: Sequence, loan: Loan) -> list[tuple[int, int]]:
        """Share the loan's whole pages. Returns the copies of its partial ones, which `seq` is
        going to write."""
        whole, rest = divmod(loan.length, self.limits.page_size)
        seq.tables, seq.behind = self._shared(loan), self.limits.first_visible(loan.length)
        seq.published, seq.computed, seq.borrowed = whole, loan.length, loan.length
        seq.tenure = object()
        self.pool.share(_held(seq))
        copies = self._copy_column(seq, [table[whole] for table in loan.tables]) if rest else []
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

    def _shared(self, loan: Loan) -> list[list[int]]:
        whole, behind = loan.length // self.limits.page_size, self.limits.first_visible(loan.length)
        return [
            [0] * behind + table[behind:whole] if window else table[:whole]
            for table, window in zip(loan.tables, self.limits.windows, strict=True)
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
                if (behind := (seq.computed - window + 1) // size) > seq.behind:
                    self._leave_behind(seq, behind)

    def _leave_behind(self, seq: Sequence, behind: int) -> None:
        self.publish(seq)
        for column in range(seq.behind, behind):  # So the oldest are evicted first.
            if column == (seq.stem_len - 1) // self.limits.page_size:
                self._publish_context(seq)
            for group in self.limits.sliding_groups:
                page, seq.tables[group][column] = seq.tables[group][column], 0
                if seq.leaves_memo:  # Stops are seen late, so the turn may yet end in sight of it.
                    self.pool.publish(page, (seq.tenure, group, column))
                self.pool.release([page])
        seq.behind = behind

    def close(self, seq: Sequence, *, tainted: bool = False, memo: bool = False) -> None:
        """Release every page. They stay indexed unless `tainted`, also as a `memo` if asked."""
        remembered = 0
        if tainted:
            self._withdraw(seq)
        else:
            self.publish(seq)
            self._publish_context(seq)
            if memo:
                remembered = self.limits.columns(seq.settled)
                self._leave_memo(seq, remembered)
        if seq.leaves_memo:
            self.pool.forget(self._memo_keys(seq, range(remembered, seq.behind)))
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
        column, rest = divmod(seq.stem_len - 1, self.limits.page_size)
        if seq.context_len and self._is_cacheable(seq) and rest and seq.settled >= seq.stem_len:
            self._publish_column(seq, column, seq.stem_key)

    def _publish_column(self, seq: Sequence, column: int, key: Hashable) -> None:
        for group, table in enumerate(seq.tables):
            if table[column]:
                self.pool.publish(table[column], (group, key))

    def _leave_memo(self, seq: Sequence, columns: int) -> None:
        """Index the pages under keys that only the session knows, in place of its earlier ones."""
        keys = self._memo_keys(seq, range(columns))
        for key in keys:
            _, group, column = key
            if page := seq.tables[group][column]:
                self.pool.publish(page, key)
        self.pool.forget(seq.memo.keys if seq.memo else ())
        seq.memo = Memo(keys, seq.settled, seq.salt)

    def _memo_keys(self, seq: Sequence, columns: range) -> tuple[tuple[object, int, int], ...]:
        return tuple((seq.tenure, group, column) for column in columns for group in self._groups)

    def _withdraw(self, seq: Sequence) -> None:
        """Take the pages out of the index. Those behind the window are known only by their keys."""
        self.pool.withdraw(_held(seq))
        if seq.behind:
            columns = range(min(seq.behind, seq.published))
            keys = [seq.stem_key, *(seq.page_key(i, self.limits.page_size) for i in columns)]
            self.pool.forget((group, key) for key in keys for group in self.limits.sliding_groups)
            self.pool.forget(seq.memo.keys if seq.memo else ())

    def _is_cacheable(self, seq: Sequence) -> bool:
        return self.limits.prefix_caching and seq.shareable


def _held(seq: Sequence) -> list[int]:
    """In order of position, so that eviction shortens all groups alike."""
    return [page for column in zip(*seq.tables, strict=True) for page in column if page]
