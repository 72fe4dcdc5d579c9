"""One token's step of each recurrence, on one part of its state.

A part depends on no other, is contiguous, and fits a core's first cache, where it stays from token
to token. A step reads it at `source` and writes it at `target`, which may be the same. Its last
arguments are the token's rows, and `Ops` says what it computes.
"""

from paceline.backends.cpu.kernels.arithmetic import fma, times_sigmoid
from paceline.backends.cpu.kernels.emitter import F32, Emitter, Value, Variable, vector


def conv_step(
    e: Emitter,
    source: Value,
    target: Value,
    part: Value,
    out: Value,
    x: Value,
    kernel: Value,
    *,
    channels: int,
    taps: int,
) -> None:
    """A part is [taps - 1, channels], oldest first, and `kernel` [parts, taps, channels]."""
    line = 4 * channels
    for index, lanes in e.chunks(channels):
        within, column = index * 4, part * line + index * 4
        window = [e.load(source + within + line * tap, F32, lanes) for tap in range(taps - 1)]
        window.append(e.load(x + column, F32, lanes))
        total = window[0].like(0.0)
        for tap, values in enumerate(window):
            weights = e.load(kernel + (part * taps + tap) * line + within, F32, lanes)
            total = fma(values, weights, total)
            if tap:
                e.store(target + within + line * (tap - 1), values)
        e.store(out + column, times_sigmoid(total, total))


def delta_step(
    e: Emitter,
    source: Value,
    target: Value,
    part: Value,
    out: Value,
    queries_and_keys: Value,
    values: Value,
    gates: Value,
    *,
    key_heads: int,
    heads: int,
    key_dim: int,
    value_dim: int,
    columns: int,
) -> None:
    """A part is [key_dim, columns] of a head. `gates` holds the decays, then the strengths."""
    head = part / (value_dim // columns)
    query = queries_and_keys + head / (heads // key_heads) * (4 * key_dim)
    key = query + 4 * key_heads * key_dim
    decay, strength = (e.load(gates + (head + at) * 4, F32) for at in (0, heads))
    line = 4 * columns

    total = Variable(e.constant(vector(F32, columns), 0.0))
    with e.loop(0, key_dim, 2) as first:
        for index in first, first + 1:
            state = e.load(source + index * line, F32, columns)
            total.value = fma(state, e.load(key + index * 4, F32), total.value)
    change = (e.load(values + part * line, F32, columns) - total.value * decay) * strength

    total.value = change.like(0.0)
    with e.loop(0, key_dim, 2) as first:
        for index in first, first + 1:
            state = e.load(source + index * line, F32, columns) * decay
            state = fma(change, e.load(key + index * 4, F32), state)
            e.store(target + index * line, state)
            total.value = fma(state, e.load(query + index * 4, F32), total.value)
    e.store(out + part * line, total.value * key_dim**-0.5)
