"""Fills a model from a checkpoint, strictly."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Generic, TypeVar

import torch
from torch import nn

from paceline.backends.base import Backend
from paceline.checkpoint.formats import BLOCK, Quantization
from paceline.checkpoint.matrix import MatrixSource
from paceline.checkpoint.source import Checkpoint
from paceline.errors import OptionError
from paceline.models.layers import Linear, Table

logger = logging.getLogger("paceline")

Model = TypeVar("Model", bound=nn.Module)
Shapes = dict[str, tuple[int, ...]]

HEAD = "lm_head.weight"
EMBEDDING = "model.embed_tokens.weight"

_FLOAT_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}


def checkpoint_layout(model: nn.Module) -> dict[str, Shapes]:
    """For each parameter, the checkpoint tensors that it stacks, with their shapes."""
    layout = {}
    for name, parameter in model.named_parameters():
        path, _, kind = name.rpartition(".")
        owner = model.get_submodule(path)
        if isinstance(owner, Linear) and owner.parts:
            parent = path.rpartition(".")[0]
            layout[name] = {
                f"{parent}.{part}.{kind}": (height, *parameter.shape[1:])
                for part, height in owner.parts.items()
            }
        else:
            layout[name] = {name: tuple(parameter.shape)}
    return layout


class Weights(Generic[Model]):
    """A model matched with a checkpoint's headers. No weight is read until `load`."""

    def __init__(
        self,
        model: Model,
        checkpoint: Checkpoint,
        tied: Mapping[str, str] | None = None,
        ignored: tuple[str, ...] = (),
        stored_name: Callable[[str], str] = str,
    ) -> None:
        """`stored_name` gives the checkpoint's name for one of ours."""
        self.model, self.checkpoint = model, checkpoint
        self.layout = {
            name: {stored_name(part): shape for part, shape in parts.items()}
            for name, parts in checkpoint_layout(model).items()
        }
        for name, original in (tied or {}).items():
            self.layout[name] = self.layout[original]
        expected = {name: shape for parts in self.layout.values() for name, shape in parts.items()}
        checkpoint.check_tensors(expected, ignored)
        self.matrices = {
            f"{path}.weight": MatrixSource(checkpoint, tuple(self.layout[f"{path}.weight"]), None)
            for path, module in model.named_modules()
            if isinstance(module, Linear)
        }
        # Of small parameters, where a rank holds only some.
        self.kept_rows: dict[str, list[int]] = {}
        self.loaded = False

    @property
    def format_name(self) -> str:
        """Such as "bf16", or "nvfp4+fp8" with the commonest first."""
        sources = self.matrices.values()
        shown = [source for source in sources if source.format] or sources
        return "+".join(_by_size((s.format or _FLOAT_NAMES[s.dtype], s.shape) for s in shown))

    def set_format(
        self,
        quantization: Quantization | None,
        preserve_range: bool = True,
        *,
        requantize: bool = False,
    ) -> None:
        """`requantize` lets a draft's quantized weights be rounded again."""
        if quantization and not requantize and (stored := self._stored_formats()):
            if quantization != stored[0]:
                raise OptionError(
                    f"{self.checkpoint.name} is already quantized, in {'+'.join(stored)}, and "
                    f"rounding it again to {quantization} would lose accuracy. Load it without "
                    "quantization, or quantize the BF16 or FP16 original."
                )
            quantization = None
        for name, source in self.matrices.items():
            owner = self.model.get_submodule(name.rpartition(".")[0])
            wanted = quantization if owner.quantizable else None
            if wanted and source.shape[1] % BLOCK:
                raise OptionError(
                    f"{self.checkpoint.name}: {wanted} needs rows that are a multiple of "
                    f"{BLOCK} long, and those of {source.names[0]} are {source.shape[1]}. "
                    "Load this model without quantization."
                )
            self.matrices[name] = replace(
                source, quantization=wanted, preserve_range=preserve_range
            )

    def device_bytes(self, backend: Backend) -> int:
        return sum(map(backend.matrix_bytes, self.matrices.values())) + self.table_bytes(backend)

    def table_bytes(self, backend: Backend) -> int:
        total = 0
        for name, parameter in self.model.named_parameters():
            if isinstance(parameter, Table):
                [stored] = (self.checkpoint.tensors[part] for part in self.layout[name])
                # On a CPU, a table of floats is read in place from the file.
                if stored.format or backend.device.type != "cpu":
                    total += parameter.numel() * stored.dtype.itemsize
        return total

    def load(
        self,
        backend: Backend,
        on_matrix: Callable[[], object] = lambda: None,
        tables_on_device: bool = True,
    ) -> Model:
        """Tables that are not on the device are pinned in the host's memory, for it to read."""
        self._warn_of_widening()
        for name, parameter in list(self.model.named_parameters()):
            if name in self.matrices:
                value = backend.load_matrix(self.matrices[name])
                on_matrix()
            elif isinstance(parameter, Table):
                [stored] = self.layout[name]
                table = self.checkpoint.tensor(stored)
                value = table.to(backend.device) if tables_on_device else table.pin_memory()
            else:
                parts = [self.checkpoint.tensor(part).float() for part in self.layout[name]]
                value = torch.cat(parts)[self.kept_rows.get(name, slice(None))].to(backend.device)
            path, _, kind = name.rpartition(".")
            owner = self.model.get_submodule(path)
            delattr(owner, kind)  # a packed matrix cannot be a Parameter
            setattr(owner, kind, value)
        self.loaded = True
        return self.model.to(backend.device)

    def _stored_formats(self) -> list[str]:
        tensors = [self.checkpoint.tensors[n] for s in self.matrices.values() for n in s.names]
        return _by_size((tensor.format, tensor.shape) for tensor in tensors if tensor.format)

    def _warn_of_widening(self) -> None:
        mixed = [
            source.names
            for source in self.matrices.values()
            if not source.format and any(self.checkpoint.tensors[n].format for n in source.names)
        ]
        if mixed:
            logger.warning(
                "%s stores %s in different formats. They are multiplied as one matrix, so they "
                "are held unquantized, which is slower (%d such in all).",
                self.checkpoint.name,
                ", ".join(mixed[0]),
                len(mixed),
            )


def _by_size(matrices: Iterable[tuple[str, tuple[int, ...]]]) -> list[str]:
    """The formats of these (format, shape), from the one that holds the most weights."""
    weights: Counter[str] = Counter()
    for weight_format, shape in matrices:
        weights[weight_format] += math.prod(shape)
    return [weight_format for weight_format, _ in weights.most_common()]
