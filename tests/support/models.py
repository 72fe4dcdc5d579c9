"""Runs a target, and its draft, on a back end with no engine around them."""

import itertools
import random

import torch

from paceline.backends.batch import PAGE_SIZE, Place, Span
from paceline.checkpoint.source import Checkpoint
from paceline.models.cache import Cache, Room
from paceline.models.decoder_weights import decoder_weights
from paceline.models.dflash_weights import dflash_weights
from paceline.models.head import CandidateHead
from support.ops import LIMITS, every_row, results
from support.tiny import END_OF_TEXT, auto_class, read_json

STATES, RECORDED_ROWS = 8, 128


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(END_OF_TEXT), k=count)


def transformers_model(folder, dtype=torch.float32):
    model = auto_class(read_json(folder / "config.json")["model_type"]).from_pretrained(
        folder, dtype=dtype
    )
    return model.requires_grad_(False)


class TargetRunner:
    """Pages are handed out in a random order, and hold NaN until they are written. So do states."""

    def __init__(self, folder, backend, quantization=None, tokens=2048, tap_layers=()):
        self.backend, self.quantization, self.tap_layers = backend, quantization, tap_layers
        self.limits, self.page_count = LIMITS._replace(tokens=tokens), tokens // PAGE_SIZE
        self.free = random.Random(0).sample(range(self.page_count), self.page_count)
        self.slots = itertools.cycle(range(STATES))
        self.model, self.cache = self._load(decoder_weights(Checkpoint.open(folder)))
        self.program = backend.compile(self._graph, self.limits)

    def new_pages(self, tokens):
        return [self.free.pop() for _ in range(-(-tokens // PAGE_SIZE))]

    def new_place(self, tokens):
        """Room for a new sequence, in a slot of its own while there are `STATES` or fewer."""
        pages, slot = self.new_pages(tokens), next(self.slots)
        if self.cache.states is not None:
            self.cache.states[slot].zero_()
        return Place(pages, pages[::-1], slot)

    def run(self, *spans):
        """The logits of the output rows."""
        return results(self.program, *spans)[0]

    def feed(self, where, tokens, start=0, chunk=LIMITS.rows):
        """The logits after each of the tokens, which stand from position `start` on.

        `where` is a `Place`, or just its pages.
        """
        place = where if isinstance(where, Place) else Place(where)
        spans = [
            every_row(Span.chunk(place, start + at, tokens[at : at + chunk], output=False))
            for at in range(0, len(tokens), chunk)
        ]
        return torch.cat([self.run(span) for span in spans])

    def logits(self, tokens, chunk=LIMITS.rows):
        return self.feed(self.new_place(len(tokens)), tokens, chunk=chunk)

    def _load(self, weights):
        weights.set_format(self.quantization)
        config = weights.model.config
        room = Room(self.page_count, self.page_count, STATES, RECORDED_ROWS)
        cache = Cache(self.backend, config, room)
        if cache.states is not None:
            cache.states.fill_(torch.nan)
        for paged in cache.paged.values():
            paged.fill_(torch.nan)
        return weights.load(self.backend), cache

    def _graph(self, ops):
        hidden, taps = self.model(ops, self.cache.layers, self.tap_layers)
        return self.model.lm_head(ops, hidden), *taps


class DraftRunner(TargetRunner):
    """Each step of the target also writes the draft's context."""

    def __init__(self, target_folder, draft_folder, backend, quantization=None):
        super().__init__(target_folder, backend, quantization)
        weights = dflash_weights(Checkpoint.open(draft_folder), self.model.config)
        self.draft, self.draft_cache = self._load(weights)
        self.tap_layers = self.draft.config.target_layer_ids
        self.program = backend.compile(self._graph_with_context, self.limits)
        self.draft_program = backend.compile(self._draft_graph, self.limits)

    def block(self, tokens, size):
        """Writes the context of all but the last token; returns the block that it anchors."""
        place = self.new_place(len(tokens) + size)
        self.feed(place, tokens[:-1])
        masks = [self.draft.config.mask_token_id] * (size - 1)
        return Span.block(place, len(tokens) - 1, [tokens[-1], *masks])

    def lattice(self, *blocks):
        """The candidates, and their scores."""
        return results(self.draft_program, *blocks)

    def _graph_with_context(self, ops):
        logits, *taps = self._graph(ops)
        self.draft.write_context(ops, taps, self.draft_cache.layers)
        return [logits]

    def _draft_graph(self, ops):
        hidden = self.draft(ops, self.model.embedding, self.draft_cache.layers)
        return self.draft.lattice(ops, hidden, CandidateHead(self.model.lm_head.weight))
