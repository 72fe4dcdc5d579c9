"""Tiny NVFP4 and FP8 checkpoints, in each exporter's layout, written from the specifications.

Nothing here uses the package's own decoding: `Encoded.values` is what the stored tensors mean.
"""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from paceline.checkpoint.matrix import MatrixSource
from paceline.checkpoint.source import Checkpoint

E4M3 = torch.float8_e4m3fn
MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class Encoded(NamedTuple):
    tensors: dict  # by their names within the module
    values: torch.Tensor  # float32 [out, in]


def encode_nvfp4(weight, packed=False):
    """ModelOpt's tensors, or compressed-tensors' if `packed`."""
    blocks = weight.float().unflatten(1, (-1, 16))
    global_scale = blocks.abs().max() / (6 * 448)
    scales = (blocks.abs().amax(2) / 6 / global_scale).clamp(2**-9, 448).to(E4M3)
    steps = (scales.float() * global_scale)[..., None]
    indices = torch.bucketize((blocks / steps).abs(), (MAGNITUDES[1:] + MAGNITUDES[:-1]) / 2)
    values = (MAGNITUDES[indices] * blocks.sign() * steps).flatten(1)
    codes = (indices + 8 * (blocks < 0)).flatten(1).to(torch.uint8)
    pairs = codes[:, 0::2] + 16 * codes[:, 1::2]
    if packed:
        tensors = {"weight_packed": pairs, "weight_global_scale": 1 / global_scale[None]}
        tensors["input_global_scale"] = torch.ones(1)
    else:
        tensors = {"weight": pairs, "weight_scale_2": global_scale, "input_scale": torch.ones(())}
    return Encoded(tensors | {"weight_scale": scales}, values)


def encode_fp8(weight, tile, name="weight_scale", shape=lambda grid: grid, dtype=torch.float32):
    """One scale for each `tile` (rows, columns; None for all), stored as `shape(grid)`."""
    outputs, inputs = weight.shape
    rows, columns = tile[0] or outputs, tile[1] or inputs
    padded = functional.pad(weight.float(), (0, -inputs % columns, 0, -outputs % rows))
    peaks = padded.abs().unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).amax((1, 3))
    grid = (peaks / 448).clamp(min=1e-12).to(dtype)
    steps = grid.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:outputs, :inputs]
    codes = (weight.float() / steps).clamp(-448, 448).to(E4M3)
    return Encoded({"weight": codes, name: shape(grid)}, codes.float() * steps)


KINDS = {
    "nvfp4": encode_nvfp4,
    "nvfp4_packed": lambda w: encode_nvfp4(w, packed=True),
    "fp8_tensor": lambda w: encode_fp8(w, (None, None), shape=torch.squeeze),
    "fp8_channel": lambda w: encode_fp8(w, (1, None), dtype=torch.bfloat16),
    "fp8_channel_flat": lambda w: encode_fp8(w, (1, None), shape=torch.flatten),
    "fp8_block": lambda w: encode_fp8(w, (128, 128), "weight_scale_inv"),
    "fp8_block_4d": lambda w: encode_fp8(w, (128, 128), shape=lambda g: g[:, None, :, None]),
    None: lambda w: Encoded({"weight": w}, w.float()),
}


def compressed_tensors(*groups):
    """A quantization_config with one group for each (format, weight settings)."""
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": groups[0][0] if len(groups) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{index}": {"format": packing, "targets": ["Linear"], "weights": weights}
            for index, (packing, weights) in enumerate(groups)
        },
        "sparsity_config": {},
        "transform_config": {},
    }


def modelopt(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **settings}


NVFP4_GROUP = (
    "nvfp4-pack-quantized",
    {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16},
)
FP8_GROUP = ("float-quantized", {"type": "float", "num_bits": 8, "strategy": "channel"})
MIXED_LAYERS = {
    "model.layers.0.mlp.up_proj": {"quant_algo": "NVFP4", "group_size": 16},
    "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"},
}


class Scheme(NamedTuple):
    """An export: its quantization_config, and the kind of each sort of matrix."""

    config: dict
    mlp: str | None
    attention: str | None
    head: str | None = None
    legacy: bool = False  # the config goes in hf_quant_config.json

    def kind(self, name):
        if name == "lm_head.weight":
            return self.head
        stays = ("in_proj_a.", "in_proj_b.", "visual.", "vision_", "mtp.")
        if not name.endswith(".weight") or "proj" not in name or any(s in name for s in stays):
            return None
        return self.mlp if ".mlp." in name else self.attention


SCHEMES = {
    "modelopt_nvfp4": Scheme(modelopt("NVFP4"), "nvfp4", "nvfp4"),
    "modelopt_legacy": Scheme(modelopt("NVFP4", group_size=16), "nvfp4", "nvfp4", legacy=True),
    "modelopt_fp8": Scheme(modelopt("FP8"), "fp8_tensor", "fp8_tensor"),
    "modelopt_fp8_block": Scheme(modelopt("fp8_pb_wo"), "fp8_block_4d", "fp8_block_4d"),
    # NVIDIA's, unsloth's and Qwen's exports of Qwen3.8-27B:
    "modelopt_mixed": Scheme(
        modelopt("MIXED_PRECISION", quantized_layers=MIXED_LAYERS), "nvfp4", "fp8_tensor", "nvfp4"
    ),
    "compressed_mixed": Scheme(
        compressed_tensors(NVFP4_GROUP, FP8_GROUP), "nvfp4_packed", "fp8_channel", "fp8_channel"
    ),
    "fp8_block": Scheme(
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
        "fp8_block",
        "fp8_block",
    ),
}


def quantized_copy(folder, original, scheme, twin=None):
    """Export a one-file checkpoint by one of `SCHEMES` (or a `Scheme`); return the new folder.

    `twin` is a folder for a plain float32 checkpoint of exactly the same values.
    """
    scheme = SCHEMES[scheme] if isinstance(scheme, str) else scheme
    stored, values = {}, {}
    for name, tensor in load_file(Path(original) / "model.safetensors").items():
        encoded = KINDS[scheme.kind(name)](tensor)
        values[name] = encoded.values
        stored |= _in_module(name, encoded) if scheme.kind(name) else {name: tensor}
    for place, tensors in ((folder, stored), (twin, values)):
        if place is not None:
            shutil.copytree(original, place, dirs_exist_ok=True)
            save_file(tensors, Path(place) / "model.safetensors", metadata={"format": "pt"})
    declare(folder, scheme.config, scheme.legacy)
    return Path(folder)


def declare(folder, quantization, legacy=False):
    if legacy:
        settings = {key: value for key, value in quantization.items() if key != "quant_method"}
        content = {"producer": {"name": "modelopt"}, "quantization": settings}
        (Path(folder) / "hf_quant_config.json").write_text(json.dumps(content))
    else:
        file = Path(folder) / "config.json"
        config = json.loads(file.read_text()) if file.exists() else {}
        file.write_text(json.dumps(config | {"quantization_config": quantization}))


def quantized_source(folder, weights, kind):
    """Store matrices in one of `KINDS` (or a list: one each), and stack them.

    Returns the `MatrixSource`, and the float32 matrix that it stands for.
    """
    weights = [weights] if isinstance(weights, torch.Tensor) else weights
    kinds = kind if isinstance(kind, list) else [kind] * len(weights)
    encoded = {
        f"part{index}.weight": KINDS[own](weight)
        for index, (weight, own) in enumerate(zip(weights, kinds, strict=True))
    }
    stored = {k: v for name, part in encoded.items() for k, v in _in_module(name, part).items()}
    Path(folder).mkdir(parents=True, exist_ok=True)
    save_file(stored, Path(folder) / "model.safetensors")
    declare(folder, SCHEMES["modelopt_mixed"].config)
    source = MatrixSource(Checkpoint.open(folder), tuple(encoded), None)
    return source, torch.cat([part.values for part in encoded.values()])


def _in_module(name, encoded):
    module = name.removesuffix(".weight")
    return {f"{module}.{key}": tensor.contiguous() for key, tensor in encoded.tensors.items()}
