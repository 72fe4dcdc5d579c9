"""The plan on a GPU, at the published size, and the advice when nothing fits."""

import ast
import re
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from paceline import machine
from paceline.errors import MemoryLimitError
from paceline.loading import memory
from support.engines import load
from support.replies import answers, greedy


@pytest.fixture
def plan_on(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr(machine, "available_memory", lambda: 16 << 30)
    from gpu_memory import plan_on

    return plan_on


def test_the_27b_and_its_draft_fit_24_gib_with_the_embedding_on_the_host(plan_on):
    tight, roomy = plan_on(24), plan_on(32)
    assert (tight.embedding_on_device, roomy.embedding_on_device) == (False, True)
    assert 24_000 < tight.max_model_len < 32_768 < roomy.max_model_len
    assert "2.54 GB more in the host's memory" in tight.summary
    assert tight.idle_pages == tight.room.pages


def test_the_embedding_stays_if_the_host_has_no_room_for_it(plan_on, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 4 << 30)
    with pytest.raises(MemoryLimitError, match=r"20\.15 GB for the weights, .* draft='lookup'"):
        plan_on(24)


@pytest.mark.parametrize(
    ("gib", "options", "count"),
    [
        (24, {"nvfp4": False}, 1),  # q4_0 shrinks the draft too, and spares it a head
        (32, {"nvfp4": False}, 2),
        (24, {"max_model_len": 50_000}, 2),
        (24, {"max_model_len": 100_000, "kv_cache_memory_bytes": 10**10}, 1),
    ],
)
def test_each_remedy_fits_and_needs_all_of_its_changes(plan_on, gib, options, count):
    with pytest.raises(MemoryLimitError) as refusal:
        plan_on(gib, **options)
    remedies = str(refusal.value).partition("It would fit with ")[2].split(", or with ")
    assert len(remedies) == count
    for remedy in remedies:
        changes = {k: ast.literal_eval(v) for k, v in re.findall(r"(\w+)=('\w+'|\d+)", remedy)}
        plan_on(gib, **options | changes)
        for left_out in changes:
            with pytest.raises(MemoryLimitError):
                plan_on(gib, **options | {k: v for k, v in changes.items() if k != left_out})


def test_a_tight_plan_pins_the_embedding_and_changes_no_answer(
    tiny_target, tiny_draft, monkeypatch
):
    """On a GPU the kernels do read it from the host. Elsewhere pinning is only noted."""
    device, pinned = "cuda" if torch.cuda.is_available() else "cpu", []
    pin = torch.Tensor.pin_memory if device == "cuda" else torch.Tensor.clone

    def noted(table):
        pinned.append(pin(table))
        return pinned[-1]

    roomy = load(tiny_target, tiny_draft, device=device)
    monkeypatch.setattr(torch.Tensor, "pin_memory", noted)
    monkeypatch.setattr(memory, "_movable_bytes", lambda _: 1000)
    monkeypatch.setattr(memory, "_TIGHT_CACHE_SHARE", 0)
    tight = load(tiny_target, tiny_draft, device=device)
    [table] = pinned
    assert tight.loader.weights.model.embedding is table
    replies = [answers(llm.generate([1, 2], greedy(8))) for llm in (tight, roomy)]
    assert replies[0] == replies[1]
