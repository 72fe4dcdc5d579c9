"""Chooses a back end, and imports only that one."""

import logging

import torch

from paceline import machine
from paceline.backends.base import Backend
from paceline.backends.cuda.card import triton_obstacle
from paceline.backends.reference import ReferenceBackend
from paceline.errors import OptionError

logger = logging.getLogger("paceline")


def create_backend(name: str = "auto", device: str = "auto", threads: int | None = None) -> Backend:
    if device == "auto":
        device = (
            "cuda" if name == "cuda" or (name != "cpu" and torch.cuda.is_available()) else "cpu"
        )
    place = _find_device(device)
    if name == "reference":
        return ReferenceBackend(place)
    if name not in ("auto", place.type):
        raise OptionError(
            f"backend={name!r} cannot run on device {device!r}. "
            f"Use 'auto', {place.type!r} or 'reference'."
        )
    if place.type == "cuda":
        return _for_card(name, place)
    from paceline.backends.cpu.backend import CpuBackend

    return CpuBackend(threads or machine.available_cores())


def _for_card(name: str, device: torch.device) -> Backend:
    if obstacle := triton_obstacle(device):
        if name == "cuda":
            raise OptionError(
                f"The cuda back end cannot run on {device}: {obstacle}. Use backend='auto' for "
                "PyTorch's own operations, or device='cpu'."
            )
        logger.warning(
            "%s runs on PyTorch's own operations, since %s. They are slower, hold weights in "
            "float32, and may round a row differently from batch to batch.",
            device,
            obstacle,
        )
        return ReferenceBackend(device)
    from paceline.backends.cuda.backend import CudaBackend

    return CudaBackend(device)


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
