"""Structured output: every reply fits, and is the same however it was guessed."""

import json
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product
from string import ascii_lowercase, digits

import jsonschema
import numpy as np
import pytest

from paceline import SamplingParams
from paceline.checkpoint.source import Checkpoint
from paceline.drafting.lookup import LookupDrafter
from paceline.engine.speculation import FixedChain
from paceline.engine.target import Logits
from paceline.errors import RequestError
from paceline.sampling.compiler import GrammarCompiler
from paceline.sampling.structure import Structure
from paceline.text.rules import Rules
from paceline.text.tokenizer import Tokenizer
from support.clock import Simulation
from support.replies import answers, assert_idle, random_prompts, spy
from support.scripted import FunctionDrafter, RandomTrees, Script, TableTarget, driven_by
from support.speakers import chat_saying, family_loader, saying
from support.tiny import EOS, VOCAB_SIZE

SCHEMA = {
    "type": "object",
    "properties": {
        "first_name": {"type": "string", "maxLength": 6},
        "scores": {"type": "array", "items": {"enum": [1, 22, None]}, "maxItems": 3},
        "is_member": {"type": "boolean"},
    },
    "required": ["first_name", "scores", "is_member"],
    "additionalProperties": False,
}
PROMPTS = random_prompts(5, 20, 9)
SETTINGS = [
    {},
    {"logprobs": 2, "repetition_penalty": 1.5},
    {"temperature": 1.0, "seed": 3, "top_k": 5, "top_p": 0.9},
]


def structured(form=None, **fields):
    return SamplingParams(structured_outputs=form or {"json": SCHEMA}, **fields)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"\d{3}/[a-cé]+?x"}, "[0-9]{3}/[a-cé]+x"),
        ({"regex": ""}, ""),
        ({"choice": ["a", 'a"b', "🙂\n", ""]}, 'a|a"b|🙂\n|'),
        ({"choice": ["\0\x7f\u2028"]}, "\0\x7f\u2028"),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= [0-9] ("+" [0-9])?'}, r"\d(\+\d)?"),
    ],
)
def test_a_reply_has_the_form(plain, form, pattern, settings):
    for reply in plain.generate(PROMPTS, structured(form, **settings)):
        assert re.fullmatch(pattern, reply.text)
        assert reply.finish_reason == "stop"


@pytest.mark.parametrize("settings", SETTINGS)
def test_json_fits_its_schema_and_no_draft_changes_it(plain, drafted, settings):
    params = structured(**settings)
    expected = plain.generate(PROMPTS, params)
    for reply in expected:
        jsonschema.validate(json.loads(reply.text), SCHEMA)
        assert reply.stats.drafted == 0
    trees = driven_by(drafted("lookup"), RandomTrees(expected, seed=0, nodes=12))
    assert answers(trees.generate(PROMPTS, params)) == answers(expected)
    trees.reset_prefix_cache()
    for llm in (drafted("lookup"), drafted("dflash2"), drafted("sibling"), drafted("sibling", 4)):
        replies = llm.generate(PROMPTS, params)
        assert answers(replies) == answers(expected)
        assert all(reply.stats.acceptance_length > 1.5 for reply in replies)


def test_json_mode_gives_an_object_with_no_room_to_pad(plain):
    llm = saying(plain, '{"a":  \n\n\n 1}', 1)
    [reply] = llm.generate([1], structured({"json_object": True}))
    assert reply.text.startswith('{"a": ')
    assert "\n" not in reply.text
    assert isinstance(json.loads(reply.text), dict)


@pytest.mark.parametrize("width", [None, 5])
def test_forced_tokens_are_guessed_without_fail(drafted, width):
    llm = drafted("lookup", width)
    chunks = list(llm.stream([1], structured({"regex": "[ab]cdefghijklmnopqrstuvwxyz"})))
    sources = Counter(source for chunk in chunks for source in chunk.sources)
    stats = chunks[-1].completion.stats
    assert sources["grammar"] == stats.accepted == stats.drafted >= 18
    assert sources.total() == 25


def test_forced_tokens_teach_the_planner_nothing(plain):
    llm = Simulation(plain, FunctionDrafter(lambda node: {0: 0.0}), LookupDrafter()).llm
    planner = llm.engine.speculator

    def learned():
        odds = planner.odds
        return [*odds.with_draft.means, *odds.lookup_alone.means, *planner.pacer.usual_reaches]

    before = learned()
    [reply] = llm.generate([1], structured({"choice": ["abc" * 20]}))
    assert reply.stats.accepted > 40
    assert learned() == before


@pytest.mark.parametrize("planned", [False, True])
def test_guesses_that_the_grammar_rules_out_get_no_rows(plain, planned):
    params = structured({"regex": "[ab]{40}"})
    script = Script(plain.generate([1], params))
    drafter = FunctionDrafter(lambda node: {ord("x"): 9.0, script.after(node): 0.0})
    llm = Simulation(plain, drafter).llm if planned else driven_by(plain, FixedChain(drafter, 4))
    [reply] = llm.generate([1], params)
    assert reply.stats.accepted == reply.stats.drafted > 25


def test_a_best_token_that_is_allowed_needs_no_row(plain, monkeypatch):
    rows = spy(monkeypatch, Logits, "row")
    [reply] = saying(plain, "12x4", 1).generate([1], structured({"regex": r"\d+"}))
    assert re.fullmatch(r"12\d4", reply.text) or reply.text == "12"
    assert len(rows) == 1


@pytest.mark.parametrize("method", ["standard", "block"])
def test_rejection_sampling_keeps_the_distribution_under_a_grammar(plain, method):
    logits = np.zeros(VOCAB_SIZE)
    logits[[*b"abz"]] = np.log([3, 1, 50])
    drafter = FunctionDrafter(lambda node: {ord("a"): 0.0, ord("b"): 1.0, ord("z"): 2.0})
    chain = FixedChain(drafter, 4, "probabilistic", method)
    llm = driven_by(plain, chain, target=TableTarget(plain, lambda *_: logits))
    params = [structured({"regex": "-[ab]-[ab]"}, temperature=1, seed=s) for s in range(400)]
    counts = Counter(reply.text for reply in llm.generate([[1]] * 400, params))
    expected = {"-a-a": 225, "-a-b": 75, "-b-a": 75, "-b-b": 25}
    assert counts.keys() == expected.keys()
    assert sum((counts[text] - n) ** 2 / n for text, n in expected.items()) < 16.3  # p = 0.001


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return family_loader(tmp_path_factory)


@pytest.mark.parametrize("name", ["hermes", "hermes-text"])
@pytest.mark.parametrize("after", ['{"first_name": "Al"', "Sure!"])
def test_the_grammar_starts_where_the_reasoning_ends_at_any_offset_of_a_block(family, name, after):
    llm = family(name)
    for offset in range(6):
        text = f"<think>{'{' * offset}</think>{after}"
        wished = chat_saying(llm, text)
        expected = chat_saying(llm, text, structured())
        jsonschema.validate(json.loads(expected.content), SCHEMA)
        assert expected.reasoning == "{" * offset
        script = Script([wished])
        chain = FixedChain(FunctionDrafter(lambda node, s=script: {s.after(node): 0.0}), 5)
        reply = chat_saying(llm, text, structured(), chain)
        assert (answers([reply]), reply.content) == (answers([expected]), expected.content)
        assert reply.stats.accepted > offset


def test_a_reply_cannot_end_in_its_reasoning(family):
    llm = family("hermes")
    reply = chat_saying(llm, "Hm", structured(max_tokens=5), enable_thinking=True)
    assert (reply.reasoning[:2], reply.finish_reason) == ("Hm", "length")


@pytest.mark.parametrize(
    ("pattern", "text", "fields", "expected"),
    [
        ("a+", "aa", {}, "aa"),
        ("a{3,}", "a", {"logit_bias": {EOS: 100}}, "aaa"),
        ("a+", "a", {"min_tokens": 4, "logit_bias": {EOS: 100}}, "aaaa"),
        ("a{2}", "", {"min_tokens": 9}, "aa"),
        ("a{1,5}", "a", {"ignore_eos": True}, "aaaaa"),
        ("a+", "aa;a", {"stop_token_ids": [ord(";")]}, "aa"),
        ("a;a", "", {"stop_token_ids": [ord(";")]}, "a"),
        ("a[;:]a", "", {"stop_token_ids": [*b";:"], "min_tokens": 5, "temperature": 1}, "a"),
        ("abc", "", {"stop": "bc"}, "a"),
    ],
)
def test_how_a_reply_ends(plain, pattern, text, fields, expected):
    [reply] = saying(plain, text, 1).generate([1], structured({"regex": pattern}, **fields))
    assert (reply.text, reply.finish_reason) == (expected, "stop")


@pytest.mark.parametrize("temperature", [0, 1])
def test_ids_that_only_pad_the_vocabulary_are_never_allowed(plain, temperature):
    params = structured({"regex": ".{3}"}, temperature=temperature, seed=1)
    [reply] = saying(plain, [VOCAB_SIZE - 1] * 9, 1).generate([1], params)
    assert max(reply.token_ids) < 256


def test_a_matcher_that_fails_takes_only_its_own_request(drafted):
    llm = drafted("lookup")
    requests, engine = llm.requests, llm.engine
    broken, sound = (requests.sequence([1], structured()) for _ in range(2))
    engine.add(broken)
    engine.add(sound)
    engine.step()
    broken.sampler.grammar.matcher.consume_token(0)
    while not sound.finished:
        engine.step()
    jsonschema.validate(json.loads(sound.read().text), SCHEMA)
    with pytest.raises(RequestError, match="failed during the reply"):
        broken.read()
    assert_idle(llm)


def test_the_quick_check_agrees_with_the_mask_on_a_real_vocabulary(smollm):
    tokenizer, random = Tokenizer(Checkpoint.open(smollm)), np.random.default_rng(0)
    compiler, rules = GrammarCompiler(tokenizer, 49200, {2}), Rules()
    text = rules.grammar(Structure(json=SCHEMA).rule(rules))
    for _ in range(8):
        grammar, tokens = compiler.start(text), []
        assert grammar.forced == tokenizer.encode('{"first_name":')
        while not grammar.complete:
            allowed = grammar.allowed({2})
            tried = [*range(400), *random.choice(allowed, 20).tolist(), 49199]
            if not grammar.forced:
                assert [grammar.allows(t, {2}) for t in tried] == np.isin(tried, allowed).tolist()
            tokens.append(int(random.choice(allowed)))
            grammar.advance(tokens[-1])
        jsonschema.validate(json.loads(tokenizer.decode(tokens)), SCHEMA)


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


CHAIN = "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(30000)) + 'r30000: "a"'


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"schema": {}}, "not a known setting"),
        ({"type": "object", "properties": {}}, "goes under a key"),
        ({"choice": []}, "at least 1"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": nested(200)}, "nested more than 128"),
        ({"json": json.dumps(nested(200))}, "nested more than 128"),
        ({"regex": "a" * 1_000_001}, "longer than the limit"),
        ({"regex": "\ud800"}, "cannot be written"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"grammar": "???"}, "neither Lark"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": CHAIN}, "too complex"),
        ({"json": {"$ref": "#"}}, "at its start.*recursion"),
        ({"json": {"type": "string", "format": "colour"}}, "format: colour"),
        ({"json": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused(plain, form, message):
    with pytest.raises(RequestError, match=message):
        plain.generate([1], structured(form))


def test_a_short_chain_of_rules_needs_no_stack_of_its_callers(plain):
    names = ["start", *map("".join, product(ascii_lowercase, ascii_lowercase + digits)), '"a"']
    params = structured({"grammar": "".join(f"{a}:{b}\n" for a, b in pairwise(names))})
    usual = threading.stack_size(1 << 20)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(plain.generate, [1], params).result()[0].text == "a"
    finally:
        assert threading.stack_size(usual) == 1 << 20


def test_choices_share_one_grammar_and_each_has_its_own_place_in_it(plain, monkeypatch):
    written = spy(monkeypatch, Rules, "grammar")
    sequences = plain.requests.sequences([[1], [2]], structured(), range(2), None, True)
    assert len(written) == 1
    assert len({id(each.sampler.grammar.matcher) for each in sequences}) == 4


def test_a_long_list_of_choices_is_no_burden(plain):
    choices = [f"choice {number}" for number in range(5000)]
    assert plain.generate([1], structured({"choice": choices}))[0].text in choices
