"""Gives each sequence its place in the caches, and keeps what later prompts may start with.

A page number stands for that page in the draft's cache too, so a hit restores both. Sliding and
recurrent layers have pools of their own, and a hit goes as far as all of them can.
"""

import hashlib
from array import array

from paceline.backends.batch import PAGE_SIZE, Place
from paceline.engine.sequence import Sequence
from paceline.engine.slots import Slots
from paceline.engine.states import StatePool
from paceline.engine.windows import WindowPool

# Tokens with which a chat template may open a reply, and that the next turn's prompt leaves out:
# "<think>", "\n\n", "</think>", "\n\n".
_REPLY_OPENING = 4


def _next_key(sequence: Sequence, keys: list[bytes]) -> bytes:
    """Identifies the next full page by its tokens and all those before them."""
    start = len(keys) * PAGE_SIZE
    page = array("q", sequence.tokens[start : start + PAGE_SIZE])
    before = keys[-1] if keys else sequence.cache_salt
    return hashlib.sha256(before + page.tobytes()).digest()


class PagePool(Slots):
    def __init__(
        self,
        size: int,
        idle_limit: int,
        windows: WindowPool | None = None,
        states: StatePool | None = None,
    ) -> None:
        super().__init__(size, idle_limit)
        self.windows, self.states = windows, states
        self.others = [pool for pool in (windows, states) if pool]

    def admit(self, sequence: Sequence, tokens: int) -> bool:
        """Starts the sequence on what is cached, if there is room for that many tokens."""
        if self.states and not self.states.available:
            return False
        keys = self._matching_keys(sequence)
        count = len(keys)
        while count and not all(pool.can_resume(keys, count) for pool in self.others):
            count -= 1
        sequence.page_keys, sequence.computed = keys[:count], count * PAGE_SIZE
        pages = [self.share(key) for key in sequence.page_keys]
        # Later prompts are likely to part from this one where it left the cache, and at its end.
        last = max(sequence.prompt_length - _REPLY_OPENING, 0) // PAGE_SIZE
        forks = len(keys) * PAGE_SIZE, last * PAGE_SIZE
        window_pages = self.windows.resume(sequence, forks) if self.windows else None
        sequence.place = Place(pages, window_pages)
        if not self.grow(sequence, tokens):
            self._release_pages(sequence)
            return False
        if self.states:
            sequence.place = sequence.place._replace(state=self.states.resume(sequence, forks))
        return True

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Makes room for that many tokens in all, if there is any."""
        place, total = sequence.place, -(-tokens // PAGE_SIZE)
        wanted = total - len(place.pages)
        if wanted <= 0:
            return True
        if wanted > self.available or (self.windows and not self.windows.reserve(sequence, total)):
            return False
        sequence.place = place._replace(pages=[*place.pages, *(self.take() for _ in range(wanted))])
        return True

    def prepare(self, sequence: Sequence, stop: int) -> int:
        """Before a step that would write its keys up to `stop`. Returns how far it should go."""
        if self.windows:
            self.windows.slide(sequence, stop)
        return self.states.chunk_end(sequence, stop) if self.states else stop

    def publish(self, sequence: Sequence) -> None:
        """Offers the sequence's newly filled pages to others."""
        keys, place = sequence.page_keys, sequence.place
        for index in range(len(keys), sequence.computed // PAGE_SIZE):
            keys.append(_next_key(sequence, keys))
            self.name(place.pages[index], keys[-1])
            if self.windows:
                self.windows.name(place.table(sliding=True)[index], keys[-1])

    def release(self, sequence: Sequence) -> None:
        if self.states:
            self.states.release(sequence)
        self._release_pages(sequence)

    def clear(self) -> None:
        super().clear()
        for pool in self.others:
            pool.clear()

    def _matching_keys(self, sequence: Sequence) -> list[bytes]:
        """A token is always left to prefill, and so is any whose logits are still wanted."""
        keys: list[bytes] = []
        known = len(sequence.prompt_logprobs) if sequence.scoring else sequence.prefill_length
        for _ in range((known - 1) // PAGE_SIZE):
            if (key := _next_key(sequence, keys)) not in self.by_key:
                break
            keys.append(key)
        return keys

    def _release_pages(self, sequence: Sequence) -> None:
        if self.windows:
            self.windows.release(sequence)
        for page in reversed(sequence.place.pages):  # so that a prefix outlasts what follows it
            self.give_back(page)
        sequence.place, sequence.page_keys, sequence.computed = Place([]), [], 0
