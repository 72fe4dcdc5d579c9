"""Paceline's step loop over the random models, with a draft whose acceptance is scripted."""

import time
from collections.abc import Sequence as Items
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from gpu_models import DRAFT, TARGET, RandomCheckpoint

from paceline.backends.base import Backend, Limits
from paceline.backends.batch import PAGE_SIZE
from paceline.checkpoint.formats import Quantization
from paceline.checkpoint.matrix import MatrixSource
from paceline.drafting.dflash import DFlashDrafter
from paceline.drafting.tree import Subject
from paceline.engine.engine import Engine
from paceline.engine.pages import PagePool
from paceline.engine.sequence import Sequence
from paceline.engine.speculation import FixedChain
from paceline.engine.target import Target
from paceline.models.cache import Cache, Room
from paceline.models.config import LayerConfig
from paceline.models.decoder_weights import decoder_weights
from paceline.models.dflash_weights import dflash_weights
from paceline.models.head import CandidateHead
from paceline.models.weights import HEAD
from paceline.sampling.params import SamplingParams
from paceline.sampling.sampler import Sampler

GUESSES = 7
LIMITS = Limits(rows=2048, sequences=16, tokens=40960)
PAGES = LIMITS.tokens // PAGE_SIZE


class Reply(NamedTuple):
    """A greedy reply and its timings."""

    tokens: list[int]  # with the prompt
    prefill_seconds: float
    round_seconds: float  # on average
    tokens_per_second: float


class ScriptedDrafter(DFlashDrafter):
    """Does all of a draft's work, and then plants the right tokens among its first guesses."""

    truth: Items[int]
    accepted: int

    def _run(self, subjects: Items[Subject]) -> None:
        super()._run(subjects)
        for subject in subjects:
            candidates, scores = self.blocks[subject]
            coming = self.truth[len(subject.tokens) :][: min(self.accepted, len(candidates))]
            candidates[: len(coming), 0], scores[: len(coming), :, 0] = coming, 1e9


class Contender:
    """The target in one weight format, and engines that run it."""

    def __init__(self, backend: Backend, quantization: Quantization | None) -> None:
        self.backend, self.checkpoint = backend, RandomCheckpoint(TARGET, backend.device)
        weights = decoder_weights(self.checkpoint)
        weights.set_format(quantization)
        self.weight_bytes = sum(map(backend.matrix_bytes, weights.matrices.values()))
        self.model = weights.load(backend)
        self.cache = self._new_cache(self.model.config)
        self.plain = self._engine(FixedChain())

    def speculating(
        self, quantization: Quantization | None, truth: Items[int], accepted: int
    ) -> Engine:
        """A quantized draft also takes its candidates from a 4-bit copy of the head."""
        backend = self.backend
        weights = dflash_weights(RandomCheckpoint(DRAFT, backend.device), self.model.config)
        weights.set_format(quantization)
        draft = weights.load(backend)
        head = CandidateHead(self.model.lm_head.weight)
        if quantization:
            compact = backend.load_matrix(MatrixSource(self.checkpoint, (HEAD,), "q4_0"))
            head = CandidateHead(compact, self.checkpoint.tensor(HEAD))
        cache = self._new_cache(draft.config)
        drafter = ScriptedDrafter(
            "random", draft, self.model.embedding, head, backend, cache, LIMITS, GUESSES
        )
        drafter.truth, drafter.accepted = truth, accepted
        return self._engine(FixedChain(drafter, GUESSES), drafter)

    def _engine(self, chain: FixedChain, drafter: DFlashDrafter | None = None) -> Engine:
        target = Target(self.model, self.backend, self.cache, LIMITS, drafter)
        return Engine(target, PagePool(PAGES, idle_limit=0), chain)

    def _new_cache(self, config: LayerConfig) -> Cache:
        return Cache(self.backend, config, Room(PAGES, PAGES))


def generate(engine: Engine, prompt: Items[int], count: int, repeats: int = 3) -> Reply:
    """The median of some greedy replies, after one that warms up."""
    once = partial(_generate_once, engine, prompt, count)
    tokens = once().tokens
    _, *timings = zip(*(once() for _ in range(repeats)), strict=True)
    return Reply(tokens, *(sorted(values)[repeats // 2] for values in timings))


def _generate_once(engine: Engine, prompt: Items[int], count: int) -> Reply:
    no_text: Any = SimpleNamespace(push=lambda *_: "", finish=lambda: "", stopped=False, text="")
    sampler = Sampler(SamplingParams(temperature=0), prompt, end_tokens=())
    sequence = Sequence(prompt, sampler, no_text, count, time.perf_counter())
    engine.add(sequence)
    while not sequence.finished:
        engine.step()
    stats = sequence.completion().stats
    round_seconds = (sequence.last_token_at - sequence.first_token_at) / max(stats.rounds, 1)
    return Reply(sequence.tokens, stats.time_to_first_token, round_seconds, stats.tokens_per_second)
