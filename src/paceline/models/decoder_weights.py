"""Matches a target with its checkpoint."""

import torch

from paceline.checkpoint.source import Checkpoint
from paceline.models.config import DecoderConfig
from paceline.models.decoder import Decoder
from paceline.models.weights import EMBEDDING, HEAD, Weights


def decoder_weights(checkpoint: Checkpoint) -> Weights[Decoder]:
    config = DecoderConfig.parse(checkpoint.config, checkpoint.name)
    with torch.device("meta"):
        model = Decoder(config)
    ignored: tuple[str, ...] = ("*.rotary_emb.inv_freq",)  # older exports; it follows the config
    if config.tie_word_embeddings and HEAD not in checkpoint.tensors:
        return Weights(model, checkpoint, {HEAD: EMBEDDING}, ignored)
    return Weights(model, checkpoint, ignored=ignored)
