"""A worker whose `cuda` back end takes a Turing card's paths: interpreted, if there is no GPU."""

import pytest
import torch

from paceline.backends.cuda.backend import CudaBackend
from paceline.loading import loader
from paceline.loading.worker import main
from support.cuda import OLD
from support.interpreter import mended_interpreter


def create_backend(name, device, threads):
    backend = CudaBackend(torch.device(device), OLD)
    backend.available_memory = lambda: 4 << 30
    return backend


loader.create_backend = create_backend
for _ in mended_interpreter.__wrapped__(pytest.MonkeyPatch()):
    main()
