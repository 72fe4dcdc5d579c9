"""A step's input: a flat batch of rows, and which cached keys each row may see.

A sequence's keys are stored in the order they were written. Up to the last committed token that
is their position. The nodes of a tree follow, parents before children, so a node's ancestors are
in logical order too, only with other branches between them. A row therefore sees the first
`visible` stored keys, and of the next 64 those whose bit is set in its `mask`.

A row whose mask is 0 or 1 is certain: it is in a chunk, where its parent is the row before, or is
a tree's root. Of any other mask, the highest bit is the node itself and the next its parent.
Recurrent layers take chunks and whole trees, each span with a state of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

PAGE_SIZE = 16  # tokens
MAX_TREE_NODES = 63  # a row's mask is a non-negative 64-bit integer


def slot_of(pages: Sequence[int], index: int) -> int:
    """Where in the cache a sequence keeps its key number `index`."""
    return pages[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE


class Place(NamedTuple):
    """Where one sequence keeps what it has computed, for each kind of layer."""

    pages: Sequence[int]
    # The pages of sliding layers, where they differ. As many, but those behind the window are
    # never read, and may belong to another sequence by now.
    window_pages: Sequence[int] | None = None
    state: int = 0  # its slot among the states of recurrent layers

    def table(self, sliding: bool) -> Sequence[int]:
        return self.window_pages if sliding and self.window_pages else self.pages


@dataclass(slots=True)
class Span:
    """The rows that one sequence gives to a step."""

    place: Place
    stored: int  # keys already in the cache; these rows' keys go after them
    tokens: Sequence[int]
    positions: Sequence[int]
    visible: Sequence[int]
    masks: Sequence[int]
    outputs: range  # the rows whose results are wanted

    @classmethod
    def chunk(cls, place: Place, start: int, tokens: Sequence[int], output: bool) -> Self:
        """Consecutive tokens from position `start`, with the last one's result if `output`."""
        count = len(tokens)
        positions, visible = range(start, start + count), range(start + 1, start + count + 1)
        outputs = range(count - output, count)
        return cls(place, start, tokens, positions, visible, [0] * count, outputs)

    @classmethod
    def block(cls, place: Place, start: int, tokens: Sequence[int]) -> Self:
        """Consecutive tokens that all see each other, with results for all but the first."""
        count = len(tokens)
        positions, visible = range(start, start + count), [start + count] * count
        return cls(place, start, tokens, positions, visible, [0] * count, range(1, count))

    @classmethod
    def tree(
        cls,
        place: Place,
        start: int,
        tokens: Sequence[int],
        parents: Sequence[int],
        skip: int = 0,
    ) -> Self:
        """A tree rooted at position `start`, less the first `skip` nodes, which are cached.

        `parents[i]` is below `i`, and -1 for the root.
        """
        masks = [1]
        for node in range(1, len(tokens)):
            masks.append(masks[parents[node]] | 1 << node)
        masks = masks[skip:]
        positions = [start + mask.bit_count() - 1 for mask in masks]
        count = len(masks)
        return cls(
            place, start + skip, tokens[skip:], positions, [start] * count, masks, range(count)
        )


class Batch:
    """Spans laid end to end, as int64 arrays."""

    # The lines of `row_fields`, each with one value a row.
    FIELDS = 10
    TOKEN, POSITION, SLOT, VISIBLE, MASK, OFFSET, TABLE = range(7)
    WINDOW_SLOT, WINDOW_TABLE, STATE = range(7, FIELDS)
    _KINDS = (False, SLOT, TABLE), (True, WINDOW_SLOT, WINDOW_TABLE)

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = spans
        self.starts = [0, *accumulate(len(span.tokens) for span in spans)]  # each span's first row
        fields: list[list[int]] = [[] for _ in range(self.FIELDS)]
        tables: list[int] = []
        outputs: list[int] = []
        for span, start in zip(spans, self.starts, strict=False):
            rows = range(len(span.tokens))
            fields[self.TOKEN] += span.tokens
            fields[self.POSITION] += span.positions
            fields[self.VISIBLE] += span.visible
            fields[self.MASK] += span.masks
            fields[self.OFFSET] += rows  # the row's index within its span
            fields[self.STATE] += [span.place.state] * len(rows)
            for sliding, slot, table in self._KINDS:
                if not sliding or span.place.window_pages:  # or else both kinds share these
                    pages = span.place.table(sliding)
                    slots = [slot_of(pages, span.stored + row) for row in rows]
                    starts = [len(tables)] * len(rows)  # where in `tables` its pages start
                    tables += pages
                fields[slot] += slots
                fields[table] += starts
            outputs += [start + row for row in span.outputs]
        self.row_fields = np.array(fields, dtype=np.int64)  # [FIELDS, rows]
        self.tables = np.array(tables, dtype=np.int64)
        self.outputs = np.array(outputs, dtype=np.int64)

    @property
    def rows(self) -> int:
        return self.starts[-1]
