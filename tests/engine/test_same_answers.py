"""The draft changes the speed, never the answer."""

import pytest
import torch

from support.engines import load
from support.replies import alone, answers, assert_idle, greedy, random_prompts, seeded
from support.scripted import RandomTrees, driven_by, scripted_chain
from support.tiny import make_target

WIDTH = 5
# One token, a page's edge, several chunks, and repeats for lookup to find.
PROMPTS = [*random_prompts(1, 16, 211), list(range(256))]
PARAMS = [greedy(), seeded(top_k=40, top_p=0.9), seeded(repetition_penalty=1.3), greedy()]
KINDS = ["dflash", "dflash2", "lookup", "sibling"]


@pytest.fixture(scope="module")
def expected(plain):
    return alone(plain, PROMPTS, PARAMS)


def check(llm, expected):
    """Alone and then batched. Returns the batch's replies."""
    assert answers(alone(llm, PROMPTS, PARAMS)) == answers(expected)
    llm.reset_prefix_cache()
    replies = llm.generate(PROMPTS, PARAMS)
    assert answers(replies) == answers(expected)
    assert_idle(llm)
    return replies


@pytest.mark.parametrize("width", [None, 1, WIDTH])
@pytest.mark.parametrize("kind", KINDS)
def test_every_drafter_gives_the_plain_answers(drafted, expected, kind, width):
    replies = check(drafted(kind, width), expected)
    assert sum(reply.stats.drafted for reply in replies) > 10
    if kind == "sibling":
        assert sum(reply.stats.accepted for reply in replies) > 30


def test_greedy_drafting_gives_the_plain_answers(drafted, expected):
    check(drafted("sibling", WIDTH, draft_sample_method="greedy"), expected)


def test_the_planner_on_the_real_clock_gives_the_plain_answers(tiny_target, drafts, expected):
    check(load(tiny_target, drafts["sibling"], threads=2), expected)


@pytest.mark.parametrize("weight_format", ["float32", "bfloat16", "float16", "q8_0", "q4_0"])
def test_every_accepted_length_gives_the_plain_answers(tmp_path, weight_format):
    quantized = weight_format.startswith("q")
    folder = make_target(tmp_path, dtype=getattr(torch, weight_format, torch.float32))
    llm = load(folder, quantization=weight_format if quantized else None)
    expected = alone(llm, PROMPTS, PARAMS)
    for right in range(WIDTH + 1):
        replies = driven_by(llm, scripted_chain(expected, right, WIDTH)).generate(PROMPTS, PARAMS)
        assert answers(replies) == answers(expected)
        assert {reply.stats.rounds for reply in replies} == {-(-39 // (right + 1))}
    check(driven_by(llm, RandomTrees(expected, seed=0, nodes=24)), expected)


@pytest.mark.parametrize("quantization", ["q8_0", "q4_0"])
@pytest.mark.parametrize(("kind", "width"), [("dflash2", None), ("dflash", 3), ("sibling", None)])
def test_a_quantized_target_gives_its_own_plain_answers(drafted, kind, width, quantization):
    llm = drafted(kind, width, quantization)
    replies = llm.generate(PROMPTS, PARAMS)
    assert answers(replies) == answers(llm.without_draft().generate(PROMPTS, PARAMS))
    assert sum(reply.stats.drafted for reply in replies) > 10


@pytest.mark.parametrize("seed", range(4))
def test_random_trees_give_the_plain_answers(plain, expected, seed):
    replies = check(driven_by(plain, RandomTrees(expected, seed)), expected)
    assert all(reply.stats.acceptance_length > 2 for reply in replies)


@pytest.mark.parametrize(
    "params",
    [
        greedy(43),
        seeded(43),
        seeded(43, temperature=1.7, top_k=12, top_p=0.8, min_p=0.05),
        seeded(43, temperature=5e-324),
    ],
    ids=["greedy", "sampled", "filtered", "cold"],
)
def test_the_target_as_its_own_draft_is_always_accepted(drafted, params):
    for reply in drafted("itself", WIDTH).generate(PROMPTS, params):
        assert reply.stats.accepted_per_position == [7] * WIDTH
        assert reply.stats.acceptance_length == WIDTH + 1


def test_sharing_the_noise_is_what_gets_samples_accepted(drafted):
    llm = drafted("itself", WIDTH, draft_sample_method="greedy")
    assert all(r.stats.acceptance_length < 3 for r in llm.generate(PROMPTS, seeded()))


def test_the_reference_back_end_speculates_to_the_same_tokens(tiny_target, expected):
    llm = load(tiny_target, tiny_target, {"num_speculative_tokens": 3}, backend="reference")
    [reply] = llm.generate(PROMPTS[:1], greedy(13))
    assert (reply.token_ids, reply.stats.rounds) == (expected[0].token_ids[:13], 3)
