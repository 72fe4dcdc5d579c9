"""CUDA graphs for the interpreter: a capture keeps launches, and a replay repeats them.

So whatever a capture wrongly takes from its first batch shows in the later ones, as on a GPU.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from paceline.backends.cuda import runners
from paceline.backends.cuda.backend import CudaBackend
from paceline.backends.cuda.kernels.launch import Launcher
from support.cuda import ON_GPU


@pytest.fixture
def graphs(monkeypatch):
    """Counts captures and replays. A GPU keeps its real graphs."""
    counts = SimpleNamespace(captures=0, replays=0)
    launch, real_graph = Launcher.__call__, runners.torch.cuda.CUDAGraph

    class EmulatedGraph:
        def capture_begin(self, pool, capture_error_mode):
            kept = self.launches = []
            monkeypatch.setattr(
                Launcher, "__call__", lambda *args, **options: kept.append((args, options))
            )

        def capture_end(self):
            monkeypatch.setattr(Launcher, "__call__", launch)

        def replay(self):
            for args, options in self.launches:
                launch(*args, **options)

    class CountedGraph(real_graph if ON_GPU else EmulatedGraph):
        def capture_end(self):
            counts.captures += 1
            super().capture_end()

        def replay(self):
            counts.replays += 1
            super().replay()

    if ON_GPU:
        monkeypatch.setattr(runners.torch.cuda, "CUDAGraph", CountedGraph)
        return counts
    unused = "graph_pool_handle", "Stream", "stream", "device", "empty_cache"
    cuda = SimpleNamespace(CUDAGraph=CountedGraph, **dict.fromkeys(unused, _nothing))
    monkeypatch.setattr(runners, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(
        CudaBackend, "_runner", lambda self: runners.Replaying(self.card, self.device, self.clock)
    )
    return counts


def _nothing(*_):
    return nullcontext()
