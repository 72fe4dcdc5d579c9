"""A benchmark's result, finished or so far."""

import json
from dataclasses import asdict, dataclass

from paceline.bench.records import Setup, Trial
from paceline.bench.summary import Summary, summarize

FORMAT = "paceline-bench-1"


@dataclass(frozen=True)
class Result:
    """The trials that have run, and their setting."""

    setup: Setup
    planned_trials: int
    trials: list[Trial]

    @property
    def summary(self) -> Summary:
        return summarize(self.trials)

    @property
    def complete(self) -> bool:
        return len(self.trials) == self.planned_trials

    def caption(self) -> list[str]:
        """The lines that must accompany the figures wherever they are shown."""
        setup, sampling = self.setup, self.setup.sampling
        engine = f"device: {setup.device}; back end: {setup.backend}; threads: {setup.threads}"
        sampled = f"temperature: {sampling.temperature:g}; seed: {sampling.seed}"
        load = f"streams: {setup.streams}; repeats: {setup.repeats}"
        lines = [
            f"{setup.model}, {setup.weight_format}; draft: {setup.draft}",
            f"{setup.cpu}; {engine}",
            f"max tokens: {sampling.max_tokens}; {sampled}; {load}",
        ]
        if not self.complete:
            lines.append(f"Stopped after {len(self.trials)} of {self.planned_trials} trials")
        return lines

    def to_json(self) -> str:
        header = {"format": FORMAT, "complete": self.complete}
        return json.dumps({**header, **asdict(self.summary), **asdict(self)}, indent=1)
