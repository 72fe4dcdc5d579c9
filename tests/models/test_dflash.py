import time
from itertools import chain

import pytest
import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel, dflash_generate
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from paceline import LLM, SamplingParams
from paceline.backends.batch import PAGE_SIZE, slot_of
from support.cpu import FORMATS, cpu_backend
from support.models import DraftRunner, random_tokens, transformers_model
from support.ops import assert_identical
from support.tiny import make_draft, make_target

MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
DRAFTS = {
    "plain": {},
    "multiplier": {"output_multiplier": 0.3},
    "multiplier-and-cap": {"output_multiplier": 1.7, "final_logit_softcapping": 6.0},
    "input-scale": {"input_embedding_scale": 3.0},
    "causal-window": {"sliding_window": 8},
    "window-shorter-than-block": {"sliding_window": 3, "is_causal": False},
    "causal": {"is_causal": True},
    "mixed-layers": MIXED,
    "mixed-layers-not-causal": MIXED | {"is_causal": False},
    "flat-theta": {"rope_parameters": None, "rope_theta": 50.0},
    "biases": {"attention_bias": True},
    "taps-out-of-order": {"target_layer_ids": [1, 2, 0]},
    "other-sizes": {"conv_kernel_size": 3, "conv_group_size": 8, "selector_top_k": 5},
}
TOLERANCES = {"reference": 1e-3, "cpu": 0.03}


class Package:
    """The authors' implementation, in float32."""

    def __init__(self, target_folder, draft_folder, generation):
        kind = DFlash2DraftModel if generation == 2 else DFlashDraftModel
        self.draft = kind.from_pretrained(draft_folder, dtype=torch.float32).requires_grad_(False)
        self.target = transformers_model(target_folder)
        # Otherwise a tap on the last layer is given the final norm's output in its place.
        self.target.config.tie_last_hidden_states = False

    def hidden(self, tokens, size):
        """The masked rows of a block anchored at the last token."""
        draft, target = self.draft, self.target
        states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        block = torch.tensor([[tokens[-1], *[draft.mask_token_id] * (size - 1)]])
        scale = draft.config.dflash_config.get("input_embedding_scale", 1.0)
        return draft(
            position_ids=torch.arange(len(tokens) - 1 + size)[None],
            noise_embedding=target.get_input_embeddings()(block) * scale,
            target_hidden=torch.cat([states[i + 1] for i in draft.target_layer_ids], dim=2),
        )[0, 1:]

    def logits(self, hidden):
        return self.draft.compute_logits(hidden, self.target.lm_head)

    def scores_after(self, predecessors, hidden, candidates):
        """[P, K] for one row: log-probabilities of its candidates after each predecessor."""
        logits = self.logits(hidden)
        only = torch.full_like(logits, -torch.inf).scatter(0, candidates, logits[candidates])
        rows = (x.expand(len(predecessors), 1, -1) for x in (hidden, only))
        # The selector shows its scores only as probabilities. This heat keeps them all above zero.
        with torch.random.fork_rng(devices=[]):
            _, ids, odds = self.draft.candidate_selector.select(*rows, predecessors, 10.0)
        by_token = torch.zeros(len(predecessors), len(logits)).scatter(1, ids[:, 0], odds[:, 0])
        return (10 * by_token[:, candidates].log()).log_softmax(1)


def greedy_walk(candidates, scores):
    path, chosen = [], 0
    for tokens, table in zip(
        candidates, scores.unflatten(1, (-1, candidates.shape[1])), strict=True
    ):
        chosen = table[chosen].argmax()
        path.append(tokens[chosen].item())
    return path


def check_lattice(package, tokens, candidates, scores, tolerance):
    hidden = package.hidden(tokens, size=len(candidates) + 1)
    logits = package.logits(hidden)
    unary = logits.gather(1, candidates)
    # Near ties may swap places, so the candidates are compared by their true logits.
    assert_close(unary, logits.topk(candidates.shape[1]).values, rtol=0, atol=tolerance)
    assert all(len(set(row)) == len(row) for row in candidates.tolist())
    if not isinstance(package.draft, DFlash2DraftModel):
        assert_close(scores, unary, rtol=0, atol=tolerance)
        assert candidates[:, 0].tolist() == logits.argmax(1).tolist()
        return
    anchor = torch.tensor(tokens[-1:])
    before = [anchor.expand(candidates.shape[1]), *candidates[:-1]]
    tables = [package.scores_after(*row) for row in zip(before, hidden, candidates, strict=True)]
    expected = torch.stack(tables)
    assert_close(scores.view_as(expected).log_softmax(2), expected, rtol=0, atol=tolerance)
    path, _, _ = package.draft.propose(hidden[None], anchor, package.target.lm_head, 0.0)
    assert greedy_walk(candidates, scores) == path[0].tolist()


@pytest.mark.parametrize("generation", [1, 2])
@pytest.mark.parametrize("name", DRAFTS)
def test_scores_match_the_authors_package(tmp_path, tiny_target, backend, generation, name):
    folder = make_draft(tmp_path, tiny_target, generation, **DRAFTS[name])
    runner = DraftRunner(tiny_target, folder, backend)
    package = Package(tiny_target, folder, generation)
    for length, size in (2, 6), (30, 6), (45, 3), (17, 2):
        tokens = random_tokens(length, seed=length)
        lattice = runner.lattice(runner.block(tokens, size))
        check_lattice(package, tokens, *lattice, TOLERANCES[backend.name])


def test_a_draft_keeps_its_own_rope_beside_a_target_with_another(tmp_path, backend):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"original_max_position_embeddings": 16}
    target = make_target(tmp_path / "target", rope_parameters=rope, tie_word_embeddings=True)
    folder = make_draft(tmp_path / "draft", target)
    runner, tokens = DraftRunner(target, folder, backend), random_tokens(300)
    lattice = runner.lattice(runner.block(tokens, 6))
    check_lattice(Package(target, folder, 2), tokens, *lattice, 4 * TOLERANCES[backend.name])


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("context", [32, 39, 512])
def test_nothing_behind_the_window_is_read(tmp_path, tiny_target, backend, context, is_causal):
    window = 8
    folder = make_draft(tmp_path, tiny_target, sliding_window=window, is_causal=is_causal)
    runner = DraftRunner(tiny_target, folder, backend)
    block = runner.block(random_tokens(context + 1), 6)
    clean = runner.lattice(block)[1]

    def spoil(positions):
        unwritten = runner.free[0] * PAGE_SIZE
        slots = [slot_of(block.place.table(sliding=True), position) for position in positions]
        for paged in runner.draft_cache.paged.values():
            backend.move_slots(paged, [unwritten] * len(slots), slots)

    spoil(range(context - window + 1))
    assert_identical(runner.lattice(block)[1], clean)
    spoil([context - window + 1])  # the first key that the anchor sees
    assert runner.lattice(block)[1].isnan().any()


@pytest.mark.parametrize("weight_format", ["bf16", "q8_0", "q4_0"])
def test_scores_in_a_ragged_batch_equal_those_alone(tmp_path, tiny_target, weight_format):
    folder = make_draft(tmp_path, tiny_target, **MIXED)
    runner = DraftRunner(tiny_target, folder, cpu_backend(), FORMATS[weight_format][1])
    blocks = [runner.block(random_tokens(2 + 5 * i, seed=i), 2 + i % 5) for i in range(16)]
    alone = [torch.cat(parts) for parts in zip(*map(runner.lattice, blocks), strict=True)]
    for actual, expected in zip(runner.lattice(*blocks), alone, strict=True):
        assert_identical(actual, expected)


@pytest.fixture(scope="module")
def guessable_target(tmp_path_factory):
    """With four tokens to choose from, even a random draft is often right."""
    folder = make_target(tmp_path_factory.mktemp("guessable"), dtype=torch.bfloat16)
    tensors = load_file(folder / "model.safetensors")
    head = tensors["lm_head.weight"]
    head[2:4], head[4:] = -head[:2], head[4:] / 100
    head[:4] *= 8  # so that the selector's edges do not outweigh them
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def streamed_rounds(llm, prompt, count):
    params = SamplingParams(max_tokens=count, temperature=0.0, ignore_eos=True)
    return [chunk.token_ids for chunk in llm.stream(prompt, params)]


@pytest.mark.parametrize(("generation", "width"), [(1, 5), (2, 5), (2, 2)])
def test_each_round_gives_as_many_tokens_as_the_authors_package(
    tmp_path, monkeypatch, guessable_target, backend, generation, width
):
    folder = make_draft(tmp_path, guessable_target, generation, **MIXED)
    # In a longer reply, two of the target's logits are closer than the `cpu` back end's rounding.
    package, prompt, count = Package(guessable_target, folder, generation), random_tokens(21), 56
    monkeypatch.setattr("dflash.model._cuda_time", time.perf_counter)
    expected = dflash_generate(
        *(package.draft, package.target, torch.tensor([prompt]), count, None),
        block_size=width + 1,
        return_stats=True,
    )
    config = {"num_speculative_tokens": width}
    llm = LLM(guessable_target, folder, speculative_config=config, **options(backend))
    first, *rounds = streamed_rounds(llm, prompt, count)
    assert [*prompt, *chain(first, *rounds)] == expected.output_ids[0].tolist()
    assert [len(tokens) for tokens in rounds] == expected.acceptance_lengths
    assert sum(len(tokens) > 1 for tokens in rounds) >= 8


def options(backend):
    return {"backend": backend.name, "device": "cpu", "threads": 2, "max_model_len": 256}


@pytest.mark.parametrize("config", [{"num_speculative_tokens": 5}, {"lookup": False}], ids=str)
@pytest.mark.parametrize("quantization", ["q8_0", "q4_0"])
def test_a_draft_works_through_a_quantized_head(tmp_path, guessable_target, quantization, config):
    folder = make_draft(tmp_path, guessable_target)
    settings = {"speculative_config": config, **options(cpu_backend())}
    llm = LLM(guessable_target, folder, quantization, **settings)
    params = SamplingParams(max_tokens=60, temperature=0.0, ignore_eos=True, logprobs=3)
    [drafted], [plain] = (m.generate(random_tokens(21), params) for m in (llm, llm.without_draft()))
    assert (drafted.token_ids, drafted.logprobs) == (plain.token_ids, plain.logprobs)
    if "num_speculative_tokens" in config:  # the planner goes by the clock, and may not draft
        assert drafted.stats.accepted > 5
