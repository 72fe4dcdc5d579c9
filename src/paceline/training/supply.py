"""Keeps the trainer in examples: a held-out set, and a buffer that is topped up in bursts."""

from collections.abc import Callable, Sequence
from itertools import count, islice
from random import Random

import numpy as np

from paceline.training.compute import torch_threads
from paceline.training.conversations import Conversations
from paceline.training.errors import TrainingError
from paceline.training.examples import Anchored, Example, ExampleBuffer
from paceline.training.generation import play
from paceline.training.recipe import Recipe
from paceline.training.recording import RecordingLLM


class Supply:
    def __init__(
        self,
        llm: RecordingLLM,
        conversations: Conversations,
        tap_layers: Sequence[int],
        recipe: Recipe,
        stream: str,
    ) -> None:
        """The same `stream` gives the same training conversations."""
        self.llm, self.conversations, self.recipe = llm, conversations, recipe
        self.target = llm.record(tap_layers, recipe.label_tokens)
        memory = recipe.buffer_memory_share * llm.loader.backend.available_memory()
        capacity = min(recipe.buffer_tokens, int(memory) // self.target.taps[0].nbytes)
        self.buffer = ExampleBuffer(capacity, llm.loader.config.vocab_size)
        scripts = (conversations.training(Random(f"{stream} {index}")) for index in count())
        self.examples = play(llm, self.target, scripts)
        self.credit = 0.0  # anchors that may be trained before the data has been used enough

    def held_out(self) -> list[Example]:
        """The same at every start. Call it before `top_up` has put requests in the engine."""
        scripts = (self.conversations.held_out(Random(f"held out {index}")) for index in count())
        with torch_threads(1):
            examples = list(
                play(self.llm, self.target, islice(scripts, self.recipe.held_out_answers))
            )
        if not examples:
            raise TrainingError(
                "The model gave no answer of two tokens or more. Check that `paceline generate` "
                "gets replies from it, and that --max-model-len leaves room for them."
            )
        return examples

    def top_up(self, steps_ahead: float, on_example: Callable[[Example], object]) -> None:
        """Generates for that many steps, once half of them are uncovered: the engine and PyTorch
        then each have the cores for a long stretch.
        """
        wanted = max(1.0, steps_ahead) * self.recipe.anchors
        if self.credit >= wanted / 2:
            return
        with torch_threads(1):
            while self.credit < wanted:
                example = next(self.examples)
                self.buffer.add(example)
                self.credit += self.recipe.reuse * len(example.anchors)
                on_example(example)

    def draw(self, random: np.random.Generator) -> list[Anchored]:
        drawn = self.buffer.draw(self.recipe.anchors, self.recipe.anchor_share, random)
        self.credit -= sum(len(each.anchors) for each in drawn)
        return drawn
