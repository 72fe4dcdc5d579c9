"""Interleaves the contenders, so that a machine's changing load falls on all of them alike."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from paceline.bench.builtin_prompts import WARM_UP_PROMPT
from paceline.bench.contender import Contender
from paceline.bench.records import Sampling, Trial
from paceline.bench.workload import batch_task
from paceline.text.prompt_file import Prompt

_WARM_UP_TOKENS = 32


def warm_up(contenders: Sequence[Contender], sampling: Sampling, streams: int) -> None:
    """Compiles kernels and pages weights in, on a prompt that is never timed."""
    short = replace(sampling, max_tokens=min(sampling.max_tokens, _WARM_UP_TOKENS))
    for contender in contenders:
        contender.answer([WARM_UP_PROMPT] * streams, short)


def run_trials(
    contenders: Sequence[Contender],
    batches: Sequence[Sequence[Prompt]],
    sampling: Sampling,
    repeats: int,
) -> Iterator[Trial]:
    for repeat in range(repeats):
        for index, batch in enumerate(batches):
            # Adding the repeat gives each batch another order every time it comes round.
            first = (index + repeat) % len(contenders)
            order = [*contenders[first:], *contenders[:first]]
            replies = {contender.name: contender.answer(batch, sampling) for contender in order}
            in_given_order = {contender.name: replies[contender.name] for contender in contenders}
            yield Trial(batch_task(batch), index, repeat, in_given_order)
