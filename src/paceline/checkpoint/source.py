"""A checkpoint: its config and its tensors, from a folder, a GGUF file or the Hugging Face Hub.

A checkpoint's code is never run, and nothing is unpickled.
"""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

import torch

from paceline.checkpoint import hub, layout
from paceline.checkpoint.formats import Format
from paceline.checkpoint.gguf import filenames as gguf_filenames
from paceline.checkpoint.methods import declared_formats
from paceline.checkpoint.scaled import join_scales
from paceline.checkpoint.stored import FLOAT_DTYPES, StoredTensor, type_name
from paceline.checkpoint.tensors import read_header
from paceline.errors import CheckpointError

if TYPE_CHECKING:
    from paceline.checkpoint.gguf.model import GgufModel

_NAMES_SHOWN = 8
_GGUF_HINT = "If it is a repository of GGUF files, add the type, as in owner/name:Q4_0."


class Checkpoint:
    """The files of one model. Opening reads the headers; tensors are mapped on request."""

    origins: tuple[str, ...] = ()  # what a GGUF file may be made from: names without their owner
    _faults: Mapping[str, str] = MappingProxyType({})  # why a tensor is left out of `tensors`
    _gguf: "GgufModel | None" = None

    def __init__(self, name: str, path: Path) -> None:
        """`path` is the model itself: a folder, or a GGUF file."""
        self.name, self.path = name, path
        if path.is_dir():
            self.folder, self.config = path, _read_config(name, path)
            declared = _declared_formats(name, path, self.config)
            files = _weight_files(name, path)
            self.tensors, self._faults = join_scales(_read_headers(files), declared)
        else:
            from paceline.checkpoint.gguf.model import GgufModel

            self._gguf = model = GgufModel(name, path)
            self.folder, self.config, self.tensors = path.parent, model.config, model.tensors
            self.origins, files = model.origins, model.files
        self.fingerprint = _fingerprint(files)

    @classmethod
    def open(
        cls,
        name: str | os.PathLike[str],
        revision: str | None = None,
        *,
        check_config: Callable[[dict[str, Any], str], object] | None = None,
    ) -> Self:
        """Open a folder, a GGUF file or a hub id, downloading whatever the cache lacks.

        Before any weights are downloaded, `check_config(config, name)` may refuse the model.
        """
        name = os.fspath(name)
        if path := _local_path(name, revision):
            return cls(name, path)
        if os.path.exists(name) or not (hub.is_hub_id(name) or hub.gguf_id(name)):
            raise CheckpointError(
                f"{name!r} is not a folder or a .gguf file. Give the folder that holds "
                f"{layout.CONFIG} and the safetensors weights, a GGUF file, or a hub id such as "
                "owner/name."
            )
        if remote := hub.gguf_id(name):
            return cls(name, hub.download_gguf(*remote, revision))
        folder = hub.download_small_files(name, revision)
        config = _read_config(name, folder)
        if check_config is not None:
            check_config(config, name)
        _declared_formats(name, folder, config)
        hub.download_weights(name, folder)
        return cls(name, folder)

    @staticmethod
    def is_local(name: str | os.PathLike[str], revision: str | None = None) -> bool:
        """Tell whether `open` would find the model without a download."""
        return _local_path(os.fspath(name), revision) is not None

    def read_json(self, filename: str) -> dict[str, Any]:
        """Read one of the checkpoint's JSON files. An absent file reads as `{}`."""
        if self._gguf:
            return dict(json.loads(self._gguf.read_text(filename) or "{}"))
        return layout.read_json(self.folder / filename)

    def read_text(self, filename: str) -> str | None:
        """Read one of the checkpoint's text files, if it has it."""
        if self._gguf:
            return self._gguf.read_text(filename)
        file = self.folder / filename
        return layout.read_text(file) if file.exists() else None

    def tensor(self, name: str) -> torch.Tensor:
        """Map one tensor without copying, or widen a quantized one to its 16-bit `dtype`."""
        return self.tensors[name].whole()

    def check_tensors(
        self, expected: Mapping[str, tuple[int, ...]], ignored: Collection[str] = ()
    ) -> None:
        """Refuse any tensor that is missing, surplus, misshapen or of an unusable type.

        A surplus tensor passes if its name matches one of the `ignored` fnmatch patterns.
        """
        found = {name: self.tensors[name] for name in expected if name in self.tensors}

        def counts(name: str) -> bool:
            return name in expected or not any(fnmatchcase(name, p) for p in ignored)

        faults = {
            "missing": [n for n in expected if n not in found and n not in self._faults],
            "surplus": [name for name in self.tensors if name not in expected and counts(name)],
            "wrongly quantized": [fault for name, fault in self._faults.items() if counts(name)],
            "misshapen": [
                f"{name} is {list(info.shape)} instead of {list(expected[name])}"
                for name, info in found.items()
                if info.shape != tuple(expected[name])
            ],
            "not BF16, FP16 or FP32": [
                f"{name} is {type_name(info.dtype)}"
                for name, info in found.items()
                if info.dtype not in FLOAT_DTYPES
            ],
        }
        lines = [f"  {fault}: {_listing(names)}\n" for fault, names in faults.items() if names]
        if lines:
            config = "metadata" if self._gguf else layout.CONFIG
            raise CheckpointError(
                f"The tensors of {self.name} do not match its {config}:\n{''.join(lines)}"
                "Use a complete checkpoint whose config and weights were saved together."
            )


def _local_path(name: str, revision: str | None) -> Path | None:
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return _model_in(name, Path(path))
    if os.path.isfile(path):
        return Path(path) if path.endswith(gguf_filenames.SUFFIX) else None
    if remote := hub.gguf_id(name):
        return hub.cached_gguf(*remote, revision)
    return hub.cached_folder(name, revision) if hub.is_hub_id(name) else None


def _model_in(name: str, folder: Path) -> Path:
    """The folder itself, unless it has a GGUF model and no safetensors."""
    models = gguf_filenames.matching(file.name for file in folder.glob("*"))
    if not models or any(folder.glob("*.safetensors")):
        return folder
    return folder / gguf_filenames.choose(name, models)


def _read_config(name: str, folder: Path) -> dict[str, Any]:
    if not (folder / layout.CONFIG).exists():
        raise CheckpointError(
            f"{name} has no {layout.CONFIG}. Give a model in the Hugging Face layout, with a "
            f"config and safetensors weights. {_GGUF_HINT}"
        )
    return layout.read_json(folder / layout.CONFIG)


def _declared_formats(name: str, folder: Path, config: dict[str, Any]) -> frozenset[Format] | None:
    return declared_formats(config, layout.read_json(folder / layout.LEGACY_QUANTIZATION), name)


def _weight_files(name: str, folder: Path) -> list[Path]:
    filenames = layout.weight_filenames(folder)
    missing = [filename for filename in filenames if not (folder / filename).is_file()]
    if missing == [layout.WEIGHTS]:
        raise CheckpointError(
            f"{name} has no {layout.WEIGHTS} or {layout.WEIGHT_INDEX}. Only safetensors weights "
            "are read: pickled ones (.bin, .pt) can run code when loaded. Download the "
            "safetensors files, or convert the model with transformers' save_pretrained. "
            f"{_GGUF_HINT}"
        )
    if missing:
        raise CheckpointError(
            f"{name} lacks weight files that its index lists: {_listing(missing)}. "
            "Download or copy them again."
        )
    return [folder / filename for filename in filenames]


def _read_headers(files: list[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        for name, info in read_header(file).items():
            if name in tensors:
                raise CheckpointError(
                    f"{name} is in both {tensors[name].file} and {file}. The shards come from "
                    "different saves: download or copy the model again."
                )
            tensors[name] = info
    return tensors


def _fingerprint(files: list[Path]) -> str:
    identity = [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]


def _listing(names: list[str]) -> str:
    hidden = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f", and {hidden} more" if hidden > 0 else "")
