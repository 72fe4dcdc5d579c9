"""Checks the kernels on a kind of card, the first time that one is used."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import triton
from torch import Tensor

from paceline import machine
from paceline.backends.base import Backend, Graph, Limits, Matrix, Norm, Ops
from paceline.backends.batch import PAGE_SIZE, Batch, Place, Span
from paceline.backends.cuda.card import Card
from paceline.backends.cuda.matrices import pack
from paceline.backends.reference import ReferenceBackend
from paceline.checkpoint.formats import Quantization, dequantize, quantize
from paceline.errors import PacelineError

logger = logging.getLogger("paceline")

WIDTH, HEAD_DIM, VOCABULARY, CANDIDATES = 512, 128, 64, 4
PROMPT = 130  # long enough for the tiles that prompts use
LIMITS = Limits(rows=PROMPT, sequences=1, tokens=2 * PROMPT)
PAGES = range(LIMITS.tokens // PAGE_SIZE)[::-1]
TOLERANCE = 0.02  # of a result's norm; rounding operands to BF16 costs about 0.003
FORMATS: dict[str, tuple[torch.dtype, Quantization | None]] = {
    "BF16": (torch.bfloat16, None),
    "FP16": (torch.float16, None),
    "FP32": (torch.float32, None),
    "q8_0": (torch.float32, "q8_0"),
    "q4_0": (torch.float32, "q4_0"),
}
TARGET_RESULTS = (*(f"the {name} matmul" for name in FORMATS), "attention")
DRAFT_RESULTS = ("the gated matmul", "the convolution", "top-k", "the selector")

Load = Callable[[Tensor, Quantization | None], Matrix]


class KernelError(PacelineError):
    """The GPU kernels give wrong results on this card."""


def check_once(backend: Backend, card: Card) -> None:
    record = machine.cache_folder() / "checked-cards" / _fingerprint(card)
    if record.exists():
        return
    logger.info("Checking the GPU kernels on %s. This is done once.", card.name)
    if faults := find_faults(backend, card):
        raise KernelError(
            f"On {backend.device} ({card.name}, with Triton {triton.__version__}), "
            f"{'; '.join(faults)}. Try another version of PyTorch and Triton, or use "
            "backend='reference' or device='cpu'."
        )
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(f"{card.name}\n")
    except OSError as error:
        logger.warning("The GPU kernels will be checked at every start: %s", error)


def find_faults(backend: Backend, card: Card) -> list[str]:
    ours = Probe(backend, lambda weight, quantization: pack(weight, quantization, card))
    theirs = Probe(ReferenceBackend(backend.device), _unpacked)
    tokens = [index * 7 % VOCABULARY for index in range(PROMPT)]
    prompt = Span.chunk(Place(PAGES), 0, tokens, output=True)
    # The prompt's last token once more, now behind a sibling in a tree.
    tree = Span.tree(Place(PAGES), PROMPT - 2, [tokens[-2], 1, tokens[-1]], [-1, 0, 0])
    block = Span.block(Place(PAGES), PROMPT, tokens[:4])

    faults = []
    found = ours.run(ours.target, prompt, tree) + ours.run(ours.draft, block)
    expected = theirs.run(theirs.target, prompt, tree) + theirs.run(theirs.draft, block)
    names = TARGET_RESULTS, TARGET_RESULTS, DRAFT_RESULTS
    for results in zip(names, found, expected, strict=True):
        for name, result, truth in zip(*results, strict=True):
            if not (result - truth).norm() <= TOLERANCE * truth.norm():
                faults.append(f"{name} disagrees with the reference")
    for name, in_prompt, in_tree in zip(TARGET_RESULTS, found[0], found[1], strict=True):
        if not torch.equal(in_prompt[-1], in_tree[-1]):
            faults.append(f"{name} gives a row different results in different batches")
    return list(dict.fromkeys(faults))


class Probe:
    """Two small graphs that use every operation, on the same random weights in any back end."""

    def __init__(self, backend: Backend, load: Load) -> None:
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device="cpu").to(backend.device)

        self.backend = backend
        self.table = random(VOCABULARY, WIDTH)
        self.norm, self.head_norm = Norm(random(WIDTH), 1e-6), Norm(random(HEAD_DIM), 1e-6)
        self.frequencies, self.taps = random(HEAD_DIM // 2), random(2, WIDTH)
        self.matrices = [
            load((random(64, WIDTH) / WIDTH**0.5).to(dtype), quantization)
            for dtype, quantization in FORMATS.values()
        ]
        self.cache = backend.new_cache(len(PAGES), 1, 1, HEAD_DIM).fill_(torch.nan)[:, 0]

    def run(self, graph: Graph, *spans: Span) -> list[list[Tensor]]:
        program = self.backend.compile(graph, LIMITS)
        return [[result.clone() for result in program(Batch([span]))] for span in spans]

    def target(self, ops: Ops) -> Sequence[Tensor]:
        x, rotary = ops.embed(self.table), ops.rotary(self.frequencies)
        ops.write_cache(x[:, :HEAD_DIM], x[:, -HEAD_DIM:], self.head_norm, rotary, self.cache)
        attended = ops.attend(x, self.head_norm, rotary, self.cache)
        return [*(ops.linear(x, matrix) for matrix in self.matrices), attended]

    def draft(self, ops: Ops) -> Sequence[Tensor]:
        x = ops.rms_norm(ops.embed(self.table), self.norm)
        gated = ops.swiglu(*ops.linear(x, self.matrices[0]).chunk(2, dim=1))
        convolved = ops.output_rows(ops.dynamic_conv(x, self.taps, x[:, :64], x))
        best, ids = ops.top_k(convolved[:, :VOCABULARY], CANDIDATES)
        unary = ops.soft_cap(ops.dot_rows(convolved, self.table, ids), 0.5, 20.0)
        edges = ops.edge_scores(
            unary, convolved, ops.predecessors(ids), self.table, ids, self.table
        )
        return gated, convolved, best, edges


def _unpacked(weight: Tensor, quantization: Quantization | None) -> Tensor:
    return dequantize(quantize(weight, quantization)) if quantization else weight.float()


def _fingerprint(card: Card) -> str:
    """Changes with anything that could change what the kernels compute."""
    digest = hashlib.sha256(repr((card, triton.__version__, torch.__version__)).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]
