"""Writes the first layers of a large model, with random BF16 weights under the published names.

python benchmarks/random_checkpoint.py qwen|muse FOLDER [LAYERS]

The vocabulary shrinks with the depth, so the head keeps its share of the weights.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from paceline.models.config import DecoderConfig
from paceline.models.decoder import Decoder
from paceline.models.decoder_weights import multimodal_name
from paceline.models.weights import checkpoint_layout

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.published import MUSE_30B, QWEN3_8_27B
from support.tiny import EOS, write_tokenizer

MODELS = {"qwen": QWEN3_8_27B, "muse": MUSE_30B}


def shortened(config: dict, layers: int) -> dict:
    text = config["text_config"]
    vocabulary = text["vocab_size"] * layers // text["num_hidden_layers"]
    changes = {"num_hidden_layers": layers, "vocab_size": vocabulary, "mtp_num_hidden_layers": 0}
    return config | {"text_config": text | changes | {"bos_token_id": None, "eos_token_id": EOS}}


def random_weight(shape: tuple[int, ...]) -> torch.Tensor:
    bound = (3 / shape[-1]) ** 0.5 if len(shape) > 1 else 1.0
    return torch.empty(shape, dtype=torch.bfloat16).uniform_(-bound, bound)


def write_checkpoint(folder: Path, config: dict) -> None:
    """One shard for each matrix, so that little is in memory at a time."""
    with torch.device("meta"):
        model = Decoder(DecoderConfig.parse(config, str(folder)))
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    shards = {}
    for index, parts in enumerate(checkpoint_layout(model).values()):
        tensors = {multimodal_name(name): random_weight(shape) for name, shape in parts.items()}
        shard = f"model-{index:05}.safetensors"
        save_file(tensors, folder / shard, metadata={"format": "pt"})
        shards |= dict.fromkeys(tensors, shard)
    index_file = folder / "model.safetensors.index.json"
    index_file.write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    write_tokenizer(folder)


if __name__ == "__main__":
    name, path, *depth = sys.argv[1:]
    write_checkpoint(Path(path), shortened(MODELS[name], int(depth[0]) if depth else 4))
