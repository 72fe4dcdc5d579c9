"""What a user may ask of a training run, checked before anything is loaded."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from paceline.loading.options import Checked
from paceline.training.run_record import RunRecord

DEFAULT_MINUTES = 30.0


class TrainingOptions(Checked):
    """The limits are for the run as a whole, over all the times that it is resumed."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str
    out: Path
    minutes: Annotated[float, Field(gt=0, le=1e6)] | None = None
    steps: Annotated[int, Field(ge=1, le=10**9)] | None = None
    prompts: Path | None = None
    credit: Annotated[str, Field(min_length=1, max_length=1000)] | None = None
    init: str | None = None
    raw: bool = False
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    precision: Literal["auto", "bf16", "f32"] = "auto"
    # As for `LLM`, which checks them.
    quantization: str | None = None
    device: str = "auto"
    backend: str = "auto"
    threads: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 32

    def share_done(self, record: RunRecord) -> float:
        """How much of the nearer limit the run has used."""
        minutes = self.minutes or (None if self.steps else DEFAULT_MINUTES)
        by_time = record.seconds / (60 * minutes) if minutes else 0.0
        return max(by_time, record.steps / self.steps if self.steps else 0.0)
