import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline.errors import PacelineError
from support.draft_layouts import make_speculators_draft
from support.tiny import make_draft, make_target, read_json


def test_training_raises_served_acceptance_well_above_chance(
    served, tiny_target, tiny_draft, trained
):
    assert served(tiny_target, tiny_draft) < 1.05
    assert served(tiny_target, trained) > 1.5


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_run_on_a_gpu_learns_and_goes_on_on_a_cpu(served, run_training, tiny_target, tmp_path):
    run_training(tmp_path, steps=150, device="cuda")
    assert served(tiny_target, tmp_path) > 1.5
    assert run_training(tmp_path, steps=151).steps == 151


def test_a_warm_start_recovers_acceptance_on_a_fine_tune(
    served, run_training, target_copy, trained, tmp_path
):
    weights = load_file(target_copy / "model.safetensors")
    random = torch.Generator().manual_seed(1)
    for name, weight in weights.items():
        if "mlp" in name:
            weight.add_(0.25 * weight.std() * torch.randn(weight.shape, generator=random))
    save_file(weights, target_copy / "model.safetensors")
    run_training(tmp_path / "adapted", target_copy, init=str(trained), steps=40)
    run_training(tmp_path / "fresh", target_copy, steps=40)
    before, adapted, fresh = (
        served(target_copy, draft) for draft in (trained, tmp_path / "adapted", tmp_path / "fresh")
    )
    assert adapted > max(before, fresh) + 0.1


def test_a_first_generation_draft_gains_convolutions_and_a_selector(
    run_briefly, tiny_target, tmp_path
):
    first = make_draft(tmp_path / "first", tiny_target, generation=1, attention_bias=True)
    run_briefly(tmp_path / "run", init=str(first), steps=1)
    assert read_json(tmp_path / "run/config.json")["architectures"] == ["DFlash2DraftModel"]
    before, after = (load_file(each / "model.safetensors") for each in (first, tmp_path / "run"))
    assert {"layers.0.mlp_conv.base_kernel", "candidate_selector.successor_codebook"} < set(after)
    for name, weight in before.items():
        torch.testing.assert_close(after[name], weight, atol=0.02, rtol=0)


def test_a_draft_in_another_layout_is_not_adapted(run_briefly, tiny_target, tmp_path):
    other = make_speculators_draft(tmp_path / "other", tiny_target)
    with pytest.raises(PacelineError, match="speculators layout"):
        run_briefly(tmp_path / "run", init=str(other), steps=1)


def test_a_seed_fixes_the_weights(run_briefly, tmp_path):
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        run_briefly(tmp_path / name, steps=2, seed=seed)
    a, b, c = ((tmp_path / name / "model.safetensors").read_bytes() for name in "abc")
    assert a == b != c


def test_bf16_arithmetic_follows_float32(run_briefly, tmp_path):
    losses = {}
    for precision in ("bf16", "f32"):
        seen = []
        run_briefly(tmp_path / precision, steps=6, precision=precision, watch=seen.append)
        losses[precision] = seen[-1].loss
    assert losses["bf16"] != losses["f32"]
    assert losses["bf16"] == pytest.approx(losses["f32"], rel=0.02)


def test_a_model_with_no_chat_template_trains_on_raw_text(run_briefly, target_copy, tmp_path):
    (target_copy / "tokenizer_config.json").write_text("{}")
    with pytest.raises(PacelineError, match="--raw"):
        run_briefly(tmp_path / "run", target_copy, steps=1)
    assert run_briefly(tmp_path / "run", target_copy, steps=1, raw=True).steps == 1


def test_a_tied_bf16_qwen3_target_trains(run_training, tmp_path):
    target = make_target(tmp_path / "target", "qwen3", torch.bfloat16, tie_word_embeddings=True)
    seen = []
    run_training(tmp_path / "run", target, steps=30, backend="reference", watch=seen.append)
    losses = [progress.loss for progress in seen if progress.loss]
    assert sum(losses[-3:]) < 0.9 * sum(losses[:3])


def test_gradients_that_are_not_finite_stop_the_run_unsaved(run_briefly, tiny_draft, tmp_path):
    damaged = shutil.copytree(tiny_draft, tmp_path / "damaged")
    weights = load_file(damaged / "model.safetensors")
    weights["fc.weight"][0, 0] = torch.nan
    save_file(weights, damaged / "model.safetensors")
    with pytest.raises(PacelineError, match="not finite"):
        run_briefly(tmp_path / "run", init=str(damaged), steps=1)
    assert not (tmp_path / "run/model.safetensors").exists()
