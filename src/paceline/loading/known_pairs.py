"""The drafts that `draft="auto"` knows: published DFlash drafts, and small siblings."""

import re
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from types import MappingProxyType

BUILT_IN = "built-in"  # the draft in the package, for SmolLM2-135M-Instruct

_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_QWEN2_5 = "Qwen/Qwen2.5-0.5B-Instruct"
_LLAMA3 = "meta-llama/Llama-3.2-1B-Instruct"

KNOWN_PAIRS = MappingProxyType(
    {
        _SMOLLM2: BUILT_IN,
        "Qwen/Qwen3.8-27B": "z-lab/Qwen3.8-27B-DFlash2",
        "meta-models/Muse-Glimmer-30B": "z-lab/Muse-Glimmer-30B-DFlash2",
        "Qwen/Qwen3.6-27B": "z-lab/Qwen3.6-27B-DFlash",
        "Qwen/Qwen3.5-4B": "z-lab/Qwen3.5-4B-DFlash",
        "Qwen/Qwen3.5-9B": "z-lab/Qwen3.5-9B-DFlash",
        "Qwen/Qwen3.5-27B": "z-lab/Qwen3.5-27B-DFlash",
        "Qwen/Qwen3-4B": "z-lab/Qwen3-4B-DFlash-b16",
        "Qwen/Qwen3-8B": "z-lab/Qwen3-8B-DFlash-b16",
        "meta-llama/Llama-3.1-8B-Instruct": "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
        "HuggingFaceTB/SmolLM2-360M-Instruct": _SMOLLM2,
        "HuggingFaceTB/SmolLM2-1.7B-Instruct": _SMOLLM2,
        "Qwen/Qwen2.5-3B-Instruct": _QWEN2_5,
        "Qwen/Qwen2.5-7B-Instruct": _QWEN2_5,
        "Qwen/Qwen2.5-14B-Instruct": _QWEN2_5,
        "Qwen/Qwen2.5-32B-Instruct": _QWEN2_5,
        "Qwen/Qwen3-14B": "Qwen/Qwen3-0.6B",
        "Qwen/Qwen3-32B": "Qwen/Qwen3-0.6B",
        "meta-llama/Llama-3.2-3B-Instruct": _LLAMA3,
        "meta-llama/Llama-3.3-70B-Instruct": _LLAMA3,
    }
)

# What exporters add to a model's name. One without it, from another owner, may be a fine-tune.
_FORMAT_SUFFIX = re.compile(
    r"([-._](nvfp4|fp8(-dynamic|-block)?|gguf|q[48]_0|bf16(-lmhead)?|fp?16))+$"
)


def built_in_folder() -> Path:
    return Path(str(resources.files("paceline") / "drafts" / "smollm2-135m-instruct"))


def known_draft(path: Path, origins: Sequence[str] = ()) -> str | None:
    """For a model or an export of it: in the hub's cache, or under its name as a folder or file.

    `origins` are the names that a GGUF file gives for its source.
    """
    drafts = {
        spelling.lower(): draft
        for target, draft in KNOWN_PAIRS.items()
        for spelling in (target, target.replace("/", "_"), target.partition("/")[2])
    }
    names = (_FORMAT_SUFFIX.sub("", name.lower()) for name in (*_names(path), *origins))
    return next((drafts[name] for name in names if name in drafts), None)


def _names(path: Path) -> Iterator[str]:
    if not path.is_file():  # a cached file is a link to a nameless one
        path = path.resolve()
    yield path.name
    for folder in path.parents[:3]:
        kind, _, repository = folder.name.lower().partition("--")
        if kind == "models":
            owner, _, model = repository.partition("--")
            yield model if _FORMAT_SUFFIX.search(model) else f"{owner}/{model}"
