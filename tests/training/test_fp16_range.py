"""A trained draft on a card without BF16. It is here to share the draft of the other tests."""

import pytest
import torch
from safetensors.torch import load_file, save_file

pytest.importorskip("triton")

from paceline import SamplingParams
from paceline.backends.reference import ReferenceOps
from support.cuda import OLD, ON_GPU, load_on
from support.engines import load
from support.interpreter import mended_interpreter  # noqa: F401 (a fixture)
from support.tiny import edit_json, read_json

GAIN = 2.0**20


def test_a_draft_beyond_fp16s_range_keeps_its_acceptance(
    tiny_target, trained_copy, caplog, monkeypatch
):
    # The whole residual stream is enlarged, which the norms undo.
    tensors = load_file(trained_copy / "model.safetensors")
    for name in tensors:
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensors[name] = tensors[name] * GAIN
    save_file(tensors, trained_copy / "model.safetensors")
    settings = read_json(trained_copy / "config.json")["dflash_config"]
    settings["input_embedding_scale"] = GAIN * settings.get("input_embedding_scale", 1)
    edit_json(trained_copy / "config.json", dflash_config=settings)

    def reply(llm, question, tokens):
        chat = [{"role": "user", "content": question}]
        params = SamplingParams(max_tokens=tokens, ignore_eos=True, temperature=0)
        return llm.chat(chat, params)[0]

    chain, tokens = {"num_speculative_tokens": 3}, 200 if ON_GPU else 11
    peaks, norm = [], ReferenceOps.rms_norm
    monkeypatch.setattr(
        ReferenceOps, "rms_norm", lambda ops, x, *rest: peaks.append(x.max()) or norm(ops, x, *rest)
    )
    # The interpreter is slow, so it gets one short reply: the one with most acceptance to lose.
    in_float32 = load(tiny_target, trained_copy, chain, backend="reference")
    replies = {question: reply(in_float32, question, tokens) for question in "abcdefgh"}
    question, exact = max(replies.items(), key=lambda item: item[1].stats.acceptance_length)
    assert max(peaks) > torch.finfo(torch.float16).max
    assert exact.stats.acceptance_length > 1.5

    ours = reply(
        load_on(OLD, tiny_target, trained_copy, speculative_config=chain), question, tokens
    )
    assert ours.stats.acceptance_length == pytest.approx(exact.stats.acceptance_length, rel=0.02)
    assert "not finite" not in caplog.text

    config = chain | {"bf16_emulation": False}
    naive = reply(load_on(OLD, tiny_target, trained_copy, speculative_config=config), question, 4)
    assert naive.stats.acceptance_length == 1
    assert "not finite" in caplog.text
    assert naive.token_ids == ours.token_ids[:4]
