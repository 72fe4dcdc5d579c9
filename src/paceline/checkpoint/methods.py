"""Reads how a checkpoint says it is quantized, and refuses the methods that are not implemented."""

from collections.abc import Iterator, Mapping
from typing import Any

from paceline.checkpoint.formats import FP8_BLOCK, NVFP4_BLOCK, Format
from paceline.errors import CheckpointError

Settings = Mapping[str, Any]

_MODELOPT_ALGORITHMS: Mapping[str, Format] = {
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8",
    "FP8_PB_WO": "fp8",
}
_PACKINGS = ("nvfp4-pack-quantized", "float-quantized", "naive-quantized", "mixed-precision")


class _UnsupportedError(Exception):
    """Its message names the setting and its value."""


def declared_formats(config: Settings, legacy: Settings, name: str) -> frozenset[Format] | None:
    """The formats that the weights may have, or None if no quantization is declared.

    `legacy` is ModelOpt's hf_quant_config.json, which counts where the config says nothing.
    """
    try:
        settings = config.get("quantization_config")
        if settings is None:
            settings = _section(config, "text_config").get("quantization_config")
        if settings is None and legacy:
            settings = {"quant_method": "modelopt", **legacy}
        return None if settings is None else frozenset(_formats(settings))
    except _UnsupportedError as error:
        raise CheckpointError(
            f"{name} is quantized with {error}, which is not supported. Use an NVFP4 or FP8 "
            "export, a GGUF file in Q4_0 or Q8_0, or the BF16 or FP16 original."
        ) from error


def _formats(settings: object) -> Iterator[Format]:
    if not isinstance(settings, dict):
        raise _UnsupportedError(f"quantization_config {settings!r:.80}")
    method = settings.get("quant_method") or _section(settings, "producer").get("name")
    if method in ("modelopt", "modelopt_fp4", "modelopt_mixed"):
        yield from _modelopt(_section(settings, "quantization") or settings)
    elif method == "compressed-tensors":
        yield from _compressed_tensors(settings)
    elif method in ("fp8", "fbgemm_fp8"):
        _require(settings, "fmt", None, "e4m3")
        _require(settings, "weight_block_size", None, [FP8_BLOCK, FP8_BLOCK])
        yield "fp8"
    else:
        raise _UnsupportedError(f"quant_method {method!r:.80}")


def _modelopt(settings: Settings) -> Iterator[Format]:
    algorithm = str(settings.get("quant_algo") or "").upper()
    if algorithm == "MIXED_PRECISION":
        layers = _section(settings, "quantized_layers")
        for layer in layers:
            yield from _modelopt(_section(layers, layer))
        if not layers:  # the tensors will tell
            yield from ("nvfp4", "fp8")
    elif algorithm:  # none where only the KV cache is quantized
        if algorithm not in _MODELOPT_ALGORITHMS:
            raise _UnsupportedError(f"ModelOpt's quant_algo {algorithm!r:.80}")
        _require(settings, "pre_quant_scale", None, False)
        _require(settings, "has_zero_point", None, False)
        if _MODELOPT_ALGORITHMS[algorithm] == "nvfp4":
            _require(settings, "group_size", None, NVFP4_BLOCK)
        elif algorithm == "FP8_PB_WO":
            _require(settings, "group_size", None, FP8_BLOCK)
        yield _MODELOPT_ALGORITHMS[algorithm]


def _compressed_tensors(settings: Settings) -> Iterator[Format]:
    for part in ("transform_config", "moe_sparsity_config"):
        if settings.get(part):
            raise _UnsupportedError(f"compressed-tensors' {part}")
    if _section(settings, "sparsity_config").get("format") not in (None, "dense"):
        raise _UnsupportedError("compressed-tensors' sparsity_config")
    groups = _section(settings, "config_groups")
    for group in (_section(groups, key) for key in groups):
        weights = _section(group, "weights")
        if not weights:
            continue
        kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        if kind not in ("float4", "float8"):
            raise _UnsupportedError(f"compressed-tensors' {kind:.80} weights")
        _require(group if group.get("format") else settings, "format", *_PACKINGS)
        _require(weights, "symmetric", None, True)
        _require(weights, "actorder", None, False, "weight", "static")  # these keep the order
        if kind == "float4":
            _require(weights, "group_size", NVFP4_BLOCK)
            yield "nvfp4"
        else:
            _require(weights, "strategy", None, "tensor", "channel", "block")
            _require(weights, "block_structure", None, [FP8_BLOCK, FP8_BLOCK])
            yield "fp8"


def _require(settings: Settings, key: str, *allowed: object) -> None:
    if settings.get(key) not in allowed:
        raise _UnsupportedError(f"{key} {settings.get(key)!r:.80}")


def _section(settings: Settings, key: str) -> Settings:
    section = settings.get(key) or {}
    if not isinstance(section, dict):
        raise _UnsupportedError(f"{key:.80} {section!r:.80}")
    return section
