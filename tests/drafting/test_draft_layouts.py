"""Drafts in Muse's and speculators' layouts, run by the engine, against other implementations."""

from contextlib import closing
from functools import partial
from itertools import islice

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline.drafting.tree import Node
from paceline.errors import CheckpointError, DraftError
from support.draft_layouts import (
    LIKELY_TOKENS,
    MuseOracle,
    SpeculatorsOracle,
    make_guessable_target,
    make_muse_draft,
    make_speculators_draft,
)
from support.engines import load
from support.models import random_tokens, transformers_model
from support.replies import answers, greedy, seeded
from support.subjects import as_dict
from support.tiny import make_target

SLIDING, FULL = "sliding_attention", "full_attention"
MIXED = {"sliding_window": 9, "layer_types": [SLIDING, FULL], "use_sliding_window": True}
REDUCED = sorted({*LIKELY_TOKENS, *range(3, 256, 7)})
TOLERANCES = {"reference": 1e-3, "cpu": 0.03}
WIDTH = 5


def muse(**settings):
    return partial(make_muse_draft, **settings), MuseOracle


def speculators(generation, **settings):
    return partial(make_speculators_draft, generation=generation, **settings), SpeculatorsOracle


DRAFTS = {
    "muse": muse(),
    "muse-short-window": muse(sliding_window=3),
    "muse-mixed": muse(sliding_window=9, layer_types=[FULL, SLIDING]),
    "first": speculators(1, layers=MIXED),
    "first-not-causal": speculators(1, layers=MIXED, sliding_window_non_causal=True),
    "first-as-llama": speculators(
        1, layers=MIXED | {"model_type": "llama", "use_sliding_window": False}
    ),
    "reduced": speculators(1, head_tokens=REDUCED),
    "reduced-from-anchor": speculators(1, head_tokens=REDUCED, sample_from_anchor=True),
    "second": speculators(2, layers=MIXED, aux_hidden_state_layer_ids=[3, 1]),
    "second-causal": speculators(2, layers=MIXED, sliding_window_non_causal=False),
    "second-from-anchor": speculators(2, sample_from_anchor=True),
    "own-tables": speculators(2, own=("embed_tokens", "lm_head")),
}


def check_lattices(guess, nodes, oracle, tolerance):
    """From these roots, along a path of second-best guesses."""
    blocks = [oracle.hidden(node.subject.tokens, WIDTH) for node in nodes]
    for rows in zip(*blocks, strict=True):
        found = [as_dict(guesses) for guesses in guess(nodes)]
        for node, row, scores in zip(nodes, rows, found, strict=True):
            expected = oracle.scores(row, node.token)
            best = expected.topk(16).indices.tolist()
            shared = {token: expected[token].item() for token in best if token in scores}
            assert len(shared) >= 15  # a near tie for the last place may go either way
            assert {t: scores[t] for t in shared} == pytest.approx(shared, abs=tolerance)
        nodes = [
            Node(node.subject, sorted(scores, key=scores.get)[-2], node)
            for node, scores in zip(nodes, found, strict=True)
        ]


def check_scores(llm, oracle, tolerance):
    """In the first two rounds of two sequences, which share each pass."""
    drafter, checked = llm.engine.speculator.drafter, []
    guess = drafter.guess

    def checking(nodes):
        if len(nodes) == 2 and nodes[0].parent is None and len(checked) < 2:
            checked.append(check_lattices(guess, nodes, oracle, tolerance))
        return guess(nodes)

    drafter.guess = checking
    llm.generate([random_tokens(length, seed=length) for length in (1, 30)], greedy(14))
    assert len(checked) == 2


@pytest.mark.parametrize("backend", TOLERANCES)
@pytest.mark.parametrize("name", DRAFTS)
def test_scores_match_an_independent_implementation(tmp_path, tiny_target, name, backend):
    make, oracle = DRAFTS[name]
    folder = make(tmp_path, tiny_target)
    llm = load(tiny_target, folder, {"num_speculative_tokens": WIDTH}, backend=backend)
    check_scores(llm, oracle(transformers_model(tiny_target), folder), TOLERANCES[backend])


@pytest.mark.parametrize(
    ("architecture", "name"), [("muse_glimmer", "muse-mixed"), ("qwen3_5", "second")]
)
def test_scores_beside_a_multimodal_target_use_its_raw_embedding_and_head(
    tmp_path, architecture, name
):
    make, oracle = DRAFTS[name]
    target = make_target(tmp_path / "target", architecture)
    folder = make(tmp_path / "draft", target)
    llm = load(target, folder, {"num_speculative_tokens": WIDTH}, backend="reference")
    check_scores(llm, oracle(transformers_model(target), folder), TOLERANCES["reference"])


@pytest.fixture(scope="module")
def guessable(tmp_path_factory):
    return make_guessable_target(tmp_path_factory.mktemp("guessable"))


@pytest.mark.parametrize(
    "name", ["muse-mixed", "reduced", "reduced-from-anchor", "second", "second-from-anchor"]
)
def test_each_round_accepts_what_the_other_implementation_would(tmp_path, guessable, name):
    make, oracle = DRAFTS[name]
    folder = make(tmp_path, guessable)
    oracle, text = oracle(transformers_model(guessable), folder), random_tokens(21, seed=1)
    llm = load(guessable, folder, {"num_speculative_tokens": WIDTH}, backend="reference")
    with closing(llm.stream(text, greedy(200))) as stream:
        first, *rounds = (list(chunk.token_ids) for chunk in islice(stream, 30))
    text = text + first
    for tokens in rounds:
        chain = oracle.greedy_chain(text, WIDTH)
        *accepted, last = tokens
        assert accepted == chain[: len(accepted)]
        assert chain[len(accepted) :][:1] != [last]
        text += tokens
    assert sum(len(tokens) > 1 for tokens in rounds) >= 3


@pytest.mark.parametrize("name", ["muse", "reduced-from-anchor", "second-from-anchor"])
def test_the_planner_keeps_the_answers_of_a_batch_to_their_last_token(tmp_path, guessable, name):
    llm = load(guessable, DRAFTS[name][0](tmp_path, guessable), {"lookup": False})
    prompts, params = (
        [random_tokens(9 + i, seed=i) for i in range(3)],
        [greedy(23), *[seeded(30)] * 2],
    )
    replies = llm.generate(prompts, params)
    assert answers(replies) == answers(llm.without_draft().generate(prompts, params))
    assert sum(reply.stats.accepted for reply in replies) > 0


@pytest.mark.parametrize(("from_anchor", "width"), [(False, 5), (True, 6)])
def test_a_whole_block_gives_one_more_guess_from_the_anchor(
    tmp_path, tiny_target, from_anchor, width
):
    folder = make_speculators_draft(tmp_path, tiny_target, sample_from_anchor=from_anchor)
    llm = load(tiny_target, folder, {"draft_sample_method": "probabilistic"})
    assert len(llm.generate([1], seeded(20))[0].stats.accepted_per_position) == width


@pytest.mark.parametrize(
    ("name", "damage", "complaint"),
    [
        ("d2t", None, "d2t .* is missing"),
        ("d2t", lambda offsets: offsets[1:], r"d2t .* is int64 \["),
        ("d2t", lambda offsets: offsets.float(), "d2t .* is float32"),
        ("d2t", lambda offsets: offsets + 40, "outside the vocabulary"),
        ("d2t", lambda offsets: offsets - 4, "outside the vocabulary"),
        ("d2t", lambda offsets: -torch.arange(len(offsets)), "a token twice"),
        ("lm_head.weight", None, "missing: lm_head.weight"),
        ("lm_head.weight", lambda head: head[1:], "misshapen: lm_head.weight"),
    ],
)
def test_a_damaged_reduced_vocabulary_is_refused(tmp_path, tiny_target, name, damage, complaint):
    file = make_speculators_draft(tmp_path, tiny_target, head_tokens=REDUCED) / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    intact = tensors.pop(name)
    save_file(tensors | ({name: damage(intact)} if damage else {}), file)
    with pytest.raises((DraftError, CheckpointError), match=complaint):
        load(tiny_target, tmp_path)
