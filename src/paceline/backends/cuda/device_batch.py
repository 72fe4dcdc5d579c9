"""A batch as the kernels read it: one int64 array, so that one copy uploads it."""

from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from paceline.backends.base import Limits
from paceline.backends.batch import MAX_TREE_NODES, PAGE_SIZE, Batch
from paceline.backends.cuda.attention_plan import BRANCH_PARTS, AttentionPlan, Job

MIN_ROWS = 16  # a matrix instruction does as many in the time of one
SHARED_PARTS = 8192  # partial attention results, for all rows together
MOST_SPLIT_ROWS = 256  # more rows keep the card busy with one job each

# The array begins with these counts, each at a 16-byte boundary: Triton would compile a kernel
# again for a pointer that is aligned otherwise.
ROWS, OUTPUTS, JOBS, SPANS, HEADER = range(0, 10, 2)
# Then come lines of one value a row, output or span: those of `Batch.row_fields`, and these.
LENGTH, PARTS, OUTPUT, SPAN_START, SPAN_ROWS, LINES = range(Batch.FIELDS, Batch.FIELDS + 6)


class Bucket(NamedTuple):
    """The heights of a graph's tensors. They differ, so a height tells which rows are meant."""

    rows: int  # a power of two
    outputs: int  # one less than a power of two

    @classmethod
    def holding(cls, rows: int, outputs: int) -> Self:
        return cls(
            max(1 << (rows - 1).bit_length(), MIN_ROWS),
            max(1 << outputs.bit_length(), MIN_ROWS) - 1,
        )

    @property
    def shared_parts(self) -> int:
        return SHARED_PARTS // self.rows if self.rows <= MOST_SPLIT_ROWS else 1

    @property
    def parts(self) -> int:
        """The most partial attention results that one row has."""
        return self.shared_parts + BRANCH_PARTS

    @property
    def lists_start(self) -> int:
        """Where the lists of varying length begin: jobs, page tables, paths."""
        return HEADER + LINES * self.rows


def array_length(limits: Limits) -> int:
    """Enough for any batch within the limits."""
    largest = Bucket.holding(limits.rows, 0)
    jobs = max(SHARED_PARTS, largest.rows) + BRANCH_PARTS * largest.rows
    pages = 2 * limits.sequences * ((limits.tokens + MAX_TREE_NODES) // PAGE_SIZE + 1)
    paths = 2 * limits.rows * MAX_TREE_NODES
    return largest.lists_start + jobs * len(Job._fields) + pages + paths


def encode(batch: Batch, bucket: Bucket, array: NDArray[np.int64]) -> int:
    """Writes the batch, and returns how much of the array it takes."""
    plan = AttentionPlan(batch, bucket.shared_parts)
    array[ROWS], array[OUTPUTS], array[JOBS] = batch.rows, len(batch.outputs), len(plan.jobs)
    lines = array[HEADER : bucket.lists_start].reshape(LINES, bucket.rows)
    lines[: Batch.FIELDS, : batch.rows] = batch.row_fields
    lines[LENGTH, : batch.rows], lines[PARTS, : batch.rows] = plan.lengths, plan.parts
    lines[OUTPUT, : len(batch.outputs)] = batch.outputs
    spans = array[SPANS] = len(batch.spans)
    lines[SPAN_START, :spans] = batch.starts[:-1]
    lines[SPAN_ROWS, :spans] = [len(span.tokens) for span in batch.spans]
    # On the device, a job's tables and paths count from the start of the lists.
    tables = len(plan.jobs) * len(Job._fields)
    paths = tables + len(batch.tables)
    lists = array[bucket.lists_start :]
    lists[:tables] = list(chain.from_iterable(plan.jobs))
    starts = {"table": tables, "window_table": tables, "path": paths, "window_path": paths}
    for name, start in starts.items():
        lists[Job._fields.index(name) : tables : len(Job._fields)] += start
    lists[tables:paths] = batch.tables
    lists[paths : paths + len(plan.paths)] = plan.paths
    return bucket.lists_start + paths + len(plan.paths)


class DeviceBatch:
    """Views of the uploaded array, which hold for every batch of one bucket."""

    def __init__(self, array: Tensor, bucket: Bucket) -> None:
        self.bucket = bucket
        self.row_count, self.output_count = array[ROWS:], array[OUTPUTS:]
        self.job_count, self.span_count = array[JOBS:], array[SPANS:]
        self.lines = array[HEADER : bucket.lists_start].view(LINES, bucket.rows)
        self.lists = array[bucket.lists_start :]

    def live(self, x: Tensor) -> Tensor:
        """Points to the number of the tensor's rows that are not padding."""
        return self.row_count if len(x) == self.bucket.rows else self.output_count
