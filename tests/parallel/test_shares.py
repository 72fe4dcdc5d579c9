import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.errors import OptionError
from paceline.parallel.rank import Rank
from paceline.parallel.shares import deal_heads, deal_width

BLOCKS = st.sampled_from([1, 16, 32, 128])


@given(st.integers(1, 3000), st.integers(2, 9), BLOCKS)
def test_a_width_is_dealt_whole_and_at_blocks(width, ranks, block):
    runs = deal_width(width, ranks, block)
    assert (runs is None) == (width <= (ranks - 1) * block)
    if runs:
        assert len(runs) == ranks
        assert [index for run in runs for index in run] == list(range(width))
        assert all(run and run.start % block == 0 for run in runs)
        assert max(map(len, runs)) - min(map(len, runs)) < 2 * max(block, 32)


@given(
    st.integers(1, 9), st.integers(1, 7), st.sampled_from([16, 48, 128]), st.integers(2, 12), BLOCKS
)
def test_each_head_is_dealt_once_and_with_its_own_key(keys, group, width, ranks, block):
    dealt = deal_heads(keys, keys * group, width, ranks, block)
    if width % block == 0:
        assert (dealt is None) == (ranks > keys * group)
    if dealt:
        assert len(dealt) == ranks
        assert [head for own in dealt for head in own.users] == list(range(keys * group))
        for own in dealt:
            assert own.users.start * width % block == 0
            own_group, left_over = divmod(len(own.users), len(own.keys))
            assert not left_over
            for index, head in enumerate(own.users):
                assert own.keys[index // own_group] == head // group


@pytest.mark.parametrize(
    ("keys", "queries", "ranks", "expected"),
    [
        (4, 24, 2, [(2, 12), (2, 12)]),
        (5, 15, 2, [(2, 6), (3, 9)]),
        (4, 24, 8, [(1, 3)] * 8),
        (2, 32, 3, [(1, 16), (1, 8), (1, 8)]),
    ],
)
def test_the_heads_of_published_models(keys, queries, ranks, expected):
    dealt = deal_heads(keys, queries, 128, ranks, block=128)
    assert [(len(own.keys), len(own.users)) for own in dealt] == expected


def test_ranks_share_their_own_machine():
    rank = Rank(number=5, size=8, local_number=1, local_size=4)
    assert (rank.share_of(18), rank.share_of(2)) == (4, 1)
    assert [rank.own_device(first) for first in ("cpu", "cuda:0", "cuda:4")] == [
        "cpu",
        "cuda:1",
        "cuda:5",
    ]


def test_torchrun_gives_the_ranks_only_when_asked_to(monkeypatch):
    assert Rank.of_torchrun(4) is None
    variables = {"RANK": 3, "WORLD_SIZE": 4, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}
    for name, value in (variables | {"TORCHELASTIC_RUN_ID": "none"}).items():
        monkeypatch.setenv(name, str(value))
    assert Rank.of_torchrun(4) == Rank(3, 4, 1, 2)
    assert Rank.of_torchrun(1) is None  # as in data-parallel training
    with pytest.raises(OptionError, match="tensor_parallel_size is 2, but torchrun started 4"):
        Rank.of_torchrun(2)
