"""The two targets that have published drafts, in their published formats, through the engine."""

import pytest

from support.engines import load
from support.gguf_files import gguf_copy
from support.quantized import quantized_copy
from support.replies import alone, answers, assert_idle, random_prompts, seeded
from support.scripted import RandomTrees, driven_by
from support.tiny import make_draft, make_target

PROMPTS = random_prompts(70, 9)
# GGUF's blocks of 32 must not span a delta net's heads.
SETTINGS = {"qwen3_5": {"linear_value_head_dim": 32}, "muse_glimmer": {}}


@pytest.mark.parametrize(
    ("family", "export", "formats"),
    [
        ("qwen3_5", "modelopt_mixed", {"nvfp4", "fp8"}),
        ("qwen3_5", "compressed_mixed", {"nvfp4", "fp8"}),
        ("qwen3_5", "fp8_block", {"fp8"}),
        ("qwen3_5", "Q4_0", {"q4_0"}),
        ("muse_glimmer", "modelopt_mixed", {"nvfp4", "fp8"}),
        ("muse_glimmer", "Q8_0", {"q8_0"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_draft_never_changes_the_answer(tmp_path, family, export, formats):
    is_gguf = export.startswith("Q")
    kind = "qwen3_5_text" if is_gguf and family == "qwen3_5" else family
    original = make_target(tmp_path / "original", kind, **SETTINGS[family])
    if is_gguf:
        target = gguf_copy(tmp_path / "model.gguf", original, export)
    else:
        target = quantized_copy(tmp_path / "export", original, export)
    draft = make_draft(tmp_path / "draft", original, sliding_window=32, is_causal=False)
    llm = load(target, draft, max_num_seqs=2)
    assert set(llm.description.weight_format.split("+")) == formats

    expected = alone(llm.without_draft(), PROMPTS, seeded())
    assert answers(llm.generate(PROMPTS, seeded())) == answers(expected)
    assert llm.engine.counters.drafted
    assert_idle(llm)

    twin = driven_by(llm, RandomTrees(expected, seed=0, nodes=8))  # the draft is seldom right
    assert answers(twin.generate(PROMPTS, seeded())) == answers(expected)
    assert twin.engine.counters.accepted > 10
