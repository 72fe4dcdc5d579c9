import numpy as np
import pytest

from paceline.drafting.tree import Node
from support.engines import drafter_of, load
from support.replies import answers, greedy, random_prompts, seeded
from support.subjects import Text, after, as_dict
from support.tiny import make_target


@pytest.fixture(scope="module", params=[4, None], ids=["full head", "compact head"])
def drafter(request, tiny_target, drafts):
    return drafter_of(tiny_target, drafts["sibling"], request.param)


def pages(index):
    return list(range(32 * index, 32 * index + 32))


def plainly(drafter, tokens):
    return as_dict(after(drafter, Text(tokens, pages(9))))


def test_guesses_in_a_tree_are_those_of_running_plainly_along_each_path(drafter):
    random = np.random.default_rng(0)
    texts = [Text(prompt, pages(i)) for i, prompt in enumerate(random_prompts(1, 30, 230))]
    for _ in range(6):
        level, found = [Node.root(text) for text in texts], {}
        for _ in range(4):
            found |= zip(level, map(as_dict, drafter.guess(level)), strict=True)
            parents = random.choice(level, size=7)
            level = [Node(parent.subject, int(random.integers(256)), parent) for parent in parents]
        for node, scores in found.items():
            tokens = node.recent_tokens(len(node.subject.tokens) + node.depth)
            assert scores == plainly(drafter, tokens)
        for text, count in zip(texts, (1, 1, 40), strict=True):  # the last as after a pause
            end = random.choice([node for node in found if node.subject is text])
            text.tokens += end.recent_tokens(end.depth) + random.integers(256, size=count).tolist()


def test_more_roots_than_a_step_holds_are_all_answered(drafter):
    texts = [Text(prompt, [index]) for index, prompt in enumerate(random_prompts(*[15] * 20))]
    found = [as_dict(guesses) for guesses in drafter.guess([Node.root(text) for text in texts])]
    assert found == [plainly(drafter, text.tokens) for text in texts]


def test_it_tells_how_many_rows_it_has_to_catch_up(drafter):
    text = Text(random_prompts(50)[0], pages(0))
    assert drafter.rows_needed(Node.root(text)) == 50
    after(drafter, text)
    text.tokens += [1, 2, 3]
    assert drafter.rows_needed(Node.root(text)) == 3


def test_a_tree_that_is_full_gets_no_more_answers(drafter):
    root = Node.root(Text([1], pages(0)))
    drafter.guess([root])
    children = [Node(root.subject, token, root) for token in range(70)]
    assert sum(guesses is not None for guesses in drafter.guess(children)) == 62
    assert drafter.rows_needed(Node(root.subject, 0, children[0])) is None


@pytest.mark.parametrize("vocab_size", [264, 320])
@pytest.mark.parametrize("config", [{}, {"num_speculative_tokens": 3}], ids=str)
def test_a_vocabulary_padded_to_another_size_works(
    tmp_path, tiny_target, plain, vocab_size, config
):
    llm = load(tiny_target, make_target(tmp_path, seed=1, vocab_size=vocab_size), config)
    prompts, params = [[287, 1, 270], [2]], [greedy(), seeded()]
    assert answers(llm.generate(prompts, params)) == answers(plain.generate(prompts, params))
