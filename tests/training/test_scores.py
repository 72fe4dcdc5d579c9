"""The trainer, the engine and the authors' package must mean the same by one set of weights."""

from dataclasses import replace

import pytest
import torch
import transformers
from dflash.model import DFlash2DraftModel

from paceline import LLM, SamplingParams
from paceline.training.acceptance import acceptance_length, score_blocks
from paceline.training.blocks import run_blocks
from paceline.training.examples import Anchored
from support.tiny import make_draft

PROMPT = list(b"A prompt that is longer than one page of the cache.")
WHOLE_BLOCK = {"num_speculative_tokens": 5}
VARIANTS = {
    "full": {},
    "sliding": {"sliding_window": 8, "is_causal": False},
    "causal": {"sliding_window": 8, "final_logit_softcapping": 5.0, "input_embedding_scale": 2.0},
}


@pytest.fixture(params=["trained", *VARIANTS])
def draft_folder(request, tiny_target, tmp_path):
    if request.param == "trained":
        return request.getfixturevalue("trained")
    return make_draft(tmp_path, tiny_target, **VARIANTS[request.param])


def with_exact_taps(example, target, layers):
    model = transformers.AutoModelForCausalLM.from_pretrained(target)
    taps = {}
    for layer in layers:
        model.model.layers[layer].register_forward_hook(
            lambda module, inputs, output, layer=layer: taps.update({layer: output[0]})
        )
    with torch.no_grad():
        logits = model(torch.tensor([example.tokens[:-1]])).logits[0]
    top = logits[example.answer_start - 1 :].topk(example.top_tokens.shape[1])
    exact = torch.cat([taps[layer] for layer in layers], dim=1)
    return replace(example, taps=exact, top_tokens=top.indices, top_logits=top.values)


def test_recorded_features_are_the_targets_even_on_a_prefix_cache_hit(recorded, tiny_target):
    prompts = [PROMPT, [*PROMPT, 33], list(b"Another")]
    examples = recorded(prompts, [0, 2], max_num_seqs=1)
    assert [example.tokens[: example.answer_start] for example in examples] == prompts
    for example in examples:
        exact = with_exact_taps(example, tiny_target, [0, 2])
        torch.testing.assert_close(example.taps.float(), exact.taps, atol=0.02, rtol=0.01)
        torch.testing.assert_close(example.top_logits, exact.top_logits, atol=0.02, rtol=0)
        assert example.top_tokens[:, 0].tolist() == example.tokens[example.answer_start :]


def test_recorded_features_survive_preemption(recorded):
    prompts = [[first, *PROMPT[:20]] for first in range(4)]
    page_bytes = 16 * 3 * 2 * 2 * 16 * 2
    roomy, cramped = (
        sorted(recorded(prompts, [1], 40, **options), key=lambda example: example.tokens)
        for options in ({}, {"kv_cache_memory_bytes": 8 * page_bytes})
    )
    assert len(cramped) == len(prompts)
    for ours, theirs in zip(cramped, roomy, strict=True):
        assert torch.equal(ours.taps, theirs.taps)
        assert torch.equal(ours.top_logits, theirs.top_logits)


@torch.no_grad()
def test_the_trainer_the_engine_and_dflash_agree(recorded, trainable, tiny_target, draft_folder):
    draft, borrowed = trainable(draft_folder)
    layers, anchor = draft.config.target_layer_ids, len(PROMPT)
    example = with_exact_taps(recorded([PROMPT], layers)[0], tiny_target, layers)
    anchored = Anchored(example, [anchor, anchor + 2, anchor + 9])
    candidates, scores = (part[:5] for part in score_blocks(draft, borrowed, anchored))
    scores = scores.view(5, 16, 16)

    llm = LLM(tiny_target, draft_folder, speculative_config=WHOLE_BLOCK, backend="reference")
    chunks = llm.stream(PROMPT, SamplingParams(max_tokens=24, ignore_eos=True))
    next(chunks), next(chunks)
    [block] = llm.engine.speculator.drafter.blocks.values()
    assert block.candidates.tolist() == candidates.tolist()
    torch.testing.assert_close(torch.from_numpy(block.scores), scores, atol=1e-3, rtol=0)

    theirs = DFlash2DraftModel.from_pretrained(draft_folder, dtype=torch.float32)
    tokens = torch.tensor([[example.tokens[anchor], *[theirs.mask_token_id] * 5]])
    hidden = theirs(
        position_ids=torch.arange(anchor + 6)[None],
        noise_embedding=borrowed.embedding[tokens] * draft.config.input_embedding_scale,
        target_hidden=example.taps[None, :anchor],
    )[:, 1:]
    path, columns, odds = theirs.propose(hidden, tokens[:, 0], lambda x: x @ borrowed.head.T, 1.0)
    predecessor = 0
    for row in range(5):
        ours = candidates[row].tolist()
        order = [ours.index(token) for token in columns[0, row].tolist()]
        expected = scores[row, predecessor].softmax(dim=0)[order]
        torch.testing.assert_close(odds[0, row], expected, atol=1e-3, rtol=0)
        predecessor = ours.index(path[0, row])


@torch.no_grad()
def test_a_block_sees_nothing_from_its_anchor_on(recorded, trainable, draft_folder):
    draft, borrowed = trainable(draft_folder)
    example, other = recorded([PROMPT, PROMPT[::-1]], draft.config.target_layer_ids)
    anchor = len(PROMPT) + 3
    anchors = [anchor - 1, anchor, anchor + 1, anchor + 8]
    altered = replace(
        example,
        taps=torch.cat([example.taps[:anchor], other.taps[anchor:]]),
        tokens=example.tokens[: anchor + 1] + other.tokens[anchor + 1 :],
    )
    before, after = (
        run_blocks(draft, borrowed.embedding, [Anchored(each, anchors), Anchored(beside, anchors)])
        for each, beside in [(example, other), (altered, example)]
    )
    assert torch.equal(before.hidden[:10], after.hidden[:10])
    assert not torch.allclose(before.hidden[10:15], after.hidden[10:15], atol=1e-3)


def test_measured_acceptance_is_the_engines(recorded, trainable, tiny_target, trained):
    draft, borrowed = trainable(trained)
    prompts, layers = [PROMPT, PROMPT[::-1], PROMPT[:9]], draft.config.target_layer_ids
    examples = recorded(prompts, layers, 48, backend="reference")
    examples = [with_exact_taps(example, tiny_target, layers) for example in examples]
    llm = LLM(tiny_target, trained, speculative_config=WHOLE_BLOCK, backend="reference")
    replies = llm.generate(prompts, SamplingParams(max_tokens=48, ignore_eos=True))
    rounds = sum(reply.stats.rounds for reply in replies)
    assert acceptance_length(draft, borrowed, examples) == 3 * 47 / rounds > 1.2
