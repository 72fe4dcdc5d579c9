import pytest
import torch

from paceline.backends.base import Norm
from paceline.backends.batch import PAGE_SIZE, Batch, Place, Span, slot_of
from paceline.backends.cuda import device_batch
from paceline.backends.cuda.attention_plan import SPLIT_KEYS
from paceline.backends.cuda.backend import CudaBackend
from paceline.backends.reference import ReferenceBackend
from support.cuda import DEVICE, LIMITS, NATIVE, OLD, needs_gpu, random, relative_error

PAGES = torch.randperm(200, generator=torch.Generator().manual_seed(0)).tolist()
TREE = [3, 1, 4, 1, 5, 9], [-1, 0, 0, 1, 2, 4]


class Layer:
    """One attention layer, whose cache holds NaN wherever nothing was stored."""

    def __init__(
        self, backend, heads=4, key_heads=2, head_dim=16, normed=True, rotated=None, **masking
    ):
        self.cache = backend.new_cache(len(PAGES), 2, key_heads, head_dim).fill_(torch.nan)[:, 1]
        widths = [heads * head_dim, key_heads * head_dim, key_heads * head_dim]
        table, frequencies = random(64, sum(widths)), random((rotated or head_dim) // 2)
        norm = Norm(random(head_dim), 1e-6) if normed else None

        def graph(ops):
            queries, keys, values = ops.embed(table).split_with_sizes(widths, dim=1)
            rotary = ops.rotary(frequencies)
            ops.write_cache(keys, values, norm, rotary, self.cache, bool(masking.get("window")))
            return [ops.attend(queries, norm, rotary, self.cache, **masking)]

        self.program = backend.compile(graph, LIMITS)

    def store(self, pages, start, stop):
        """Fills in a context without running it, which is slow in the interpreter."""
        slots = torch.tensor([slot_of(pages, index) for index in range(start, stop)])
        both = random(len(slots), self.cache.shape[1], 2, self.cache.shape[-1]).half()
        self.cache[slots // PAGE_SIZE, :, :, slots % PAGE_SIZE] = both.to(self.cache.dtype)
        return self

    def __call__(self, *spans):
        return self.program(Batch(spans))[0].clone()


def both_layers(card=NATIVE, **settings):
    return Layer(CudaBackend(DEVICE, card), **settings), Layer(ReferenceBackend(DEVICE), **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"heads": 7, "key_heads": 1, "head_dim": 24, "normed": False},
        {"heads": 1, "key_heads": 1, "head_dim": 8, "card": OLD},
        {"heads": 2, "key_heads": 1, "head_dim": 256, "rotated": 64},
        pytest.param({"heads": 32, "key_heads": 8, "head_dim": 128}, marks=needs_gpu),
        pytest.param({"heads": 3, "key_heads": 3, "head_dim": 64}, marks=needs_gpu),
        pytest.param({"heads": 24, "key_heads": 4, "head_dim": 256}, marks=needs_gpu),
    ],
    ids=str,
)
def test_chunks_and_trees_match_the_reference(settings):
    start = SPLIT_KEYS - 2  # the tree's branches reach into a second split
    spans = (
        Span.chunk(Place(PAGES[:2]), 0, range(18), True),
        Span.tree(Place(PAGES[2:]), start, *TREE),
    )
    found, expected = (
        layer.store(PAGES[2:], 0, start)(*spans) for layer in both_layers(**settings)
    )
    assert relative_error(found, expected) < 5e-3


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 3, 70])
def test_blocks_keep_to_their_window(window, causal):
    start = SPLIT_KEYS + 40
    ours, reference = both_layers(heads=2, key_heads=1, window=window, causal=causal)
    for layer in (ours, reference):
        layer.store(PAGES, 0, start)
    for page in PAGES[: (start - (window or start) + 1) // PAGE_SIZE]:
        ours.cache[page] = torch.nan  # evicted
    block = Span.block(Place(PAGES), start, [1, 2, 3, 4, 5])
    assert relative_error(ours(block), reference(block)) < 5e-3


@pytest.mark.parametrize("window", [2, 20])
def test_trees_slide_by_depth_over_their_own_pages(window):
    start, place = SPLIT_KEYS + 2, Place(PAGES[:100], PAGES[100:])
    ours, reference = both_layers(heads=2, key_heads=1, window=window)
    for layer in (ours, reference):
        layer.store(place.window_pages, start - window + 1, start)
    # The second job's first row is its deepest, and its last sees the oldest key.
    tree = Span.tree(place, start, range(18), [*range(-1, 16), 0])
    found = ours(tree)
    assert relative_error(found, reference(tree)) < 5e-3
    assert torch.equal(ours(Span.chunk(place, start, [0, 17], True))[1], found[17])


@pytest.mark.parametrize(
    ("start", "settings"),
    [
        (2 * SPLIT_KEYS - 2, {"heads": 2, "key_heads": 1}),
        *(
            pytest.param(start, {"heads": 32, "key_heads": 8, "head_dim": 128}, marks=needs_gpu)
            for start in (1, 62, SPLIT_KEYS, 2900)
        ),
    ],
    ids=str,
)
def test_a_row_gets_the_same_bits_however_it_is_run(start, settings, monkeypatch):
    layer = Layer(CudaBackend(DEVICE, NATIVE), **settings).store(PAGES, 0, start)
    branch = [0, 2, 4, 5]
    tokens = [TREE[0][node] for node in branch]
    in_tree = layer(Span.tree(Place(PAGES), start, *TREE))[branch]
    alone = [
        layer(Span.chunk(Place(PAGES), start + i, [token], True)) for i, token in enumerate(tokens)
    ]
    assert torch.equal(torch.cat(alone), in_tree)

    # As in a large batch, where one program merges the splits itself.
    monkeypatch.setattr(device_batch, "MOST_SPLIT_ROWS", 0)
    layer = Layer(CudaBackend(DEVICE, NATIVE), **settings).store(PAGES, 0, start)
    other = Span.chunk(Place(PAGES[-1:]), 0, [7], True)
    assert torch.equal(
        layer(other, Span.chunk(Place(PAGES), start, [*tokens, 8], True))[1:-1], in_tree
    )
    assert torch.equal(layer(Span.tree(Place(PAGES), start, *TREE))[branch], in_tree)


@needs_gpu
def test_the_largest_tree_matches_the_reference():
    tree = Span.tree(Place(PAGES), 2 * SPLIT_KEYS - 20, range(63), [-1, 0, 0, *range(2, 62)])
    found, expected = (layer.store(PAGES, 0, tree.stored)(tree) for layer in both_layers())
    assert relative_error(found, expected) < 5e-3


def test_moves_happen_in_order_in_every_layer():
    cache = random(3, 2, 2, 2, PAGE_SIZE, 24).half()
    expected = cache.clone()
    sources, targets = [17, 19, 40], [16, 17, 19]
    CudaBackend(DEVICE, NATIVE).move_slots(cache, sources, targets)
    ReferenceBackend(DEVICE).move_slots(expected, sources, targets)
    assert torch.equal(cache, expected)
