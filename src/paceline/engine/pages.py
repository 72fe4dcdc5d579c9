"""Hands out cache pages, and keeps full ones for later prompts that start the same way.

A page number stands for that page in every cache, the draft's too, so a hit restores them all.
"""

import hashlib
from array import array
from collections import Counter, OrderedDict

from paceline.backends.batch import PAGE_SIZE, Place
from paceline.engine.sequence import Sequence


def _next_key(sequence: Sequence) -> bytes:
    """Identifies the sequence's next full page by its tokens and all those before them."""
    start = len(sequence.page_keys) * PAGE_SIZE
    before = sequence.page_keys[-1] if start else b""
    tokens = array("q", sequence.tokens[start : start + PAGE_SIZE])
    return hashlib.sha256(before + tokens.tobytes()).digest()


class PagePool:
    def __init__(self, size: int, idle_limit: int) -> None:
        """At most `idle_limit` unused pages are kept: untouched memory costs nothing."""
        self.size, self.idle_limit = size, idle_limit
        self.free = list(range(size - 1, -1, -1))
        self.users: Counter[int] = Counter()
        self.idle: OrderedDict[int, None] = OrderedDict()  # unused but kept, oldest first
        self.pages_by_key: dict[bytes, int] = {}
        self.keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def reuse_prefix(self, sequence: Sequence) -> None:
        """Starts the sequence on cached pages. A token is always left to prefill."""
        while sequence.computed + PAGE_SIZE < sequence.prefill_length:
            key = _next_key(sequence)
            if (page := self.pages_by_key.get(key)) is None:
                break
            self.idle.pop(page, None)
            self._give(sequence, page)
            sequence.page_keys.append(key)
            sequence.computed += PAGE_SIZE

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Makes room for that many tokens in all, if there is any."""
        wanted = -(-tokens // PAGE_SIZE) - len(sequence.place.pages)
        if wanted > self.available:
            return False
        for _ in range(wanted):
            if not self.free:
                self._evict()
            self._give(sequence, self.free.pop())
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offers the sequence's newly filled pages to others."""
        while len(sequence.page_keys) < sequence.computed // PAGE_SIZE:
            key, page = _next_key(sequence), sequence.place.pages[len(sequence.page_keys)]
            sequence.page_keys.append(key)
            if self.pages_by_key.setdefault(key, page) == page:
                self.keys[page] = key

    def release(self, sequence: Sequence) -> None:
        for page in reversed(sequence.place.pages):  # so that a prefix outlasts what follows it
            self.users[page] -= 1
            if self.users[page]:
                continue
            if page in self.keys:
                self.idle[page] = None
            else:
                self.free.append(page)
        sequence.place, sequence.page_keys, sequence.computed = Place([]), [], 0
        self.trim(self.idle_limit)

    def trim(self, idle: int) -> None:
        while len(self.idle) > idle:
            self._evict()

    def _give(self, sequence: Sequence, page: int) -> None:
        self.users[page] += 1
        sequence.place = Place([*sequence.place.pages, page])

    def _evict(self) -> None:
        page, _ = self.idle.popitem(last=False)
        del self.pages_by_key[self.keys.pop(page)]
        self.free.append(page)
