"""Plays many conversations at once through the engine's step loop, and collects the answers."""

from collections.abc import Iterator
from typing import NamedTuple

from paceline.engine.sequence import Sequence
from paceline.training.conversations import Script
from paceline.training.errors import TrainingError
from paceline.training.examples import Example
from paceline.training.recording import RecordingLLM, RecordingTarget, Top

_MOST_FRUITLESS = 500  # conversations in a row


class _Playing(NamedTuple):
    script: Script
    is_answer: bool
    tops: list[Top]  # for each token so far


def play(
    llm: RecordingLLM, target: RecordingTarget, scripts: Iterator[Script]
) -> Iterator[Example]:
    """The examples, as they finish. While nobody asks for one, the engine rests."""
    playing: dict[Sequence, _Playing] = {}
    fruitless = 0

    def advance(script: Script, reply: list[int] | None) -> None:
        try:
            request = next(script) if reply is None else script.send(reply)
        except StopIteration:
            return
        if len(request.prompt) < llm.max_model_len:  # a conversation ends with the context
            playing[llm.submit(request)] = _Playing(script, request.is_answer, [])

    while True:
        while len(playing) < llm.engine.scheduler.most_running and (script := next(scripts, None)):
            if (fruitless := fruitless + 1) > _MOST_FRUITLESS + len(playing):
                raise TrainingError(
                    f"{_MOST_FRUITLESS} conversations in a row gave no answer of two tokens or "
                    "more. Check that `paceline generate` gets replies from this model, and that "
                    "--max-model-len leaves room for them."
                )
            advance(script, None)
        if not playing:
            return
        llm.engine.step()
        examples = []
        for sequence, (script, is_answer, tops) in list(playing.items()):
            if sequence.generated > len(tops):
                tops.append(target.tops[sequence])
            if sequence.finished:
                del playing[sequence]
                advance(script, sequence.completion().token_ids)
                if is_answer and len(tops) > 1:
                    examples.append(target.example(sequence, tops))
                    fruitless = 0
        yield from examples
