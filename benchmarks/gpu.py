"""Times the `cuda` back end on random weights of Qwen3-8B's shapes. Nothing is downloaded.

Run it as `python benchmarks/gpu.py`. Times are by the host's clock, through
the engine's whole step loop, for one greedy request.
"""

import argparse
import gc
import random
import statistics

import torch
import triton
from gpu_engine import GUESSES, Contender, Reply, generate
from gpu_models import TARGET

from paceline.backends.base import Backend
from paceline.backends.selection import create_backend

PREFILL, REPLY = 2048, 129
ACCEPTED = 3  # guesses a round, so an acceptance length of 4


def random_prompt(length: int) -> list[int]:
    return random.Random(0).choices(range(TARGET["vocab_size"]), k=length)


def report(what: str, figure: str) -> None:
    print(f"{what:<58}{figure}", flush=True)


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


def time_plain(contender: Contender, name: str, prompt: list[int], bandwidth: float) -> Reply:
    reply = generate(contender.plain, prompt, REPLY)
    share = contender.weight_bytes / reply.round_seconds / bandwidth
    report(
        f"Plain step, {name}",
        f"{reply.round_seconds * 1e3:.2f} ms, {reply.tokens_per_second:.0f} tokens/s, "
        f"weights at {share:.1%} of the bandwidth",
    )
    return reply


def time_rounds(contender: Contender, prompt: list[int], plain: Reply) -> float:
    """Returns the tokens a second with the BF16 draft, which is what `dflash` runs."""
    speeds = {}
    for quantization in (None, "q8_0", "q4_0"):
        engine = contender.speculating(quantization, plain.tokens, ACCEPTED)
        reply = generate(engine, prompt, REPLY)
        assert reply.tokens == plain.tokens, "the draft changed the reply"
        report(
            f"Round of {GUESSES + 1} rows, {quantization or 'BF16'} draft",
            f"{reply.round_seconds * 1e3:.2f} ms, {reply.tokens_per_second:.0f} tokens/s, "
            f"{reply.round_seconds / plain.round_seconds:.3f} plain steps",
        )
        speeds[quantization] = reply.tokens_per_second
    return speeds[None]


def time_prefill(contender: Contender, name: str) -> float:
    seconds = generate(contender.plain, random_prompt(PREFILL), 1, repeats=5).prefill_seconds
    report(f"Prefill of {PREFILL} tokens, {name}", f"{seconds * 1e3:.1f} ms")
    return seconds


def time_paceline(backend: Backend, prompt: list[int], bandwidth: float) -> tuple[float, float]:
    """Returns the BF16 model's seconds for a prefill, and its tokens a second with a draft."""
    for quantization in ("q4_0", "q8_0", None):
        contender, name = Contender(backend, quantization), quantization or "BF16"
        plain = time_plain(contender, name, prompt, bandwidth)
        prefill = time_prefill(contender, name)
    return prefill, time_rounds(contender, prompt, plain)


def time_peers(device: torch.device, prompt: list[int], prefill: float, speed: float) -> None:
    from gpu_peers import Peers

    peers = Peers(device)
    theirs = peers.prefill_seconds(random_prompt(PREFILL))
    report(
        f"Prefill of {PREFILL} tokens, transformers",
        f"{theirs * 1e3:.1f} ms; Paceline is {theirs / prefill:.2f}x as fast",
    )
    theirs = peers.tokens_per_second(prompt, REPLY, ACCEPTED)
    report(
        f"The dflash package, at an acceptance length of {ACCEPTED + 1}",
        f"{theirs:.0f} tokens/s; Paceline is {speed / theirs:.2f}x as fast",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=1024, help="prompt tokens before decoding")
    parser.add_argument("--no-peers", action="store_true", help="skip transformers and dflash")
    options = parser.parse_args()
    backend, prompt = create_backend("cuda"), random_prompt(options.context)
    report(
        torch.cuda.get_device_name(), f"PyTorch {torch.__version__}, Triton {triton.__version__}"
    )
    bandwidth = copy_bandwidth()
    report("Memory bandwidth", f"{bandwidth / 1e9:.0f} GB/s")
    prefill, speed = time_paceline(backend, prompt, bandwidth)
    if not options.no_peers:
        gc.collect()
        torch.cuda.empty_cache()
        time_peers(backend.device, prompt, prefill, speed)


if __name__ == "__main__":
    main()
