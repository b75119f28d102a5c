"""The pool of KV cache pages, and the prefix cache of full pages that other requests may reuse."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class KVCacheManager:
    def __init__(self, page_count: int, retained_count: int) -> None:
        """An untouched page costs no memory. So a cached page is evicted in preference to touching another, once
        `retained_count` pages have contents, or 1.5 times the most that were ever in use."""
        self.page_count, self.retained_count = page_count, retained_count
        self.free_pages = list(reversed(range(page_count)))  # a stack, with the untouched pages at the bottom
        self.evictable_pages: OrderedDict[int, None] = OrderedDict()  # cached and unreferenced, least recent first
        self.ref_counts = [0] * page_count
        self.cached_pages: dict[bytes, tuple[int, int]] = {}  # by hash: the page ID, and its number of written layers
        self.page_hashes: dict[int, bytes] = {}

    @property
    def available_count(self) -> int:
        return len(self.free_pages) + len(self.evictable_pages)

    def get_cached_page(self, page_hash: bytes, min_layer_count: int) -> int | None:
        page_id, layer_count = self.cached_pages.get(page_hash, (None, 0))
        return page_id if layer_count >= min_layer_count else None

    def find_cached_prefix(self, page_hashes: Iterable[bytes], min_layer_count: int) -> list[int]:
        """Return the pages before the first that is not cached."""
        page_ids: list[int] = []
        for page_hash in page_hashes:
            if (page_id := self.get_cached_page(page_hash, min_layer_count)) is None:
                break
            page_ids.append(page_id)
        return page_ids

    def share_page(self, page_id: int) -> None:
        self.evictable_pages.pop(page_id, None)
        self.ref_counts[page_id] += 1

    def allocate_page(self) -> int:
        self.retained_count = max(self.retained_count, (self.page_count - self.available_count) * 3 // 2)
        if self.evictable_pages and self.page_count - len(self.free_pages) >= min(self.retained_count, self.page_count):
            self._evict_page(next(iter(self.evictable_pages)))
        page_id = self.free_pages.pop()
        self.ref_counts[page_id] = 1
        return page_id

    def cache_page(self, page_id: int, page_hash: bytes, layer_count: int) -> None:
        """Make a full page reusable, unless one with the same hash and at least `layer_count` layers is."""
        if self.get_cached_page(page_hash, layer_count) is None:
            if page_hash in self.cached_pages:
                self._evict_page(self.cached_pages[page_hash][0])
            self.cached_pages[page_hash], self.page_hashes[page_id] = (page_id, layer_count), page_hash

    def release_pages(self, page_table: Sequence[int]) -> None:
        for page_id in reversed(page_table):  # so that the end of a prefix is evicted before its start
            self.ref_counts[page_id] -= 1
            if self.ref_counts[page_id] == 0 and page_id in self.page_hashes:
                self.evictable_pages[page_id] = None
            elif self.ref_counts[page_id] == 0:
                self.free_pages.append(page_id)

    def _evict_page(self, page_id: int) -> None:
        del self.cached_pages[self.page_hashes.pop(page_id)]
        if page_id in self.evictable_pages:
            del self.evictable_pages[page_id]
            self.free_pages.append(page_id)
