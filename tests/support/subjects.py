"""Asking a drafter questions directly, and listening to those that the engine asks."""

from dataclasses import dataclass, field

from paceline.backends.batch import Place
from paceline.drafting.tree import Node


@dataclass(eq=False)
class Text:
    """A drafter's subject that no engine holds."""

    tokens: list
    pages: list = field(default_factory=list)
    page_keys: list = field(default_factory=list)
    room: int = 100

    @property
    def place(self):
        return Place(self.pages)


def as_dict(guesses):
    """{token: score}, or None."""
    return guesses and dict(zip(*(part.tolist() for part in guesses.scores), strict=True))


def after(drafter, subject, path=()):
    """The guesses at the end of a path, having asked about each node on the way."""
    node = Node.root(subject)
    [guesses] = drafter.guess([node])
    for token in path:
        node = Node(subject, token, node)
        [guesses] = drafter.guess([node])
    return guesses


def overheard(llm, prompts, params):
    """The replies of an `LLM` with a fixed chain, and the draft's scores by the text before."""
    drafter, scores = llm.engine.speculator.drafter, {}
    guess = drafter.guess

    def recorded(nodes):
        answers = guess(nodes)
        for node, guesses in zip(nodes, answers, strict=True):
            text = node.recent_tokens(len(node.subject.tokens) + node.depth)
            scores[tuple(text), node.depth] = as_dict(guesses)
        return answers

    drafter.guess = recorded
    try:
        return llm.generate(prompts, params), scores
    finally:
        del drafter.guess
