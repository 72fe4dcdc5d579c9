"""The states of recurrent layers: one for each running sequence, and saved ones for later prompts.

A state cannot be cut back as pages can, so a prompt can resume only where one was saved. They are
saved at page boundaries, under that page's key: near a prompt's end, where a prompt left a cached
prefix, and at the last boundary that a reply has passed.
"""

from collections.abc import Callable
from collections.abc import Sequence as Items
from dataclasses import dataclass

from torch import Tensor

from paceline.backends.batch import PAGE_SIZE, Batch, Place, Span
from paceline.engine.sequence import Sequence
from paceline.engine.slots import Slots

_WORTH_A_STEP = 2 * PAGE_SIZE  # tokens; stopping a prompt to save its state costs one more step


@dataclass
class _Marks:
    stops: tuple[int, ...]  # where in its prompt to save
    passing: bytes | None = None  # the key of its reply's state, which the next replaces


def _replay_span(slot: int, rows: Items[int]) -> Span:
    """A replay reads no pages and no positions."""
    return Span.chunk(Place([0] * (len(rows) // PAGE_SIZE + 1), state=slot), 0, rows, output=False)


def copy_state(states: Tensor, source: int | None, target: int) -> None:
    """With no source, the state of a new sequence."""
    states[target] = 0 if source is None else states[source]


class StatePool(Slots):
    def __init__(
        self, size: int, copy: Callable[[int | None, int], None], replay: Callable[[Batch], object]
    ) -> None:
        """`replay` advances states by rows of the last step, which its spans' tokens name."""
        super().__init__(size, size)
        self._copy, self.replay = copy, replay
        self.marks: dict[Sequence, _Marks] = {}

    def can_resume(self, keys: Items[bytes], count: int) -> bool:
        return keys[count - 1] in self.by_key

    def resume(self, sequence: Sequence, forks: Items[int]) -> int:
        """Returns its slot. Later prompts may part from it at `forks`."""
        if sequence.computed:
            saved = self.share(sequence.page_keys[-1])
            self.give_back(saved)  # now the last to be overwritten, and then by itself
            self._copy(saved, slot := self.take())
        else:
            self._copy(None, slot := self.take())
        stops = [sequence.computed]
        for stop in sorted(forks):
            if stop - stops[-1] >= _WORTH_A_STEP:
                stops.append(stop)
        self.marks[sequence] = _Marks(tuple(stops[1:]))
        return slot

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        stops = self.marks[sequence].stops
        return min([end, *(stop for stop in stops if stop > sequence.computed)])

    def after_chunk(self, sequence: Sequence) -> None:
        if sequence.computed in self.marks[sequence].stops and self._can_save(sequence):
            self._copy(sequence.place.state, slot := self.take())
            self.name(slot, sequence.page_keys[-1])
            self.give_back(slot)

    def after_round(self, accepted: Items[tuple[Sequence, Items[int]]]) -> None:
        """For each sequence, the step's rows that stand. The first, its root, is in its state."""
        spans, saving = [], {}
        for sequence, rows in accepted:
            spans.append(_replay_span(sequence.place.state, rows[1:]))
            to_boundary = len(rows) - sequence.computed % PAGE_SIZE
            if to_boundary <= 0:
                continue
            marks = self.marks[sequence]
            if marks.passing and marks.passing in self.by_key:
                self.discard(self.by_key[marks.passing])
            if self._can_save(sequence):
                self._copy(sequence.place.state, slot := self.take())
                saving[slot] = marks.passing = sequence.page_keys[-1]
                spans.append(_replay_span(slot, rows[1:to_boundary]))
        try:
            if spans := [span for span in spans if span.tokens]:
                self.replay(Batch(spans))
            for slot, key in saving.items():
                self.name(slot, key)
        finally:
            for slot in saving:
                self.give_back(slot)

    def release(self, sequence: Sequence) -> None:
        del self.marks[sequence]
        self.give_back(sequence.place.state)

    def _can_save(self, sequence: Sequence) -> bool:
        return bool(self.available) and sequence.page_keys[-1] not in self.by_key
