"""What a sequence, or a whole engine, has done since it started."""

from collections import Counter
from dataclasses import dataclass, field

from paceline.drafting.tree import Tree


@dataclass
class Tally:
    rounds: int = 0  # one for each decoding sequence in each step
    # Guesses that the target checked, and those that stood, by position from zero.
    drafted_per_position: Counter[int] = field(default_factory=Counter)
    accepted_per_position: Counter[int] = field(default_factory=Counter)

    @property
    def drafted(self) -> int:
        return self.drafted_per_position.total()

    @property
    def accepted(self) -> int:
        return self.accepted_per_position.total()

    def count_round(self, tree: Tree, accepted: int) -> None:
        self.rounds += 1
        for node in tree.nodes[1:]:
            self.drafted_per_position[node.depth - 1] += 1
        for position in range(accepted):
            self.accepted_per_position[position] += 1


@dataclass
class Counters(Tally):
    """A sequence's rounds are added when it leaves."""

    steps: int = 0
    prompt_tokens: int = 0  # of requests that have had their first token
    cached_tokens: int = 0  # of those, taken from the prefix cache
    generated_tokens: int = 0
    preemptions: int = 0

    def add(self, tally: Tally) -> None:
        self.rounds += tally.rounds
        self.drafted_per_position.update(tally.drafted_per_position)
        self.accepted_per_position.update(tally.accepted_per_position)
