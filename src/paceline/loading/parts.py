"""What one engine is made of. Headers are enough to hold it, to measure it and to vary it."""

from dataclasses import dataclass, replace
from typing import Self

from paceline.backends.base import Backend
from paceline.checkpoint.formats import Quantization
from paceline.loading.draft_choice import DraftChoice
from paceline.loading.drafts import DEFAULT_WIDTH
from paceline.loading.options import Options
from paceline.models.decoder import Decoder
from paceline.models.decoder_weights import decoder_weights
from paceline.models.weights import Weights
from paceline.parallel.exchange import Exchange
from paceline.parallel.splitting import split_target


@dataclass(frozen=True)
class Parts:
    options: Options
    backend: Backend
    weights: Weights[Decoder]
    choice: DraftChoice
    exchange: Exchange | None  # set if the model is shared between ranks

    @property
    def matrix_count(self) -> int:
        """Of those still to be read."""
        draft = self.choice.draft
        return (0 if self.weights.loaded else len(self.weights.matrices)) + (
            draft.matrices if draft else 0
        )

    @property
    def chain_width(self) -> int | None:
        """None leaves the guesses to the planner."""
        (draft, lookup), config = self.choice, self.options.speculative_config
        if not (draft or lookup):
            return 0
        if not config.fixed:
            return None
        return draft.width if draft else config.num_speculative_tokens or DEFAULT_WIDTH

    def split(self) -> None:
        """Cuts the weights, in place, to this rank's part."""
        if self.exchange:
            split_target(self.weights, self.exchange)
            if self.choice.draft:
                self.choice.draft.split(self.exchange)

    def quantized(self, quantization: Quantization) -> Self:
        """As they would be with that option, on which the draft's formats depend too."""
        weights, (draft, lookup) = decoder_weights(self.weights.checkpoint), self.choice
        weights.set_format(quantization)
        choice = DraftChoice(draft and draft.beside(weights), lookup)
        other = replace(self, weights=weights, choice=choice)
        other.split()
        return other
