"""The drafts that `draft="auto"` knows: published DFlash drafts, and small siblings."""

from pathlib import Path
from types import MappingProxyType

_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_QWEN2_5 = "Qwen/Qwen2.5-0.5B-Instruct"
_LLAMA3 = "meta-llama/Llama-3.2-1B-Instruct"

KNOWN_PAIRS = MappingProxyType(
    {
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


def known_draft(folder: Path) -> str | None:
    """For a model in the hub's cache, or in a folder that bears its name."""
    folder = folder.resolve()
    for target, draft in KNOWN_PAIRS.items():
        in_cache = f"models--{target.replace('/', '--')}".lower()
        if folder.parent.parent.name.lower() == in_cache:
            return draft
        if folder.name.lower() == target.partition("/")[2].lower():
            return draft
    return None
