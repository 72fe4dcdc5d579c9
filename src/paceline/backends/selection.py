"""Chooses a back end, and imports only that one."""

import torch

from paceline import machine
from paceline.backends.base import Backend
from paceline.errors import OptionError


def create_backend(name: str = "auto", device: str = "auto", threads: int | None = None) -> Backend:
    if device == "auto":
        device = (
            "cuda" if name == "cuda" or (name != "cpu" and torch.cuda.is_available()) else "cpu"
        )
    place = _find_device(device)
    if name == "reference":
        from paceline.backends.reference import ReferenceBackend

        return ReferenceBackend(place)
    if name not in ("auto", place.type):
        raise OptionError(
            f"backend={name!r} cannot run on device {device!r}. "
            f"Use 'auto', {place.type!r} or 'reference'."
        )
    if place.type == "cuda":
        from paceline.backends.cuda.backend import CudaBackend

        return CudaBackend(place)
    from paceline.backends.cpu.backend import CpuBackend

    return CpuBackend(threads or machine.available_cores())


def _find_device(device: str) -> torch.device:
    if device == "cpu":
        return torch.device("cpu")
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if device == "cuda" and present:
        return torch.device("cuda", torch.cuda.current_device())
    if device not in present:
        choices = ", ".join(repr(choice) for choice in ["auto", "cpu", *present])
        raise OptionError(f"device={device!r} is not available here. Use one of {choices}.")
    return torch.device(device)
