"""run.json: whose draft a folder holds, and how far it has got.

Every release must read every version written before it, so add only fields that have a default.
"""

import hashlib
import math
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from paceline.checkpoint.source import Checkpoint
from paceline.errors import describe
from paceline.training.errors import TrainingError

FORMAT = "paceline-training-run"
VERSION = 1

_DIGEST_VALUES = 256


class _Stored(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Measurement(_Stored):
    steps: int
    seconds: float
    acceptance_length: float


class RunRecord(_Stored):
    format: str = FORMAT
    version: int = VERSION
    target: str
    target_digest: str
    init: str | None = None
    prompt_files: list[str] = []
    credits: list[str] = []
    steps: Annotated[int, Field(ge=0)] = 0
    seconds: Annotated[float, Field(ge=0)] = 0.0
    share_done: Annotated[float, Field(ge=0)] = 1.0  # of the limit last given
    answer_tokens: Annotated[int, Field(ge=0)] = 0
    curve: list[Measurement] = []

    @classmethod
    def parse(cls, stored: dict[str, Any], source: str) -> Self:
        if stored.get("version") != VERSION:
            raise TrainingError(
                f"{source} has version {stored.get('version')!r}, and this release reads version "
                f"{VERSION}. Upgrade Paceline, or give the folder as --init with another --out."
            )
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            raise TrainingError(
                f"{source} is damaged: {describe(error)}. Give the folder as --init with "
                "another --out."
            ) from error


def target_digest(checkpoint: Checkpoint) -> str:
    """Tells a model from its fine-tunes, wherever it is stored. It is part of the format."""
    digest = hashlib.sha256()
    for name in sorted(checkpoint.tensors):
        stored = checkpoint.tensors[name]
        rows = slice(0, math.ceil(_DIGEST_VALUES / stored.shape[1])) if stored.format else None
        values = stored.read(rows).to(stored.dtype).flatten()[:_DIGEST_VALUES]
        digest.update(values.float().numpy().astype("<f4").tobytes())
    return digest.hexdigest()
