"""The device's choices and guesses, against the host's sampler on the same scores."""

import numpy as np
import pytest
import torch

from paceline.backends.batch import Batch, Place, Span
from paceline.backends.cuda.backend import CudaBackend
from paceline.backends.cuda.kernels import sampling
from paceline.backends.rounds import UNDECIDED, Guessing, LatticeDraft, Rule
from paceline.engine.device.target import rules_of
from paceline.sampling.filters import Scores
from paceline.sampling.params import SamplingParams
from paceline.sampling.sampler import Sampler
from support.cuda import DEVICE, LIMITS, NATIVE, ON_GPU, random, rows_of

ROWS, VOCABULARY = (40, 150_000) if ON_GPU else (8, 700)


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(sampling, "CHUNK", 512)


def table_round(table, draft=None):
    """Its logits are the table's row for each token."""
    backend = CudaBackend(DEVICE, NATIVE)
    return backend.compile_round(lambda ops: ops.output_rows(ops.embed(table)), draft, LIMITS)


def on_device_and_host(table, **settings):
    """A token for each row, each with a seed of its own."""
    samplers = [Sampler(SamplingParams(seed=row, **settings), [], ()) for row in range(len(table))]
    rules = [rules_of(sampler, [0])[0] for sampler in samplers]
    outcome = table_round(table)(Batch([rows_of(range(len(table)))]), rules, None)
    rows = table.cpu().numpy()
    return outcome.chosen, [
        sampler.choose(row) for sampler, row in zip(samplers, rows, strict=True)
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0, "top_k": 3},
        {"temperature": 1e-30},
        {"temperature": 5},
        {"temperature": 9, "top_k": 3},
        {"temperature": 9, "top_k": 64},
        {"temperature": 6, "top_k": 20, "top_p": 0.3},
        {"temperature": 1, "top_p": 0.5},
        {"temperature": 4, "min_p": 0.6},
        {"temperature": 4, "min_p": 0.5, "top_p": 0.4, "top_k": 500},
    ],
    ids=str,
)
def test_the_device_chooses_as_the_host_does(settings):
    table = (random(ROWS, VOCABULARY) * 20).round() / 4  # with ties
    found, expected = on_device_and_host(table, **settings)
    assert found == expected
    if settings["temperature"] > 1:
        assert found != table.argmax(1).tolist()


@pytest.mark.parametrize("settings", [{"top_p": 0.9}, {"top_k": 100}, {"min_p": 0.001}], ids=str)
def test_filters_that_reach_past_the_list_are_right_or_left_to_the_host(settings):
    table = random(ROWS, 700) * 1.2
    found, expected = on_device_and_host(table, temperature=1, **settings)
    assert 0 < found.count(UNDECIDED) < len(found)
    assert all(token in (truth, UNDECIDED) for token, truth in zip(found, expected, strict=True))


def test_a_cut_that_the_list_cannot_place_is_left_to_the_host():
    found, _ = on_device_and_host(random(2, 700) * 4, temperature=1, top_k=100, top_p=0.5)
    assert found == [UNDECIDED] * 2


@pytest.mark.parametrize("rule", [Rule(), Rule(1.0), Rule(1.0, top_k=2)], ids=str)
def test_logits_that_are_not_finite_are_left_to_the_host(rule):
    table = random(3, VOCABULARY)
    table[0, -5], table[1, 3], table[2, :-1] = torch.nan, torch.inf, -torch.inf
    outcome = table_round(table)(Batch([rows_of(range(3))]), [rule] * 3, None)
    assert outcome.chosen == [UNDECIDED, UNDECIDED, VOCABULARY - 1]


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize("coupled", [False, True])
def test_each_node_gets_the_guess_of_its_rank(linked, coupled):
    k, paths = 6, [(), (0,), (0, 0), (0, 0, 1), (0, 2), (1,), (1, 0), (1, 0, 0)]
    candidates = random(15, 40).argsort(1)[:, :k].contiguous()
    scores = random(15, k * k if linked else k, seed=1)
    scores[0] = torch.nan  # the first tree's block
    head_tokens = torch.arange(40, device=DEVICE).flip(0)
    table = torch.eye(40, device=DEVICE)  # so a row's choice shows the token that it was given
    draft = LatticeDraft(lambda ops: (candidates, scores), head_tokens)
    sampler = Sampler(SamplingParams(temperature=2, top_k=4, seed=3), [], ())

    parents = [paths.index(path[:-1]) if path else -1 for path in paths]
    spans = [Span.tree(Place([0]), 0, [7] * len(p), p) for p in ([-1, 0], [-1], parents)]
    rules = [Rule()] * 3 + rules_of(sampler, [len(path) for path in paths])
    ranks = [0, 0, 0, 0, *(path[-1] for path in paths[1:])]
    guessing = Guessing(Batch(spans), [-1, 0, -1, -1, *[1] * 7], ranks, coupled)
    outcome = table_round(table, draft)(Batch(spans), rules, guessing)

    def guess(path):
        column = 0
        for depth, rank in enumerate(path):
            tokens = head_tokens[candidates[1 + depth]].cpu().numpy()
            after = Scores(tokens, scores[1 + depth].view(-1, k)[column * linked].cpu().numpy())
            after = sampler.anticipate(after, depth) if coupled else after
            token = after.tokens[np.argsort(-after.values)[rank]]
            column = tokens.tolist().index(token)
        return token

    assert outcome.guessed[4:] == [guess(path) for path in paths[1:]]
    assert outcome.logits[2:].argmax(1).tolist() == [7, 7, *outcome.guessed[4:]]
    assert outcome.guessed[1] == UNDECIDED
