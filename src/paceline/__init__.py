"""Paceline: LLM inference with speculative decoding that never changes the answer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from paceline.errors import PacelineError
from paceline.outputs import Chunk, Completion, Stats, ToolCall

if TYPE_CHECKING:
    from paceline.llm import LLM
    from paceline.sampling.params import SamplingParams

__version__ = "0.1.0"

__all__ = ["LLM", "Chunk", "Completion", "PacelineError", "SamplingParams", "Stats", "ToolCall"]

_LAZY = {"LLM": "paceline.llm", "SamplingParams": "paceline.sampling.params"}


def __getattr__(name: str) -> Any:
    """PyTorch takes seconds to import, which `paceline --help` should not wait for."""
    if name not in _LAZY:
        raise AttributeError(f"module 'paceline' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
