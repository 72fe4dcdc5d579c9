from types import SimpleNamespace

from paceline.backends.batch import Batch
from paceline.backends.cuda import runners
from paceline.backends.cuda.backend import CudaBackend
from support.cuda import DEVICE, LIMITS, NATIVE, random, rows_of


def test_a_size_is_captured_once_and_off_the_clock(graphs, monkeypatch):
    time = SimpleNamespace(now=0.0, perf_counter=lambda: time.now)
    monkeypatch.setattr(runners, "time", time)
    backend, table = CudaBackend(DEVICE, NATIVE), random(20, 4)

    def graph(ops):
        time.now += 1  # as compiling and capturing do
        return [ops.embed(table)]

    program = backend.compile(graph, LIMITS)
    for tokens in [3], [5, 1], list(range(17)), [2]:
        assert program(Batch([rows_of(tokens)]))[0].equal(table[tokens])
    assert (graphs.captures, graphs.replays) == (2, 4)
    assert backend.clock() == 0 < time.now
