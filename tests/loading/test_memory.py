import logging
import re

import pytest

from paceline import machine
from paceline.backends.cpu.backend import CpuBackend
from paceline.errors import MemoryLimitError
from paceline.loading.memory import WORKING_BYTES
from paceline.models.cache import Cache
from support.engines import load
from support.replies import assert_idle, greedy, spy
from support.tiny import make_target

WEIGHT_BYTES = 600_000  # of the tiny target, roughly
TOKEN_BYTES = 3 * 2 * 2 * 16 * 2  # layers, heads, keys and values, head_dim, FP16


@pytest.fixture
def with_spare(monkeypatch):
    def leave(count):
        monkeypatch.setattr(machine, "available_memory", lambda: WORKING_BYTES + count)

    return leave


def test_a_model_too_large_is_refused_before_its_weights_are_read(
    tiny_target, with_spare, monkeypatch
):
    with_spare(WEIGHT_BYTES * 2 // 3)
    loaded = spy(monkeypatch, CpuBackend, "load_matrix")
    with pytest.raises(MemoryLimitError, match=r"0\.\d+ MB for the weights.*fit with .*q8_0"):
        load(tiny_target, max_model_len=64)
    assert not loaded
    assert load(tiny_target, max_model_len=64, quantization="q8_0").generate([1], greedy())


def test_a_named_draft_counts_towards_the_memory(tiny_target, drafts, with_spare):
    with_spare(WEIGHT_BYTES * 3 // 2)
    assert load(tiny_target, max_model_len=64)
    with pytest.raises(MemoryLimitError, match="draft='lookup'"):
        load(tiny_target, drafts["sibling"], {"num_speculative_tokens": 2}, max_model_len=64)


def test_the_default_context_shrinks_to_the_memory_and_says_so(tiny_target, with_spare, caplog):
    caplog.set_level(logging.INFO, "paceline")
    with_spare(WEIGHT_BYTES + 1000 * TOKEN_BYTES)
    llm = load(tiny_target, max_model_len=None)
    assert 700 <= llm.max_model_len < 1000
    [message] = caplog.messages
    assert f"room for a context of {llm.max_model_len} tokens" in message


def test_the_refusal_names_the_longest_context_that_fits(tiny_target, with_spare):
    with_spare(WEIGHT_BYTES + 1000 * TOKEN_BYTES)
    with pytest.raises(MemoryLimitError, match="would fit with max_model_len") as refusal:
        load(tiny_target, max_model_len=2000)
    longest = int(re.search(r"max_model_len=(\d+)", str(refusal.value))[1])
    assert load(tiny_target, max_model_len=longest).max_model_len == longest
    with pytest.raises(MemoryLimitError):
        load(tiny_target, max_model_len=longest + 1)


def test_when_nothing_fits_the_refusal_says_how_much_would(tiny_target, with_spare):
    with_spare(1000)
    with pytest.raises(MemoryLimitError, match=r"With quantization='q4_0', .* would take 0\.27 GB"):
        load(tiny_target)


@pytest.mark.parametrize("kind", ["lookup", "dflash2", "sibling"])
def test_the_cache_keeps_to_its_bytes_and_holds_a_whole_context(tiny_target, drafts, kind):
    budget = 300 * TOKEN_BYTES
    llm = load(tiny_target, drafts[kind], max_model_len=None, kv_cache_memory_bytes=budget)
    assert (
        sum(layer.nbytes for cache in llm.engine.target.caches for layer in cache.layers) <= budget
    )
    for reply in llm.generate([[1], [2]], greedy(None)):
        assert len(reply.token_ids) == llm.max_model_len - 1
    assert_idle(llm)


def test_a_cache_too_small_for_the_context_is_refused(tiny_target):
    assert load(tiny_target, max_model_len=64, kv_cache_memory_bytes=64 * TOKEN_BYTES)
    with pytest.raises(MemoryLimitError, match=f"context of 65 tokens needs {80 * TOKEN_BYTES}"):
        load(tiny_target, max_model_len=65, kv_cache_memory_bytes=64 * TOKEN_BYTES)


def test_a_cache_larger_than_the_memory_is_refused(tiny_target):
    with pytest.raises(MemoryLimitError, match="kv_cache_memory_bytes"):
        load(tiny_target, kv_cache_memory_bytes=10**15)


@pytest.mark.parametrize("family", ["qwen3_5", "muse_glimmer"])
def test_states_and_windows_keep_to_the_budget_too(tmp_path, family, monkeypatch):
    budget, allocated = 600_000, spy(monkeypatch, Cache, "__init__")
    llm = load(make_target(tmp_path, family), max_model_len=None, kv_cache_memory_bytes=budget)
    [(cache, *_)] = allocated
    parts = [layer if isinstance(layer, tuple) else [layer] for layer in cache.layers]
    assert 0.9 * budget < sum(tensor.nbytes for part in parts for tensor in part) <= budget
    assert all(len(r.token_ids) == 300 for r in llm.generate([[1], [2], [3]], greedy(300)))
    assert_idle(llm)


def test_the_plan_counts_only_the_requests_that_a_step_has_rows_for(tiny_target):
    engine = load(tiny_target, "lookup", {"num_speculative_tokens": 15}).engine
    assert engine.target.limits.sequences == engine.scheduler.most_running < 32
