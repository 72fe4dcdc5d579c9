"""The pages of sliding layers. A sequence holds only those of its last window.

Of the pages that it leaves behind, those last longest that a later prompt is likely to resume from.
"""

from collections.abc import Sequence as Items
from dataclasses import dataclass

from paceline.backends.batch import PAGE_SIZE
from paceline.engine.sequence import Sequence
from paceline.engine.slots import Slots


def most_window_pages(window: int, rows: int) -> int:
    """What one sequence holds at most, if a step writes up to `rows` of its keys."""
    return -(-(window + rows) // PAGE_SIZE) + 1


@dataclass
class _Holding:
    pages: list[int]
    first: int  # the pages before this one have been given back
    worth_keeping: list[range]  # runs of its pages
    claim: int = 0  # how many it may hold at a time


class WindowPool(Slots):
    def __init__(self, size: int, idle_limit: int, window: int, rows: int) -> None:
        super().__init__(size, idle_limit)
        self.window, self.most = window, most_window_pages(window, rows)
        self.holdings: dict[Sequence, _Holding] = {}
        self.claimed = 0

    def can_resume(self, keys: Items[bytes], count: int) -> bool:
        """Whether it has what a sequence needs to go on after `count` of these pages."""
        seen = self._seen_from(count * PAGE_SIZE)
        return all(keys[index] in self.by_key for index in reversed(seen))

    def resume(self, sequence: Sequence, forks: Items[int]) -> list[int]:
        """Returns its page table, which this pool keeps up to date. Prompts may part at `forks`."""
        first = self._first_seen(sequence.computed)
        worth_keeping = [self._seen_from(position) for position in (sequence.computed, *forks)]
        pages = [0] * first + [self.share(key) for key in sequence.page_keys[first:]]
        self.holdings[sequence] = _Holding(pages, first, worth_keeping)
        return pages

    def reserve(self, sequence: Sequence, pages: int) -> bool:
        """Makes sure that `slide` will find pages, for a sequence of that many in all."""
        holding = self.holdings[sequence]
        more = max(0, min(pages, self.most) - holding.claim)
        if self.claimed + more > self.size:
            return False
        holding.claim += more
        self.claimed += more
        return True

    def slide(self, sequence: Sequence, stop: int) -> None:
        """Gives back what lies behind the window, and takes pages for the keys before `stop`."""
        holding = self.holdings[sequence]
        for index in range(holding.first, self._first_seen(sequence.computed)):
            expendable = not any(index in run for run in holding.worth_keeping)
            self.give_back(holding.pages[index], expendable)
            holding.first = index + 1
        while len(holding.pages) * PAGE_SIZE < stop:
            holding.pages.append(self.take())

    def release(self, sequence: Sequence) -> None:
        holding = self.holdings.pop(sequence)
        self.claimed -= holding.claim
        for page in reversed(holding.pages[holding.first :]):
            self.give_back(page)

    def _seen_from(self, boundary: int) -> range:
        return range(self._first_seen(boundary), boundary // PAGE_SIZE)

    def _first_seen(self, position: int) -> int:
        return max(0, position - self.window + 1) // PAGE_SIZE
