"""Small graphs that use every kernel, on the same random weights in any back end."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from paceline.backends.base import Backend, DeltaRule, Limits, Matrix, Norm, Ops
from paceline.backends.batch import PAGE_SIZE, Batch, Place, Span
from paceline.backends.rounds import Guessing, LatticeDraft, RoundBackend, Rule
from paceline.checkpoint import formats
from paceline.checkpoint.formats import AnyBlocks, Format, Fp8Blocks, Nvfp4Blocks

WIDTH, VOCABULARY, CANDIDATES = 512, 64, 4
HEAD_DIM, WIDE_HEAD_DIM, ROTATED, WINDOW = 128, 256, 64, 3
VALUE_HEADS = 2  # with one key head, they fill the width
PROMPT = 130  # long enough for the tiles that prompts use
LIMITS = Limits(rows=PROMPT, sequences=1, tokens=2 * PROMPT)
PAGES = range(LIMITS.tokens // PAGE_SIZE)
FLOATS = {"BF16": torch.bfloat16, "FP16": torch.float16, "FP32": torch.float32}
KINDS = (*FLOATS, "q8_0", "q4_0", "NVFP4", "FP8", "block FP8")
TARGET_RESULTS = (
    *(f"the {kind} matmul" for kind in KINDS),
    "a narrow matmul with a residual",
    "attention",
    "gated sliding attention",
    "the causal convolution",
    "the delta rule",
)
DRAFT_RESULTS = ("the gated matmul", "the convolution", "top-k", "the selector", "the record")

Load = Callable[[Tensor | AnyBlocks, Format | None], Matrix]


def random_weight(kind: str, noise: Tensor) -> tuple[Tensor | AnyBlocks, Format | None]:
    """A weight of one of `KINDS`, as large as the noise, and its format."""
    if kind in FLOATS:
        return noise.to(FLOATS[kind]), None
    if kind in ("q8_0", "q4_0"):
        packing: formats.Quantization = "q8_0" if kind == "q8_0" else "q4_0"
        return formats.quantize(noise, packing), packing
    size, e4m3 = noise.abs().amax(1), torch.float8_e4m3fn
    unit = noise / size[:, None]
    if kind == "NVFP4":
        codes, scales = (unit * 1000).int() & 15, unit[:, :: formats.NVFP4_BLOCK].abs() * 448
        return Nvfp4Blocks(codes.byte(), scales.to(e4m3), size / 1000), "nvfp4"
    scales = size[:, None] if kind == "FP8" else noise[:, :: formats.FP8_BLOCK].abs() * 4
    return Fp8Blocks((unit * 448).to(e4m3), scales / 448), "fp8"


class Probe:
    def __init__(self, backend: Backend, load: Load) -> None:
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device="cpu").to(backend.device)

        def cache(head_dim: int) -> Tensor:
            return backend.new_cache(len(PAGES), 1, 1, head_dim).fill_(torch.nan)[:, 0]

        self.backend = backend
        self.table = random(VOCABULARY, WIDTH)
        self.norm, self.head_norm = Norm(random(WIDTH), 1e-6), Norm(random(HEAD_DIM), 1e-6)
        self.frequencies, self.taps = random(HEAD_DIM // 2), random(2, WIDTH)
        self.matrices = [load(*random_weight(k, random(64, WIDTH) / WIDTH**0.5)) for k in KINDS]
        self.narrow = load(*random_weight("BF16", random(64, HEAD_DIM) / HEAD_DIM**0.5))
        self.cache, self.wide_cache = cache(HEAD_DIM), cache(WIDE_HEAD_DIM)
        self.kernel = random(WIDTH, 4)
        self.rule = DeltaRule(1, random(VALUE_HEADS) - 2, random(VALUE_HEADS))
        self.history = self.table.new_zeros(2, 3, WIDTH)
        self.memory = self.table.new_zeros(2, VALUE_HEADS, HEAD_DIM, HEAD_DIM)
        self.record = self.table.new_zeros(3, WIDTH)

    def results(self) -> list[list[Tensor]]:
        """Of a prompt; of a tree that has its last token behind a sibling; and of a block."""
        tokens = [index * 7 % VOCABULARY for index in range(PROMPT)]
        first, second = (Place(PAGES[::-1], PAGES, state) for state in range(2))
        target = self.backend.compile(self.target, LIMITS)
        target(Batch([Span.chunk(second, 0, tokens[:-2], output=False)]))  # for its states
        runs = (
            (target, Span.chunk(first, 0, tokens, output=True)),
            (target, Span.tree(second, PROMPT - 2, [tokens[-2], 1, tokens[-1]], [-1, 0, 0])),
            (self.backend.compile(self.draft, LIMITS), Span.block(first, PROMPT, [0, 1, 2])),
        )
        return [[result.clone() for result in program(Batch([span]))] for program, span in runs]

    def target(self, ops: Ops) -> Sequence[Tensor]:
        x, rotary = ops.embed(self.table), ops.rotary(self.frequencies)
        ops.write_cache(x[:, :HEAD_DIM], x[:, -HEAD_DIM:], self.head_norm, rotary, self.cache)
        attended = ops.attend(x, self.head_norm, rotary, self.cache)

        rotary, (keys, values) = ops.rotary(self.frequencies[: ROTATED // 2]), ops.unzip(x, 64)
        ops.write_cache(keys, values, None, rotary, self.wide_cache, sliding=True)
        gated = ops.sigmoid_gate(x, ops.attend(x, None, rotary, self.wide_cache, WINDOW))

        ops.record([x], self.record)
        mixed = ops.causal_conv(x, self.kernel, self.history)
        recalled = ops.delta_rule(mixed, x[:, : 2 * VALUE_HEADS], self.rule, self.memory)
        products = [ops.linear(x, matrix) for matrix in self.matrices]
        products.append(ops.linear(x[:, :HEAD_DIM], self.narrow, residual=x[:, -64:]))
        return [*products, attended, gated, mixed, ops.rms_norm(recalled, self.head_norm, recalled)]

    def draft(self, ops: Ops) -> Sequence[Tensor]:
        x = ops.rms_norm(ops.embed(self.table), self.norm)
        gated = ops.swiglu(*ops.linear(x, self.matrices[0]).chunk(2, dim=1))
        convolved = ops.output_rows(ops.dynamic_conv(x, self.taps, x[:, :64], x))
        best, ids = ops.top_k(convolved[:, :VOCABULARY], CANDIDATES)
        unary = ops.soft_cap(ops.dot_rows(convolved, self.table, ids), 0.5, 20.0)
        edges = ops.edge_scores(
            unary, convolved, ops.predecessors(ids), self.table, ids, self.table
        )
        return gated, convolved, best, edges, ops.embed(self.record)


def round_is_right(backend: RoundBackend) -> bool:
    """A model whose logits are a table's row for its token drafts for itself, and samples."""
    table = torch.randn(VOCABULARY, WIDTH, generator=torch.Generator().manual_seed(0), device="cpu")
    table[:, :VOCABULARY] += 20  # so that every guess is a row of the table
    on_device = table.to(backend.device)
    on_host = table.pin_memory() if on_device.is_cuda else table  # as a tight card's embedding is

    def logits(ops: Ops, embedding: Tensor = on_host) -> Tensor:
        return ops.output_rows(ops.embed(embedding))

    draft = LatticeDraft(lambda ops: ops.top_k(logits(ops, on_device), CANDIDATES)[::-1], None)
    place, block = Place(PAGES), [0, 1, 2]
    guessing = Guessing(Batch([Span.block(place, 0, block)]), [-1, 0, 0, 0], [0, 0, 1, 0], True)
    tree = Batch([Span.tree(place, 0, [0] * 4, [-1, 0, 0, 2])])
    # Each of these chooses the best token, by a path of its own through the kernels.
    rules = [Rule(1e-6), Rule(), Rule(1.0, top_k=1), Rule(1.0, top_p=1e-3)]
    outcome = backend.compile_round(logits, draft, LIMITS)(tree, rules, guessing)
    ranked = table.argsort(descending=True)
    guesses = ranked[[1, 1, 2], [0, 1, 0]].tolist()
    return outcome.guessed[1:] == guesses and outcome.chosen == ranked[[0, *guesses], 0].tolist()
