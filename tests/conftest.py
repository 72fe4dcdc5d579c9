"""Fixtures for every test. The session-wide folders are shared: copy one before changing it."""

import logging
import os
import shutil
import signal

# Before PyTorch and NumPy load. Their idle threads spin, and would take the other worker's core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

from paceline.loading import assembly
from support.clock import SteadyPlanner
from support.tiny import make_draft, make_target

# Property tests run the same few examples every time, however busy the machine is.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

LONGEST_FOLDERS = ["cuda", "parallel", "training", "models", "cpu", "engine", "server", "sampling"]


@pytest.hookimpl(tryfirst=True)  # some versions of xdist read the groups in this hook
def pytest_collection_modifyitems(config, items):
    """One worker runs a whole folder, whose fixtures are then built once. Long ones go first."""
    if getattr(config.option, "loadgroup", False):
        for item in items:
            item.add_marker(pytest.mark.xdist_group(item.path.parent.name))
        places = {folder: place for place, folder in enumerate(LONGEST_FOLDERS)}
        items.sort(key=lambda item: places.get(item.path.parent.name, len(places)))


@pytest.fixture(scope="session", autouse=True)
def private_cache(request, tmp_path_factory):
    """Keep out of the user's cache, but keep compiled kernels from one run to the next."""
    cache = getattr(request.config, "cache", None)  # absent under `-p no:cacheprovider`
    folder = cache.mkdir("paceline") if cache else tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PACELINE_CACHE", os.environ.get("PACELINE_CACHE", str(folder)))
        yield


@pytest.fixture(scope="session", autouse=True)
def steady_planner():
    """What the planner drafts depends on its clock, which must not make tests vary."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(assembly, "Planner", SteadyPlanner)
        yield


@pytest.fixture(scope="session", autouse=True)
def heeding_control_c():
    """A shell starts its background jobs with the signal ignored, and some tests send it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="session", autouse=True)
def no_compiling_notice():
    """Whether it appears depends on which tests ran before."""
    logging.getLogger("paceline.kernels").setLevel(logging.WARNING)


@pytest.fixture(scope="session")
def tiny_target(tmp_path_factory):
    """The folder of a random float32 Llama with three layers."""
    return make_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def tiny_draft(tmp_path_factory, tiny_target):
    """The folder of a random DFlash2 draft that fits `tiny_target`."""
    return make_draft(tmp_path_factory.mktemp("draft"), tiny_target)


@pytest.fixture
def target_copy(tmp_path, tiny_target):
    """A copy of `tiny_target` that the test may damage."""
    return shutil.copytree(tiny_target, tmp_path / "target")


@pytest.fixture(scope="session")
def smollm():
    """The hub id of a real model, downloaded on first use (270 MB)."""
    return "HuggingFaceTB/SmolLM2-135M-Instruct"
