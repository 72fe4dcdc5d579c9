"""Times the `cuda` back end on random weights of published shapes. Nothing is downloaded.

Run it as `python benchmarks/gpu.py`, on a card with 80 GB. Times are by the host's clock, through
`LLM`, for one greedy request.
"""

import argparse
import gc
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
from gpu_engine import Reply, generate, load_random, script_acceptance
from gpu_models import GUESSES, PAIRS, Pair

from paceline import LLM

CASES = {
    "8b": ("Qwen3-8B", False),
    "27b": ("Qwen3.8-27B", False),
    "27b-nvfp4": ("Qwen3.8-27B", True),
}
DRAFTINGS = {
    f"Round of {GUESSES + 1} rows": {"num_speculative_tokens": GUESSES},
    "Round under the planner": {"lookup": False},  # random weights may repeat themselves
}


def report(what: str, figure: str) -> None:
    print(f"  {what:<28}{figure}", flush=True)


def copy_bandwidth() -> float:
    """Bytes a second, read and written, in a copy far larger than any cache."""
    source = torch.randn(1 << 29, device="cuda")
    target, seconds = torch.empty_like(source), []
    for _ in range(20):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        target.copy_(source)
        end.record()
        end.synchronize()
        seconds.append(start.elapsed_time(end) / 1000)
    return 2 * source.nbytes / statistics.median(seconds)


@dataclass
class Bench:
    device: torch.device
    bandwidth: float  # bytes a second
    context: int = 1024
    prefill: int = 2048
    reply: int = 129
    accepted: int = 3  # guesses a round
    repeats: int = 3
    load: Callable[..., LLM] = LLM

    def time_paceline(self, pair: Pair, nvfp4: bool) -> tuple[float, float]:
        """Returns the seconds of a prefill, and the tokens a second with a fixed chain."""
        prompt, speeds, baseline = self._prompt(self.context), [], None
        longest = max(self.prefill, self.context) + self.reply
        for name, config in DRAFTINGS.items():
            llm = load_random(
                self.load,
                pair,
                self.device,
                nvfp4,
                speculative_config=config,
                max_model_len=longest,
            )
            plain, prefill = baseline = baseline or self._time_plain(llm.without_draft())
            script_acceptance(llm, plain.tokens + [0] * GUESSES, self.accepted)
            reply = generate(llm, prompt, self.reply, self.repeats)
            assert reply.tokens == plain.tokens, "the draft changed the reply"
            report(
                name,
                f"{reply.round_seconds * 1e3:.2f} ms, "
                f"{reply.round_seconds / plain.round_seconds:.3f} plain steps (aim: 1.25); "
                f"{reply.tokens_per_second:.0f} tokens/s at an acceptance length of "
                f"{reply.acceptance_length:.2f}",
            )
            speeds.append(reply.tokens_per_second)
            del llm
            free_memory()
        return prefill, speeds[0]

    def time_peers(self, pair: Pair, prefill: float, speed: float) -> None:
        from gpu_peers import Peers

        peers = Peers(pair, self.device)
        theirs = peers.prefill_seconds(self._prompt(self.prefill))
        ratio = f"Paceline is {theirs / prefill:.2f}x as fast (aim: 0.8)"
        report("Prefill, transformers", f"{theirs * 1e3:.1f} ms; {ratio}")
        theirs = peers.tokens_per_second(self._prompt(self.context), self.reply, self.accepted)
        ratio = f"Paceline is {speed / theirs:.2f}x as fast (aim: 3)"
        report("The dflash package", f"{theirs:.0f} tokens/s; {ratio}")

    def _time_plain(self, llm: LLM) -> tuple[Reply, float]:
        reply = generate(llm, self._prompt(self.context), self.reply, self.repeats)
        matrices = llm.loader.weights.matrices.values()
        weight_bytes = sum(map(llm.loader.backend.matrix_bytes, matrices))
        share = weight_bytes / reply.round_seconds / self.bandwidth
        report(
            f"Plain step, {llm.description.weight_format}",
            f"{reply.round_seconds * 1e3:.2f} ms, {reply.tokens_per_second:.0f} tokens/s; "
            f"weights at {share:.1%} of the bandwidth (aim, in BF16: 80%)",
        )
        prefill = generate(llm, self._prompt(self.prefill), 1, self.repeats).prefill_seconds
        report(f"Prefill of {self.prefill} tokens", f"{prefill * 1e3:.1f} ms")
        return reply, prefill

    def _prompt(self, length: int) -> list[int]:
        return random.Random(0).choices(range(256), k=length)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--context", type=int, default=1024, help="prompt tokens before decoding")
    parser.add_argument("--no-peers", action="store_true", help="skip transformers and dflash")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    bench = Bench(torch.device("cuda", 0), copy_bandwidth(), options.context)
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}"
    )
    report("Memory bandwidth", f"{bench.bandwidth / 1e9:.0f} GB/s")
    for name, nvfp4 in map(CASES.get, options.cases):
        print(name + " in NVFP4" * nvfp4)
        figures = bench.time_paceline(PAIRS[name], nvfp4)
        if not (nvfp4 or options.no_peers):  # they would widen it to BF16
            bench.time_peers(PAIRS[name], *figures)
            free_memory()


if __name__ == "__main__":
    main()
