"""A row's logits are the same bit for bit, whatever else is in the step.

Each test compares with plain decoding: one token a step, alone, on one thread. Pages are
scattered, and hold NaN until they are written.
"""

import functools
import random

import pytest
import torch

from paceline.backends.batch import MAX_TREE_NODES, Place, Span, slot_of
from support.cpu import FORMATS, FORMS, cpu_backend
from support.models import TargetRunner, random_tokens
from support.ops import assert_identical, every_row
from support.tiny import make_target

TEXT = random_tokens(210)
ARCHITECTURES = {torch.float32: "llama", torch.bfloat16: "qwen3", torch.float16: "qwen2"}
# Every format in the form that this processor uses, and one in the others, whose tiles the matmul
# tests try in every format.
CASES = [
    pytest.param((*form.values, FORMATS[name]), id=f"{form.id}-{name}")
    for form in FORMS
    for name in (FORMATS if form is FORMS[0] else ["q8_0"])
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        dtype: make_target(tmp_path_factory.mktemp(name), name, dtype, head_dim=24)
        for dtype, name in ARCHITECTURES.items()
    }


@pytest.fixture(scope="module", params=CASES)
def new_runner(request, folders):
    form, (dtype, quantization) = request.param
    return lambda threads=2: TargetRunner(folders[dtype], cpu_backend(form, threads), quantization)


@pytest.fixture(scope="module")
def plain(new_runner):
    """Gives the logits after each token of a text."""
    runner = new_runner(threads=1)
    pages = runner.new_pages(len(TEXT))
    decode = functools.cache(lambda tokens: runner.feed(pages, tokens, chunk=1))
    return lambda tokens: decode(tuple(tokens))


@pytest.mark.parametrize("chunk", [2, 7, 16, 25, 192])
def test_prefill_in_any_chunks(new_runner, plain, chunk):
    assert_identical(new_runner().logits(TEXT, chunk), plain(TEXT))


@pytest.mark.parametrize("threads", [2, 5])
def test_any_number_of_threads(new_runner, plain, threads):
    runner = new_runner(threads)
    assert_identical(runner.logits(TEXT), plain(TEXT))
    assert_identical(runner.logits(TEXT[:10], chunk=1), plain(TEXT)[:10])


def test_verifying_a_chain_at_every_accepted_length(new_runner, plain):
    runner, width, start = new_runner(), 15, 3
    pages = runner.new_pages(len(TEXT))
    runner.feed(pages, TEXT[:start])
    for accepted in [*range(width + 1), 0]:
        stop = start + accepted + 1
        tokens = TEXT[start:stop] + random_tokens(width - accepted, seed=start)
        logits = runner.run(Span.tree(Place(pages), start, tokens, range(-1, width)))
        assert_identical(logits[: accepted + 1], plain(TEXT)[start:stop])
        start = stop


def tree_around(text, size, rng):
    """A random tree in which one path spells the start of `text`: tokens, parents, that path."""
    parents = [-1, *(rng.randrange(max(0, node - 8), node) for node in range(1, size))]
    path = [rng.randrange(size // 2, size)]
    while path[0]:
        path.insert(0, parents[path[0]])
    tokens = random_tokens(size, seed=size)
    for node, token in zip(path, text, strict=False):
        tokens[node] = token
    return tokens, parents, path


def test_verifying_random_trees_and_going_on_from_the_path_kept(new_runner, plain):
    runner, rng, start = new_runner(), random.Random(0), 5
    pages = runner.new_pages(len(TEXT))
    runner.feed(pages, TEXT[:start])
    for size in [MAX_TREE_NODES, 1, *rng.sample(range(2, MAX_TREE_NODES), 10), 1]:
        tokens, parents, path = tree_around(TEXT[start:], size, rng)
        logits = runner.run(Span.tree(Place(pages), start, tokens, parents))
        assert_identical(logits[path], plain(TEXT)[start : start + len(path)])
        orders = path, range(len(path))
        slots = ([slot_of(pages, start + index) for index in order] for order in orders)
        runner.backend.move_slots(runner.cache.paged[False], *slots)
        start += len(path)


def test_in_a_batch_of_sequences_that_come_and_go(new_runner, plain):
    runner, rng = new_runner(), random.Random(0)
    texts = [random_tokens(20 + 9 * seed, seed) for seed in range(6)]
    pages, done = [runner.new_pages(len(text)) for text in texts], [0] * len(texts)
    while waiting := [i for i, text in enumerate(texts) if done[i] < len(text)]:
        spans, expected = [], []
        for i in rng.sample(waiting, rng.randint(1, len(waiting))):
            tokens = texts[i][done[i] : done[i] + rng.choice([1, 1, 4, 27])]
            span = Span.chunk(Place(pages[i]), done[i], tokens, output=rng.random() < 0.5)
            spans.append(every_row(span) if len(tokens) == 4 else span)
            expected.append(plain(texts[i])[[done[i] + row for row in spans[-1].outputs]])
            done[i] += len(tokens)
        assert_identical(runner.run(*spans), torch.cat(expected))
