"""Qwen3-8B and a DFlash2 draft of the published geometry, with random weights made on the GPU."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from paceline.checkpoint.source import Checkpoint
from paceline.checkpoint.stored import StoredTensor
from paceline.models.config import DecoderConfig
from paceline.models.decoder import Decoder
from paceline.models.dflash import DFlash
from paceline.models.dflash_config import DFlashConfig
from paceline.models.weights import checkpoint_layout

GEOMETRY = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
TARGET = GEOMETRY | {"architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 36}
DRAFT = GEOMETRY | {
    "architectures": ["DFlash2DraftModel"],
    "num_hidden_layers": 5,
    "num_target_layers": 36,
    "layer_types": ["sliding_attention"] * 5,
    "use_sliding_window": True,
    "sliding_window": 2048,
    "is_causal": False,
    "dflash_config": {
        "block_size": 8,
        "mask_token_id": 151669,
        "target_layer_ids": [1, 9, 17, 25, 33],
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
    },
}


@dataclass(frozen=True)
class RandomTensor(StoredTensor):
    name: str
    device: torch.device

    def read(self, rows: slice | None = None) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(self.name.encode()))
        noise = torch.randn(self.shape, generator=generator, dtype=self.dtype, device=self.device)
        values = noise / self.shape[1] ** 0.5 if len(self.shape) == 2 else 1 + noise / 5
        return values[rows or slice(None)]


class RandomCheckpoint(Checkpoint):
    """Has no weight files: each tensor is drawn when asked for, the same every time."""

    def __init__(self, config: dict[str, Any], device: torch.device) -> None:
        self.name, self.folder, self.config = config["architectures"][0], Path(), config
        self.fingerprint, self.path = f"random-{self.name}", self.folder
        with torch.device("meta"):
            model: nn.Module = (
                DFlash(DFlashConfig.parse(config, self.name))
                if "dflash_config" in config
                else Decoder(DecoderConfig.parse(config, self.name))
            )
        self.tensors = {
            name: RandomTensor(shape, torch.bfloat16, self.folder, name, device)
            for parts in checkpoint_layout(model).values()
            for name, shape in parts.items()
        }
