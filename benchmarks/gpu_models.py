"""Published shapes, and DFlash2 drafts of the published geometry, with random weights."""

import sys
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline.backends.cuda.probe import random_weight
from paceline.checkpoint.formats import NVFP4_BLOCK, AnyBlocks, Format
from paceline.checkpoint.source import Checkpoint
from paceline.checkpoint.stored import StoredTensor
from paceline.models.config import DecoderConfig
from paceline.models.decoder import Decoder
from paceline.models.dflash import DFlash
from paceline.models.dflash_config import DFlashConfig
from paceline.models.weights import checkpoint_layout

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.published import QWEN3_8_27B
from support.tiny import write_tokenizer

GUESSES = 7
QWEN3_8B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
# As NVIDIA's export has them. The rest is BF16.
MIXED_FORMATS: dict[str, Format] = {
    **dict.fromkeys(["gate_proj", "up_proj", "down_proj", "lm_head"], "nvfp4"),
    **dict.fromkeys(["q_proj", "k_proj", "v_proj", "o_proj"], "fp8"),
    **dict.fromkeys(["in_proj_qkv", "in_proj_z", "out_proj"], "fp8"),
}


class Pair(NamedTuple):
    target: dict[str, Any]
    draft: dict[str, Any]


def with_draft(target: dict[str, Any], taps: list[int], **changes: Any) -> Pair:
    shared = "vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"
    draft = {name: target[name] for name in shared} | {
        "architectures": ["DFlash2DraftModel"],
        "model_type": "qwen3",
        "num_hidden_layers": len(taps),
        "num_target_layers": target["num_hidden_layers"],
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "layer_types": ["sliding_attention"] * len(taps),
        "use_sliding_window": True,
        "sliding_window": 2048,
        "is_causal": False,
        "dflash_config": {
            "block_size": GUESSES + 1,
            "mask_token_id": target["vocab_size"] - 1,
            "target_layer_ids": taps,
            "conv_kernel_size": 2,
            "conv_group_size": 16,
            "selector_rank": 256,
            "selector_top_k": 16,
        },
    }
    return Pair(target, draft | changes)


HYBRID = QWEN3_8_27B["text_config"] | {"architectures": ["Qwen3_5ForCausalLM"]}
PAIRS = {
    "Qwen3-8B": with_draft(QWEN3_8B, [1, 9, 17, 25, 33]),
    "Qwen3.8-27B": with_draft(HYBRID | {"tie_word_embeddings": False}, [5, 19, 33, 47, 61]),
}


@dataclass(frozen=True)
class RandomTensor(StoredTensor):
    name: str
    device: torch.device

    def read(self, rows: slice | None = None) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(self.name.encode()))
        noise = torch.randn(self.shape, generator=generator, dtype=self.dtype, device=self.device)
        noise = noise[rows or slice(None)]
        return noise / self.shape[-1] ** 0.5 if len(self.shape) > 1 else 1 + noise / 5

    def blocks(self, rows: slice) -> AnyBlocks:
        return random_weight(str(self.format).upper(), self.read(rows).float())[0]


class RandomCheckpoint(Checkpoint):
    """Has no weight files: each tensor is drawn on the device, the same every time."""

    def __init__(
        self, config: dict[str, Any], folder: Path, device: torch.device, nvfp4: bool = False
    ) -> None:
        """`folder` gets a tokenizer."""
        self.name, self.folder, self.config = config["architectures"][0], folder, config
        self.fingerprint, self.path = f"random-{self.name}", folder
        write_tokenizer(folder)
        with torch.device("meta"):
            model: nn.Module = (
                DFlash(DFlashConfig.parse(config, self.name))
                if "dflash_config" in config
                else Decoder(DecoderConfig.parse(config, self.name))
            )

        def tensor(name: str, shape: tuple[int, ...]) -> RandomTensor:
            stored = MIXED_FORMATS.get(name.split(".")[-2]) if nvfp4 else None
            packing = {"format": stored, "block": NVFP4_BLOCK if stored == "nvfp4" else None}
            return RandomTensor(shape, torch.bfloat16, folder, name, device, **packing)

        layout = checkpoint_layout(model).values()
        self.tensors = {
            name: tensor(name, shape) for each in layout for name, shape in each.items()
        }
