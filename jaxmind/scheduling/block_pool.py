"""Reference-counted KV pages, with an index that finds them again by prefix or by session.

Every page is in exactly one state: active (held), cached (held by nobody, but still indexed)
or free. Page 0 is in none: it takes the writes of padding.
"""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.holders: Counter[int] = Counter()
        self.cached: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self.free = list(range(size, 0, -1))
        self._page_by_key: dict[Hashable, int] = {}
        self._keys_by_page: dict[int, set[Hashable]] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.cached)

    def allocate(self, count: int) -> list[int]:
        assert count <= self.available
        return [self.take() for _ in range(count)]

    def take(self) -> int:
        """A free page, or failing that a cached one."""
        page = self.free.pop() if self.free else self._evict()
        self.holders[page] = 1
        return page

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
                if page in self._keys_by_page:
                    self.cached[page] = None
                else:
                    self.free.append(page)

    def find(self, key: Hashable) -> int:
        """The page indexed under `key`, or else 0."""
        return self._page_by_key.get(key, 0)

    def publish(self, page: int, key: Hashable) -> None:
        if self._page_by_key.setdefault(key, page) == page:
            self._keys_by_page.setdefault(page, set()).add(key)

    def forget(self, keys: Iterable[Hashable]) -> None:
        """Take keys out of the index. A cached page that has no other becomes free."""
        for key in keys:
            if (page := self._page_by_key.pop(key, None)) is None:
                continue
            self._keys_by_page[page].remove(key)
            if not self._keys_by_page[page]:
                del self._keys_by_page[page]
                if page in self.cached:
                    del self.cached[page]
                    self.free.append(page)

    def forget_all(self) -> None:
        self.forget(list(self._page_by_key))

    def withdraw(self, pages: Iterable[int]) -> None:
        """Take held pages out of the index."""
        for page in pages:
            for key in self._keys_by_page.pop(page, ()):
                del self._page_by_key[key]

    def _evict(self) -> int:
        page, _ = self.cached.popitem(last=False)
        self.withdraw([page])
        return page
