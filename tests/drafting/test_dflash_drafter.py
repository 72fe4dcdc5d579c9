import gc
import shutil
import weakref
from contextlib import closing

import numpy as np
import pytest

from paceline.drafting.tree import Node
from support.engines import edit_tensor, load
from support.replies import answers, greedy, random_prompts, seeded
from support.scripted import RandomTrees, driven_by
from support.subjects import after, as_dict, overheard

[PROMPT] = random_prompts(29)


def started(llm, prompt):
    """A stream that has given one token, so that its sequence is in the engine."""
    stream = llm.stream(prompt, greedy())
    next(stream)
    return closing(stream)


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
def test_guesses_in_a_tree_are_rows_of_one_lattice(drafted, monkeypatch, kind):
    llm, lattices = drafted(kind, 5), []
    drafter, program = llm.engine.speculator.drafter, llm.engine.speculator.drafter.program

    def recorded(batch):
        lattices.append(program(batch))
        return lattices[-1]

    monkeypatch.setattr(drafter, "program", recorded)
    random = np.random.default_rng(0)
    with started(llm, PROMPT):
        [sequence] = llm.engine.scheduler.running
        level = [(Node.root(sequence), 0)]
        for depth in range(5):
            found = drafter.guess([node for node, _ in level])
            [(candidates, scores)] = lattices
            tokens, table = candidates[depth].tolist(), scores[depth].view(-1, 16).tolist()
            for (_, predecessor), guesses in zip(level, found, strict=True):
                row = table[predecessor if kind == "dflash2" else 0]
                assert as_dict(guesses) == dict(zip(tokens, row, strict=True))
            level = [
                (Node(sequence, tokens[index], level[random.integers(len(level))][0]), index)
                for index in range(16)
            ]
        assert drafter.rows_needed(level[0][0]) is None


def test_the_selector_has_nothing_to_say_after_a_token_off_its_lattice(drafted):
    llm = drafted("dflash2", 5)
    drafter = llm.engine.speculator.drafter
    with started(llm, PROMPT):
        [sequence] = llm.engine.scheduler.running
        first = as_dict(after(drafter, sequence))
        assert after(drafter, sequence, [min(set(range(256)) - set(first))]) is None
        assert after(drafter, sequence, [min(first)])


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
def test_the_context_after_verifying_trees_is_that_of_a_fresh_prompt(drafted, plain, kind):
    llm = drafted(kind, 5)
    drafter = llm.engine.speculator.drafter
    twin = driven_by(llm, RandomTrees(plain.generate(PROMPT, greedy(100)), seed=1))
    with closing(twin.stream(PROMPT, greedy(100))) as stream:
        for _ in range(6):
            next(stream)
        [sequence] = twin.engine.scheduler.running
        found = as_dict(after(drafter, sequence))
    assert sum(sequence.accepted_per_position) > 10
    with started(llm, sequence.tokens[:-1]):
        assert as_dict(after(drafter, *llm.engine.scheduler.running)) == found


@pytest.mark.parametrize("kind", ["dflash2", "sibling"])
def test_scores_in_a_ragged_batch_are_those_of_each_sequence_alone(drafted, kind):
    llm, prompts, solo = drafted(kind, 5), random_prompts(*range(1, 80, 5)), {}
    for prompt in prompts:
        llm.reset_prefix_cache()
        solo |= overheard(llm, prompt, seeded(8))[1]
    llm.reset_prefix_cache()
    assert overheard(llm, prompts, seeded(8))[1] == solo


@pytest.mark.parametrize(
    "config", [{}, {"num_speculative_tokens": 3}, {"draft_sample_method": "probabilistic"}], ids=str
)
@pytest.mark.parametrize(("kind", "name"), [("dflash2", "norm"), ("sibling", "model.norm")])
def test_scores_that_are_not_finite_are_reported_once(
    tmp_path, tiny_target, drafts, plain, caplog, kind, name, config
):
    damaged = shutil.copytree(drafts[kind], tmp_path / "damaged")
    edit_tensor(damaged, f"{name}.weight", 0, float("nan"))
    replies = load(tiny_target, damaged, config | {"lookup": False}).generate(PROMPT, greedy())
    assert answers(replies) == answers(plain.generate(PROMPT, greedy()))
    assert replies[0].stats.drafted == 0
    [warning] = [message for message in caplog.messages if "not finite" in message]
    assert str(damaged) in warning


def test_a_dropped_llm_frees_its_draft_without_the_collector(tiny_target, drafts):
    llm = load(tiny_target, drafts["dflash2"], {"num_speculative_tokens": 2})
    llm.generate(PROMPT, greedy(8))
    drafter = weakref.ref(llm.engine.speculator.drafter)
    gc.disable()
    try:
        del llm
        assert drafter() is None
    finally:
        gc.enable()
