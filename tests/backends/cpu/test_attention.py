import random

import pytest
import torch
from torch.testing import assert_close

from paceline.backends.base import Norm
from paceline.backends.batch import PAGE_SIZE, Place, Span
from support.cpu import REFERENCE, cpu_backend
from support.ops import LIMITS, assert_identical, noise, poisoned_cache, results

PAGES = 40
TOKENS = 200  # rows of random queries, keys and values
HEAD_DIM = 24


class Layer:
    """Attention over the second of two cached layers. Token i stands for row i of `parts`."""

    def __init__(
        self, backend, head_dim=HEAD_DIM, heads=2, group=2, normed=False, turned=1, **mask
    ):
        widths = [heads * group * head_dim, heads * head_dim, heads * head_dim]
        table = noise(TOKENS, sum(widths))
        self.queries, self.keys, self.values = table.split_with_sizes(widths, dim=1)
        self.cache = poisoned_cache(backend, PAGES, 2, heads, head_dim)
        frequencies = 1e4 ** -torch.linspace(0, 1, int(head_dim * turned) // 2)
        norms = [Norm(1 + noise(head_dim, seed=s) / 4, 0.1) if normed else None for s in (1, 2)]

        def graph(ops):
            queries, keys, values = ops.embed(table).split_with_sizes(widths, dim=1)
            rotary = ops.rotary(frequencies)
            ops.write_cache(keys, values, norms[0], rotary, self.cache[:, 1])
            return [ops.attend(queries, norms[1], rotary, self.cache[:, 1], **mask)]

        self.program = backend.compile(graph, LIMITS)

    def run(self, *spans):
        return results(self.program, *spans)[0]


def page_tables(count, seed=0):
    pages = random.Random(seed).sample(range(PAGES), PAGES)
    return [pages[index::count] for index in range(count)]


def prompt(pages, start, stop):
    return Span.chunk(Place(pages), start, range(start, stop), output=False)


def check(backend, steps, **settings):
    layer, truth = Layer(backend, **settings), Layer(REFERENCE, **settings)
    for spans in steps:  # the cache's FP16 sets the tolerance
        assert_close(layer.run(*spans), truth.run(*spans), rtol=0, atol=4e-3)
    assert layer.cache[:, 0].isnan().all()


@pytest.mark.parametrize(
    ("head_dim", "heads", "group", "normed"),
    [(8, 3, 1, True), (24, 1, 7, False), (80, 2, 3, True), (128, 2, 2, False), (256, 1, 2, True)],
)
def test_chunks_and_trees_match_the_reference(backend, head_dim, heads, group, normed):
    first, second, third = page_tables(3)
    tree = range(100, 109), [-1, 0, 0, 1, 2, 2, 4, 0, 6]
    steps = [
        [prompt(first, 0, 1), prompt(second, 0, 2 * PAGE_SIZE), prompt(third, 0, 61)],
        [prompt(first, 1, 40), prompt(second, 32, 33), Span.tree(Place(third), 61, *tree)],
        [Span.tree(Place(first), 40, tree[0][:4], tree[1][:4])],
        [Span.tree(Place(first), 40, *tree, skip=4)],
    ]
    # Together, these chunks use the tile of every height.
    steps += [[prompt(second, 33, 33 + rows)] for rows in range(1, backend.isa.query_rows + 1)]
    check(backend, steps, head_dim=head_dim, heads=heads, group=group, normed=normed)


@pytest.mark.parametrize("window", [1, 3, 20])
def test_trees_in_a_window_with_partly_rotated_heads_match_the_reference(backend, window):
    [pages] = page_tables(1)
    tree = Span.tree(Place(pages), 31, range(100, 109), [-1, 0, 0, 1, 2, 2, 4, 0, 6])
    check(backend, [[prompt(pages, 0, 31)], [tree]], window=window, turned=0.25)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 1, 3, PAGE_SIZE, PAGE_SIZE + 1, 1000])
def test_blocks_match_the_reference(backend, window, causal):
    contexts = list(zip(page_tables(4), [1, 13, 2 * PAGE_SIZE, 75], [2, 6, 40, 16], strict=True))
    steps = [
        [prompt(pages, 0, length) for pages, length, _ in contexts],
        [
            Span.block(Place(pages), length, range(100, 100 + size))
            for pages, length, size in contexts
        ],
    ]
    check(backend, steps, window=window, causal=causal)


def test_a_row_is_the_same_in_a_chunk_of_any_length(backend):
    [pages], stop = page_tables(1), 30 + 2 * backend.isa.query_rows + 2
    layer = Layer(backend, group=1)
    alone = torch.cat([layer.run(prompt(pages, row, row + 1)) for row in range(stop)])
    for start in range(30, stop):
        assert_identical(layer.run(prompt(pages, start, stop)), alone[start:])


def test_other_branches_change_no_bit_of_a_path(backend):
    rng, [pages] = random.Random(0), page_tables(1)
    layer = Layer(backend)
    layer.run(prompt(pages, 0, 21))
    parents = [-1, *(rng.randrange(max(0, node - 6), node) for node in range(1, 63))]
    together = layer.run(Span.tree(Place(pages), 21, range(100, 163), parents))
    paths = {-1: []}
    for node, parent in enumerate(parents):
        paths[node] = [*paths[parent], 100 + node]
        chain = Span.chunk(Place(pages), 21, paths[node], output=False)
        assert_identical(together[node], layer.run(chain)[-1])


def test_moved_slots_hold_the_same_keys_and_values(backend):
    [pages], sources, targets = page_tables(1), [15, 17, 34], [14, 15, 16]
    tokens = list(range(40))
    layer, truth = Layer(backend), Layer(backend)
    # Equal positions make a key the same wherever it is first stored.
    for each, order in ((layer, tokens), (truth, [*tokens[:14], *sources])):
        count = len(order)
        each.run(Span(Place(pages), 0, order, [0] * count, [1] * count, [0] * count, range(0)))
    slots = [pages[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE for index in tokens]
    backend.move_slots(layer.cache, [slots[i] for i in sources], [slots[i] for i in targets])
    assert_identical(layer.run(prompt(pages, 17, 19)), truth.run(prompt(pages, 17, 19)))


def test_padded_pages_match_the_reference():
    backend, [pages] = cpu_backend(), page_tables(1)
    assert not backend.new_cache(2, 2, 4, 128).is_contiguous()
    check(backend, [[prompt(pages, 0, 40)], [prompt(pages, 40, 43)]], head_dim=128, heads=4)


def test_values_round_to_the_nearest_fp16_and_stop_at_its_largest(backend):
    layer = Layer(backend, group=1, window=1)  # each row sees itself alone
    layer.values *= torch.logspace(-9, 6, TOKENS)[:, None]
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25, 65519.9, 65520, torch.inf, 0]
    layer.values[0, :16] = torch.tensor([*ties, *(-tie for tie in ties)])
    [pages], rows = page_tables(1), LIMITS.rows
    expected = layer.values[:rows].clamp(-65504, 65504).half().float()
    assert_close(layer.run(prompt(pages, 0, rows)), expected, rtol=0, atol=0)


def test_enormous_scores_pick_one_value(backend):
    layer, [pages] = Layer(backend, heads=1, group=1), page_tables(1)
    layer.queries *= 1e8
    layer.keys *= 1e5  # most are beyond FP16
    out = layer.run(prompt(pages, 0, 40))
    distances = (out[:, None] - layer.values[:40].half().float()).abs().amax(dim=2)
    assert distances.amin(dim=1).max() == 0


@pytest.mark.parametrize("part", ["queries", "keys", "values"])
def test_nan_reaches_the_rows_that_use_it_and_no_other_sequence(backend, part):
    layer, (first, second) = Layer(backend), page_tables(2)
    spans = prompt(first, 0, 5), Span.chunk(Place(second), 0, range(5, 10), output=False)
    clean = layer.run(*spans)
    getattr(layer, part)[2] = torch.nan
    out = layer.run(*spans)
    assert out[2 : 3 if part == "queries" else 5].isnan().all()
    assert_identical(out[5:], clean[5:])


@pytest.mark.parametrize("threads", [1, 5])
def test_threads_split_a_head_without_changing_it(threads):
    [pages] = page_tables(1)
    layers = [Layer(cpu_backend(threads=count), heads=1, group=3) for count in (2, threads)]
    for span in prompt(pages, 0, 50), prompt(pages, 50, 51):
        assert_identical(*(layer.run(span) for layer in layers))
