"""Drafts and targets whose every answer the test decides, and a way to put them behind an `LLM`."""

import copy
import time

import numpy as np
import torch

from paceline.backends.batch import MAX_TREE_NODES, Batch
from paceline.drafting.base import Guesses
from paceline.drafting.tree import Node, Tree
from paceline.engine.engine import Engine
from paceline.engine.pages import PagePool
from paceline.engine.speculation import FixedChain, Proposal
from paceline.engine.target import Logits
from paceline.sampling.filters import Scores


def scores_of(logits):
    """From {token: logit}."""
    return Scores(np.array(list(logits)), np.array(list(logits.values()), np.float32))


class FunctionDrafter:
    """Answers a node with `logits_after(node)`: {token: logit}, or None."""

    def __init__(self, logits_after):
        self.logits_after = logits_after

    def rows_needed(self, node):
        return 1

    def guess(self, nodes):
        return [found and Guesses(scores_of(found)) for found in map(self.logits_after, nodes)]

    def read_prompt(self, subject):
        pass

    def forget(self, subject):
        pass


class TableTarget:
    """A target with no memory, whose row is `logits_after(token, position)`."""

    def __init__(self, llm, logits_after):
        self.limits, self.caches = llm.engine.target.limits, llm.engine.target.caches
        self.logits_after = logits_after

    def run(self, batch):
        inputs = batch.row_fields[[Batch.TOKEN, Batch.POSITION]][:, batch.outputs].T.tolist()
        rows = torch.from_numpy(np.array([self.logits_after(*row) for row in inputs], np.float32))
        return Logits(rows, *rows.max(dim=1, keepdim=True))

    def keep(self, paths):
        pass


class Script:
    """Knows how the prompts of some finished replies go on."""

    def __init__(self, replies):
        self.texts = {
            tuple(reply.prompt_token_ids): reply.prompt_token_ids + reply.token_ids
            for reply in replies
        }

    def after(self, node):
        """The true token at the position after the node; 0 beyond the end."""
        subject = node.subject
        text = self.texts[tuple(subject.tokens[: subject.prompt_length])]
        position = len(subject.tokens) + node.depth
        return text[position] if position < len(text) else 0


def scripted_chain(replies, right, width):
    """A chain of `width` guesses a round, of which exactly the first `right` are true."""
    script = Script(replies)
    return FixedChain(
        FunctionDrafter(lambda node: {script.after(node) ^ (node.depth >= right): 0.0}), width
    )


class RandomTrees(FixedChain):
    """Trees of any shape, with the true path scattered among wrong branches."""

    def __init__(self, replies, seed, nodes=MAX_TREE_NODES):
        super().__init__(width=nodes - 1)
        self.script, self.random = Script(replies), np.random.default_rng(seed)

    def propose(self, sequences, prompt_rows):
        return [Proposal(self._tree(sequence)) for sequence in sequences]

    def _tree(self, sequence):
        tree = Tree(true_end := Node.root(sequence))
        for _ in range(self.random.integers(self.reserved_rows)):
            if extends := self.random.random() < 0.2:
                parent, token = true_end, self.script.after(true_end)
            else:
                parent = tree.nodes[self.random.integers(len(tree.nodes))]
                token = self.script.after(parent) ^ int(self.random.integers(1, 32))
            if parent.depth < sequence.room and (tree.rows[parent], token) not in tree.children:
                tree.add(Node(sequence, token, parent))
                true_end = tree.nodes[-1] if extends else true_end
        return tree


def driven_by(llm, speculator, pages=None, clock=time.perf_counter, target=None):
    """A twin of `llm` with another speculator. It takes over the cache, and forgets its content."""
    llm.reset_prefix_cache()
    twin, old = copy.copy(llm), llm.engine.pool
    pool = PagePool(pages or old.size, pages or old.size, old.windows, old.states)
    twin.engine = Engine(target or llm.engine.target, pool, speculator, clock)
    return twin
