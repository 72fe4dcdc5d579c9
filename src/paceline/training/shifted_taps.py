"""The same draft reading the layers next to its own, to tell whether its config is off by one."""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from paceline.checkpoint import layout
from paceline.checkpoint.source import Checkpoint
from paceline.models.dflash_config import DFlashConfig


def with_shifted_taps(draft: Checkpoint, target_layers: int) -> Iterator[tuple[list[int], Path]]:
    """Each choice of taps, and a folder with that draft, which lasts until the next."""
    config = DFlashConfig.parse(draft.config, draft.name)
    for shift in (-1, 1):
        taps = [layer + shift for layer in config.target_layer_ids]
        if min(taps) < 0 or max(taps) >= target_layers:
            continue
        nested = (draft.config.get("dflash_config") or {}) | {"target_layer_ids": taps}
        shifted = draft.config | {"dflash_config": nested}
        for level in (shifted, nested):
            level.pop("eagle_aux_hidden_state_layer_ids", None)  # would contradict them
        with TemporaryDirectory() as name:
            folder = Path(name)
            (folder / layout.CONFIG).write_text(json.dumps(shifted))
            for file in draft.folder.glob("*.safetensors*"):
                (folder / file.name).symlink_to(file.resolve())
            yield taps, folder
