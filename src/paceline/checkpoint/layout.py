"""Which files make up a checkpoint's folder, and how its JSON files are read."""

import json
import os
from pathlib import Path, PurePosixPath
from typing import Any

from paceline.errors import CheckpointError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
LEGACY_QUANTIZATION = "hf_quant_config.json"
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"


def fetch_again(file: Path) -> str:
    """The remedy for a damaged file. The hub's cache would only link to the same one again."""
    damaged = f"{os.path.realpath(file)}, which it links to," if file.is_symlink() else "the file"
    return f"Delete {damaged} and download or copy it again."


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CheckpointError(
            f"Cannot read {path}: {error.strerror}. Check the file and its permissions."
        ) from error
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text. {fetch_again(path)}") from error


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. An absent file reads as an empty one."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}). {fetch_again(path)}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} should hold a JSON object. {fetch_again(path)}")
    return content


def weight_filenames(folder: Path) -> list[str]:
    """Name the safetensors files that the checkpoint needs, whether present or not."""
    index = folder / WEIGHT_INDEX
    if (folder / WEIGHTS).exists() or not index.exists():
        return [WEIGHTS]
    shards = read_json(index).get("weight_map")
    if not (isinstance(shards, dict) and shards and all(map(_is_shard_name, shards.values()))):
        raise CheckpointError(
            f"{index} needs a weight_map from tensor names to safetensors files inside "
            f"{folder}. {fetch_again(index)}"
        )
    return sorted(set(shards.values()))


def is_dflash(config: dict[str, Any]) -> bool:
    """Tell whether a config describes a DFlash draft, of either generation."""
    kind = f"{config.get('architectures')} {config.get('speculators_model_type')}"
    is_muses = config.get("model_type") == "muse_glimmer_assistant"
    return is_muses or "dflash_config" in config or "dflash" in kind.lower()


def _is_shard_name(name: object) -> bool:
    if not isinstance(name, str):
        return False
    path = PurePosixPath(name)
    return path.suffix == ".safetensors" and not path.is_absolute() and ".." not in path.parts
