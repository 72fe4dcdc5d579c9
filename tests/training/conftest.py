import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

from paceline import LLM, SamplingParams
from paceline.checkpoint.source import Checkpoint
from paceline.cli.main import main
from paceline.models.dflash import DFlash
from paceline.models.dflash_config import DFlashConfig
from paceline.models.weights import EMBEDDING, HEAD
from paceline.training.draft_weights import read_weights
from paceline.training.generation import play
from paceline.training.loss import Borrowed
from paceline.training.options import TrainingOptions
from paceline.training.prompting import Request
from paceline.training.recipe import Recipe
from paceline.training.recording import RecordingLLM
from paceline.training.trainer import train
from support.tiny import make_target

SMALL = Recipe(
    context_tokens=160,
    answer_tokens=64,
    held_out_answers=8,
    held_out_tokens=32,
    anchors=64,
    lead_steps=8,
    reuse=2.5,
    vector_rate=0.02,
    measurements=2,
    measuring_share=1.0,
)
QUESTIONS = ["Why is the sky blue?", "Name a river.", "Count to ten", "hello", "What is 2 + 2?"]


@pytest.fixture(scope="session")
def tiny_target(tmp_path_factory):
    """With weaker attention than the usual one, so that its text can be learned in seconds."""
    folder = make_target(tmp_path_factory.mktemp("target"))
    weights = load_file(folder / "model.safetensors")
    for name in weights:
        if "o_proj" in name:
            weights[name] *= 0.3
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.fixture(scope="session")
def small_recipe():
    return SMALL


@pytest.fixture(scope="session")
def run_training(tiny_target):
    """Trains with a recipe small enough for a test. `changes` go to the recipe."""

    def run(out, model=tiny_target, changes=None, watch=lambda progress: None, clock=None, **given):
        given.setdefault("device", "cpu")
        options = TrainingOptions.check(model=str(model), out=out, threads=1, **given)
        timing = {"clock": clock} if clock else {}
        return train(options, watch, replace(SMALL, **changes or {}), **timing)

    return run


@pytest.fixture(scope="session")
def run_briefly(run_training):
    """On very little data, for tests that do not care how much is learned."""
    little = {"answer_tokens": 16, "held_out_answers": 2, "held_out_tokens": 8, "anchors": 16}
    return partial(run_training, changes=little, max_num_seqs=4)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, run_training):
    """The folder of a run of 150 steps for `tiny_target`."""
    folder = tmp_path_factory.mktemp("trained")
    run_training(folder, steps=150)
    return folder


@pytest.fixture
def trained_copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


@pytest.fixture(scope="session")
def served():
    """The engine's acceptance length with a whole block, on questions that no run has seen."""

    def measure(target, draft):
        llm = LLM(target, draft, speculative_config={"num_speculative_tokens": 5}, threads=1)
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        replies = llm.chat(chats, SamplingParams(max_tokens=64, ignore_eos=True))
        return 63 * len(replies) / sum(reply.stats.rounds for reply in replies)

    return measure


@pytest.fixture(scope="session")
def recorded(tiny_target):
    """The examples that greedy answers to some prompts give, in the order that they finish."""

    def record(prompts, taps, tokens=24, **options):
        def script(prompt):
            yield Request(prompt, SamplingParams(max_tokens=tokens, ignore_eos=True), True)

        llm = RecordingLLM(tiny_target, "none", threads=1, device="cpu", **options)
        return list(play(llm, llm.record(taps, 4), map(script, prompts)))

    return record


@pytest.fixture(scope="session")
def trainable(tiny_target):
    """A draft's folder as the trainer holds it, with the tables that it borrows."""

    def load(folder):
        checkpoint, target = Checkpoint.open(folder), Checkpoint.open(tiny_target)
        draft = DFlash(DFlashConfig.parse(checkpoint.config, "draft"))
        read_weights(draft, checkpoint)
        return draft, Borrowed(target.tensor(EMBEDDING), target.tensor(HEAD))

    return load


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as caught:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=caught.value.code, out=out, err=err)

    return run
