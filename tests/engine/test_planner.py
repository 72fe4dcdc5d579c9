"""The planner's choices, on a clock where a step of one row takes 1."""

from statistics import mean

import numpy as np
import pytest

from paceline import PacelineError
from paceline.drafting.lookup import LookupDrafter
from paceline.engine.speculation import FixedChain
from support.clock import Simulation
from support.engines import load
from support.replies import answers, greedy, random_prompts, seeded
from support.scripted import FunctionDrafter, Script, TableTarget, driven_by

PROMPTS = random_prompts(*[4] * 16)


@pytest.fixture(scope="module")
def truth(plain):
    return plain.generate(PROMPTS, greedy(600, logprobs=None))


def draft_for(replies, is_right):
    """Equally sure of every guess, right or wrong, to a depth of 8."""
    script = Script(replies)

    def logits_after(node):
        guess = script.after(node) ^ (not is_right(node))
        return {guess: 3.0, guess ^ 2: 0.0, guess ^ 4: -1.0}

    draft = FunctionDrafter(logits_after)
    draft.rows_needed = lambda node: 1 if node.depth < 8 else None
    return draft


def mostly(node):
    """Right three times in four."""
    return hash((node.subject.tokens[0], len(node.subject.tokens) + node.depth)) % 4 > 0


def run(simulation, tokens, prompts=PROMPTS[:1]):
    return simulation.llm.generate(prompts, greedy(tokens, logprobs=None))


def guesses(steps):
    """For a sequence in a step, on average."""
    return mean(rows - 1 for step in steps for rows in step)


def test_trees_are_wider_the_cheaper_rows_are(plain, truth):
    widths = []
    for row_cost in (0.005, 0.25, 1.0):
        simulation = Simulation(plain, draft_for(truth, mostly), row_cost=row_cost)
        run(simulation, 400)
        widths.append(guesses(simulation.steps[-40:]))
    assert widths[0] > 5 > widths[1] > 0.8
    assert widths[2] < 0.2


def test_a_good_draft_and_cheap_rows_multiply_the_speed(plain, truth):
    simulation = Simulation(plain, draft_for(truth, lambda node: True))
    [reply] = run(simulation, 400)
    assert reply.stats.tokens_per_second > 4.5


def test_rows_that_cost_a_whole_step_cost_little_in_all(plain, truth):
    simulation = Simulation(plain, draft_for(truth, mostly), row_cost=1.0)
    [reply] = run(simulation, 600)
    assert reply.stats.tokens_per_second > 0.95


@pytest.mark.parametrize("slow_passes", [1, 3])
def test_a_draft_whose_first_passes_are_slow_is_used_later(plain, truth, slow_passes):
    draft = draft_for(truth, mostly)
    simulation = Simulation(plain, draft)
    guess, costs = draft.guess, iter([2.0] * slow_passes)

    def cold_at_first(nodes):
        simulation.clock.now += next(costs, 0.0)
        return guess(nodes)

    draft.guess = cold_at_first
    run(simulation, 600)
    assert guesses(simulation.steps[-40:]) > 2


def test_a_draft_slower_than_the_target_is_left_unused(plain, truth):
    simulation = Simulation(plain, draft_for(truth, mostly), draft_cost=2.0)
    [reply] = run(simulation, 600)
    assert reply.stats.tokens_per_second > 0.95


def test_trees_narrow_when_rows_become_costly_and_widen_again(plain, truth):
    simulation = Simulation(plain, draft_for(truth, mostly), row_cost=0.01)
    widths = []
    for simulation.row_cost in (0.01, 1.0, 0.01):
        for prompt in PROMPTS[:2]:
            run(simulation, 500, [prompt])
        widths.append(guesses(simulation.steps[-40:]))
    assert widths[1] < 0.5
    assert min(widths[0], widths[2]) > 3


def test_a_full_batch_stops_drafting_until_it_shrinks(plain, truth):
    simulation = Simulation(plain, draft_for(truth, mostly), row_cost=0.2, free_rows=5)
    params = [greedy(600, logprobs=None)] + [greedy(150, logprobs=None)] * 15
    simulation.llm.generate(PROMPTS, params)
    full = [step for step in simulation.steps if len(step) == 16]
    single = [step for step in simulation.steps if len(step) == 1]
    assert guesses(full[20:]) < 0.3
    assert guesses(single[20:]) > 2


def test_trees_narrow_in_a_long_context_and_widen_in_the_next_short_one(tiny_target):
    llm, prompts = load(tiny_target, max_model_len=4096), random_prompts(4, 3500, 5)
    draft = draft_for(llm.generate(prompts, greedy(300, logprobs=None)), mostly)
    simulation = Simulation(llm, draft, row_cost=0.01)
    simulation.key_cost = 3e-4
    widths = []
    for prompt in prompts:
        run(simulation, 300, [prompt])
        widths.append(guesses(simulation.steps[-30:]))
    assert widths[1] < 2
    assert min(widths[0], widths[2]) > 2 * widths[1] + 0.5


def test_an_always_wrong_draft_stops_within_a_few_rounds(plain, truth):
    draft = draft_for(truth, lambda node: False)
    simulation = Simulation(plain, draft, row_cost=0.08, draft_cost=0.15)
    [reply] = run(simulation, 600)
    assert guesses(simulation.steps[1:8]) > 0
    assert guesses(simulation.steps[20:120]) < 0.15
    assert reply.stats.tokens_per_second > 0.96


def test_a_stopped_draft_resumes_once_it_is_right(plain, truth):
    draft = draft_for(truth, lambda node: node.subject.generated > 200)
    simulation = Simulation(plain, draft, row_cost=0.08, draft_cost=0.15)
    run(simulation, 600)
    assert guesses(simulation.steps[100:200]) < 0.15
    assert len(simulation.steps) < 200 + 400 / 2
    assert guesses(simulation.steps[-12:-2]) > 3


def test_only_the_sequence_that_the_draft_fails_on_backs_off(plain, truth):
    draft = draft_for(truth, lambda node: node.subject.tokens[:4] == PROMPTS[0])
    simulation = Simulation(plain, draft, row_cost=0.05)
    suited, unsuited = run(simulation, 600, PROMPTS[:2])
    together = [step for step in simulation.steps if len(step) == 2][20:-1]
    assert guesses(step[:1] for step in together) > 3
    assert guesses(step[1:] for step in together) < 0.5
    assert suited.stats.acceptance_length > 3 > 1.05 > unsuited.stats.acceptance_length


def test_a_second_best_guess_that_is_often_right_joins_the_tree(plain, truth):
    script = Script(truth)

    def torn(node):
        true = script.after(node)
        return {true: 0.0, true ^ 1: 0.1 if mostly(node) else -0.1}

    [reply] = run(Simulation(plain, FunctionDrafter(torn), row_cost=0.01), 300)
    assert reply.stats.acceptance_length > 2.2  # a chain of best guesses would give 1.3


def test_lookup_alone_copies_a_repeated_text_in_long_runs(plain):
    cycle = TableTarget(plain, lambda token, position: np.arange(288) == (token + 1) % 100)
    llm = driven_by(plain, FixedChain(), target=cycle)
    [reply] = run(Simulation(llm, None, LookupDrafter()), 400, [list(range(100))])
    assert reply.token_ids == list(range(100)) * 4
    assert reply.stats.acceptance_length > 8


def test_a_seed_repeats_whatever_widths_the_clock_leads_to(plain):
    expected = plain.generate(PROMPTS[:3], seeded(100))
    drafted = set()
    for row_cost in (0.002, 0.1, 1.0):
        simulation = Simulation(plain, draft_for(expected, mostly), row_cost=row_cost)
        replies = simulation.llm.generate(PROMPTS[:3], seeded(100))
        assert answers(replies) == answers(expected)
        drafted.add(replies[0].stats.drafted)
    assert len(drafted) == 3


def test_a_request_that_fails_in_any_round_reports_its_own_error(plain):
    for failing in range(1, 25):
        rows = TableTarget(
            plain, lambda _, at, failing=failing: [np.nan if at == failing else 1, 0]
        )
        wrong = FunctionDrafter(lambda node: {1: 3.0, 2: 0.0})
        simulation = Simulation(driven_by(plain, FixedChain(), target=rows), wrong, row_cost=0.1)
        with pytest.raises(PacelineError, match="not finite"):
            run(simulation, 100, [[0]])


@pytest.mark.parametrize(("tokens", "reads"), [(4, False), (60, True)])
def test_a_draft_reads_a_long_prompt_only_for_a_reply_that_can_repay_it(plain, tokens, reads):
    draft, read = FunctionDrafter(lambda node: {0: 0.0}), []
    draft.rows_needed = lambda node: 1 if node.parent else len(node.subject.tokens)
    draft.read_prompt = read.append
    run(Simulation(plain, draft), tokens, random_prompts(200))
    assert bool(read) == reads


def test_no_guess_delays_a_prompt(plain, truth):
    simulation = Simulation(plain, draft_for(truth, lambda node: True), row_cost=0.001)
    planner = simulation.llm.engine.speculator
    stream = simulation.llm.stream(PROMPTS[0], greedy(400, logprobs=None))
    for _ in range(20):
        next(stream)
    running = simulation.llm.engine.scheduler.running
    [beside], [alone] = planner.propose(running, prompt_rows=2), planner.propose(running, 0)
    stream.close()
    assert len(beside.tree.nodes) == 1 < len(alone.tree.nodes)
