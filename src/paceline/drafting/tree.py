"""A tree of guesses. Its root is a sequence's newest token; plain decoding is a root alone."""

from typing import Protocol

from paceline.backends.batch import Place, Span
from paceline.outputs import Source


class Subject(Protocol):
    """What drafting may know of a sequence."""

    tokens: list[int]  # the prompt and the reply so far
    place: Place
    page_keys: list[bytes]  # what identifies the contents of each full page

    @property
    def room(self) -> int:
        """How deep a tree can usefully be."""


class Node:
    __slots__ = ("depth", "parent", "source", "subject", "token")

    def __init__(
        self, subject: Subject, token: int, parent: "Node | None" = None, source: Source = "draft"
    ) -> None:
        self.subject, self.token, self.parent, self.source = subject, token, parent, source
        self.depth: int = parent.depth + 1 if parent else 0

    @classmethod
    def root(cls, subject: Subject) -> "Node":
        return cls(subject, subject.tokens[-1])

    def path(self) -> tuple[int, ...]:
        """The guesses that lead from the root to this node."""
        return (*self.parent.path(), self.token) if self.parent else ()

    def recent_tokens(self, count: int) -> list[int]:
        """The last tokens of the text that ends in this node."""
        path: list[int] = []
        node = self
        while node.parent and len(path) < count:
            path.append(node.token)
            node = node.parent
        path.reverse()
        return self.subject.tokens[len(path) - count :] + path if len(path) < count else path


class Tree:
    """Nodes in the order of their rows: the root first, and each after its parent."""

    def __init__(self, root: Node) -> None:
        self.nodes = [root]
        self.rows = {root: 0}
        self.parents = [-1]
        self.children: dict[tuple[int, int], int] = {}  # (row, token) -> row

    def add(self, node: Node) -> None:
        assert node.parent is not None
        parent = self.rows[node.parent]
        self.rows[node] = self.children[parent, node.token] = len(self.nodes)
        self.nodes.append(node)
        self.parents.append(parent)

    def span(self, skip: int = 0) -> Span:
        subject = self.nodes[0].subject
        tokens = [node.token for node in self.nodes]
        return Span.tree(subject.place, len(subject.tokens) - 1, tokens, self.parents, skip)
