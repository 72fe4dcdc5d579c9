"""Peak resident memory, and CPU time, of loading a model and generating a few tokens.

python benchmarks/load_memory.py MODEL
python benchmarks/load_memory.py export ORIGINAL FOLDER [SCHEME]

`export` turns the output of random_checkpoint.py into one of the tests' NVFP4 or FP8 exports.
"""

import resource
import shutil
import sys
import time
from pathlib import Path

MEGABYTE = 1e6
DISTINCT_ROWS = 128


def measure(model: str) -> None:
    from paceline import LLM, SamplingParams

    llm = LLM(model, draft="none", max_model_len=512, max_num_seqs=1)
    llm.generate("Hello", SamplingParams(max_tokens=4))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / MEGABYTE  # Linux: KiB
    files = {tensor.file for tensor in llm.loader.checkpoint.tensors.values()}
    size = sum(file.stat().st_size for file in files) / MEGABYTE
    print(
        f"{llm.loader.weights.format_name}: files {size:.0f} MB, peak {peak:.0f} MB, "
        f"1.15 x files + 700 = {1.15 * size + 700:.0f} MB, CPU {time.process_time():.1f} s"
    )


def export(original: str, folder: str, scheme_name: str = "modelopt_mixed") -> None:
    """Each matrix repeats its first rows, which saves quantizing the rest."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import torch
    from safetensors.torch import load_file, save_file

    from support.quantized import KINDS, SCHEMES, declare

    scheme, stored = SCHEMES[scheme_name], {}
    for shard in Path(original).glob("*.safetensors"):
        for name, weight in load_file(shard).items():
            if not scheme.kind(name):
                stored[name] = weight
                continue
            for key, part in KINDS[scheme.kind(name)](weight[:DISTINCT_ROWS]).tensors.items():
                rows = -(-len(weight) * len(part) // DISTINCT_ROWS) if part.ndim > 1 else 0
                whole = part[torch.arange(rows) % len(part)] if rows else part
                stored[name.removesuffix("weight") + key] = whole
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(stored, Path(folder) / "model.safetensors")
    declare(folder, scheme.config, scheme.legacy)


if __name__ == "__main__":
    if sys.argv[1] == "export":
        export(*sys.argv[2:])
    else:
        measure(sys.argv[1])
