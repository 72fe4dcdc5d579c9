"""Cuts a batch's attention into jobs for the kernel's programs.

A row's keys are numbered in logical order: its committed tokens, then its ancestors in the tree.
They are summed in splits of SPLIT_KEYS, and the splits are merged first to last. One job may merge
the leading splits itself, or many jobs may leave one each as a part: the arithmetic is the same.
Rows share a job while they see the same stored keys. Where branches part, each goes on alone.
"""

from typing import NamedTuple

from paceline.backends.batch import Batch, Span, slot_of

SPLIT_KEYS = 256
JOB_ROWS = 16
BRANCH_PARTS = 2  # a tree is shorter than a split, so it touches two at most


class Job(NamedTuple):
    """A run of keys, and the adjacent rows that attend to it."""

    row: int  # the first
    rows: int
    begin: int  # logical keys
    end: int
    part: int  # which of its rows' partial results it makes
    straight: int  # keys before this one are stored at their logical index
    table: int  # where in the batch's tables its pages start
    path: int  # where in `paths` the slots of the later keys start
    window_table: int  # the same two for sliding layers
    window_path: int


class AttentionPlan:
    """The jobs of one batch, which serve every layer."""

    def __init__(self, batch: Batch, shared_parts: int) -> None:
        """A row gets at most `shared_parts` + BRANCH_PARTS parts."""
        self.shared_parts = shared_parts
        self.jobs: list[Job] = []
        self.paths: list[int] = []
        self.lengths: list[int] = []  # for each row, how many keys it sees
        self.parts: list[int] = []  # for each row
        for span, start in zip(batch.spans, batch.starts, strict=False):
            table, window_table = batch.row_fields[
                [Batch.TABLE, Batch.WINDOW_TABLE], start
            ].tolist()
            for first in range(0, len(span.tokens), JOB_ROWS):
                self._add_rows(span, slice(first, first + JOB_ROWS), (table, window_table))
        self.jobs.reverse()  # a prompt's last rows take longest, and should start first

    def _add_rows(self, span: Span, rows: slice, tables: tuple[int, int]) -> None:
        first, (table, window_table) = len(self.lengths), tables
        visible, masks = span.visible[rows], span.masks[rows]
        lengths = [count + mask.bit_count() for count, mask in zip(visible, masks, strict=True)]
        self.lengths += lengths
        branches = any(mask & mask + 1 for mask in masks)  # a chain's bits have no gaps
        shared = min(visible) // SPLIT_KEYS * SPLIT_KEYS if branches else max(lengths)
        ends = [*range(SPLIT_KEYS, shared, SPLIT_KEYS), shared][-self.shared_parts :]
        ends = ends if shared else []
        for part, (begin, end) in enumerate(zip([0, *ends], ends, strict=False)):
            self.jobs.append(
                Job(first, len(lengths), begin, end, part, end, table, 0, window_table, 0)
            )
        if not branches:
            self.parts += [len(ends)] * len(lengths)
            return
        straight, stored = visible[0], range(visible[0], span.stored + len(span.tokens))
        slots, window_slots = (
            [slot_of(span.place.table(sliding), index) for index in stored]
            for sliding in (False, True)
        )
        for row, (mask, length) in enumerate(zip(masks, lengths, strict=True)):
            nodes = [node for node in range(mask.bit_length()) if mask >> node & 1]
            path = len(self.paths)
            self.paths += [slots[node] for node in nodes] + [window_slots[node] for node in nodes]
            where = straight, table, path, window_table, path + len(nodes)
            begins = range(shared, length, SPLIT_KEYS)
            for part, begin in enumerate(begins, len(ends)):
                end = min(begin + SPLIT_KEYS, length)
                self.jobs.append(Job(first + row, 1, begin, end, part, *where))
            self.parts.append(len(ends) + len(begins))
