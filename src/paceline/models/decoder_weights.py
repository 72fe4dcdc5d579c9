"""Matches a target with its checkpoint."""

import torch

from paceline.checkpoint.source import Checkpoint
from paceline.models.config import DecoderConfig
from paceline.models.decoder import Decoder
from paceline.models.weights import EMBEDDING, HEAD, Weights

_LANGUAGE_MODEL = "model.language_model."
_IGNORED = (
    "*.rotary_emb.inv_freq",  # in older exports; it follows the config
    "mtp.*",  # a model's own draft
    "*.visual.*",  # some trainers save it inside the language model
    "model.vision_*",
)


def decoder_weights(checkpoint: Checkpoint) -> Weights[Decoder]:
    config = DecoderConfig.parse(checkpoint.config, checkpoint.name)
    with torch.device("meta"):
        model = Decoder(config)
    is_tied = config.tie_word_embeddings and HEAD not in checkpoint.tensors
    tied = {HEAD: EMBEDDING} if is_tied else None
    if any(name.startswith(_LANGUAGE_MODEL) for name in checkpoint.tensors):
        return Weights(model, checkpoint, tied, _IGNORED, multimodal_name)
    return Weights(model, checkpoint, tied, _IGNORED)


def multimodal_name(name: str) -> str:
    inner = name.removeprefix("model.")
    return name if inner == name else _LANGUAGE_MODEL + inner
