"""Many requests in one engine: none may see or disturb another."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline import PacelineError
from paceline.engine.speculation import FixedChain
from support.engines import edit_tensor, load
from support.replies import alone, answers, assert_idle, greedy, random_prompts, seeded, spy
from support.scripted import driven_by, scripted_chain

PROMPTS = random_prompts(3, 40, 17, 64, 9, 33, 48, 25)
PARAMS = [(seeded if index % 2 else greedy)(70 - index) for index in range(len(PROMPTS))]
DRAFTS = [("dflash2", 4), ("dflash2", None), ("sibling", 4), ("sibling", None), ("lookup", None)]


@pytest.fixture(scope="module")
def expected(plain):
    return alone(plain, PROMPTS, PARAMS)


def starved(llm):
    """With pages for the longest request, and hardly more."""
    engine = llm.engine
    pages = 10 + engine.speculator.lookahead // 8
    return driven_by(llm, engine.speculator, pages, engine.clock)


def last(stream):
    return list(stream)[-1].completion


@pytest.mark.parametrize(("kind", "width"), DRAFTS)
def test_preempted_requests_give_their_own_answers(drafted, expected, monkeypatch, kind, width):
    llm = starved(drafted(kind, width))
    departures = spy(monkeypatch, llm.engine.speculator, "forget")
    assert answers(llm.generate(PROMPTS, PARAMS)) == answers(expected)
    assert len(departures) > len(PROMPTS)
    assert_idle(llm)


@pytest.mark.parametrize("kind", ["dflash2", "sibling"])
def test_preemption_changes_no_round_even_of_rejection_sampling(drafted, kind):
    def rounds(llm):
        replies = llm.generate(PROMPTS, PARAMS)
        return answers(replies), [(r.stats.rounds, r.stats.accepted) for r in replies]

    llm = drafted(kind, 4, draft_sample_method="probabilistic")
    assert rounds(llm) == rounds(starved(llm))


def test_a_preempted_plain_request_still_has_one_token_a_round(plain):
    replies = starved(plain).generate(PROMPTS, PARAMS)
    assert {reply.stats.acceptance_length for reply in replies} == {1.0}


@pytest.mark.parametrize("kind", ["dflash2", "sibling"])
def test_staggered_streams_in_four_slots_survive_cancellations(tiny_target, drafts, expected, kind):
    llm = load(tiny_target, drafts[kind], {"num_speculative_tokens": 3}, max_num_seqs=4)
    streams, sizes = [], []
    for index, request in enumerate(zip(PROMPTS, PARAMS, strict=True)):
        streams.append(llm.stream(*request))
        next(streams[-1])
        sizes.append(len(llm.engine.scheduler.running))
        if index in (2, 5):
            streams[index - 1].close()
    kept = [7, 0, 6, 2, 5, 3]
    assert answers(last(streams[i]) for i in kept) == answers(expected[i] for i in kept)
    assert max(sizes) == 4
    assert_idle(llm)
    assert answers(llm.generate(PROMPTS[1], PARAMS[1])) == answers(expected[1:2])


def test_threads_get_their_own_answers(drafted, expected):
    llm = starved(drafted("sibling"))

    def ask(index):
        request = PROMPTS[index], PARAMS[index]
        abandoned = llm.stream(*request)
        next(abandoned)
        abandoned.close()
        return llm.generate(*request)[0] if index % 3 else last(llm.stream(*request))

    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        assert answers(threads.map(ask, range(len(PROMPTS)))) == answers(expected)
    assert_idle(llm)


def test_a_second_thread_joins_a_long_reply_instead_of_waiting_for_it(plain, monkeypatch):
    llm, begun, joined = driven_by(plain, FixedChain()), threading.Event(), threading.Event()
    monkeypatch.setattr(llm.engine.speculator, "learn", lambda _: (begun.set(), joined.wait(0.05)))
    with ThreadPoolExecutor(1) as thread:
        long = thread.submit(llm.generate, PROMPTS[0], greedy(1000))
        begun.wait()
        llm.generate(PROMPTS[1], greedy(3))
        was_done = long.done()
        joined.set()
        assert not was_done


def test_a_stream_collected_in_the_middle_of_a_step_harms_nobody(plain, expected, monkeypatch):
    llm = driven_by(plain, scripted_chain(expected, right=1, width=3))
    holder = [llm.stream(PROMPTS[0], PARAMS[0])]
    next(holder[0])
    propose = llm.engine.speculator.propose

    def collecting(sequences, prompt_rows):
        if holder:
            holder.clear()  # as the garbage collector might
        return propose(sequences, prompt_rows)

    monkeypatch.setattr(llm.engine.speculator, "propose", collecting)
    assert answers(llm.generate(PROMPTS[1], PARAMS[1])) == answers(expected[1:2])
    assert_idle(llm)


@pytest.mark.parametrize("interrupted", ["run", "keep"])
def test_an_interrupted_call_leaves_other_streams_right(plain, expected, monkeypatch, interrupted):
    def interrupt(_):
        raise KeyboardInterrupt

    llm = driven_by(plain, scripted_chain(expected, right=2, width=3))
    stream = llm.stream(PROMPTS[0], PARAMS[0])
    next(stream)
    with monkeypatch.context() as patch:
        patch.setattr(llm.engine.target, interrupted, interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(PROMPTS[1:], PARAMS[1:])
    assert answers([last(stream)]) == answers(expected[:1])
    assert_idle(llm)


def test_more_requests_than_rows_wait_their_turn(drafted, plain):
    prompts = random_prompts(*[2] * 70)
    replies = drafted("itself", 62).generate(prompts, greedy(4))
    assert answers(replies) == answers(plain.generate(prompts, greedy(4)))


def test_a_step_with_no_requests_runs_nothing(plain, monkeypatch):
    runs = spy(monkeypatch, plain.engine.target, "run")
    plain.engine.step()
    assert not runs


@pytest.mark.parametrize("params", [greedy(), seeded(top_p=0.5, logprobs=None)])
def test_one_logit_that_is_not_finite_is_reported(target_copy, params):
    edit_tensor(target_copy, "lm_head.weight", (77, 0), float("nan"))
    with pytest.raises(PacelineError, match="not finite"):
        load(target_copy).generate(PROMPTS[0], params)


@pytest.mark.parametrize("config", [{}, {"draft_sample_method": "probabilistic"}])
def test_a_request_that_meets_damaged_weights_fails_alone(target_copy, drafts, config):
    damaged, params = 280, seeded(logit_bias={280: -100})
    edit_tensor(target_copy, "model.embed_tokens.weight", damaged, float("nan"))
    llm = load(target_copy, drafts["sibling"], config | {"num_speculative_tokens": 2})
    before = llm.generate(PROMPTS[1], params)
    bystander = llm.stream(PROMPTS[1], params)
    next(bystander)
    with pytest.raises(PacelineError, match="not finite"):
        llm.generate([damaged] * 40, params)
    assert answers([last(bystander)]) == answers(before)
    assert answers(alone(llm, PROMPTS[1:2], params)) == answers(before)  # on the spoilt pages
    assert_idle(llm)


def test_a_long_prompt_lets_a_running_stream_go_on(plain, monkeypatch):
    llm = driven_by(plain, FixedChain())
    stream = llm.stream(PROMPTS[0], greedy(100))
    next(stream)
    steps = spy(monkeypatch, llm.engine.target, "run")
    llm.generate(random_prompts(480), greedy(1))
    assert [[len(span.tokens) for span in batch.spans] for (batch,) in steps] == [[1, 48]] * 10
    stream.close()


def test_the_counters_add_up_the_requests_own_figures(drafted):
    llm = starved(drafted("sibling", 4))
    replies = llm.generate(PROMPTS, PARAMS) + llm.generate(PROMPTS[-1:], greedy())
    counters, stats = llm.engine.counters, [reply.stats for reply in replies]
    for name in ("rounds", "drafted", "accepted", "cached_tokens"):
        assert getattr(counters, name) == sum(getattr(own, name) for own in stats) > 0
    assert counters.generated_tokens == sum(len(reply.token_ids) for reply in replies)
    assert counters.prompt_tokens == sum(len(reply.prompt_token_ids) for reply in replies)
    assert counters.accepted_per_position[0] == sum(own.accepted_per_position[0] for own in stats)
