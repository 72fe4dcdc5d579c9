"""What one GPU can do. Every such question goes to the device that will run the kernels."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Self

import torch

OLDEST = (7, 0)


def triton_obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on this device, if they cannot."""
    found: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return f"{found.name} is not an NVIDIA card"
    if (found.major, found.minor) < OLDEST:
        capability = f"{found.major}.{found.minor}"
        return f"{found.name} has compute capability {capability}, and Triton needs 7.0 or later"
    return None if find_spec("triton") else "Triton is not installed"


@dataclass(frozen=True)
class Card:
    """The properties that choose among kernels."""

    name: str
    capability: tuple[int, int]
    processors: int
    shared_memory: int  # bytes that one block of threads may use

    @classmethod
    def of(cls, device: torch.device) -> Self:
        found: Any = torch.cuda.get_device_properties(device)
        return cls(
            found.name,
            (found.major, found.minor),
            found.multi_processor_count,
            found.shared_memory_per_block_optin,
        )

    @property
    def has_bf16(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def has_matrix_units(self) -> bool:
        """Whether Triton uses them. Volta and Turing have some, which it no longer targets."""
        return self.capability >= (8, 0)

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start while the one before it finishes."""
        return self.capability >= (9, 0)

    def limitations(self) -> list[str]:
        """What a user should know about running on this card."""
        notes = []
        if not self.has_bf16:
            notes.append("it has no BF16, so BF16 weights run in FP16, scaled to keep their range")
        if not self.has_matrix_units:
            notes.append("Triton cannot use its tensor cores, so prompts and wide steps are slow")
        return notes
