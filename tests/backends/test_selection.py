import pytest
import torch

from paceline.backends.selection import create_backend
from paceline.errors import OptionError


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


def test_without_a_gpu_the_default_is_the_cpu_back_end():
    backend = create_backend(threads=3)
    assert (backend.name, backend.team.threads) == ("cpu", 3)
    assert create_backend("reference").name == "reference"


@pytest.mark.parametrize(
    ("name", "device", "message"),
    [
        ("cuda", "auto", "device='cuda' is not available.*'cpu'"),
        ("auto", "cuda:1", "device='cuda:1' is not available"),
        ("reference", "tpu", "device='tpu' is not available"),
        ("cuda", "cpu", "backend='cuda' cannot run on device 'cpu'"),
    ],
)
def test_an_impossible_choice_is_refused(name, device, message):
    with pytest.raises(OptionError, match=message):
        create_backend(name, device)
