"""An `LLM` that keeps the taps and the likeliest tokens of the rows that it computes."""

from collections.abc import Callable
from collections.abc import Sequence as Items
from itertools import compress

import torch
from torch import Tensor

from paceline.backends.base import Ops
from paceline.backends.batch import PAGE_SIZE, Batch, slot_of
from paceline.engine.sequence import Sequence
from paceline.engine.target import Logits, Step, TapReader, Target
from paceline.llm import LLM
from paceline.models.decoder import Decoder
from paceline.training.examples import Example
from paceline.training.prompting import Request

Top = tuple[Tensor, Tensor]  # a row's likeliest tokens, and their logits


class RecordingTarget(Target):
    """Files each row's taps under its cache slot, so a prefix-cache hit finds them too."""

    def __init__(self, plain: Target, model: Decoder, tap_layers: Items[int], top: int) -> None:
        self.model, self.tap_layers, self.top = model, tap_layers, min(top, model.config.vocab_size)
        [cache] = plain.caches
        super().__init__(model, plain.backend, cache, plain.limits)
        slots, width = cache.room.pages * PAGE_SIZE, len(tap_layers) * model.config.hidden_size
        # BF16, since a residual stream can pass FP16's range.
        self.taps = torch.empty((slots, width), dtype=torch.bfloat16, device=self.backend.device)
        # Of the last step only. A sequence gives up its pages in the step that finishes it.
        self.pages: dict[Sequence, Items[int]] = {}
        self.tops: dict[Sequence, Top] = {}

    def _compile(self, logits_graph: Callable[[Ops], Tensor], reader: TapReader | None) -> None:
        """With a graph of its own, since that one keeps the taps to itself."""

        def graph(ops: Ops) -> Items[Tensor]:
            hidden, taps = self.model(ops, self.caches[0].layers, self.tap_layers)
            logits = self.model.lm_head(ops, hidden)
            return logits, *ops.top_k(logits, self.top), ops.concat(taps)

        self.program = self.backend.compile(graph, self.limits)

    def run(self, batch: Step) -> Logits:
        logits, values, tokens, taps = self.program(batch)
        self.taps[torch.from_numpy(batch.row_fields[Batch.SLOT])] = taps.bfloat16()
        sequences = [sequence for sequence, _ in (*batch.trees, *batch.chunks)]
        self.pages = {sequence: sequence.place.pages for sequence in sequences}
        answered = compress(sequences, (span.outputs for span in batch.spans))
        tops = zip(tokens.clone(), values.clone(), strict=True)
        self.tops = dict(zip(answered, tops, strict=True))
        return Logits(logits, values[:, :1], tokens[:, :1])

    def example(self, sequence: Sequence, tops: Items[Top]) -> Example:
        """For a sequence that the last step finished."""
        tokens, pages = sequence.tokens, self.pages[sequence]
        slots = [slot_of(pages, index) for index in range(len(tokens) - 1)]
        top_tokens, top_logits = (torch.stack(column) for column in zip(*tops, strict=True))
        return Example(tokens, self.taps[torch.tensor(slots)], top_tokens, top_logits)


class RecordingLLM(LLM):
    """Load it with no draft, and call `record` before the first request."""

    def record(self, tap_layers: Items[int], top: int) -> RecordingTarget:
        self.reset_prefix_cache()  # its pages have no features on file
        target = RecordingTarget(self.engine.target, self.loader.weights.model, tap_layers, top)
        self.engine.target = target
        return target

    def submit(self, request: Request) -> Sequence:
        sequence = self.requests.sequence(request.prompt, request.params)
        self.engine.add(sequence)
        return sequence
