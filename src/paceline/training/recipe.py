"""The constants of training. None is stored in a run, so a run outlives any change to them."""

from dataclasses import dataclass
from typing import Self

import torch


@dataclass(frozen=True)
class Recipe:
    # Data.
    context_tokens: int = 2048
    answer_tokens: int = 160
    label_tokens: int = 8  # of the target's likeliest, kept for each answer token
    reuse: float = 1.2  # anchors trained for each answer token generated; more get memorized
    lead_steps: int = 64  # how far generation runs ahead, so that a step mixes many answers
    buffer_tokens: int = 200_000
    buffer_memory_share: float = 0.25
    held_out_answers: int = 32
    held_out_tokens: int = 128

    # A step.
    anchors: int = 640
    anchor_share: float = 0.4  # of an answer's tokens, each time that it is drawn
    label_temperature: float = 0.6
    sampled_tokens: int = 768  # in the softmax, beside the step's own labels
    unreached_weight: float = 0.3  # of a row whose predecessor is sure to be guessed wrong
    copying_weight: float = 0.5  # of the loss that steers the copying heads

    # The optimizer.
    matrix_rate: float = 0.006
    kernel_rate: float = 0.002  # of the convolutions' projections, which multiply all the rest
    wired_rate_share: float = 0.15  # for the copying heads, which start out better than the rest
    vector_rate: float = 4e-3
    codebook_rate: float = 8e-3
    shared_codebook_rate: float = 1e-3
    weight_decay: float = 0.05
    adapting_rate_share: float = 0.3  # for a run that began from another draft
    warm_up_steps: int = 10
    decay_share: float = 0.6  # of the run, at its end
    averaged_share: float = 0.05  # of the steps so far, over which the saved weights are averaged

    # Reports.
    measurements: int = 20  # of held-out acceptance, in a run
    measuring_share: float = 0.04  # of the time; beyond it, only the last measurement is made
    save_seconds: float = 120.0

    @classmethod
    def for_device(cls, device: torch.device) -> Self:
        return cls() if device.type == "cpu" else cls(anchors=2048, buffer_tokens=1_000_000)
