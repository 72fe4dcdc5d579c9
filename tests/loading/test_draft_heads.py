"""Which head a draft's candidates come through, and in which format a draft runs."""

import pytest

from paceline.checkpoint.stored import StoredTensor
from paceline.loading.draft_heads import borrowed_head
from paceline.models.weights import HEAD
from support.cpu import REFERENCE
from support.draft_layouts import make_guessable_target, make_speculators_draft
from support.engines import load
from support.gguf_files import gguf_copy
from support.models import random_tokens
from support.quantized import quantized_copy
from support.replies import answers, greedy
from support.subjects import overheard
from support.tiny import make_draft, make_target

CHAIN = {"num_speculative_tokens": 5}
HEAD_FORMATS = {"modelopt_mixed": "nvfp4", "compressed_mixed": "fp8"}


@pytest.fixture(scope="module")
def guessable(tmp_path_factory):
    return make_guessable_target(tmp_path_factory.mktemp("guessable"))


@pytest.fixture
def no_widening(monkeypatch):
    whole = StoredTensor.whole

    def unless_packed(tensor):
        assert tensor.format is None
        return whole(tensor)

    monkeypatch.setattr(StoredTensor, "whole", unless_packed)


def chosen(*arguments, **options):
    return load(*arguments, backend="reference", **options).loader.choice.draft


def assert_same_scores(*pairs):
    """Each pair is a target and a draft."""
    found, expected = (
        overheard(load(*pair, CHAIN, backend="reference"), [1, 2], greedy(8))[1] for pair in pairs
    )
    assert found.keys() == expected.keys()
    for text, scores in expected.items():
        assert found[text] == pytest.approx(scores, abs=1e-3)


@pytest.mark.parametrize("config", [CHAIN, {"lookup": False}], ids=str)
@pytest.mark.parametrize("scheme", HEAD_FORMATS)
def test_a_draft_works_through_a_packed_head_with_no_copy_of_it(
    tmp_path, guessable, no_widening, scheme, config
):
    target = quantized_copy(tmp_path / "target", guessable, scheme)
    llm = load(target, make_draft(tmp_path / "draft", guessable), config)
    draft, backend = llm.loader.choice.draft, llm.loader.backend
    assert draft.head.build(backend).matrix is llm.loader.weights.model.lm_head.weight
    assert draft.device_bytes() == draft.weights.device_bytes(backend)
    assert draft.weights.format_name == ("bf16" if config is CHAIN else "q8_0")
    drafted, plain = (m.generate(random_tokens(21), greedy(60)) for m in (llm, llm.without_draft()))
    assert answers(drafted) == answers(plain)
    assert drafted[0].stats.accepted > 3


@pytest.mark.parametrize(
    ("kind", "tied", "copy"),
    [("Q4_0", False, None), ("Q4_0", True, None), ("Q8_0", False, None), ("Q8_0", True, "q4_0")],
)
def test_a_gguf_head_is_copied_only_if_the_embedding_can_rescore(
    tmp_path, tiny_draft, kind, tied, copy
):
    original = make_target(tmp_path / "original", tie_word_embeddings=tied)
    llm = load(gguf_copy(tmp_path / "model.gguf", original, kind), tiny_draft)
    plan = llm.loader.choice.draft.head
    assert (plan.copy and plan.copy.format, plan.rescored) == (copy, bool(copy))
    drafted, plain = (m.generate([1, 2], greedy(12)) for m in (llm, llm.without_draft()))
    assert answers(drafted) == answers(plain)
    assert drafted[0].stats.drafted > 0


@pytest.mark.parametrize("scheme", HEAD_FORMATS)
def test_scores_through_a_packed_head_are_those_of_its_values(
    tmp_path, tiny_target, tiny_draft, scheme
):
    packed = quantized_copy(tmp_path / "packed", tiny_target, scheme, twin=tmp_path / "twin")
    assert_same_scores((packed, tiny_draft), (tmp_path / "twin", tiny_draft))


@pytest.mark.parametrize(
    ("quantization", "tied", "copy", "rescored"),
    [(None, False, "q4_0", True), ("q8_0", True, "q4_0", True), ("q4_0", False, None, False)],
)
def test_a_head_of_floats_is_copied_in_4_bits_unless_it_runs_in_them(
    tmp_path, tiny_draft, quantization, tied, copy, rescored
):
    target = make_target(tmp_path, tie_word_embeddings=tied)
    plan = chosen(target, tiny_draft, quantization=quantization).head
    assert (plan.copy and plan.copy.format, plan.rescored) == (copy, rescored)
    if tied:
        assert plan.build(REFERENCE).exact_rows is plan.owner.model.embedding


@pytest.mark.parametrize("scheme", [None, *HEAD_FORMATS])
def test_a_costly_head_is_cut_to_its_frequent_tokens(tmp_path, no_widening, scheme):
    target = make_target(tmp_path / "target", vocab_size=16384, num_hidden_layers=1)
    if scheme:
        target = quantized_copy(tmp_path / "packed", target, scheme)
    plan = borrowed_head(load(target, backend="reference").loader.weights, REFERENCE)
    assert (plan.copy.format, plan.rescored) == (HEAD_FORMATS.get(scheme, "q4_0"), not scheme)
    assert plan.build(REFERENCE).matrix.shape == (4096, 64)


@pytest.mark.parametrize("tied", [False, True])
def test_exact_rows_are_found_under_the_multimodal_names(tmp_path, tied):
    target = make_target(tmp_path / "target", "qwen3_5", tie_word_embeddings=tied)
    plan = chosen(target, make_draft(tmp_path / "draft", target)).head
    rows, model = plan.build(REFERENCE).exact_rows, plan.owner.model
    assert rows.equal(model.lm_head.weight)
    assert (rows is model.embedding) == tied


def test_a_drafts_own_head_is_shortlisted_in_4_bits_and_rescored(tmp_path, tiny_target):
    folder = make_speculators_draft(tmp_path, tiny_target, head_tokens=range(0, 256, 2))
    draft = chosen(tiny_target, folder)
    assert (draft.weights.matrices[HEAD].format, draft.head.copy) == ("q4_0", None)
    assert draft.head.build(REFERENCE).exact_rows.shape == (128, 64)


@pytest.mark.parametrize("scheme", HEAD_FORMATS)
def test_a_packed_small_model_is_rounded_again_only_where_that_shrinks_it(
    tmp_path, tiny_target, no_widening, scheme
):
    llm = load(tiny_target, quantized_copy(tmp_path, tiny_target, scheme), backend="reference")
    formats = {name: m.format for name, m in llm.loader.choice.draft.weights.matrices.items()}
    assert formats[HEAD] == HEAD_FORMATS[scheme]
    assert formats["model.layers.0.mlp.down_proj.weight"] == "nvfp4"
    assert formats["model.layers.0.self_attn.o_proj.weight"] == "q4_0"
    assert llm.generate([1], greedy())[0].stats.accepted > 3


def test_a_dflash_draft_may_be_stored_packed_itself(tmp_path, tiny_target, tiny_draft):
    packed = quantized_copy(tmp_path / "packed", tiny_draft, "modelopt_mixed", tmp_path / "twin")
    assert chosen(tiny_target, packed).weights.format_name.startswith(("nvfp4+fp8", "fp8+nvfp4"))
    assert_same_scores((tiny_target, packed), (tiny_target, tmp_path / "twin"))
