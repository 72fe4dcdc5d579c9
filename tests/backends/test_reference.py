import pytest
import torch
from torch.testing import assert_close

from paceline.backends.batch import Batch, Place, Span, slot_of
from paceline.backends.reference import ReferenceOps
from paceline.checkpoint.source import Checkpoint
from paceline.models.dflash import DFlash
from paceline.models.dflash_config import DFlashConfig
from paceline.models.head import CandidateHead
from support.cpu import REFERENCE
from support.models import TargetRunner, random_tokens
from support.ops import noise, poisoned_cache


@pytest.mark.parametrize("path", [[0], [0, 1, 4], [0, 2, 3]])
def test_a_path_through_a_tree_is_plain_decoding(tiny_target, path):
    runner, prompt, tree = TargetRunner(tiny_target, REFERENCE), random_tokens(14), range(5)
    plain = runner.logits([*prompt, *path, 9])[len(prompt) :]
    pages = runner.new_pages(20)
    runner.feed(pages, prompt)
    assert_close(runner.run(Span.tree(Place(pages), 14, tree, [-1, 0, 0, 2, 1]))[path], plain[:-1])
    moves = [(node, depth) for depth, node in enumerate(path) if node != depth]
    slots = ([slot_of(pages, 14 + move[side]) for move in moves] for side in (0, 1))
    REFERENCE.move_slots(runner.cache.paged[False], *slots)
    assert_close(runner.feed(pages, [9], 14 + len(path)), plain[-1:])


def test_every_weight_of_a_draft_gets_a_gradient(tiny_draft):
    config = DFlashConfig.parse(Checkpoint.open(tiny_draft).config, "draft")
    draft, table = DFlash(config), noise(config.vocab_size, config.hidden_size)
    for seed, parameter in enumerate(draft.parameters()):
        parameter.data = noise(*parameter.shape, seed=seed) / 4
    shape = 1, config.num_key_value_heads, config.head_dim
    cache = [poisoned_cache(REFERENCE, 1, *shape)[:, 0].clone() for _ in draft.layers]
    context, block = (
        ReferenceOps(Batch([span]), REFERENCE.device)
        for span in (
            Span.chunk(Place([0]), 0, range(7), output=False),
            Span.block(Place([0]), 7, range(4)),
        )
    )
    draft.write_context(context, [table[:7], table[7:14]], cache)
    lattice = draft.lattice(block, draft(block, table, cache), CandidateHead(table))
    lattice.scores.square().sum().backward()
    for name, parameter in draft.named_parameters():
        assert 0 < parameter.grad.abs().max() < torch.inf, name
