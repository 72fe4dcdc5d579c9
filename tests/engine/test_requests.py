"""What a caller that drives the engine itself relies on."""

import pytest

from paceline.drafting.lookup import LookupDrafter
from paceline.engine.planner.planner import Planner
from paceline.engine.speculation import FixedChain
from paceline.errors import RequestError
from support.replies import answers, assert_idle, greedy, random_prompts, seeded, spy
from support.scripted import driven_by, scripted_chain
from support.speakers import saying

[PROMPT] = random_prompts(12)


def run(llm, *sequences):
    """Each sequence's chunks: one a step."""
    chunks = {sequence: [] for sequence in sequences}
    for sequence in sequences:
        llm.engine.add(sequence)
    while running := [sequence for sequence in sequences if not sequence.finished]:
        llm.engine.step()
        for sequence in running:
            chunks[sequence].append(sequence.read())
    return list(chunks.values())


def joined(chunks, field):
    return [item for chunk in chunks for item in getattr(chunk, field)]


def test_the_chunks_join_to_the_completion_and_say_who_guessed_each_token(plain):
    [expected] = plain.generate(PROMPT, greedy(10))
    llm = driven_by(plain, scripted_chain([expected], right=2, width=4))
    [chunks] = run(llm, llm.requests.sequence(PROMPT, greedy(10)))
    assert answers([chunks[-1].completion]) == answers([expected])
    assert not any(chunk.completion for chunk in chunks[:-1])
    assert joined(chunks, "token_ids") == expected.token_ids
    assert joined(chunks, "logprobs") == expected.logprobs
    assert "".join(joined(chunks, "pieces")) == expected.text == expected.content
    assert len(joined(chunks, "pieces")) == 10
    assert joined(chunks, "sources") == ["target", *["draft", "draft", "target"] * 3]


def test_a_guess_from_the_context_is_credited_to_lookup(plain):
    llm = saying(plain, "abcabc", 3, FixedChain(LookupDrafter(), 2))
    assert joined(list(llm.stream("abc")), "sources")[:3] == ["target", "lookup", "lookup"]


@pytest.mark.parametrize(
    "config", [{}, {"width": 3}, {"width": 3, "draft_sample_method": "probabilistic"}]
)
def test_one_sequence_can_go_without_guesses_beside_another(plain, drafted, config):
    llm = drafted("sibling", **config)
    sequences = [llm.requests.sequence(PROMPT, seeded(), speculate=on) for on in (False, True)]
    without, guessed = (chunks[-1].completion for chunks in run(llm, *sequences))
    assert without.stats.drafted == 0 < guessed.stats.drafted
    assert answers([without]) == answers(plain.generate(PROMPT, seeded()))


def test_each_choice_of_a_seed_is_another_reply_and_the_first_is_the_usual_one(plain):
    sequences = [plain.requests.sequence(PROMPT, seeded(), choice) for choice in (0, 1)]
    first, second = (joined(chunks, "token_ids") for chunks in run(plain, *sequences))
    assert plain.generate(PROMPT, seeded())[0].token_ids == first != second


def test_an_exception_in_one_sequence_is_raised_by_its_reader_alone(drafted):
    llm = drafted("sibling")
    broken, sound = (llm.requests.sequence(PROMPT, greedy()) for _ in range(2))
    push = broken.text.push
    broken.text.push = lambda *given: push(*given) if broken.generated < 9 else 1 / 0
    llm.engine.add(broken)
    [chunks] = run(llm, sound)
    with pytest.raises(ZeroDivisionError):
        broken.read()
    assert_idle(llm)
    assert answers([chunks[-1].completion]) == answers(llm.generate(PROMPT, greedy()))


def test_a_guarded_step_fails_only_the_sequence_that_fails_alone(plain, monkeypatch):
    llm, sizes = driven_by(plain, FixedChain()), []
    engine, run = llm.engine, llm.engine.target.run
    before, broken, *after = sequences = [
        llm.requests.sequence(PROMPT, greedy(4)) for _ in range(4)
    ]

    def run_or_fail(batch):
        sizes.append(len(batch.spans))
        return 1 / 0 if broken in dict(batch.trees) else run(batch)

    monkeypatch.setattr(engine.target, "run", run_or_fail)
    for sequence in sequences:
        engine.add(sequence)
    reported = set()
    while not all(sequence.finished for sequence in sequences):
        reported |= {sequence for sequence in engine.guarded_step() if sequence.finished}
    assert reported == set(sequences)
    assert (sizes[:3], sizes[-1]) == ([4, 4, 1], 2)
    with pytest.raises(ZeroDivisionError):
        broken.read()
    assert_idle(llm)
    sound = [sequence.completion() for sequence in (before, *after)]
    assert answers(sound) == answers(llm.generate(PROMPT, greedy(4))) * 3


def test_the_planner_keeps_its_trees_to_the_rows_that_it_is_given(plain, monkeypatch):
    planner = Planner(None, LookupDrafter(), 64, clock=lambda: 0.0, tree_rows=5)
    monkeypatch.setattr(planner, "learn", lambda _, learn=planner.learn: learn(1.0))
    llm = driven_by(plain, planner)
    batches = spy(monkeypatch, llm.engine.target, "run")
    llm.generate([[1], [2]], greedy(structured_outputs={"regex": "a{40}"}))
    assert max(batch.rows for [batch] in batches) == 5


def test_tools_with_raw_text_are_refused(plain):
    with pytest.raises(RequestError, match="Tools need a conversation"):
        plain.stream("Hello", tools=[{"name": "f"}])
