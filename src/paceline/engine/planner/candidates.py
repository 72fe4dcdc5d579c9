"""Nodes with odds, and the price of the rows that would verify them."""

from collections.abc import Callable, Mapping
from collections.abc import Sequence as Items
from typing import Self

from paceline.backends.batch import MAX_TREE_NODES
from paceline.drafting.tree import Node
from paceline.engine.planner.odds import Bias, Features, Logistic, is_drafts_own
from paceline.engine.sequence import Sequence

_MOST_CERTAIN = 0.99  # of a node's children together
_TOO_DEAR = 0.9  # tokens for a row
_MARGIN = 1.1  # on prices: what looks just worth it was more often misjudged upwards than down


class Record:
    """What the planner has learned of one sequence."""

    def __init__(self, reaches: Items[float]) -> None:
        self.draft_bias, self.lookup_bias = Bias(), Bias()
        self.reaches = list(reaches)  # of the draft's best, second best, ... node, on average
        self.idle_rounds = 0
        self.length = 0  # its tokens when this round began


class Candidate(Node):
    __slots__ = ("children", "drafted", "features", "judge", "odds", "reach", "record", "sequence")

    def __init__(
        self, sequence: Sequence, record: Record, token: int, parent: Self | None = None
    ) -> None:
        super().__init__(sequence, token, parent)
        self.sequence, self.record = sequence, record
        self.odds = self.reach = 1.0  # if its parent is right; and with no such condition
        self.features: Features = ()
        self.children: list[Candidate] | None = None
        self.judge: tuple[Logistic, Bias] | None = None  # what gave the children their odds
        self.drafted = False  # whether the draft was asked what follows

    @property
    def is_forced(self) -> bool:
        """Whether the grammar has settled what follows."""
        return bool(self.children) and self.judge is None

    @property
    def can_branch(self) -> bool:
        return self.children is None and self.depth < min(self.sequence.room, MAX_TREE_NODES - 1)

    def branch(self, guesses: Mapping[int, Features], model: Logistic, bias: Bias) -> None:
        """Gives the node these children, in place of any that it had."""
        self.judge, self.children = (model, bias), []
        if not guesses:
            return
        odds = [model.odds(features, bias) for features in guesses.values()]
        share = self.reach * min(1.0, _MOST_CERTAIN / (sum(odds) or 1.0))
        for (token, features), own in zip(guesses.items(), odds, strict=True):
            child = Candidate(self.sequence, self.record, token, self)
            child.features, child.odds, child.reach = features, own, share * own
            child.source = "draft" if is_drafts_own(features) else "lookup"
            self.children.append(child)

    def force(self, token: int) -> None:
        """Gives the node the one child that its grammar allows. There is nothing to learn here."""
        child = Candidate(self.sequence, self.record, token, self)
        child.reach, child.source, self.children = self.reach, "grammar", [child]

    def settle(self, token: int) -> "Candidate | None":
        """Learns from the token that did follow this node, and returns that child."""
        right = None
        for child in self.children or ():
            if self.judge:
                model, bias = self.judge
                model.learn(child.features, bias, child.odds, child.token == token)
            if child.token == token:
                right = child
        return right


class Market:
    """What further rows of this step cost, in tokens."""

    def __init__(self, seconds: Callable[[int], float], most: int, rate: float) -> None:
        """`seconds(n)` is the step's time with n guesses, and `rate` is in tokens a second."""
        self.seconds, self.most, self.rate = seconds, most, rate
        self.plain = seconds(0)
        self.prices: list[float] = []

    def is_too_dear(self, guesses: int) -> bool:
        """Whether that many, even if all but certain, would not repay the looking for them."""
        price = (self.seconds(guesses) - self.plain) * self.rate * _MARGIN
        return price > _TOO_DEAR * guesses

    def best(self, reaches: Items[float]) -> tuple[int, float]:
        """How many of these nodes, which come likeliest first, to verify; and the profit."""
        for count in range(len(self.prices) + 1, min(len(reaches), self.most) + 1):
            self.prices.append((self.seconds(count) - self.plain) * self.rate * _MARGIN)
        count, profit, tokens = 0, 0.0, 0.0
        for index, (reach, price) in enumerate(zip(reaches, self.prices, strict=False)):
            tokens += reach
            if tokens - price > profit:
                count, profit = index + 1, tokens - price
        return count, profit
