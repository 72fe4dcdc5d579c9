"""Matches a DFlash draft with its checkpoint."""

import torch

from paceline.checkpoint.source import Checkpoint
from paceline.models.config import DecoderConfig
from paceline.models.dflash import DFlash
from paceline.models.dflash_config import DFlashConfig
from paceline.models.weights import Weights


def dflash_weights(checkpoint: Checkpoint, target: DecoderConfig) -> Weights[DFlash]:
    config = DFlashConfig.parse(checkpoint.config, checkpoint.name)
    config.check_fits(target, checkpoint.name)
    with torch.device("meta"):
        model = DFlash(config)
    return Weights(model, checkpoint)
