"""Recurrent states and sliding windows under speculation: plain decoding, bit for bit."""

import random

import pytest
import torch

from paceline.backends.batch import MAX_TREE_NODES, PAGE_SIZE, Batch, Span
from support.cpu import REFERENCE, cpu_backend
from support.models import RECORDED_ROWS, random_tokens
from support.ops import assert_identical, every_row
from support.speculator import Speculator, path_to, random_parents
from support.tiny import make_target

WINDOW = 5  # shorter than a tree is deep
MODELS = {
    "hybrid": {"architecture": "qwen3_5"},
    "muse": {"architecture": "muse_glimmer", "sliding_window": WINDOW},
}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    return make_target(tmp_path_factory.mktemp(request.param), **MODELS[request.param])


@pytest.fixture(params=["reference", "cpu", "cpu-q8_0"])
def runner(request, folder):
    backend = REFERENCE if request.param == "reference" else cpu_backend()
    return Speculator(folder, backend, "q8_0" if "q8_0" in request.param else None)


@pytest.mark.parametrize("start", [0, 14])
def test_a_plain_step_after_every_accepted_length(runner, start):
    tokens, width = random_tokens(start + 9), 7
    for accepted in range(width + 1):
        end = start + accepted + 1
        wrong = random_tokens(width - accepted, seed=1)
        place = runner.new_place(len(tokens))
        if start:
            runner.feed(place, tokens[:start])
        chain = Span.tree(place, start, tokens[start:end] + wrong, range(-1, width))
        verified = runner.run(chain)[: accepted + 1]
        runner.keep((chain, 0, range(accepted + 1)))
        after = runner.run(Span.tree(place, end, [tokens[end]], [-1]))
        logits, state = runner.fresh(tokens[: end + 1])
        runner.assert_same(torch.cat([verified, after]), logits[start:])
        runner.assert_same(runner.state(place), state)


def test_every_node_of_the_largest_tree_is_its_path_alone(runner):
    parents = random_parents(random.Random(1), MAX_TREE_NODES)
    prompt, nodes = random_tokens(13), random_tokens(MAX_TREE_NODES, seed=1)
    place = runner.new_place(len(prompt) + len(nodes))
    runner.feed(place, prompt)
    together = runner.run(Span.tree(place, len(prompt), nodes, parents))
    runner.assert_same(runner.state(place), runner.fresh(prompt + nodes[:1])[1])
    paths = [path_to(leaf, parents) for leaf in set(range(len(nodes))) - set(parents)]
    assert max(map(len, paths)) > 2 * WINDOW
    for path in paths:
        logits, _ = runner.fresh(prompt + [nodes[node] for node in path])
        runner.assert_same(together[path], logits[len(prompt) :])


def test_rounds_of_random_trees_beside_a_prompt_in_chunks(runner):
    rng = random.Random(0)
    *speculating, reading = places = [runner.new_place(128) for _ in range(4)]
    texts, seen = [[] for _ in places], [[] for _ in places]
    for _ in range(6):
        spans, paths = [], []
        for place, text in zip(speculating, texts, strict=False):
            parents = random_parents(rng, rng.choice([1, 2, 8, 20]))
            nodes = random_tokens(len(parents), rng.random())
            spans.append(Span.tree(place, len(text), nodes, parents))
            paths.append(path_to(rng.randrange(len(nodes)), parents))
        chunk = random_tokens(rng.choice([1, 2, 17]), rng.random())
        spans.append(every_row(Span.chunk(reading, len(texts[-1]), chunk, output=False)))
        logits, starts = runner.run(*spans), Batch(spans).starts
        runner.keep(*zip(spans, starts, paths, strict=False))
        for index, path in enumerate([*paths, range(len(chunk))]):
            texts[index] += [spans[index].tokens[node] for node in path]
            seen[index] += [logits[starts[index] + node] for node in path]
    for place, text, rows in zip(places, texts, seen, strict=True):
        logits, state = runner.fresh(text, chunk=1)
        runner.assert_same(torch.stack(rows), logits)
        runner.assert_same(runner.state(place), state)


def test_a_tree_grown_level_by_level_has_the_same_windows(tmp_path, backend):
    runner = Speculator(make_target(tmp_path, **MODELS["muse"]), backend)
    place, nodes = runner.new_place(64), random_tokens(30, seed=1)
    parents = [-1, 0, *range(len(nodes) - 2)]  # two long branches
    runner.feed(place, random_tokens(20))
    whole = runner.run(Span.tree(place, 20, nodes, parents))
    for skip in 1, 8, 25:
        runner.assert_same(runner.run(Span.tree(place, 20, nodes, parents, skip)), whole[skip:])


def test_pages_behind_the_window_are_never_read(tmp_path, backend):
    runner = Speculator(make_target(tmp_path, **MODELS["muse"]), backend)
    start = 2 * PAGE_SIZE + WINDOW - 1
    place = runner.new_place(start + 4)
    runner.feed(place, random_tokens(start))
    tree = Span.tree(place, start, range(4), [-1, 0, 0, 1])
    before = runner.run(tree)
    runner.cache.paged[True][place.window_pages[:2]] = torch.nan
    assert_identical(runner.run(tree), before)


def test_a_record_serves_a_copy_of_the_state_and_a_second_replay(tmp_path, backend):
    runner, tokens = Speculator(make_target(tmp_path, "qwen3_5"), backend), random_tokens(8)
    place, saved = runner.new_place(8), runner.new_place(8)
    runner.run(Span.tree(place, 0, tokens, range(-1, 7)))
    runner.cache.states[saved.state].copy_(runner.cache.states[place.state])
    for both in ([[1, 2], [1, 2, 3]], [[3, 4, 5, 6], [4]]):
        pairs = zip((place, saved), both, strict=True)
        runner.replay(Batch([Span.chunk(at, 1, rows, output=False) for at, rows in pairs]))
    runner.assert_same(runner.state(place), runner.fresh(tokens[:7])[1])
    runner.assert_same(runner.state(saved), runner.fresh(tokens[:5])[1])


def test_certain_rows_are_not_recorded_and_may_lie_beyond_the_record(tmp_path, backend):
    runner = Speculator(make_target(tmp_path, "qwen3_5"), backend)
    records = [runner.cache.layers[i].record for i in runner.model.config.recurrent_layers]
    for record in records:
        record.fill_(torch.nan)
    runner.run(
        Span.chunk(runner.new_place(200), 0, random_tokens(RECORDED_ROWS + 9), output=True),
        Span.tree(runner.new_place(1), 0, [7], [-1]),
    )
    assert all(record.isnan().all() for record in records)


def test_the_number_of_threads_changes_no_bit(folder):
    def outcome(threads):
        runner = Speculator(folder, cpu_backend(threads=threads))
        place = runner.new_place(40)
        runner.feed(place, random_tokens(20))
        return runner.run(Span.tree(place, 20, range(20), random_parents(random.Random(0), 20)))

    assert_identical(outcome(1), outcome(5))
