"""Deals heads and widths to the ranks, as evenly as they and the weights' blocks allow.

Later ranks take what is left over, since rank 0 also runs the engine.
"""

import math
from itertools import pairwise
from typing import NamedTuple

_TILE = 32  # kernels pad rows and columns to multiples of this


class Heads(NamedTuple):
    """One rank's key heads, and the query heads (in a delta net, value heads) that use them."""

    keys: range
    users: range


def deal(count: int, ranks: int, step: int = 1) -> list[range] | None:
    """A run for each rank, starting at a multiple of `step`. None if one would be empty."""
    steps = -(-count // step)
    if steps < ranks:
        return None
    bounds = [min(steps * rank // ranks * step, count) for rank in range(ranks + 1)]
    return [range(start, stop) for start, stop in pairwise(bounds)]


def deal_width(width: int, ranks: int, block: int = 1) -> list[range] | None:
    return deal(width, ranks, math.lcm(block, _TILE)) or deal(width, ranks, block)


def deal_heads(keys: int, users: int, width: int, ranks: int, block: int = 1) -> list[Heads] | None:
    """A rank gets whole key heads; or, if there are too few, a copy of one and some of its users.

    The users' results, `width` each, go to a matrix whose columns split only at a `block`.
    """
    group = users // keys
    key_step, user_step = (block // math.gcd(block, each) for each in (group * width, width))
    if runs := deal(keys, ranks, key_step):
        return [Heads(run, range(run.start * group, run.stop * group)) for run in runs]
    if key_step > 1:
        return None
    dealt = []
    for key, holders in enumerate(deal(ranks, keys) or ()):
        if not (runs := deal(group, len(holders), user_step)):
            return None
        own = range(key * group, (key + 1) * group)
        dealt += [Heads(range(key, key + 1), own[run.start : run.stop]) for run in runs]
    return dealt
