"""The rows of `paths.py`. Their prompts are cut from the language reference that Python ships."""

import random
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import tokenizers
from huggingface_hub import snapshot_download

SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string"} for name in ("topic", "summary", "example")},
    "required": ["topic", "summary", "example"],
    "additionalProperties": False,
}
SAMPLED = {"temperature": 0.8, "seed": 1}
# Each is checked at every token, and the stop strings and "any text" leave the reply as it is.
FEATURES: dict[str, dict[str, Any]] = {
    "temperature": SAMPLED,
    "top-p": SAMPLED | {"top_p": 0.95},
    "top-k": SAMPLED | {"top_k": 40},
    "min-p": SAMPLED | {"min_p": 0.05},
    "penalties": {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.1},
    "20 logprobs": {"logprobs": 20},
    "64 stop strings": {"stop": [f" the end, part {number}" for number in range(64)]},
    "any-text grammar": {"structured_outputs": {"regex": "(?s:.*)"}},
    "JSON schema": {"structured_outputs": {"json": SCHEMA}},
}
TOGETHER = ("top-p", "penalties", "20 logprobs", "64 stop strings", "any-text grammar")
EVERYTHING = {key: value for name in TOGETHER for key, value in FEATURES[name].items()}


@dataclass(frozen=True)
class Case:
    name: str
    prompts: list[str]
    max_tokens: int
    features: dict[str, Any] = field(default_factory=dict)
    quantization: str | None = "q8_0"
    batch: bool = False  # raw prompts in one call, instead of a streamed chat for each
    cached: bool = False  # the prefix cache holds the prompt
    plain_too: bool = False  # also without a draft, where a feature's cost shows alone
    repeats: int = 1  # the fastest counts

    @property
    def params(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens, "temperature": 0, "ignore_eos": True} | self.features


def all_cases(model: str) -> list[Case]:
    reference = " ".join(word for _, text in sorted(topics.items()) for word in text.split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{30,}", reference)))
    random.Random(0).shuffle(sentences)
    questions = [f"Explain this, with an example: {' '.join(s.split()[:12])}" for s in sentences]
    words = re.findall(r"\b[a-z]+\b", reference)
    openings = [" ".join(words[start : start + 5]) for start in range(0, 5000, 5)]

    short = Case("greedy", questions[:1], 64, plain_too=True, repeats=2)
    medium, long = (
        Case(f"{size:,}-token prompt", [_document(model, reference, size)], 64)
        for size in (800, 8000)
    )
    again = replace(long, name=f"{long.name}, cached", cached=True)
    streams = Case("32 streams", questions[1:33], 32)
    return [
        short,
        *(replace(short, name=name, features=own) for name, own in FEATURES.items()),
        *(Case(f"{n:,} prompts", openings[:n], 3, batch=True) for n in (100, 1000)),
        replace(streams, plain_too=True),
        replace(streams, name="32 streams, all features", features=EVERYTHING),
        medium,
        long,
        again,
        replace(again, name=f"{again.name}, all features", features=EVERYTHING),
        replace(short, name="greedy, 16 bits", quantization=None),
        replace(short, name="greedy, q4_0", quantization="q4_0"),
    ]


def _document(model: str, text: str, tokens: int) -> str:
    """That many tokens of the text, and a question."""
    name = "tokenizer.json"
    folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=name)
    tokenizer = tokenizers.Tokenizer.from_file(str(Path(folder, name)))
    ids = tokenizer.encode(text[: 16 * tokens]).ids[:tokens]
    return f"{tokenizer.decode(ids)}\n\nSummarize the text above."
