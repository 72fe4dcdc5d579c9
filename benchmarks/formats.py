"""The CPU matmul in each weight format, on random weights in the shapes of Qwen3.8-27B's MLP.

python benchmarks/formats.py [FORMAT ...]    # q8_0, q4_0, bf16, nvfp4, fp8, fp8_block
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from paceline import machine
from paceline.backends.base import Backend, Limits, Program
from paceline.backends.batch import PAGE_SIZE, Batch, Place, Span
from paceline.backends.selection import create_backend
from paceline.checkpoint.formats import FP8_BLOCK, NVFP4_BLOCK
from paceline.checkpoint.matrix import MatrixSource
from paceline.checkpoint.source import Checkpoint

FORMATS = ("q8_0", "q4_0", "bf16", "nvfp4", "fp8", "fp8_block")
HIDDEN, INTERMEDIATE = 5120, 17408
SHAPES = {"up": (INTERMEDIATE, HIDDEN), "down": (HIDDEN, INTERMEDIATE)}
WEIGHTS = 2 * HIDDEN * INTERMEDIATE
ROWS, PROMPT_ROWS = (1, 2, 4, 6, 8), 192
REPEATS, PROMPT_REPEATS = 31, 3


def random_tensors(weight_format: str, outputs: int, inputs: int) -> dict[str, torch.Tensor]:
    def repeated(rows: torch.Tensor) -> torch.Tensor:
        return rows.repeat(outputs // len(rows), 1)

    if weight_format == "nvfp4":
        scales = (448 * torch.rand(128, inputs // NVFP4_BLOCK)).to(torch.float8_e4m3fn)
        return {
            "weight": repeated(torch.randint(256, (128, inputs // 2), dtype=torch.uint8)),
            "weight_scale": repeated(scales),
            "weight_scale_2": torch.tensor(1e-5),
        }
    if not weight_format.startswith("fp8"):
        return {"weight": repeated(torch.randn(128, inputs).bfloat16() / 50)}
    codes = repeated(torch.randn(128, inputs).to(torch.float8_e4m3fn))  # 1% are subnormal
    if weight_format == "fp8_block":
        grid = torch.rand(outputs // FP8_BLOCK, inputs // FP8_BLOCK)
        return {"weight": codes, "weight_scale_inv": grid / 50}
    return {"weight": codes, "weight_scale": torch.tensor(0.01)}


def load(backend: Backend, weight_format: str, folder: Path) -> tuple[Program, int]:
    """A program that multiplies by both matrices in turn, and their bytes."""
    tensors = {
        f"{name}.{key}": tensor
        for name, shape in SHAPES.items()
        for key, tensor in random_tensors(weight_format, *shape).items()
    }
    save_file(tensors, folder / "model.safetensors")
    declared = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    (folder / "config.json").write_text(json.dumps({"quantization_config": declared}))
    checkpoint = Checkpoint.open(folder)
    quantization = weight_format if weight_format in ("q8_0", "q4_0") else None
    sources = [MatrixSource(checkpoint, (f"{name}.weight",), quantization) for name in SHAPES]
    started = time.perf_counter()
    up, down = map(backend.load_matrix, sources)
    print(
        f"{weight_format}: {WEIGHTS / (time.perf_counter() - started) / 1e9:.2f}G packed a second"
    )
    table = torch.randn(PROMPT_ROWS, HIDDEN)
    program = backend.compile(
        lambda ops: [ops.linear(ops.linear(ops.embed(table), up), down)],
        Limits(PROMPT_ROWS, 1, PROMPT_ROWS),
    )
    return program, sum(map(backend.matrix_bytes, sources))


def time_rows(programs: dict[str, Program], counts: tuple[int, ...], repeats: int) -> dict:
    """Median seconds by format and rows. They take turns, since the machine's speed drifts."""
    seconds: dict = {(name, rows): [] for rows in counts for name in programs}
    for _ in range(repeats):
        for (name, rows), times in seconds.items():
            batch = Batch(
                [
                    Span.chunk(
                        Place(range(rows // PAGE_SIZE + 1)), 0, list(range(rows)), output=False
                    )
                ]
            )
            started = time.perf_counter()
            programs[name](batch)
            times.append(time.perf_counter() - started)
    return {key: statistics.median(times) for key, times in seconds.items()}


def main(formats: list[str]) -> None:
    backend = create_backend("cpu", "cpu")
    backend.disk_cache.writable = False  # these weights are never loaded again
    programs, sizes = {}, {}
    for name in formats:
        with tempfile.TemporaryDirectory() as folder:
            programs[name], sizes[name] = load(backend, name, Path(folder))
    seconds = time_rows(programs, ROWS, REPEATS)
    seconds |= time_rows(programs, (PROMPT_ROWS,), PROMPT_REPEATS)
    speeds = {name: sizes[name] / seconds[name, 1] for name in formats}
    print(machine.cpu_name())
    for name, speed in speeds.items():
        print(
            f"{name}: {8 * sizes[name] / WEIGHTS:.2f} bits; {speed / 1e9:.1f} GB/s,",
            f"{speed / speeds[formats[0]]:.0%} of {formats[0]};",
            *(f"{rows} rows {seconds[name, rows] * 1e3:.1f} ms;" for rows in (*ROWS, PROMPT_ROWS)),
            f"4 over 1: {seconds[name, 4] / seconds[name, 1]:.2f}",
        )


if __name__ == "__main__":
    main(sys.argv[1:] or list(FORMATS))
