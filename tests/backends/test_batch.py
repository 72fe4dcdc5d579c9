from paceline.backends.batch import MAX_TREE_NODES, Batch, Place, Span

PARENTS = [-1, 0, 0, 2, 1]


def test_a_node_stands_at_its_depth_and_sees_its_ancestors():
    span = Span.tree(Place([0]), 7, [10, 11, 12, 13, 14], PARENTS)
    assert list(span.positions) == [7, 8, 8, 9, 9]
    assert list(span.visible) == [7] * 5
    assert list(span.masks) == [0b1, 0b11, 0b101, 0b1101, 0b10011]


def test_cached_nodes_keep_their_bits_and_slots():
    whole, rest = (Batch([Span.tree(Place([0]), 7, range(5), PARENTS, skip)]) for skip in (0, 3))
    for field in Batch.TOKEN, Batch.POSITION, Batch.SLOT, Batch.VISIBLE, Batch.MASK:
        assert rest.row_fields[field].tolist() == whole.row_fields[field, 3:].tolist()


def test_the_deepest_chain_has_a_mask_that_is_not_negative():
    span = Span.tree(Place(range(4)), 0, range(MAX_TREE_NODES), range(-1, MAX_TREE_NODES - 1))
    assert Batch([span]).row_fields[Batch.MASK, -1] == 2**MAX_TREE_NODES - 1


def test_spans_are_laid_end_to_end():
    batch = Batch(
        [
            Span.chunk(Place([5, 2]), 15, [1, 2], output=True),
            Span.chunk(Place([3]), 0, [3], output=False),
            Span.block(Place([1]), 4, [4, 5, 6]),
        ]
    )
    assert batch.row_fields[Batch.SLOT].tolist() == [95, 32, 48, 20, 21, 22]
    assert batch.row_fields[Batch.VISIBLE].tolist() == [16, 17, 1, 7, 7, 7]
    assert batch.row_fields[Batch.OFFSET].tolist() == [0, 1, 0, 0, 1, 2]
    assert batch.tables[batch.row_fields[Batch.TABLE]].tolist() == [5, 5, 3, 1, 1, 1]
    assert batch.outputs.tolist() == [1, 4, 5]
