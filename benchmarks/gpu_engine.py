"""An `LLM` over the random models, with a draft whose acceptance is scripted."""

import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from gpu_models import Pair, RandomCheckpoint
from torch import Tensor

from paceline import LLM, SamplingParams
from paceline.backends.batch import Batch
from paceline.backends.cuda.ops import CudaOps
from paceline.checkpoint.source import Checkpoint


class Reply(NamedTuple):
    """A greedy reply and its timings."""

    tokens: list[int]  # with the prompt
    prefill_seconds: float
    tokens_per_second: float
    acceptance_length: float

    @property
    def round_seconds(self) -> float:
        return self.acceptance_length / self.tokens_per_second


def load_random(
    load: Callable[..., LLM], pair: Pair, device: torch.device, nvfp4: bool, **options: Any
) -> LLM:
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = {
            "target": RandomCheckpoint(pair.target, Path(folder), device, nvfp4),
            "draft": RandomCheckpoint(pair.draft, Path(folder), device),
        }
        with patch.object(Checkpoint, "open", lambda name, *_, **__: checkpoints[name]):
            return load("target", "draft", max_num_seqs=1, **options)


def script_acceptance(llm: LLM, truth: Sequence[int], accepted: int) -> None:
    """The draft does all its work; then, within the round, its first guesses are made right."""
    whole_round = llm.engine.target.round
    draft, coming = whole_round.draft, torch.tensor(truth, device=llm.loader.backend.device)

    def graph(ops: CudaOps) -> Sequence[Tensor]:
        candidates, scores = ops.run(draft.graph)
        positions = ops.batch.lines[Batch.POSITION, 1 : 1 + accepted]
        candidates[:accepted, 0] = coming.index_select(0, positions)
        scores[:accepted, :: candidates.shape[1]].fill_(1e9)
        return candidates, scores

    whole_round.draft = draft._replace(graph=graph)


def generate(llm: LLM, prompt: Sequence[int], count: int, repeats: int) -> Reply:
    """The medians of some greedy replies, after one that warms up."""
    params, replies = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True), []
    for _ in range(1 + repeats):
        llm.reset_prefix_cache()
        replies += llm.generate(list(prompt), params)
    figures = "time_to_first_token", "tokens_per_second", "acceptance_length"
    timed = [reply.stats for reply in replies[-max(repeats, 1) :]]
    medians = (statistics.median(getattr(stats, name) for stats in timed) for name in figures)
    return Reply([*prompt, *replies[-1].token_ids], *medians)
