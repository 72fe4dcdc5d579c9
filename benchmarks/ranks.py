"""Plain decoding on two CPU ranks of one thread, against one rank of two threads.

python benchmarks/ranks.py MODEL [FORMAT]    # q8_0, q4_0
"""

import statistics
import sys

from paceline import LLM, SamplingParams, machine

PROMPT, TOKENS, REPEATS = 128, 24, 3


def main(model: str, quantization: str | None = None) -> None:
    options = {"draft": "none", "quantization": quantization, "device": "cpu", "threads": 2}
    llms = {size: LLM(model, tensor_parallel_size=size, **options) for size in (1, 2)}
    params = SamplingParams(max_tokens=TOKENS, ignore_eos=True, temperature=0)
    stats = {size: [] for size in llms}
    for _ in range(REPEATS):  # interleaved, since the machine's speed drifts
        for size, llm in llms.items():
            llm.reset_prefix_cache()
            [reply] = llm.generate([list(range(1000, 1000 + PROMPT))], params)
            stats[size].append(reply.stats)
    print(f"{model}, {llms[1].description.weight_format}, {machine.cpu_name()}")
    for size, runs in stats.items():
        decoding = statistics.median(run.tokens_per_second for run in runs)
        reading = statistics.median(PROMPT / run.time_to_first_token for run in runs)
        print(f"{size} rank(s): {decoding:.1f} tokens/s; prompt {reading:.1f} tokens/s")


if __name__ == "__main__":
    main(*sys.argv[1:])
