"""Three ranks, as threads of this process."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch

from paceline.backends.batch import Batch
from paceline.backends.reference import ReferenceOps
from paceline.parallel import link
from paceline.parallel.errors import LinkError
from paceline.parallel.exchange import Exchange
from paceline.parallel.link import Link, file_store
from paceline.parallel.rank import Rank

CPU = torch.device("cpu")
OPS = ReferenceOps(Batch([]), CPU)
SHORT = timedelta(milliseconds=100)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(3) as pool:
        yield pool


@pytest.fixture
def connect(pool, tmp_path):
    def links(patience=link.PATIENCE):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(link, "PATIENCE", patience)
            ranks = [Rank(number, 3, number, 3) for number in range(3)]
            return list(pool.map(lambda rank: Link(rank, file_store(tmp_path / "store")), ranks))

    return links


def add(own, x):
    return Exchange(own.rank, own.group(CPU)).sum(OPS, x)


@pytest.mark.parametrize("rows", [0, 1, 700])
def test_every_rank_adds_in_rank_order(pool, connect, rows):
    parts = torch.randn(3, rows, 33, generator=torch.Generator().manual_seed(0))
    expected = parts[0] + parts[1] + parts[2]
    assert rows == 0 or not torch.equal(expected, parts[2] + parts[1] + parts[0])
    for total in pool.map(add, connect(), parts):
        assert torch.equal(total, expected)


def test_messages_of_any_length_arrive_whole(pool, connect):
    first, *others = connect()
    for message in ["x" * length for length in (0, 4085, 4086, 4087, 100_000)]:
        received = pool.map(Link.receive, others)
        first.send(message)
        assert list(received) == [message] * 2
    received = pool.map(Link.receive, others)
    first.send([range(2), np.arange(2), np.int64(2)])
    assert list(received) == [[[0, 1], [0, 1], 2]] * 2


def test_patience_limits_an_exchange_but_not_an_idle_wait(pool, connect):
    first, *others = connect(SHORT)
    received = pool.map(Link.receive, others)
    time.sleep(3 * SHORT.total_seconds())
    first.send("still here")
    assert list(received) == ["still here"] * 2
    with pytest.raises(LinkError, match="Timed out waiting 100ms"):
        add(first, torch.ones(1, 1))
