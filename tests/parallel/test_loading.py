"""What ranks settle between them before the first step."""

import gc
import shutil

import pytest

from paceline import machine
from paceline.errors import CheckpointError, MemoryLimitError, OptionError
from paceline.loading import leader
from paceline.parallel.errors import RankError
from paceline.parallel.team import Team
from support.engines import load
from support.replies import answers, greedy, spy
from support.tiny import edit_json, make_target

PROMPT = list(b"one rank plans for all")


def test_threads_and_memory_are_shared_out(load_split, tiny_target, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 8 << 30)
    llm = load_split(2, tiny_target, threads=5)
    assert llm.loader.backend.team.threads == 2
    assert llm.loader.capacity(llm.loader.choice).available == 4 << 30
    assert (llm.description.threads, llm.description.device) == (4, "cpu (2 ranks)")


def test_the_plan_takes_the_tightest_rank(load_split, tmp_path):
    """Rank 0 has one key head, and rank 1 two."""
    folder = make_target(tmp_path, num_attention_heads=3, num_key_value_heads=3, hidden_size=48)
    options = {"max_model_len": None, "kv_cache_memory_bytes": 60_000}
    page_bytes = 3 * 2 * 16 * 16 * 2  # of one head: layers, keys and values, tokens, FP16s
    assert load(folder, **options).engine.pool.size == 60_000 // (3 * page_bytes)
    assert load_split(2, folder, **options).engine.pool.size == 60_000 // (2 * page_bytes)
    with pytest.raises(MemoryLimitError, match="On rank 1: kv_cache_memory_bytes is 60000"):
        load_split(2, folder, **options | {"max_model_len": 200})


@pytest.mark.parametrize(
    ("size", "quantization", "complaint"),
    [(5, None, "4 attention heads of width 16, which 5"), (3, "q8_0", "in quantized blocks of 32")],
)
def test_too_many_ranks_are_refused_before_any_starts(
    tiny_target, monkeypatch, size, quantization, complaint
):
    monkeypatch.delattr(Team, "start")
    with pytest.raises(OptionError, match=f"{complaint}.* Lower tensor_parallel_size"):
        load(tiny_target, tensor_parallel_size=size, quantization=quantization)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (shutil.rmtree, CheckpointError, "On rank 1: .* is not a folder"),
        (
            lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.1),
            RankError,
            "Rank 1 differs from rank 0 in its model",
        ),
    ],
    ids=["missing", "different"],
)
def test_a_rank_without_the_same_checkpoint_says_so(
    load_split, target_copy, tiny_target, monkeypatch, change, error, message
):
    with monkeypatch.context() as patch:
        patch.setattr(leader, "Share", lambda *_: change(target_copy))  # rank 0 has opened it
        with pytest.raises(error, match=message):
            load_split(2, target_copy)
    assert load_split(2, tiny_target).generate(PROMPT, greedy(2))


def test_a_second_engine_that_fails_leaves_the_first_working(load_split, tiny_target, monkeypatch):
    llm = load_split(2, tiny_target)
    expected = llm.generate(PROMPT, greedy(4))

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("paceline.loading.assembly._pool", interrupted)
        with pytest.raises(KeyboardInterrupt):
            llm.without_draft()
    for each in (llm, llm.without_draft()):
        assert answers(each.generate(PROMPT, greedy(4))) == answers(expected)


def test_the_others_drop_an_engine_when_rank_0_does(load_split, tiny_target, monkeypatch):
    llm = load_split(2, tiny_target)
    sent = spy(monkeypatch, llm.loader.team.link, "send")
    llm.without_draft()
    [[(built, _, name, _)]] = sent[-1:]
    gc.collect()
    llm.generate(PROMPT, greedy(2))
    assert name == "build"
    assert sum(dropped.count(built) for [(_, dropped, _, _)] in sent) == 1
