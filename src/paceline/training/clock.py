"""The time that counts against `--minutes`."""

import time
from collections.abc import Callable


class RunningTime:
    """Wall time, less any for which the process was stopped, suspended or kept off the cores."""

    def __init__(
        self,
        wall: Callable[[], float] = time.monotonic,
        processor: Callable[[], float] = time.process_time,
    ) -> None:
        self.clocks = wall, processor
        self.readings = wall(), processor()
        self.seconds = 0.0

    def __call__(self) -> float:
        before, self.readings = self.readings, (self.clocks[0](), self.clocks[1]())
        self.seconds += min(now - then for now, then in zip(self.readings, before, strict=True))
        return self.seconds
