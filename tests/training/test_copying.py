"""A made-up target, whose taps are mixtures of each token and the two before it."""

import numpy as np
import pytest
import torch

from paceline.models.config import DecoderConfig
from paceline.models.dflash_config import DFlashConfig
from paceline.training.blocks import run_blocks
from paceline.training.compute import torch_threads
from paceline.training.copying import copying_loss, wired_weights
from paceline.training.depths import shortened
from paceline.training.examples import Anchored, Example
from paceline.training.learner import Learner
from paceline.training.loss import Borrowed
from paceline.training.ranks import Ranks
from paceline.training.recipe import Recipe
from paceline.training.shape import new_draft_config

WIDTH, VOCABULARY, TAPS, PASSAGE = 256, 400, 4, 40
RANDOM = torch.Generator().manual_seed(0)
EMBEDDING = 0.1 * (torch.randn(VOCABULARY, WIDTH, generator=RANDOM) + 0.5)
EMBEDDING[0] = 0.1 * torch.randn(WIDTH, generator=RANDOM)  # the mask
MIXING = torch.randn(3 * WIDTH, TAPS * WIDTH, generator=RANDOM)
MIXING[WIDTH + 48 :] *= 0.2  # as in a real model, only a narrow channel tells of earlier tokens


def example_of(seed, repeats=True):
    tokens = (1 + np.random.default_rng(seed).permutation(VOCABULARY - 1)[: 2 * PASSAGE]).tolist()
    if repeats:
        tokens[PASSAGE:] = tokens[:PASSAGE]
    embedded = EMBEDDING[tokens[:-1]]
    taps = torch.cat([embedded.roll(back, 0) for back in range(3)], dim=1) @ MIXING
    answer = torch.tensor(tokens[PASSAGE:])[:, None]
    return Example(tokens, taps, answer, torch.zeros(answer.shape))


def new_learner(recipe):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 8, "num_attention_heads": 4}
    target = {"model_type": "llama", "num_hidden_layers": 30, "vocab_size": VOCABULARY, **sizes}
    config = new_draft_config(DecoderConfig.parse(target, "target"), 0, torch.device("cpu"), 30)
    examples = [example_of(seed, repeats=False) for seed in range(30)]
    tables = Borrowed(EMBEDDING, EMBEDDING)
    config = DFlashConfig.parse(config, "draft")
    return Learner(config, None, tables, examples, recipe, torch.float32, Ranks(), 0)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    with torch_threads(1):
        yield


@pytest.fixture(scope="module")
def untrained():
    return new_learner(Recipe())


def test_a_draft_copies_several_tokens_a_round_before_its_first_step(untrained):
    assert untrained.acceptance_length([example_of(100), example_of(101)]) > 2.5
    assert untrained.acceptance_length([example_of(100, repeats=False)]) < 1.1


def test_the_copying_loss_tells_right_places_from_wrong_ones(untrained):
    def loss(example):
        drawn = [Anchored(example, list(example.anchors))]
        ops, _ = run_blocks(untrained.draft, EMBEDDING, drawn)
        return copying_loss(ops, drawn, untrained.draft.config).item()

    muddled = example_of(100)
    muddled.taps[:PASSAGE] = muddled.taps[:PASSAGE].roll(7, 0)
    assert loss(muddled) > 3 * loss(example_of(100)) > 0
    assert loss(example_of(100, repeats=False)) == 0


def test_the_wired_weights_learn_at_their_share_of_the_rate():
    example, moves = example_of(100), []
    for share in (1.0, 0.25):
        learner = new_learner(Recipe(wired_rate_share=share))
        before = [weight.clone() for weight in wired_weights(learner.draft)]
        learner.step([Anchored(example, list(example.anchors))], torch.ones(VOCABULARY), 0, 1.0)
        after = wired_weights(learner.draft)
        moves.append(torch.cat([(a - b).flatten() for a, b in zip(after, before, strict=True)]))
    assert moves[0].norm() > 0.01
    torch.testing.assert_close(moves[1], 0.25 * moves[0], atol=1e-5, rtol=0)


@torch.no_grad()
def test_cutting_a_block_short_changes_none_of_its_other_rows(untrained):
    example = example_of(100)
    whole = Anchored(example, list(example.anchors))
    short = shortened(whole, 5, np.random.default_rng(0))
    kept = short.kept.flatten() > 0
    assert 0.2 < kept.float().mean() < 0.9
    hidden = [run_blocks(untrained.draft, EMBEDDING, [each]).hidden for each in (whole, short)]
    torch.testing.assert_close(hidden[1], hidden[0][kept], atol=1e-3, rtol=1e-3)


def test_rows_that_are_kept_stand_for_those_that_are_cut():
    example = example_of(100, repeats=False)
    anchors = [PASSAGE] * 4000 + [example.anchors[-1]]
    odds = shortened(Anchored(example, anchors), 5, np.random.default_rng(0)).kept
    weights = torch.where(odds > 0, 1 / odds, 0)
    torch.testing.assert_close(weights[:-1].mean(dim=0), torch.ones(5), atol=0.1, rtol=0)
    assert odds[-1].tolist() == [1, 0, 0, 0, 0]  # nothing follows the answer
