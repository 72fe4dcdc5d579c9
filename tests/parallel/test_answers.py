"""Two and three ranks on the CPU, against one rank and against themselves."""

import functools
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.parallel.exchange import Exchange
from support.draft_layouts import make_guessable_target
from support.engines import edit_tensor, load
from support.quantized import quantized_copy
from support.ranks import assert_near
from support.replies import alone, answers, assert_idle, greedy, random_prompts, seeded
from support.scripted import RandomTrees, driven_by
from support.subjects import overheard
from support.tiny import make_draft, make_target

[PROMPT, OTHER] = random_prompts(70, 200)
PROMPTS = [PROMPT, OTHER, PROMPT[:50] + OTHER[:9]]
# Heads, units and tokens that neither two nor three ranks share evenly.
UNEVEN = {"num_attention_heads": 10, "num_key_value_heads": 5, "intermediate_size": 150}
MODELS = {
    "llama": UNEVEN | {"head_dim": 16, "hidden_size": 80, "attention_bias": True, "mlp_bias": True},
    "qwen3_5": {},  # two key heads of each kind, so three ranks copy one
    "muse_glimmer": {"tie_word_embeddings": True},
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(
        lambda family: make_target(tmp_path_factory.mktemp(family), family, **MODELS[family])
    )


@pytest.fixture(scope="module")
def guessable(tmp_path_factory):
    target = make_guessable_target(tmp_path_factory.mktemp("guessable"))
    return target, make_draft(tmp_path_factory.mktemp("draft"), target)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("family", MODELS)
def test_ranks_answer_as_one_does_and_no_tree_changes_a_bit(load_split, folder_of, family, size):
    llm = load_split(size, folder_of(family), "lookup", {"num_speculative_tokens": 15})
    expected = alone(llm.without_draft(), PROMPTS, seeded(16))
    assert_near(expected, load(folder_of(family)).generate(PROMPTS, seeded(16)), 0.01)

    twin = driven_by(llm, RandomTrees(expected, seed=1, nodes=16))
    for _ in range(2):  # the second time from the prefix cache
        assert answers(twin.generate(PROMPTS, seeded(16))) == answers(expected)
    assert twin.engine.counters.accepted > 20
    assert twin.engine.counters.cached_tokens


@pytest.mark.parametrize(
    ("scheme", "quantization"),
    [(None, "q8_0"), (None, "q4_0"), ("modelopt_mixed", None), ("fp8_block", None)],
)
def test_every_format_splits(load_split, tmp_path, scheme, quantization):
    """The reference rounds no inputs, so only the order of the sums differs."""
    wide = {"intermediate_size": 352, "head_dim": 64, "linear_value_head_dim": 128}
    folder = make_target(tmp_path / "floats", "qwen3_5_text", **wide)
    folder = quantized_copy(tmp_path / "packed", folder, scheme) if scheme else folder
    options = {"quantization": quantization, "backend": "reference"}
    replies = load_split(2, folder, **options).generate(PROMPT[:20], greedy(4))
    assert_near(replies, load(folder, **options).generate(PROMPT[:20], greedy(4)), 1e-3)


@pytest.mark.parametrize("size", [2, 3])
def test_a_split_draft_is_accepted_as_with_one_rank(load_split, guessable, size):
    config = {"num_speculative_tokens": 5}
    llm, whole = load_split(size, *guessable, config), load(*guessable, config)
    replies, expected = (each.generate(PROMPTS, seeded(24)) for each in (llm, whole))
    assert llm.loader.choice.draft.config.num_attention_heads == 2
    assert answers(replies) == answers(llm.without_draft().generate(PROMPTS, seeded(24)))
    accepted = [reply.stats.accepted for reply in replies]
    assert accepted == [reply.stats.accepted for reply in expected]
    assert sum(accepted) > 10


def test_a_split_draft_gives_the_scores_of_one_rank(load_split, tiny_target, tiny_draft):
    arguments = tiny_target, tiny_draft, {"num_speculative_tokens": 5}
    (_, scores), (_, expected) = (
        overheard(loader(*arguments, backend="reference"), [PROMPT, OTHER[:9]], greedy(4))
        for loader in (functools.partial(load_split, 3), load)
    )
    assert len(scores) > 4
    assert scores == {key: pytest.approx(own, abs=1e-3) for key, own in expected.items()}


def test_equal_candidates_are_merged_lowest_first(load_split, tmp_path):
    target = make_target(tmp_path / "target")
    edit_tensor(target, "lm_head.weight", slice(None), 0)
    draft = make_draft(tmp_path / "draft", target, generation=1)
    llm = load_split(3, target, draft, {"num_speculative_tokens": 2})
    _, scores = overheard(llm, [PROMPT], greedy(4))
    assert {tuple(own) for own in scores.values()} == {tuple(range(16))}


@pytest.mark.parametrize("kind", ["dflash", "narrow dflash", "small model"])
def test_the_planner_drafts_through_a_compact_head(load_split, guessable, tmp_path, kind):
    target, draft = guessable
    if kind == "narrow dflash":  # which the ranks cannot share
        draft = make_draft(tmp_path, target, num_attention_heads=1, num_key_value_heads=1)
    arguments = target, target if kind == "small model" else draft, {"lookup": False}
    llm = load_split(2, *arguments)
    [reply], [expected] = (each.generate(PROMPT, seeded()) for each in (llm, load(*arguments)))
    assert answers([reply]) == answers(llm.without_draft().generate(PROMPT, seeded()))
    assert reply.stats.accepted > 5
    assert reply.stats.accepted == pytest.approx(expected.stats.accepted, abs=2)


def test_two_engines_in_two_threads_keep_in_step(load_split, guessable):
    llm = load_split(2, *guessable)
    both = [llm, llm.without_draft()]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda own: own.generate(PROMPTS, seeded(16)), both)
    assert answers(first) == answers(second)


def test_ctrl_c_between_two_exchanges_leaves_the_ranks_in_step(load_split, folder_of, monkeypatch):
    llm = load_split(2, folder_of("qwen3_5"))
    expected, exchange, calls = alone(llm, [PROMPT], seeded(8)), Exchange._from_every_rank, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 30:
            signal.raise_signal(signal.SIGINT)
        return exchange(*arguments)

    monkeypatch.setattr(Exchange, "_from_every_rank", interrupted)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPT, seeded(8))
    assert_idle(llm)
    assert answers(llm.generate(PROMPT, seeded(8))) == answers(expected)
