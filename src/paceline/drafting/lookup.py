"""Guesses that the text goes on as it did the last time it ran this way."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from paceline.drafting.base import Guesses
from paceline.drafting.tree import Node, Subject
from paceline.sampling.filters import Scores

_KEY_LENGTHS = (10, 4, 2, 1)  # the longest that has been seen before is used
_OCCURRENCES = 8  # the most recent ones vote
LONGEST_MATCH = 32


class _Index:
    """For each short run of tokens, the positions of the tokens that followed it."""

    def __init__(self) -> None:
        self.followers: defaultdict[int, list[int]] = defaultdict(list)
        self.size = 0

    def extend(self, tokens: list[int]) -> None:
        for length in _KEY_LENGTHS:
            for end in range(max(self.size, length), len(tokens)):
                self.followers[hash(tuple(tokens[end - length : end]))].append(end)
        self.size = len(tokens)

    def find(self, recent: list[int]) -> list[int]:
        for length in _KEY_LENGTHS:
            if found := self.followers.get(hash(tuple(recent[-length:]))):
                return found[-_OCCURRENCES:]
        return []


class LookupDrafter:
    def __init__(self) -> None:
        self.indexes: defaultdict[Subject, _Index] = defaultdict(_Index)

    def rows_needed(self, node: Node) -> int:
        return 0

    def guess(self, nodes: Sequence[Node]) -> list[Guesses | None]:
        return [self._after(node) for node in nodes]

    def read_prompt(self, subject: Subject) -> None:
        self.indexes[subject].extend(subject.tokens)

    def forget(self, subject: Subject) -> None:
        self.indexes.pop(subject, None)

    def _after(self, node: Node) -> Guesses | None:
        """A guess's score is the log of its share of the votes."""
        tokens, index = node.subject.tokens, self.indexes[node.subject]
        if node.parent is None:
            index.extend(tokens)
        recent = node.recent_tokens(LONGEST_MATCH)
        votes: dict[int, int] = {}
        matches: dict[int, int] = {}
        for follower in reversed(index.find(recent)):
            match, limit = 1, min(len(recent), follower)
            while match < limit and tokens[follower - 1 - match] == recent[-1 - match]:
                match += 1
            token = tokens[follower]
            votes[token] = votes.get(token, 0) + match * match
            matches[token] = max(matches.get(token, 0), match)
        if not votes:
            return None
        total = sum(votes.values())
        shares = [math.log(count / total) for count in votes.values()]
        scores = Scores(np.array(list(votes)), np.array(shares, np.float32))
        return Guesses(scores, list(matches.values()))
