import logging
from itertools import permutations
from types import SimpleNamespace

import pytest
import torch

from paceline.backends.cuda import probe, self_check
from paceline.backends.cuda.backend import CudaBackend
from paceline.backends.cuda.card import Card
from paceline.backends.cuda.matrices import pack
from paceline.backends.cuda.ops import CudaOps
from paceline.backends.cuda.tiles import choose_tile
from paceline.backends.selection import create_backend
from paceline.checkpoint.matrix import MatrixSource
from paceline.checkpoint.source import Checkpoint
from paceline.errors import OptionError, PacelineError
from support.cuda import (
    AMPERE,
    DEVICE,
    HOPPER,
    NATIVE,
    OLD,
    ON_GPU,
    TURING,
    VOLTA,
    needs_gpu,
    properties_of,
)


@pytest.fixture
def node(monkeypatch, tmp_path):
    """Mocks a machine: its cards, in order; the faults that a check finds; the cards checked."""
    node = SimpleNamespace(cards=[], faults=[], checked=[])

    def properties(device):
        return properties_of(node.cards[device.index])

    def find_faults(backend, card):
        node.checked.append(card)
        return node.faults

    monkeypatch.setenv("PACELINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(node.cards))
    monkeypatch.setattr(self_check, "find_faults", find_faults)
    return node


def start(index, name="auto"):
    return create_backend(name, f"cuda:{index}")


def answers(backend):
    """Whether it takes the FP16 path, its top-k, and whether it takes the tiles of tensor cores."""
    if backend.name == "reference":
        return False, "torch", False
    matrix = pack(torch.ones(2, 32, dtype=torch.bfloat16), None, backend.card)
    assert matrix.scales_rows == (matrix.operand_dtype == torch.float16)
    return matrix.scales_rows, "triton", choose_tile(matrix, 2048, backend.card).rows > 16


PASCAL = Card("Pascal", (6, 1), 28, 48 << 10)
ANSWERS = {
    PASCAL: (False, "torch", False),
    VOLTA: (True, "triton", False),
    TURING: (True, "triton", False),
    AMPERE: (False, "triton", True),
}


@pytest.mark.parametrize(
    "cards", list(permutations(ANSWERS)), ids=lambda cards: "".join(c.name[0] for c in cards)
)
def test_each_device_of_a_mixed_node_answers_for_itself(node, cards, caplog, monkeypatch):
    node.cards = cards
    for index, card in enumerate(cards):
        caplog.clear()
        with caplog.at_level(logging.INFO, "paceline"):
            assert answers(start(index)) == ANSWERS[card]
        is_old = card in (VOLTA, TURING)
        assert ("run in FP16" in caplog.text) == ("tensor cores" in caplog.text) == is_old
        assert ("PyTorch's own operations" in caplog.text) == (card is PASCAL)

    # The control: these answers could not have come from device 0.
    first = torch.cuda.get_device_properties(torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: first)
    assert [answers(start(index)) for index in range(len(cards))] != [ANSWERS[c] for c in cards]


@pytest.mark.parametrize("card", [TURING, AMPERE], ids=["turing", "ampere"])
@pytest.mark.parametrize("preserve_range", [True, False])
def test_the_switch_affects_only_cards_without_bf16(tiny_draft, card, preserve_range):
    source = MatrixSource(Checkpoint.open(tiny_draft), ("fc.weight",), None, preserve_range)
    backend = CudaBackend(DEVICE, card)
    matrix = backend.load_matrix(source)
    assert matrix.scales_rows == (card is TURING and preserve_range)
    assert matrix.overflows == (card is TURING and not preserve_range)
    assert backend.matrix_bytes(source) == matrix.values.nbytes


def test_the_kernels_are_refused_where_they_cannot_run(node, monkeypatch):
    node.cards = [PASCAL, AMPERE]
    with pytest.raises(OptionError, match=r"Pascal.*6\.1.*7\.0 or later.*'auto'"):
        start(0, "cuda")
    monkeypatch.setattr("paceline.backends.cuda.card.find_spec", lambda name: None)
    with pytest.raises(OptionError, match="Triton is not installed"):
        start(1, "cuda")


def test_each_kind_of_card_is_checked_once(node):
    node.cards = [HOPPER, TURING, HOPPER]
    for index in (0, 1, 2, 0, 1):
        start(index)
    assert node.checked == [HOPPER, TURING]


def test_a_failed_check_stops_every_start(node):
    node.cards, node.faults = [TURING], ["attention disagrees with the reference"]
    for _ in range(2):
        with pytest.raises(PacelineError, match=r"Turing.*attention disagrees.*'reference'"):
            start(0)


def test_a_cache_that_cannot_be_written_only_warns(node, tmp_path, caplog):
    node.cards = [HOPPER]
    (tmp_path / "cache").write_text("a file, where a folder should be")
    start(0)
    assert "checked at every start" in caplog.text


@needs_gpu
@pytest.mark.parametrize("card", [NATIVE, OLD], ids=["native", "old"])
def test_the_check_passes(card):
    assert self_check.find_faults(CudaBackend(DEVICE, card), card) == []


def test_the_check_names_a_broken_kernel_and_no_other(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(probe, "PROMPT", 5)
    monkeypatch.setattr(CudaOps, "soft_cap", lambda ops, x, multiplier, cap: x)
    faults = self_check.find_faults(CudaBackend(DEVICE, OLD), OLD)
    assert faults == ["the selector disagrees with the reference"]
