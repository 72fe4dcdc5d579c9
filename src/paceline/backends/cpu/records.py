"""What Python writes for the compiled control code to read.

A driver with more settings than a call has arguments reads them from a record of int64 fields.
"""

from typing import Any

import numpy as np

MAX_ARGUMENTS = 8  # of a call on a tape

# Byte offsets in the team's shared state. Those that threads write are a cache line apart.
TICKET, INSIDE, TAPE, YIELD, THREADS = 0, 64, 128, 136, 144


def _record(fields: str) -> np.dtype[Any]:
    return np.dtype([(field, np.int64) for field in fields.split()])


# `rows` is an address; `tiles` that of the tile kernels' addresses, by row count less one.
MATMUL = _record(
    "rows tiles tile_rows most_rows stripes stripe_bytes blocks block_bytes "
    "x row_bytes out_stride residual_stride"
)

# `runs` holds (first row, rows) for `run_count` runs of rows, each within one sequence. An item is
# one of `parts` equal shares of a run's queries, which are ordered by key head.
ATTENTION = _record(
    "runs run_count parts heads group head_dim window causal tile_rows "
    "positions visible masks table_starts tables page_stride "
    "queries query_stride norm eps rotary rotary_stride out out_stride score_stride "
    "prepare_query softmax score_tiles mix_tiles"
)

# An item is one of `parts` equal shares of a run's key heads.
CACHE_WRITE = _record(
    "runs run_count parts heads slots page_stride "
    "keys key_stride values value_stride norm eps rotary rotary_stride"
)

# `starts` holds each span's first row, then the number of rows. An item is one of the `parts` of a
# span's state. `operands` holds an address and a stride for each of the step's four row arguments.
RECURRENCE = _record("starts masks slots states slot_stride parts part_bytes step operands")
