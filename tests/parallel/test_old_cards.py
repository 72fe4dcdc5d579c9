"""Ranks on old and mixed cards. With no GPU, those are Triton's interpreter, joined by Gloo."""

from itertools import permutations
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

pytest.importorskip("triton")

from paceline.backends.cuda import backend
from paceline.loading import leader
from paceline.loading.follower import Follower
from paceline.parallel.rank import Rank
from support.cuda import AMPERE, OLD, TURING, VOLTA, load_on, properties_of
from support.draft_layouts import make_guessable_target
from support.engines import load
from support.interpreter import mended_interpreter  # noqa: F401 (a fixture)
from support.quantized import quantized_copy
from support.ranks import assert_near
from support.replies import greedy, spy
from support.subjects import overheard
from support.tiny import make_draft

PROMPT, PARAMS = list(b"hl"), greedy(9)  # a random draft happens to guess much of this reply
SEVEN = {"num_speculative_tokens": 7}


@pytest.mark.parametrize("cards", list(permutations([VOLTA, TURING, AMPERE])))
def test_each_rank_of_a_mixed_machine_asks_only_its_own_card(cards, tiny_target, monkeypatch):
    """On the second of two machines, whose ranks are 3 to 5."""
    options = load(tiny_target).loader.options.model_dump() | {"tensor_parallel_size": 6}
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda at: properties_of(cards[at.index])
    )
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    monkeypatch.setattr(backend.CudaBackend, "available_memory", lambda _: 4 << 30)
    monkeypatch.setattr(backend, "check_once", lambda *_: None)
    calls = [spy(monkeypatch, torch.cuda, name) for name in ("get_device_properties", "set_device")]
    checked = spy(monkeypatch, backend, "check_once")
    for index, card in enumerate(cards):
        link = SimpleNamespace(rank=Rank(3 + index, 6, index, 3), post=lambda *_: None)
        Follower(link).obey(0, [], "open", [options, "cuda:0", "none"])
        assert checked.pop()[1] == card
        for asked in calls:
            assert {device.index for [device] in asked} == {index}
            asked.clear()


def make_overflowing_draft(folder, target):
    """Its MLP gives values far beyond FP16's range."""
    make_draft(folder, target, block_size=8, num_hidden_layers=1, intermediate_size=64)
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    tensors["layers.0.mlp.up_proj.weight"] *= 2.0**20
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a GPU for each rank")
def test_an_nvfp4_hybrid_on_two_cards_without_bf16(tmp_path, monkeypatch):
    """With a BF16 draft of seven tokens, on the FP16 path."""
    floats = make_guessable_target(
        tmp_path / "floats",
        architecture="qwen3_5_text",
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        intermediate_size=64,
        linear_num_value_heads=4,
    )
    target = quantized_copy(tmp_path / "target", floats, "modelopt_mixed")
    draft = make_overflowing_draft(tmp_path / "draft", target)
    monkeypatch.setattr(leader, "WORKER_MODULE", "support.turing_worker")
    llm = load_on(OLD, target, draft, speculative_config=SEVEN, tensor_parallel_size=2)
    whole = load(target, draft, SEVEN, backend="reference")

    assert "nvfp4" in llm.description.weight_format
    (replies, scores), (expected, true_scores) = (
        overheard(each, [PROMPT], PARAMS) for each in (llm, whole)
    )
    [plain] = llm.without_draft().generate([PROMPT], greedy(4))  # each step takes seconds
    assert (plain.token_ids, plain.logprobs) == (replies[0].token_ids[:4], replies[0].logprobs[:4])
    assert_near(replies, expected, 0.05)
    assert replies[0].stats.accepted_per_position == expected[0].stats.accepted_per_position
    assert max(depth for _, depth in scores) == 6
    assert replies[0].stats.accepted
    for key, true in true_scores.items():
        best = max(true, key=true.get)
        assert scores[key][best] == pytest.approx(true[best], abs=0.3)
