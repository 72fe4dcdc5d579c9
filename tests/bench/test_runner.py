from dataclasses import dataclass

from paceline.bench.builtin_prompts import WARM_UP_PROMPT
from paceline.bench.records import Reply, Sampling
from paceline.bench.runner import run_trials, warm_up
from paceline.text.prompt_file import Prompt

SAMPLING = Sampling(max_tokens=8, temperature=0.0, seed=0)


@dataclass
class Recorder:
    name: str
    calls: list

    def answer(self, prompts, sampling):
        self.calls.append((self.name, prompts))
        return [Reply(self.name, 1, 0.0, 0, 0.0) for _ in prompts]


def test_the_order_rotates_from_batch_to_batch_and_from_repeat_to_repeat():
    calls = []
    batches = [[Prompt.from_text(text)] for text in "xyz"]
    contenders = [Recorder(name, calls) for name in "abc"]
    trials = list(run_trials(contenders, batches, SAMPLING, repeats=2))
    assert "".join(name for name, _ in calls) == "abc bca cab bca cab abc".replace(" ", "")
    assert [prompts for _, prompts in calls] == [b for b in batches * 2 for _ in contenders]
    for trial in trials:
        assert [(name, r.text) for name, [r] in trial.replies.items()] == [(n, n) for n in "abc"]


def test_every_contender_warms_up_at_the_full_batch_size():
    calls = []
    warm_up([Recorder(name, calls) for name in "ab"], SAMPLING, streams=2)
    assert calls == [(name, [WARM_UP_PROMPT] * 2) for name in "ab"]
