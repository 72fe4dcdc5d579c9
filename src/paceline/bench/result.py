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
        if engine := setup.engine:
            what = f"{setup.model}, {engine.weight_format}; draft: {engine.draft}"
            how = f"device: {engine.device}; back end: {engine.backend}; threads: {engine.threads}"
        else:
            what, how = setup.model, "every engine timed over HTTP"
        sampled = f"temperature: {sampling.temperature:g}; seed: {sampling.seed}"
        load = f"streams: {setup.streams}; repeats: {setup.repeats}"
        lines = [
            what,
            f"{setup.cpu}; {how}",
            f"max tokens: {sampling.max_tokens}; {sampled}; {load}",
        ]
        if not self.complete:
            lines.append(f"Stopped after {len(self.trials)} of {self.planned_trials} trials")
        return lines

    def to_json(self) -> str:
        header = {"format": FORMAT, "complete": self.complete}
        content = asdict(self)
        content["setup"] |= content["setup"].pop("engine") or {}
        return json.dumps(header | asdict(self.summary) | content, indent=1)
