"""The pages of one pool: reference counts, hashes for reuse, and runs of free space."""

import re
import sys
from collections import Counter
from collections.abc import Iterable
from itertools import chain

from worker.cache.eviction import EvictionOrder

SCRATCH = 0  # the page that no sequence owns; padding reads and writes go there
_GAP = re.compile(rb"\x00+")
_GROWTH = 2  # Growths must be few: after each, every kind of compiled step is traced again.


class Pages:
    """A page is free, in use, or cached: unused, but findable by its hash until it is evicted."""

    def __init__(self, total: int, min_growth: int = 1, copyable: int = sys.maxsize) -> None:
        """All three count pages. `copyable` is the largest pool that there is memory to grow."""
        self.total = total
        self.used = 0
        self._min_growth = min_growth
        self._copyable = copyable
        self._occupied = bytearray(b"\x01")  # a byte a page, so that `find` locates runs
        self._holders: dict[int, int] = {}
        self._cached: EvictionOrder[int] = EvictionOrder()
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def capacity(self) -> int:
        """How many pages the pool's arrays must have now, the scratch page included."""
        return len(self._occupied)

    @property
    def available(self) -> int:
        return self.total - self.used

    @property
    def cached(self) -> int:
        return len(self._cached)

    def take(self, count: int, after: int = SCRATCH) -> list[int]:
        """Take pages, as one run if possible: attention reads a run without copying it."""
        assert count <= self.available
        start = self._find_run(count, after)
        pages = self._scavenge(count) if start is None else list(range(start, start + count))
        for page in pages:
            self._occupied[page] = 1
            self._holders[page] = 1
        self.used += count
        return pages

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page not in self._holders:
                self._cached.discard(page)
                self.used += 1
            self._holders[page] = self._holders.get(page, 0) + 1

    def release(self, pages: list[int], *, minor: bool = False) -> None:
        # Last page first, so that eviction shortens a prefix and never cuts it in the middle.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            self.used -= 1
            if page in self._hashes:
                self._cached.add(page, minor=minor)
            else:
                self._occupied[page] = 0

    def publish(self, page: int, page_hash: bytes) -> None:
        """Offer a full page for reuse. It takes over from any earlier page with that hash."""
        twin = self._by_hash.get(page_hash)
        if twin is not None:
            self._forget(twin)
        self._by_hash[page_hash] = page
        self._hashes[page] = page_hash

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The pages of the leading hashes, up to the first that is missing."""
        pages = []
        for page_hash in hashes:
            page = self._by_hash.get(page_hash)
            if page is None:
                break
            pages.append(page)
        return pages

    def unused_among(self, pages: Iterable[int]) -> int:
        return sum(page not in self._holders for page in pages)

    def held_only_by(self, tables: Iterable[Iterable[int]]) -> set[int]:
        counts = Counter(chain(*tables))
        return {page for page, count in counts.items() if count == self._holders[page]}

    def _forget(self, page: int) -> None:
        del self._by_hash[self._hashes.pop(page)]
        if page not in self._holders:
            self._cached.discard(page)
            self._occupied[page] = 0

    def _find_run(self, count: int, after: int) -> int | None:
        run = bytes(count)
        tail = len(self._occupied.rstrip(b"\x00"))
        fits_at_tail = tail + count <= self.total + 1
        if self._occupied.startswith(run, after + 1):
            return after + 1
        if not (fits_at_tail and tail == after + 1 != 1):
            start = self._occupied.find(run)
            if start >= 0:
                return start
        self._grow(tail + count)
        return tail if fits_at_tail else None

    def _grow(self, capacity: int) -> None:
        capacity = max(capacity, self.capacity * _GROWTH, self.capacity + self._min_growth)
        # Growing holds one old array beside its successor. If the next growth would have no memory
        # for that, this one is the last.
        if capacity > self._copyable:
            capacity = self.total + 1
        self._occupied.extend(bytes(min(capacity, self.total + 1) - self.capacity))

    def _scavenge(self, count: int) -> list[int]:
        """For a pool that can't grow: evict enough cached pages, and fill the widest gaps first."""
        for _ in range(count - (self.available - self.cached)):
            self._forget(self._cached.victim())
        gaps = sorted((range(*gap.span()) for gap in _GAP.finditer(self._occupied)), key=len)
        pages: list[int] = []
        while len(pages) < count:
            pages += gaps.pop()[: count - len(pages)]
        return pages
