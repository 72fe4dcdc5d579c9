"""A prompt's log-probabilities are those that its tokens would have had in a reply."""

import pytest

from paceline import PacelineError
from paceline.engine.speculation import FixedChain
from support.engines import edit_tensor, load
from support.replies import answers, assert_idle, greedy, random_prompts, seeded, spy
from support.scripted import driven_by

SCORED = greedy(3, prompt_logprobs=3)


@pytest.fixture(scope="module")
def written(plain):
    """A text that is still in the prefix cache, and the log-probabilities it was written with."""
    [reply] = plain.generate([7], seeded(200))
    return [7, *reply.token_ids], [None, *reply.logprobs]


@pytest.mark.parametrize("kind", [None, "dflash2"])
def test_in_any_batch_and_whatever_is_cached(plain, drafted, written, monkeypatch, kind):
    llm, (text, rows) = drafted(kind, 4) if kind else plain, written
    lengths = [1, 201, 2, 17, 129]
    prompts = [text[:length] for length in lengths]
    unscored = llm.generate(prompts, greedy(3))
    steps = spy(monkeypatch, llm.engine.target, "run")
    replies = llm.generate(prompts, SCORED)
    assert [reply.prompt_logprobs for reply in replies] == [rows[:length] for length in lengths]
    assert answers(replies) == answers(unscored)
    assert unscored[0].prompt_logprobs is None
    assert max(len(span.outputs) for [step] in steps for span in step.spans) <= 128


def test_through_a_preemption_in_the_middle_of_the_prompt(plain, written):
    llm, (text, rows) = driven_by(plain, FixedChain(), pages=14), written
    [other] = random_prompts(14)
    _, reply = llm.generate([other, text], [greedy(8), SCORED])
    assert llm.engine.counters.preemptions
    assert reply.prompt_logprobs == rows
    assert_idle(llm)


def test_damaged_weights_fail_only_the_request_that_meets_them(target_copy):
    edit_tensor(target_copy, "model.embed_tokens.weight", 280, float("nan"))
    llm = load(target_copy)
    broken = llm.requests.sequence([1, 280, 2], SCORED)
    llm.engine.add(broken)
    assert len(llm.generate([1, 2], SCORED)[0].prompt_logprobs) == 2
    with pytest.raises(PacelineError, match="not finite"):
        broken.read()
