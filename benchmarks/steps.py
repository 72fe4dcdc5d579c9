"""What a pass costs by its number of rows, and how fast a prompt is read.

python benchmarks/steps.py MODEL [FORMAT ...]    # none, q8_0, q4_0
"""

import statistics
import sys
import time

from model_pass import load_pass

from paceline import LLM, SamplingParams, machine
from paceline.backends.batch import Batch, Place, Span

ROWS = (1, 2, 4, 6, 8, 16)
CONTEXT, PROMPT, REPEATS = 128, 512, 9


def time_steps(name: str, quantization: str | None) -> None:
    program, pages, weight_bytes = load_pass(name, quantization, CONTEXT + max(ROWS))
    seconds: dict[int, list[float]] = {rows: [] for rows in ROWS}
    for _ in range(REPEATS):  # interleaved, since the machine's speed drifts
        for rows in ROWS:
            chain = Span.tree(Place(pages), CONTEXT, list(range(rows)), list(range(-1, rows - 1)))
            started = time.perf_counter()
            program(Batch([chain]))
            seconds[rows].append(time.perf_counter() - started)
    median = {rows: statistics.median(times) for rows, times in seconds.items()}
    print(*(f"{rows} rows {median[rows] * 1e3:.1f} ms;" for rows in ROWS), end=" ")
    print(f"4 over 1: {median[4] / median[1]:.2f}; {weight_bytes / median[1] / 1e9:.1f} GB/s")


def time_prompt(name: str, quantization: str | None) -> None:
    llm = LLM(name, draft="none", quantization=quantization, device="cpu")
    llm.generate([[1]], SamplingParams(max_tokens=1))
    [reply] = llm.generate([list(range(1000, 1000 + PROMPT))], SamplingParams(max_tokens=1))
    print(f"prompt of {PROMPT}: {PROMPT / reply.stats.time_to_first_token:.1f} tokens/s")


if __name__ == "__main__":
    model, *formats = sys.argv[1:]
    for weight_format in formats or ("none", "q8_0", "q4_0"):
        print(f"{model}, {weight_format}, {machine.cpu_name()}")
        for measure in (time_steps, time_prompt):
            measure(model, None if weight_format == "none" else weight_format)
