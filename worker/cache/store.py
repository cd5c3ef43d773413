"""The cache as the scheduler sees it: look up a prefix, lease pages, publish them, let go."""

from worker.cache.checkpoints import Checkpoint, Checkpoints
from worker.cache.geometry import Geometry, pages_for
from worker.cache.lease import Lease
from worker.cache.pages import SCRATCH, Pages

_MIN_GROWTH_BYTES = 32 << 20
_HEADROOM_TOKENS = 512  # leased ahead of a reply, to keep its pages in one run
_MINOR_TOKENS = 512  # a sequence shorter than this is cheap to compute again


class Store:
    def __init__(self, geometry: Geometry, *, reuse: bool = True) -> None:
        self.geometry = geometry
        self.reuse = reuse
        self.page_size = geometry.page_size
        self.pages = self._pool(geometry.pages, geometry.footprint.full)
        self.window_pages = self._pool(geometry.window_pages, geometry.footprint.sliding)
        self.checkpoints = Checkpoints(self.window_pages, geometry.states)
        self._unclaimed = geometry.window_pages

    def _pool(self, total: int, token_bytes: int) -> Pages:
        return Pages(total, _MIN_GROWTH_BYTES // max(1024, token_bytes) // self.page_size)

    def match(self, names: list[bytes]) -> tuple[int, int]:
        """How many leading pages are cached, and how many of those a sequence can start after."""
        usable = cached = len(self.pages.find(names))
        if self.geometry.needs_checkpoints:
            while usable and names[usable - 1] not in self.checkpoints:
                usable -= 1
        return cached, usable

    def open(
        self, names: list[bytes], hit: int, length: int, limit: int, keep_free: int
    ) -> Lease | None:
        """Lease `hit` cached pages and room for `length` tokens, if that leaves `keep_free`."""
        shared = self.pages.find(names[:hit])
        fresh = pages_for(length, self.page_size) - hit
        claim = self._window_claim(limit)
        needed = fresh + self.pages.unused_among(shared) + keep_free
        if needed > self.pages.available or claim > self._unclaimed:
            return None
        self._unclaimed -= claim
        self.pages.share(shared)
        lease = Lease(published=hit, window_claim=claim)
        lease.table.extend(shared)
        if hit and self.geometry.needs_checkpoints:
            checkpoint = self.checkpoints.use(names[hit - 1], minor=self._is_minor(names))
            lease.state = checkpoint.state
            if checkpoint.window:
                self.window_pages.share(checkpoint.window)
                lease.window_start = hit - len(checkpoint.window)
                lease.window_table.extend([SCRATCH] * lease.window_start + checkpoint.window)
        self.extend(lease, length, limit)
        return lease

    def extend(self, lease: Lease, length: int, limit: int) -> bool:
        """Make room for `length` tokens, and for a few more towards `limit` if pages are ample."""
        needed = pages_for(length, self.page_size) - len(lease.table)
        if needed <= 0:
            return True
        if needed > self.pages.available:
            return False
        ahead = pages_for(min(limit, length + _HEADROOM_TOKENS), self.page_size) - len(lease.table)
        count = min(ahead, needed + (self.pages.available - needed) // 16)
        lease.table.extend(self.pages.take(count, lease.table[-1] if lease.table else SCRATCH))
        return True

    def trim(self, lease: Lease, length: int) -> None:
        """Give back what was leased ahead of `length` tokens."""
        keep = pages_for(length, self.page_size)
        self.pages.release(lease.table[keep:].tolist())
        del lease.table[keep:]

    def _window_claim(self, limit: int) -> int:
        if not self.geometry.window_pages:
            return 0
        span = Geometry.window_span(self.geometry.footprint.window, self.page_size)
        return min(span, pages_for(limit, self.page_size))

    def prefill_room(self) -> int:
        """How many tokens a step can prefill before the window pool could run out."""
        if not self.geometry.window_pages:
            return self.geometry.context
        return max(1, self._unclaimed) * self.page_size

    def extend_window(self, lease: Lease, length: int) -> None:
        """Can't fail: running sequences have claimed their share, and checkpoints give way."""
        table = lease.window_table
        count = pages_for(length, self.page_size) - len(table)
        if self.geometry.window_pages and count > 0:
            self.checkpoints.free_window_pages(count)
            table.extend(self.window_pages.take(count, table[-1] if table else SCRATCH))

    def publish(self, lease: Lease, names: list[bytes], computed: int) -> None:
        """Offer the pages that `computed` tokens fill, and free those behind the window."""
        full = computed // self.page_size
        if self.reuse:
            for index in range(lease.published, full):
                self.pages.name(lease.table[index], names[index])
        lease.published = full
        first = max(0, computed + 1 - self.geometry.footprint.window) // self.page_size
        if lease.window_table and first > lease.window_start:
            self.window_pages.release(lease.window_table[lease.window_start : first].tolist())
            lease.window_start = first

    def checkpoint(self, lease: Lease, names: list[bytes], state: object, *, keep: bool) -> None:
        """Checkpoint the end of the published pages. Unless kept, the next one replaces it."""
        name = names[lease.published - 1]
        if lease.rolling is not None:
            self.checkpoints.discard(lease.rolling)
        lease.rolling = None if keep or name in self.checkpoints else name
        window = lease.window_table[lease.window_start : lease.published].tolist()
        self.checkpoints.add(name, Checkpoint(window, state), minor=self._is_minor(names))

    def close(self, lease: Lease, names: list[bytes]) -> None:
        self.pages.release(lease.table.tolist(), minor=self._is_minor(names))
        self.window_pages.release(lease.window_table[lease.window_start :].tolist())
        self._unclaimed += lease.window_claim

    def _is_minor(self, names: list[bytes]) -> bool:
        return len(names) * self.page_size < _MINOR_TOKENS
