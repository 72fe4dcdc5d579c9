"""One answer with the target's features, and the bounded buffer in which such answers live."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


@dataclass(eq=False)
class Example:
    tokens: list[int]  # the prompt, then the answer
    taps: Tensor  # [tokens - 1, taps * hidden]; the last token never went through the target
    top_tokens: Tensor  # [answer, K]: the target's likeliest, for each token of the answer
    top_logits: Tensor  # [answer, K]
    draws: int = 0

    @property
    def answer_start(self) -> int:
        return len(self.tokens) - len(self.top_tokens)

    @property
    def anchors(self) -> range:
        """Where a block can start and still have something to guess."""
        return range(self.answer_start, len(self.tokens) - 1)


class Anchored(NamedTuple):
    example: Example
    anchors: list[int]  # rising
    # [anchors, masks]: the odds with which each masked row was kept, or zero if it was cut off.
    kept: Tensor | None = None

    def row_odds(self, block_size: int) -> Tensor:
        return torch.ones(len(self.anchors), block_size - 1) if self.kept is None else self.kept


class ExampleBuffer:
    """Holds the newest examples, up to a number of tokens."""

    def __init__(self, capacity: int, vocab_size: int) -> None:
        self.capacity = capacity
        self.examples: deque[Example] = deque()
        self.tokens = 0
        self.label_counts = torch.zeros(vocab_size)  # over every example so far

    def add(self, example: Example) -> None:
        self.examples.append(example)
        self.tokens += len(example.tokens)
        labels = example.top_tokens.flatten().cpu()
        self.label_counts.index_add_(0, labels, torch.ones(len(labels)))
        while self.tokens > self.capacity and len(self.examples) > 1:
            self.tokens -= len(self.examples.popleft().tokens)

    def draw(self, count: int, share: float, random: np.random.Generator) -> list[Anchored]:
        """`count` random anchors, taking `share` of those of each example drawn."""
        examples = list(self.examples)
        # Without this the first examples, which have the buffer to themselves, get memorized.
        weights = 1 / np.array([1.0 + example.draws for example in examples]) ** 2
        order = np.argsort(random.exponential(size=len(examples)) / weights)
        drawn = []
        for example in (examples[index] for index in order):
            taken = min(count, max(1, round(share * len(example.anchors))))
            anchors = random.choice(example.anchors, taken, replace=False)
            drawn.append(Anchored(example, sorted(anchors.tolist())))
            example.draws += 1
            if not (count := count - taken):
                break
        return drawn
