import random

from paceline.backends.cpu import memory


def test_an_arena_gives_aligned_zeros_that_do_not_overlap(monkeypatch):
    monkeypatch.setattr(memory, "_REGION", 4096)
    arena, sizes = memory.Arena(), random.Random(0).choices(range(1, 5000), k=200)
    pieces = [arena.take(size) for size in sizes]
    assert [len(piece) for piece in pieces] == sizes
    for piece in pieces:
        assert piece.ctypes.data % 64 == 0
        assert not piece.any()
        piece.fill(1)
