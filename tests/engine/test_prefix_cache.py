import pytest

from support.replies import alone, answers, assert_idle, greedy, random_prompts, spy
from support.scripted import RandomTrees, driven_by, scripted_chain

[PROMPT, OTHER] = random_prompts(70, 70)


@pytest.fixture
def llm(plain):
    plain.reset_prefix_cache()
    return plain


def cached(llm, prompt):
    return llm.generate(prompt, greedy(1))[0].stats.cached_tokens


@pytest.mark.parametrize("kind", [None, "dflash2", "sibling"])
def test_only_the_uncached_tail_of_a_prompt_is_computed(plain, drafted, monkeypatch, kind):
    llm = drafted(kind) if kind else plain
    llm.reset_prefix_cache()
    steps = spy(monkeypatch, llm.engine.target, "run")
    hits = [cached(llm, prompt) for prompt in (PROMPT, PROMPT, PROMPT + OTHER, PROMPT[:64])]
    assert hits == [0, 64, 64, 48]
    assert [batch.rows for (batch,) in steps] == [70, 6, 76, 16]


def test_a_page_is_reused_only_after_the_same_beginning(llm):
    cached(llm, PROMPT)
    assert cached(llm, OTHER[:16] + PROMPT[16:]) == 0
    assert cached(llm, PROMPT[16:]) == 0
    assert cached(llm, [*PROMPT[:40], 256, *PROMPT[41:]]) == 32


def test_a_salt_keeps_prompts_apart_and_a_request_may_skip_the_cache(llm):
    settings = [{}, {"cache_salt": "a"}, {"cache_salt": "a"}, {"cache_prompt": False}, {}]
    replies = [llm.generate(PROMPT, greedy(1, **each))[0] for each in settings]
    assert [reply.stats.cached_tokens for reply in replies] == [0, 0, 64, 0, 64]


def test_resetting_forgets_every_prefix(llm):
    cached(llm, PROMPT)
    llm.reset_prefix_cache()
    assert cached(llm, PROMPT) == 0


def test_requests_that_share_pages_give_their_own_answers(llm):
    prompts = [PROMPT + OTHER[:length] for length in (0, 0, 10, 26, 27, 70)]
    expected = alone(llm, prompts, greedy())
    twin = driven_by(llm, RandomTrees(expected, seed=0, nodes=12), pages=12)
    replies = twin.generate(prompts, greedy())
    assert answers(replies) == answers(expected)
    assert replies[-1].stats.cached_tokens >= 64
    assert_idle(twin)


def test_a_request_that_waits_for_pages_is_not_looked_up_at_every_step(llm, monkeypatch):
    small = driven_by(llm, llm.engine.speculator, pages=8)
    attempts = spy(monkeypatch, small.engine.pool, "admit")
    small.generate([PROMPT, OTHER], greedy(40))
    assert len(attempts) == 1 + 3  # beside the first's prompt, after it, and once it has left


def test_the_least_recently_used_prefix_is_given_up_from_its_end(llm):
    small = driven_by(llm, llm.engine.speculator, pages=10)
    third = random_prompts(40, seed=1)[0]
    for prompt in (PROMPT, OTHER, PROMPT, third):
        cached(small, prompt)
    assert [cached(small, PROMPT), cached(small, OTHER)] == [64, 48]


@pytest.mark.parametrize("end", range(7, 14))
def test_a_turn_that_ends_inside_a_block_is_reused_up_to_its_end(llm, end):
    [whole] = llm.generate(PROMPT, greedy(30))
    assert whole.token_ids.index(whole.token_ids[end]) == end
    turn = PROMPT + whole.token_ids[: end + 1]
    following = [turn + OTHER, PROMPT + whole.token_ids]  # the second goes on as was guessed
    expected = alone(llm, following, greedy(5))
    for prompt, cold in zip(following, expected, strict=True):
        twin = driven_by(llm, scripted_chain([whole, *expected], right=6, width=6))
        twin.generate(PROMPT, greedy(30, stop_token_ids=turn[-1:]))
        [reply] = twin.generate(prompt, greedy(5))
        assert reply.stats.cached_tokens == (len(turn) - 1) // 16 * 16
        assert answers([reply]) == answers([cold])
