"""Guesses that the text goes on as it did the last time it ran this way."""

import math
from array import array
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from paceline.drafting.base import Guesses
from paceline.drafting.tree import Node, Subject
from paceline.sampling.filters import Scores

_KEY_LENGTHS = (10, 4, 2, 1)  # the longest that has been seen before is used
_OCCURRENCES = 8  # the most recent ones vote
LONGEST_MATCH = 32


class _Runs:
    """Where the runs of tokens of one length end, each linked to the last one like it."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.latest: dict[int, int] = {}  # by a run's hash
        self.earlier = array("i", [0] * length)  # by where a run ends; 0 if it is the first

    def extend(self, tokens: list[int]) -> None:
        for end in range(len(self.earlier), len(tokens)):
            key = hash(tuple(tokens[end - self.length : end]))
            self.earlier.append(self.latest.get(key, 0))
            self.latest[key] = end

    def followers(self, recent: list[int]) -> list[int]:
        """The positions of the tokens that followed this run, latest first."""
        found: list[int] = []
        end = self.latest.get(hash(tuple(recent[-self.length :])))
        while end and len(found) < _OCCURRENCES:
            found.append(end)
            end = self.earlier[end]
        return found


class _Index:
    def __init__(self) -> None:
        self.runs = [_Runs(length) for length in _KEY_LENGTHS]

    def extend(self, tokens: list[int]) -> None:
        for runs in self.runs:
            runs.extend(tokens)

    def find(self, recent: list[int]) -> list[int]:
        for runs in self.runs:
            if found := runs.followers(recent):
                return found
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
        for follower in index.find(recent):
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
