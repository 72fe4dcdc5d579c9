"""Fixtures that the tests of the engine, sampling, drafting and loading share."""

import functools

import pytest
from safetensors.torch import load_file, save_file

from paceline import LLM
from paceline.engine.planner.planner import Planner
from support.clock import Simulation
from support.tiny import edit_json, make_draft, make_target


class _Unplanned(Planner):
    """Keeps the drafters that the loader gave it."""

    def __init__(self, draft, lookup, *others, **options):
        super().__init__(draft, lookup, *others, **options)
        self.given = draft, lookup


def load(model, draft="none", config=None, **options):
    """On one thread of the CPU, with a small cache. `config` is the speculative one."""
    options = {"device": "cpu", "threads": 1, "max_model_len": 1024} | options
    return LLM(model, draft, speculative_config=config, **options)


def _load_unplanned(*arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("paceline.loading.assembly.Planner", _Unplanned)
        return load(*arguments, **options)


def drafter_of(model, draft, width):
    """The drafter that the loader builds for a chain of `width`, or else for the planner."""
    speculator = _load_unplanned(model, draft, {"num_speculative_tokens": width}).engine.speculator
    return speculator.drafter if width else speculator.given[0]


def edit_tensor(folder, name, index, value):
    tensors = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    tensors[name][index] = value
    save_file(tensors, folder / "model.safetensors")


@pytest.fixture(scope="session")
def plain(tiny_target):
    return load(tiny_target)


@pytest.fixture(scope="session")
def drafts(tmp_path_factory, tiny_target, tiny_draft):
    """What to give as `draft`, by kind. The sibling is a near copy, and so often right."""
    sibling = make_target(tmp_path_factory.mktemp("sibling"))
    edit_json(sibling / "config.json", rms_norm_eps=0.03)
    return {
        "dflash": make_draft(tmp_path_factory.mktemp("dflash"), tiny_target, generation=1),
        "dflash2": tiny_draft,
        "lookup": "lookup",
        "sibling": sibling,
        "itself": tiny_target,
    }


@pytest.fixture(scope="session")
def drafted(tiny_target, drafts):
    """Gives a shared `LLM` with a kind of draft: a chain of `width`, or else the planner.

    The planner goes by a clock on which rows are cheap, so that it drafts, and always alike.
    """

    @functools.cache
    def llm(kind, width=None, quantization=None, **config):
        config["num_speculative_tokens"] = width
        loaded = _load_unplanned(tiny_target, drafts[kind], config, quantization=quantization)
        if isinstance(planner := loaded.engine.speculator, _Unplanned):
            return Simulation(loaded, *planner.given, row_cost=0.001, draft_cost=0.001).llm
        return loaded

    return llm
