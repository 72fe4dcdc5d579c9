"""Whole rounds on the device, against the host's route through the same kernels."""

import pytest

from paceline import SamplingParams
from paceline.engine.device.speculation import DeviceChain, DevicePlanner
from paceline.engine.speculation import FixedChain
from paceline.engine.target import Logits
from support.cuda import NATIVE, OLD, load_on
from support.engines import load
from support.quantized import quantized_copy
from support.tiny import make_draft, make_target

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}
HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
MUSE = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 3,
}
pytestmark = pytest.mark.usefixtures("graphs")
TOKENS = 7
CHAIN = {"num_speculative_tokens": 2}


def make_pair(folder, architecture="qwen3", **settings):
    """With so few tokens that a random draft is often right."""
    settings = SMALL | {"vocab_size": 4, "eos_token_id": 3, "num_hidden_layers": 1} | settings
    target = make_target(folder / "target", architecture, **settings)
    few = {"num_hidden_layers": 1, "selector_top_k": 3, "block_size": 3, "mask_token_id": 3}
    return target, make_draft(folder / "draft", target, **SMALL | few)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return make_pair(tmp_path_factory.mktemp("pair"))


def params(**settings):
    return SamplingParams(**{"max_tokens": TOKENS, "ignore_eos": True, "temperature": 0} | settings)


def outcomes(llm, requests):
    llm.reset_prefix_cache()
    replies = llm.generate([[index % 4, 1] for index in range(len(requests))], requests)
    return [(r.token_ids, r.stats.rounds, r.stats.accepted_per_position) for r in replies]


def forbid(*_):
    pytest.fail("the round went through the host")


def test_a_chain_gives_the_text_and_the_acceptance_of_the_hosts_route(pair, monkeypatch, graphs):
    requests = [params(max_tokens=4), params(temperature=9, top_k=3, top_p=0.95, seed=1)]
    llm = load_on(NATIVE, *pair, speculative_config=CHAIN)
    chain = llm.engine.speculator
    assert isinstance(chain, DeviceChain)
    with monkeypatch.context() as patch:
        patch.setattr(chain.drafter, "program", forbid)
        patch.setattr(Logits, "row", forbid)
        found = outcomes(llm, requests)
    assert sum(found[1][2]) >= 2
    assert graphs.captures < graphs.replays == llm.engine.counters.steps
    llm.engine.speculator = FixedChain(chain.drafter, 2)
    assert outcomes(llm, requests) == found
    assert outcomes(load(*pair, CHAIN, backend="reference"), requests) == found


def test_requests_with_state_are_sampled_on_the_host(pair):
    hot = {"temperature": 3, "seed": 2, "max_tokens": 5}
    requests = [params(frequency_penalty=2, **hot), params(min_tokens=2, stop_token_ids=[0], **hot)]
    expected = outcomes(load(*pair, CHAIN, backend="reference"), requests)
    assert outcomes(load_on(NATIVE, *pair, speculative_config=CHAIN), requests) == expected


def test_a_grammar_takes_its_rounds_to_the_host(tmp_path):
    pair = make_pair(tmp_path, vocab_size=288, eos_token_id=258)
    request = params(max_tokens=4, structured_outputs={"regex": "[ab]{9}"})
    expected = outcomes(load(*pair, CHAIN, backend="reference"), [request])
    assert outcomes(load_on(NATIVE, *pair, speculative_config=CHAIN), [request]) == expected
    assert set(expected[0][0]) <= set(b"ab")


@pytest.mark.parametrize(
    ("architecture", "settings", "scheme", "card"),
    [("qwen3_5", HYBRID, "modelopt_mixed", OLD), ("muse_glimmer", MUSE, None, NATIVE)],
    ids=["nvfp4 hybrid in fp16", "muse"],
)
def test_planned_trees_change_no_bit(tmp_path, architecture, settings, scheme, card):
    target, draft = make_pair(tmp_path, architecture, **settings)
    if scheme:
        quantized_copy(tmp_path / "packed", target, scheme)
        target = tmp_path / "packed"
    llm, request = load_on(card, target, draft), params(temperature=2, seed=0, logprobs=3)
    assert isinstance(llm.engine.speculator, DevicePlanner)
    [drafted] = llm.generate([0, 1], request)
    [plain] = llm.without_draft().generate([0, 1], request)
    assert drafted.logprobs == plain.logprobs
    assert drafted.stats.drafted > 2 * drafted.stats.rounds  # more than a chain has
    assert drafted.stats.accepted >= 2
    [truth] = load(target, backend="reference").generate([0, 1], request)
    for found, expected in zip(plain.logprobs, truth.logprobs, strict=True):
        assert found == pytest.approx(expected, abs=0.03)
