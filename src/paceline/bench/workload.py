"""Chooses the prompts of a run and groups them into batches."""

from collections.abc import Collection, Sequence

from paceline.bench.errors import BenchError
from paceline.text.prompt_file import Prompt

MIXED_TASK = "mixed"


def select_prompts(
    prompts: Sequence[Prompt], tasks: Collection[str], limit: int | None
) -> list[Prompt]:
    """The first `limit` prompts of the given tasks. No tasks means all of them."""
    known = list(dict.fromkeys(prompt.task for prompt in prompts))
    for task in tasks:
        if task not in known:
            raise BenchError(f"No prompt has the task {task!r}. Give --task one of {known}.")
    return [prompt for prompt in prompts if not tasks or prompt.task in tasks][:limit]


def make_batches(prompts: Sequence[Prompt], streams: int) -> list[list[Prompt]]:
    """Batches of exactly `streams` prompts. The last is filled up with the first prompts."""
    if streams > len(prompts):
        raise BenchError(
            f"--streams {streams} needs as many prompts, and the run has {len(prompts)}. "
            "Lower --streams, or select more prompts."
        )
    looped = [*prompts, *prompts]
    return [looped[start : start + streams] for start in range(0, len(prompts), streams)]


def batch_task(batch: Sequence[Prompt]) -> str:
    tasks = {prompt.task for prompt in batch}
    return tasks.pop() if len(tasks) == 1 else MIXED_TASK
