"""Mean KL divergence of the quantized formats from the unquantized model, in nats.

    python benchmarks/divergence.py MODEL TOKENS.json

TOKENS.json holds {"chunks": [[token ids], ...]}. As in llama.cpp's `llama-perplexity`, each chunk
runs alone, and the second half of it is scored.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import torch
from model_pass import load_pass

from paceline.backends.batch import Batch, Place, Span
from paceline.checkpoint.formats import Quantization


def log_probabilities(
    name: str, quantization: Quantization | None, backend: str, chunks: list[list[int]]
) -> torch.Tensor:
    program, pages, _ = load_pass(name, quantization, max(map(len, chunks)), backend)
    rows = []
    for chunk in chunks:
        scored = range(len(chunk) // 2, len(chunk) - 1)
        span = replace(Span.chunk(Place(pages), 0, chunk, output=True), outputs=scored)
        rows.append(program(Batch([span]))[0].log_softmax(1))
    return torch.cat(rows)


def main(name: str, token_file: str, *backends: str) -> None:
    chunks = json.loads(Path(token_file).read_text())["chunks"]
    exact = log_probabilities(name, None, "reference", chunks)
    for backend in backends or ("cpu", "reference"):
        for quantization in (None, "q8_0", "q4_0")[backend == "reference" :]:
            other = log_probabilities(name, quantization, backend, chunks)
            divergence = (exact.exp() * (exact - other)).sum(1).mean()
            print(f"{backend:10} {quantization or '16 bits':8} {divergence:.6f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
