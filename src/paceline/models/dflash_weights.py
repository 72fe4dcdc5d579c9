"""Matches a DFlash draft with its checkpoint."""

import numpy as np
import torch

from paceline.checkpoint.source import Checkpoint
from paceline.checkpoint.stored import type_name
from paceline.errors import DraftError
from paceline.models.config import DecoderConfig
from paceline.models.dflash import DFlash
from paceline.models.dflash_config import DFlashConfig
from paceline.models.weights import HEAD, Weights

_MUSE_NAMES = {
    "fc.weight": "encoder.fc.weight",
    "hidden_norm.weight": "encoder.output_norm_enc.weight",
}
_OFFSETS = "d2t"  # for each row of a reduced head, its token less its number
_ONLY_FOR_TRAINING = ("t2d", "verifier_lm_head.*", "verifier_norm.*")


def dflash_weights(checkpoint: Checkpoint, target: DecoderConfig) -> Weights[DFlash]:
    config = DFlashConfig.parse(checkpoint.config, checkpoint.name, target)
    if config.layout == "speculators":
        return _speculators_weights(checkpoint, config)
    with torch.device("meta"):
        model = DFlash(config)
    names = _MUSE_NAMES if config.layout == "muse" else {}
    return Weights(model, checkpoint, stored_name=lambda name: names.get(name, name))


def _speculators_weights(checkpoint: Checkpoint, config: DFlashConfig) -> Weights[DFlash]:
    reduced = config.head_size < config.vocab_size
    own_embedding = "embed_tokens.weight" in checkpoint.tensors
    with torch.device("meta"):
        model = DFlash(config, own_embedding, own_head=reduced or HEAD in checkpoint.tensors)
    weights = Weights(model, checkpoint, ignored=(_OFFSETS, *_ONLY_FOR_TRAINING))
    if reduced:
        model.head_tokens = _head_tokens(checkpoint, config)
    return weights


def _head_tokens(checkpoint: Checkpoint, config: DFlashConfig) -> np.ndarray:
    stored, rows = checkpoint.tensors.get(_OFFSETS), config.head_size
    if stored is None:
        fault = "is missing"
    elif stored.shape != (rows,) or stored.dtype not in (torch.int64, torch.int32):
        fault = f"is {type_name(stored.dtype)} {list(stored.shape)}"
    else:
        tokens: np.ndarray = np.arange(rows) + checkpoint.tensor(_OFFSETS).numpy()
        if tokens.min() >= 0 and tokens.max() < config.vocab_size:
            if len(np.unique(tokens)) == rows:
                return tokens
            fault = "names a token twice"
        else:
            fault = "leads outside the vocabulary"
    raise DraftError(
        f"The tensor {_OFFSETS} of {checkpoint.name} {fault}. It should hold {rows} integers: for "
        "each row of the reduced head, its token's id less the row's number. Download or export "
        "the draft again."
    )
