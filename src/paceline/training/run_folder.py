"""A run's folder, which is at every moment after the first save a draft that the engine loads.

Each file is replaced whole. The record follows the weights, so a kill between the two costs only
the count of the steps since the last save.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from filelock import FileLock, Timeout
from torch import Tensor

from paceline.checkpoint import layout
from paceline.errors import CheckpointError
from paceline.training.card import render_card
from paceline.training.curve import render_curve
from paceline.training.errors import TrainingError
from paceline.training.run_record import FORMAT, RunRecord

RECORD, CARD, CURVE = "run.json", "README.md", "curve.png"
_LOCK, _PARTIAL = ".paceline-lock", ".paceline-partial"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def has_weights(self) -> bool:
        return (self.path / layout.WEIGHTS).exists()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other runs out. A folder that is not a run is refused untouched."""
        lock = FileLock(self.path / _LOCK, blocking=False)
        with self._reporting_failure():
            self.read_record()
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise TrainingError(
                    f"Another process is training in {self.path}. Stop it, or choose another --out."
                ) from None
        try:
            yield
        finally:
            lock.release()

    def read_record(self) -> RunRecord | None:
        """None if nothing has been saved here."""
        if not self.path.exists() or not set(os.listdir(self.path)) - {_LOCK, _PARTIAL}:
            return None
        try:
            stored = layout.read_json(self.path / RECORD)
        except CheckpointError as error:  # whose remedy is for a download
            raise TrainingError(
                f"{self.path / RECORD} cannot be read as JSON. If the folder holds a draft, give "
                "it as --init with another --out."
            ) from error
        if stored.get("format") != FORMAT:
            raise TrainingError(
                f"{self.path} has files in it, and is not a training run. Choose a new or empty "
                "folder for --out. To go on from a draft, give it as --init."
            )
        record = RunRecord.parse(stored, str(self.path / RECORD))
        if record.steps and not self.has_weights:
            raise TrainingError(
                f"{self.path} has lost its {layout.WEIGHTS}. Put it back, or choose another --out."
            )
        return record

    def save(self, record: RunRecord, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
        if not self.has_weights:
            # The record marks the folder as a run, and must not yet claim any steps.
            start = RunRecord(**record.model_dump(include={"target", "target_digest", "init"}))
            self._replace({RECORD: _json(start.model_dump()), layout.CONFIG: _json(config)})
        self._replace(
            {
                layout.WEIGHTS: safetensors.torch.save(weights, metadata={"format": "pt"}),
                CARD: render_card(record, CURVE).encode(),
                CURVE: render_curve(record),
                RECORD: _json(record.model_dump()),
            }
        )

    def _replace(self, files: Mapping[str, bytes]) -> None:
        partial = self.path / _PARTIAL
        with self._reporting_failure():
            try:
                for name, content in files.items():
                    with partial.open("wb") as file:
                        file.write(content)
                        file.flush()
                        os.fsync(file.fileno())
                    partial.replace(self.path / name)
            finally:
                partial.unlink(missing_ok=True)

    @contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f"Cannot write to the folder {self.path}: {error.strerror}. Put that right and "
                "run the same command, which resumes from the last save; or choose another --out."
            ) from error


def _json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
