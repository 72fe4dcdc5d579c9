"""`paceline train`: makes a DFlash2 draft for a model."""

import json
import sys
import time
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from paceline.cli.options import AsJson, Backend, Device, Model, Quantization
from paceline.cli.terminal import say, write

if TYPE_CHECKING:
    from paceline.training.trainer import Progress

_SECONDS_BETWEEN_LINES = 15


@dataclass(frozen=True)
class TrainArguments:
    """The fields of `TrainingOptions`."""

    model: Model
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="A new folder for the draft, or a run to resume.")
    ]
    minutes: Annotated[
        float | None,
        typer.Option(metavar="N", help="The whole run's time. Default: 30, unless --steps is set."),
    ] = None
    steps: Annotated[int | None, typer.Option(metavar="N", help="The whole run's steps.")] = None
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your own prompts, beside the model's.")
    ] = None
    credit: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Where those prompts are from, for the draft's card."),
    ] = None
    init: Annotated[
        str | None, typer.Option(metavar="DRAFT", help="Begin from this DFlash or DFlash2 draft.")
    ] = None
    raw: Annotated[bool, typer.Option("--raw", help="Train on text with no chat template.")] = False
    seed: Annotated[int, typer.Option(help="For the first weights and the data.")] = 0
    precision: Annotated[
        str, typer.Option(metavar="auto|bf16|f32", help="auto is BF16 where the device has it.")
    ] = "auto"
    quantization: Quantization = None
    device: Device = "auto"
    backend: Backend = "auto"
    threads: Annotated[
        int | None, typer.Option(help="CPU threads. Default: the usable cores, shared by ranks.")
    ] = None
    max_model_len: Annotated[
        int | None, typer.Option(help="The most tokens in a conversation. Default: 2048.")
    ] = None
    max_num_seqs: Annotated[int, typer.Option(help="Conversations generated at once.")] = 32


def train(arguments: TrainArguments, as_json: AsJson = False) -> None:
    """Train a DFlash2 draft on the model's own answers. The same command resumes a run."""
    # These bring in PyTorch, which `--help` should not wait for.
    from paceline.training import trainer
    from paceline.training.options import TrainingOptions

    record = trainer.train(TrainingOptions.check(**asdict(arguments)), _ProgressLines())
    if record is None:  # another rank reports
        return
    if as_json:
        write(json.dumps(record.model_dump()) + "\n", sys.stdout)
    say(f"The draft is in {arguments.out}. Give that folder as --draft.")


class _ProgressLines:
    """A line for each new measurement, and now and then between them."""

    def __init__(self) -> None:
        self.shown_at, self.measurements = time.monotonic(), 0

    def __call__(self, progress: "Progress") -> None:
        now, measurements = time.monotonic(), len(progress.record.curve)
        if measurements > self.measurements or now - self.shown_at >= _SECONDS_BETWEEN_LINES:
            self.shown_at, self.measurements = now, measurements
            say(_line(progress))


def _line(progress: "Progress") -> str:
    record = progress.record
    parts = [f"step {record.steps:,}", f"{record.answer_tokens:,} answer tokens"]
    if progress.loss is not None:
        parts.append(f"loss {progress.loss:.2f}")
    if record.curve:
        last = record.curve[-1]
        parts.append(f"held-out acceptance length {last.acceptance_length:.2f} at {last.steps:,}")
    if progress.seconds_left is not None:
        parts.append(f"{timedelta(seconds=round(progress.seconds_left))} left")
    return f"{progress.share_done:4.0%}  {', '.join(parts)}"
