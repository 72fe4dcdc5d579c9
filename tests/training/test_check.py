import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline import LLM
from paceline.engine.target import Target
from paceline.text.prompt_file import Prompt
from paceline.training.diagnosis import diagnose, judge
from paceline.training.evidence import Evidence
from support.tiny import edit_json, make_draft, make_target, read_json, write_tokenizer

PROMPTS = [Prompt.from_text(text) for text in ("Name a colour.", "Tell me a joke", "Who?")]


@pytest.fixture
def examine(monkeypatch):
    """Diagnoses on a machine where a step costs 1, and each of its further rows `row_cost`."""

    def run(target, draft, row_cost=0.0, prompts=PROMPTS):
        elapsed, real_run = [0.0], Target.run

        def charged_run(self, batch):
            elapsed[0] += 1 + row_cost * (batch.rows - 1)
            return real_run(self, batch)

        def load(changes, other_draft):
            config = {"num_speculative_tokens": 5} | changes
            return OnOurClock(target, other_draft or draft, speculative_config=config, threads=1)

        class OnOurClock(LLM):
            def generate(self, *arguments):
                self.engine.clock = lambda: elapsed[0]
                return super().generate(*arguments)

        monkeypatch.setattr(Target, "run", charged_run)
        return diagnose(load, prompts, 48)

    return run


def faults(diagnosis):
    assert all(finding.cause and finding.remedy for finding in diagnosis.findings)
    return [finding.fault for finding in diagnosis.findings]


def test_a_good_draft_helps(examine, tiny_target, trained):
    diagnosis = examine(tiny_target, trained)
    assert diagnosis.helps
    assert faults(diagnosis) == []
    assert diagnosis.evidence.speed_up == pytest.approx(diagnosis.evidence.acceptance_length)


def test_costly_rows_are_named(examine, tiny_target, trained):
    diagnosis = examine(tiny_target, trained, row_cost=1.0)
    assert not diagnosis.helps
    assert faults(diagnosis) == ["costly_rows"]
    assert 5 < diagnosis.evidence.round_cost <= 6


def test_a_misfit_is_named(examine, tiny_target, tmp_path):
    diagnosis = examine(tiny_target, make_draft(tmp_path, tiny_target, hidden_size=32))
    assert faults(diagnosis) == ["misfit"]
    assert "hidden_size" in diagnosis.findings[0].cause


def test_scores_that_are_not_finite_are_named(examine, tiny_target, trained_copy):
    weights = load_file(trained_copy / "model.safetensors")
    weights["norm.weight"][3] = torch.inf
    save_file(weights, trained_copy / "model.safetensors")
    assert faults(examine(tiny_target, trained_copy)) == ["not_finite"]


def test_a_draft_for_another_model_is_near_chance(examine, trained, tmp_path):
    assert faults(examine(make_target(tmp_path, seed=1), trained)) == ["near_chance"]


def test_taps_that_are_off_by_one_are_named(examine, tiny_target, trained_copy):
    settings = read_json(trained_copy / "config.json")["dflash_config"]
    right = settings["target_layer_ids"]
    wrong = [layer + 1 for layer in right]
    edit_json(trained_copy / "config.json", dflash_config=settings | {"target_layer_ids": wrong})
    diagnosis = examine(tiny_target, trained_copy)
    assert faults(diagnosis)[0] == "wrong_taps"
    assert str(right) in diagnosis.findings[0].remedy


def make_cycling_target(folder, cycles):
    """A model that goes round the cycle of the last byte. Other bytes join the first cycle."""
    weights = load_file(make_target(folder) / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            weight.zero_()
    weights["model.norm.weight"].fill_(1)
    embedding = weights["model.embed_tokens.weight"]
    others = sorted(set(range(len(embedding))) - set(b"".join(cycles)))
    embedding[others] = embedding[cycles[0][0]].clone()
    for cycle in cycles:
        weights["lm_head.weight"][list(cycle[1:] + cycle[:1])] = embedding[list(cycle)]
    save_file(weights, folder / "model.safetensors")
    write_tokenizer(folder, chat_template="<|im_start|>{{ messages[-1].content }}")
    return folder


def test_prompts_unlike_the_training_are_named(examine, run_training, tmp_path):
    target = make_cycling_target(tmp_path / "target", [b"abcdefg", b"{|}~"])
    run_training(tmp_path / "draft", target, steps=20)
    assert faults(examine(target, tmp_path / "draft")) == []
    unlike = examine(target, tmp_path / "draft", prompts=[Prompt.from_text("~")])
    assert faults(unlike) == ["unfamiliar_prompts"]


def test_a_draft_that_helps_only_a_little_on_unfamiliar_prompts_still_says_so():
    good = Evidence("draft", True, 1.8, 1.9, speed_up=1.4, round_cost=1.2)
    assert faults(judge(good)) == []
    weak = judge(replace(good, acceptance_length=1.3, speed_up=1.1))
    assert (weak.helps, faults(weak)) == (True, ["unfamiliar_prompts"])
    useless = judge(replace(good, acceptance_length=1.02, speed_up=0.98))
    assert (useless.helps, faults(useless)) == (False, ["unfamiliar_prompts"])


def test_the_command_gives_the_verdict_and_a_remedy(command, tiny_target, tiny_draft):
    arguments = "check", tiny_target, "--draft", tiny_draft, "--limit", 2, "--threads", 1
    arguments += "--max-tokens", 16
    result = command(*arguments)
    assert result.status == 1
    assert result.out.startswith("The draft does not help here.")
    assert "near chance" in result.out
    assert "Remedy: " in result.out
    assert json.loads(command(*arguments, "--json").out)["findings"][0]["fault"] == "near_chance"


def test_the_command_needs_a_draft_model(command, tiny_target):
    result = command("check", tiny_target)
    assert result.status == 2
    assert "paceline train" in result.err
