import pytest

from paceline.bench.builtin_prompts import WARM_UP_PROMPT, builtin_prompts
from paceline.bench.errors import BenchError
from paceline.bench.workload import batch_task, make_batches, select_prompts
from paceline.text.prompt_file import Prompt

PROMPTS = [Prompt.from_text(str(index), task) for index, task in enumerate("abcab")]


def test_the_limit_applies_after_the_tasks():
    assert select_prompts(PROMPTS, [], None) == PROMPTS
    assert select_prompts(PROMPTS, ["b", "c"], 2) == PROMPTS[1:3]


def test_an_unknown_task_is_refused_with_the_known_ones():
    with pytest.raises(BenchError, match=r"'z'.*\['a', 'b', 'c'\]"):
        select_prompts(PROMPTS, ["a", "z"], None)


def test_every_batch_is_full():
    assert make_batches(PROMPTS, 3) == [PROMPTS[:3], [*PROMPTS[3:], PROMPTS[0]]]
    with pytest.raises(BenchError, match="--streams 6"):
        make_batches(PROMPTS, 6)


def test_a_batch_has_a_task_only_if_its_prompts_share_one():
    assert batch_task([PROMPTS[0], PROMPTS[3]]) == "a"
    assert batch_task(PROMPTS[:2]) == "mixed"


def test_the_builtin_prompts_fill_sixteen_streams_without_the_warm_up():
    texts = {prompt.messages[0]["content"] for prompt in [*builtin_prompts(), WARM_UP_PROMPT]}
    assert len(texts) == 17


def test_the_edit_task_holds_a_file_of_100_lines():
    for prompt in select_prompts(builtin_prompts(), ["edit"], None):
        file = prompt.messages[0]["content"].split("```python\n")[1].removesuffix("```")
        assert len(file.splitlines()) == 100
