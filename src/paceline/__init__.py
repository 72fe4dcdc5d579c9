"""Paceline: LLM inference with speculative decoding that never changes the answer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.errors import PacelineError
    from paceline.llm import LLM
    from paceline.outputs import Chunk, Completion, Stats, ToolCall
    from paceline.sampling.params import SamplingParams

__version__ = "0.1.0"

__all__ = ["LLM", "Chunk", "Completion", "PacelineError", "SamplingParams", "Stats", "ToolCall"]

_HOMES = {
    "LLM": "llm",
    "PacelineError": "errors",
    "SamplingParams": "sampling.params",
    **dict.fromkeys(["Chunk", "Completion", "Stats", "ToolCall"], "outputs"),
}


def __getattr__(name: str) -> Any:
    """The command must take charge of Ctrl-C at once, and `--help` should not wait for PyTorch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'paceline' has no attribute {name!r}")
    return getattr(import_module(f"paceline.{_HOMES[name]}"), name)
