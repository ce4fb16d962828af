"""Reference-counted KV pages with a prefix index.

Every page is in exactly one state: active (held), cached (held by nobody, but still indexed)
or free. Page 0 is in none: it takes the writes of padding.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.holders: Counter[int] = Counter()
        self.cached: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self.free = list(range(size, 0, -1))
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.cached)

    def allocate(self, count: int) -> list[int]:
        """Take free pages, and only then evict cached ones."""
        assert count <= self.available
        pages = [self.free.pop() if self.free else self._evict() for _ in range(count)]
        self.holders.update(pages)
        return pages

    def share(self, pages: list[int]) -> None:
        self.holders.update(pages)
        for page in pages:
            self.cached.pop(page, None)

    def release(self, pages: list[int]) -> None:
        # Tail first: a page is useless once one before it has been evicted.
        for page in reversed(pages):
            self.holders[page] -= 1
            if not self.holders[page]:
                del self.holders[page]
                if page in self._key_by_page:
                    self.cached[page] = None
                else:
                    self.free.append(page)

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest indexed run at the start of `keys`."""
        pages = []
        for key in keys:
            if key not in self._page_by_key:
                break
            pages.append(self._page_by_key[key])
        return pages

    def publish(self, page: int, key: bytes) -> None:
        if self._page_by_key.setdefault(key, page) == page:
            self._key_by_page[page] = key

    def withdraw(self, pages: Iterable[int]) -> None:
        """Take held pages out of the index."""
        for page in pages:
            if page in self._key_by_page:
                del self._page_by_key[self._key_by_page.pop(page)]

    def _evict(self) -> int:
        page, _ = self.cached.popitem(last=False)
        self.withdraw([page])
        return page
