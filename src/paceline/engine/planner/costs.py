"""What a pass of a model costs, learned from the passes that are made anyway.

    seconds = scale * (1 + the slopes of the rows after the first + what reading the keys costs)

A Kalman filter tracks it in logarithms. The scale moves quickly, with the machine's load. The rest
moves slowly and drifts back to a hopeful prior, so that sizes left untried get tried again.
"""

import math

import numpy as np

_KNOTS = (1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 24, 32, 48, 64, 128, 4096)  # rows
_PRIOR_SLOPE, _SLOPE_SPREAD = 0.03, 0.12  # of a one-row pass, for each further row
_PRIOR_KEY_COSTS, _KEY_SPREADS = (0.1, 0.02), (0.1, 0.04)  # for 1,000 keys: read, and for each row
_NOISE, _SCALE_DRIFT, _REVERSION = 0.06, 0.015, 0.001
_OUTLIER = 2.5  # standard deviations
_FAMILIAR, _FILTER_INTERVAL = 6, 0.04  # timings of one size; seconds


class CostModel:
    def __init__(self, most_rows: int) -> None:
        starts, lengths = np.array(_KNOTS[:-1]), np.diff(_KNOTS)
        self.basis = np.clip(np.arange(most_rows + 1)[:, None] - starts, 0, lengths).astype(float)
        # The state: log scale, the two key costs, the slopes. Neighbouring slopes are alike.
        self.prior = np.array([0.0, *_PRIOR_KEY_COSTS, *[_PRIOR_SLOPE] * len(starts)])
        self.prior_spread = np.diag([0.0, *np.square(_KEY_SPREADS), *[0.0] * len(starts)])
        distances = np.abs(np.log(starts)[:, None] - np.log(starts))
        self.prior_spread[3:, 3:] = _SLOPE_SPREAD**2 * np.exp(-distances / 1.5)
        self.state, self.spread = self.prior.copy(), self.prior_spread.copy()
        self.timings = self.last_guesses = 0
        self.times_filtered = [0] * (most_rows + 1)
        self.last_surprise = self.unfiltered = 0.0
        self._tabulate()

    def seconds(self, rows: int, sequences: int, context: float) -> float:
        """For sequences that hold `context` tokens on average."""
        most = len(self.by_rows) - 1
        base = self.by_rows[rows] if rows <= most else self.by_rows[most] * rows / most
        return base + (sequences * self.each_sequence + rows * self.each_row) * context

    def observe(self, rows: int, sequences: int, context: float, seconds: float) -> None:
        if seconds <= 0 or rows >= len(self.basis):
            return
        self.timings += 1
        first_plain, self.last_guesses = rows == sequences and self.last_guesses, rows - sequences
        # Filtering costs a few percent of a small model's pass, so only the news is filtered.
        self.unfiltered += seconds
        expected = self.seconds(rows, sequences, context)
        familiar = self.times_filtered[rows] >= _FAMILIAR and abs(seconds / expected - 1) < 0.25
        if familiar and self.unfiltered < _FILTER_INTERVAL and not first_plain:
            return
        self.unfiltered = 0.0
        self.times_filtered[rows] += 1
        self._filter(rows, sequences, context, seconds)
        self._tabulate()

    def _tabulate(self) -> None:
        scale = math.exp(self.state[0])
        self.by_rows: list[float] = ((1 + self.basis @ self.state[3:]) * scale).tolist()
        self.each_sequence: float = float(self.state[1]) * scale / 1000
        self.each_row: float = float(self.state[2]) * scale / 1000

    def _filter(self, rows: int, sequences: int, context: float, seconds: float) -> None:
        keys = context / 1000
        slope = np.concatenate([[0.0, sequences * keys, rows * keys], self.basis[rows]])
        shape = 1 + slope @ self.state
        slope /= shape
        slope[0] = 1
        surprise = math.log(seconds / shape) - self.state[0]
        if self.timings == 1:
            self.state[0], self.spread[0, 0] = surprise, _NOISE**2
            surprise = 0.0

        # One slow timing is a hiccup, and counts for little. A second, or a fast one, means that
        # something changed: the machine's speed or the cost of rows, so both are doubted.
        limit = _OUTLIER * math.sqrt(slope @ self.spread @ slope + _NOISE**2)
        wild = surprise if abs(surprise) > limit else 0.0
        change = -wild if wild < 0 else min(wild, max(self.last_surprise, 0.0))
        self.spread[0, 0] += change**2
        self.spread += self.prior_spread * (change / _SLOPE_SPREAD) ** 2 / 4
        self.last_surprise = wild
        shared = self.spread @ slope
        variance = max(slope @ shared + _NOISE**2, (surprise / _OUTLIER) ** 2)
        self.state += shared * (surprise / variance)
        self.spread -= np.outer(shared, shared / variance)

        self.state[1:] = np.maximum(self.state[1:], 0) * (1 - _REVERSION)
        self.state += _REVERSION * self.prior
        self.spread += 2 * _REVERSION * (self.prior_spread - self.spread)
        self.spread[0, 0] += _SCALE_DRIFT**2
