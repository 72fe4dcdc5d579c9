"""Operations on one row. `Ops` says what each computes; an address of 0 means "none"."""

from collections.abc import Callable

from paceline.backends.cpu.kernels.arithmetic import exp, fma, load_floats, times_sigmoid
from paceline.backends.cpu.kernels.emitter import F32, I64, Emitter, Value, Variable, vector


def _floats(address: Value, index: Value, lanes: int) -> Value:
    return load_floats(address.emitter, address, index, lanes, "float32")


def _table_row(table: Value, ids: Value, index: Value | int, width: int, dtype: str) -> Value:
    token = table.emitter.load(ids + index * 8, I64)
    return table + token * (width * (4 if dtype == "float32" else 2))


def _dot(e: Emitter, width: int, factors: Callable[[Value, int], tuple[Value, Value]]) -> Value:
    whole = Variable(e.constant(vector(F32, 4 * e.isa.lanes), 0.0))
    rest = e.constant(F32, 0.0)
    for index, lanes in e.chunks(width, 4 * e.isa.lanes):
        x, y = factors(index, lanes)
        if lanes == 4 * e.isa.lanes:
            whole.value = fma(x, y, whole.value)
        else:
            rest = (x * y).total()
    return whole.value.total() + rest


def embed(
    e: Emitter, table: Value, token: Value, scale: Value, out: Value, *, width: int, dtype: str
) -> None:
    row = _table_row(table, token, 0, width, dtype)
    for index, lanes in e.chunks(width):
        e.store(out + index * 4, load_floats(e, row, index, lanes, dtype) * scale.as_float())


def copy(e: Emitter, x: Value, out: Value, *, width: int) -> None:
    for index, lanes in e.chunks(width):
        e.store(out + index * 4, _floats(x, index, lanes))


def gather(e: Emitter, x: Value, stride: Value, row: Value, out: Value, *, width: int) -> None:
    copy(e, x + e.load(row, I64) * stride, out, width=width)


def unzip(e: Emitter, x: Value, first: Value, second: Value, *, width: int, runs: int) -> None:
    with e.loop(0, runs) as run:
        at = run * (4 * width)
        copy(e, x + at * 2, first + at, width=width)
        copy(e, x + at * 2 + 4 * width, second + at, width=width)


def record(e: Emitter, x: Value, mask: Value, out: Value, *, width: int) -> None:
    with e.when(e.load(mask, I64) > 1):
        copy(e, x, out, width=width)


def rms_norm(
    e: Emitter,
    x: Value,
    weight: Value,
    eps: Value,
    residual: Value,
    out: Value,
    *,
    width: int,
    runs: int,
    adds: bool,
) -> None:
    e.prefetch_row(x, 4 * width * runs)
    e.prefetch_row(weight, 4 * width)
    with e.loop(0, width * runs, width) as start:
        squares = _dot(e, width, lambda index, lanes: (_floats(x, start + index, lanes),) * 2)
        factor = squares.like(1.0) / (squares / width + eps.as_float()).unary("sqrt")
        for index, lanes in e.chunks(width):
            result = _floats(x, start + index, lanes) * factor * _floats(weight, index, lanes)
            if adds:
                result += _floats(residual, start + index, lanes)
            e.store(out + (start + index) * 4, result)


def swiglu(e: Emitter, gate: Value, up: Value, out: Value, *, width: int) -> None:
    e.prefetch_row(gate, 4 * width)
    e.prefetch_row(up, 4 * width)
    for index, lanes in e.chunks(width, 4 * e.isa.lanes):
        x = _floats(gate, index, lanes)
        e.store(out + index * 4, times_sigmoid(x, x) * _floats(up, index, lanes))


def sigmoid_gate(e: Emitter, gate: Value, x: Value, out: Value, *, width: int) -> None:
    for index, lanes in e.chunks(width):
        gated = times_sigmoid(_floats(x, index, lanes), _floats(gate, index, lanes))
        e.store(out + index * 4, gated)


def soft_cap(
    e: Emitter, x: Value, multiplier: Value, cap: Value, out: Value, *, width: int, capped: bool
) -> None:
    for index, lanes in e.chunks(width):
        scaled = _floats(x, index, lanes) * multiplier.as_float()
        if capped:
            grown = exp(scaled / cap.as_float(), 2.0)
            scaled = (grown - 1.0) / (grown + 1.0) * cap.as_float()
        e.store(out + index * 4, scaled)


def dynamic_conv(
    e: Emitter,
    x: Value,
    x_stride: Value,
    offset_field: Value,
    base: Value,
    dynamic: Value,
    residual: Value,
    out: Value,
    *,
    width: int,
    lags: int,
    groups: int,
) -> None:
    size = width // groups
    reach = (e.load(offset_field, I64) + 1).at_most(lags)
    with e.loop(0, groups) as group:
        for within, lanes in e.chunks(size):
            index = group * size + within
            total = Variable(e.constant(vector(F32, lanes), 0.0))
            with e.when(residual > 0):
                total.value = _floats(residual, index, lanes)
            with e.loop(0, reach) as lag:
                change = e.load(dynamic + (lag * groups + group) * 4, F32)
                kernel = _floats(base, lag * width + index, lanes) + change
                total.value = fma(kernel, _floats(x - lag * x_stride, index, lanes), total.value)
            e.store(out + index * 4, total.value)


def dot_rows(
    e: Emitter,
    x: Value,
    table: Value,
    ids: Value,
    out: Value,
    *,
    width: int,
    count: int,
    dtype: str,
) -> None:
    with e.loop(0, count) as column:
        row = _table_row(table, ids, column, width, dtype)
        ahead = _table_row(table, ids, (column + 2).at_most(count - 1), width, dtype)

        def factors(index: Value, lanes: int) -> tuple[Value, Value]:
            e.prefetch(ahead + index * 2, 2 * lanes)
            return _floats(x, index, lanes), load_floats(e, row, index, lanes, dtype)

        e.store(out + column * 4, _dot(e, width, factors))


def predecessors(
    e: Emitter,
    earlier_candidates: Value,
    row: Value,
    tokens: Value,
    offsets: Value,
    out: Value,
    *,
    count: int,
) -> None:
    before = (e.load(row, I64) - 1) * 8
    e.store(out, e.load(tokens + before, I64).splat(count))
    with e.when(e.load(offsets + before, I64) > 0):
        e.store(out, e.load(earlier_candidates, I64, count))


def edge_scores(
    e: Emitter,
    unary: Value,
    gate: Value,
    predecessor_ids: Value,
    predecessor_table: Value,
    candidate_ids: Value,
    candidate_table: Value,
    out: Value,
    *,
    rank: int,
    shape: tuple[int, int],
    dtypes: tuple[str, str],
) -> None:
    with e.loop(0, shape[0]) as first, e.loop(0, shape[1]) as second:
        before = _table_row(predecessor_table, predecessor_ids, first, rank, dtypes[0])
        after = _table_row(candidate_table, candidate_ids, second, rank, dtypes[1])

        def factors(index: Value, lanes: int) -> tuple[Value, Value]:
            gated = load_floats(e, before, index, lanes, dtypes[0]) * _floats(gate, index, lanes)
            return gated, load_floats(e, after, index, lanes, dtypes[1])

        score = e.load(unary + second * 4, F32) + _dot(e, rank, factors)
        e.store(out + (first * shape[1] + second) * 4, score)
