"""Reasoning and tool calls: read from text alone, and held to the tools by a grammar."""

import json
from itertools import chain, pairwise

import jsonschema
import pytest

from paceline import SamplingParams, ToolCall
from paceline.checkpoint.source import Checkpoint
from paceline.errors import CheckpointError, RequestError
from paceline.text.calls import cast
from paceline.text.formats import ReplyFormat
from paceline.text.tokenizer import Tokenizer
from paceline.text.tools import ChatSettings, Tool
from support.engines import load
from support.speakers import HELLO, TOOLS, WEATHER, chat_saying, family_loader, make_family

OSLO = '{"city": "Oslo é", "days": 2}'
TWO_CALLS = [ToolCall(0, "weather", OSLO), ToolCall(1, "now", "{}")]
HERMES = (
    f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>',
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
)
XML = (
    (
        "<tool_call>\n<function=weather>\n<parameter=city>\nOslo é\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
    ),
    "<tool_call>\n<function=now>\n</function>\n</tool_call>",
)
MUSE = (
    (
        ' to=weather<|message|><atem:function_calls>\n<atem:invoke name="weather">\n'
        '<atem:parameter name="city">Oslo é</atem:parameter>\n'
        '<atem:parameter name="days">2</atem:parameter>\n</atem:invoke>\n</atem:function_calls>'
    ),
    (
        ' to=now<|message|><atem:function_calls>\n<atem:invoke name="now">\n</atem:invoke>\n'
        "</atem:function_calls>"
    ),
)
NEXT = "<|eom|><|start|>assistant"
THOUGHT = "<think>\nLet me see.\n</think>\n\n"
LLAMA = f'{{"name": "weather", "parameters": {OSLO}}}'
REPLIES = {
    **dict.fromkeys(
        ["hermes", "hermes-text", "hermes-special"], THOUGHT + "On it.\n" + "\n".join(HERMES)
    ),
    "xml": THOUGHT + "On it.\n\n" + "\n".join(XML),
    "muse": NEXT.join([" to=self<|message|>Let me see.", " to=user<|message|>On it.", *MUSE]),
}
CALLING = [*REPLIES, "llama"]
DECLARED = {
    "start_anchor": "assistant\n",
    "fields": {
        "thinking": {"open": "[THINK]", "close": "[/THINK]"},
        "tool_calls": {
            "open_pattern": r"\[CALL\](?P<name>\w+)",
            "close": "[/CALL]",
            "content": "json",
            "repeats": True,
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return family_loader(tmp_path_factory)


@pytest.fixture(scope="module")
def declared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("declared")
    return load(make_family(folder, "unknown", response_template=DECLARED))


def parse(llm, text, *cuts):
    """The parts of a text that comes in pieces, with no model and no grammar."""
    reply_format = ReplyFormat(llm.tokenizer)
    parser = reply_format.frame([], ChatSettings(TOOLS), reply_format.rules(), None)[0]()
    marked, reads = parser._markers.mark(text), []
    for start, end in pairwise([0, *cuts, None]):
        parser.push(None, marked[start:end], 0, last=end is None)
        reads.append(parser.read())
    content, reasoning, calls = zip(*reads, strict=True)
    assert parser.whole() == ("".join(content), "".join(reasoning), list(chain(*calls)))
    return parser.whole()


def parse_every_way(llm, text):
    whole = parse(llm, text)
    assert parse(llm, text, *range(len(text))) == whole
    for cut in range(len(text)):
        assert parse(llm, text, cut) == whole
    return whole


def parts(reply):
    return reply.content, reply.reasoning, reply.tool_calls


@pytest.mark.parametrize("name", REPLIES)
def test_two_calls_parse_alike_wherever_the_text_is_cut(family, name):
    assert parse_every_way(family(name), REPLIES[name]) == ("On it.", "Let me see.", TWO_CALLS)


@pytest.mark.parametrize("name", REPLIES)
def test_a_reply_is_parsed_streamed_or_not_and_its_text_stays_whole(family, name):
    llm = family(name)
    *_, last = chunks = chat_saying(llm, REPLIES[name], tools=TOOLS, stream=True)
    reply = last.completion
    assert parts(reply) == ("On it.", "Let me see.", TWO_CALLS)
    assert reply.finish_reason == "tool_calls"
    assert reply.text == llm.tokenizer.decode(llm.tokenizer.encode(REPLIES[name]))
    for field in ("text", "content", "reasoning", "tool_calls"):
        joined = [item for chunk in chunks for item in getattr(chunk, field)]
        assert joined == list(getattr(reply, field))


def test_a_llama_call_is_bare_json_and_other_json_is_content(family):
    llm = family("llama")
    for text in (LLAMA, "<|python_tag|>" + LLAMA):
        assert parse_every_way(llm, text) == ("", "", TWO_CALLS[:1])
        assert parts(chat_saying(llm, text, tools=TOOLS)) == ("", "", TWO_CALLS[:1])
    for text in ('{"name": "Bob"}', " Hi"):
        assert parts(chat_saying(llm, text, tools=TOOLS)) == (text, "", [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes-text", 'A \n<tool_call>{"name": "now", "arguments": {]}</tool_call> B'),
        ("hermes", '<tool_call>{"name": "rm", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"x": NaN}}</tool_call>'),
        ("hermes", "A\n" + HERMES[0][:40]),
        ("hermes-text", " <thin <tool_cal"),
        ("xml", XML[0].replace("</function>", "")),
        ("xml", XML[0][:50]),
        ("llama", LLAMA[:-1]),
    ],
)
def test_a_malformed_or_cut_off_call_is_content(family, name, text):
    assert parse_every_way(family(name), text) == (text, "", [])


def test_a_bad_call_spoils_neither_its_neighbours_nor_the_text_between(family):
    text = f"{HERMES[0]}\nA <tool_call>?</tool_call>\n{HERMES[1]} B"
    assert parse_every_way(family("hermes"), text) == (
        "A <tool_call>?</tool_call> B",
        "",
        TWO_CALLS,
    )


def test_a_closing_tag_inside_an_argument_is_part_of_it(family):
    text = HERMES[0].replace("Oslo", '\\"</tool_call>')
    [call] = parse_every_way(family("hermes-text"), text).tool_calls
    assert json.loads(call.arguments)["city"] == '"</tool_call> é'


def test_a_marker_spelled_with_ordinary_tokens_is_text_if_the_model_has_a_token_for_it(family):
    llm = family("hermes")
    think, end = llm.tokenizer.encode("<think></think>")
    reply = chat_saying(llm, [think, *b"a</think>b", end, *b"<tool_call>"], tools=TOOLS)
    assert parts(reply) == ("<tool_call>", "a</think>b", [])


@pytest.mark.parametrize("name", ["hermes", "hermes-text", "hermes-special"])
def test_the_prompt_may_open_the_reasoning_or_rule_it_out(family, name):
    llm = family(name)
    assert parts(chat_saying(llm, "a\n</think>\n\nb", enable_thinking=True)) == ("b", "a", [])
    assert chat_saying(llm, "<think>a", enable_thinking=False).reasoning == ""
    assert parts(chat_saying(llm, "<think>a")) == ("", "a", [])


@pytest.mark.parametrize("name", ["hermes", "hermes-special"])
def test_stop_strings_and_limits_cut_the_parts_too(family, name):
    llm, text = family(name), "<think>ab</think>cd!e"
    stops = SamplingParams(stop=["b</think>cx", "bcx", "!"])  # the first two are only held back
    assert parts(chat_saying(llm, text, stops)) == ("cd", "ab", [])
    assert parts(chat_saying(llm, text, SamplingParams(max_tokens=2))) == ("", "a", [])


@pytest.mark.parametrize("name", CALLING)
@pytest.mark.parametrize("choice", ["required", {"function": {"name": "weather"}}])
def test_a_model_that_would_rather_talk_is_made_to_call(family, name, choice):
    bias = dict.fromkeys(b"<parameter/>:", 4)  # so that bare strings come to an end
    short = WEATHER | {"properties": WEATHER["properties"] | {"city": {"enum": ["Oslo", "Rome"]}}}
    schemas = {"weather": short, "now": {"maxProperties": 0}}
    tools = [{"function": {"name": "weather", "parameters": short}}, TOOLS[1]]
    for seed in range(3):
        params = SamplingParams(temperature=1, seed=seed, logit_bias=bias)
        start = " to=w" if name == "muse" else ""
        settings = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
        reply = chat_saying(family(name), start + "No", params, enable_thinking=False, **settings)
        [call] = reply.tool_calls
        assert (reply.content, reply.finish_reason) == ("", "tool_calls")
        assert call.name == "weather" or choice == "required"
        jsonschema.validate(json.loads(call.arguments), schemas[call.name])


@pytest.mark.parametrize(
    ("name", "text"),
    [("hermes", "\n".join(HERMES)), ("xml", "\n".join(XML)), ("muse", NEXT.join(MUSE))],
)
def test_required_leaves_right_calls_alone_and_parallel_calls_can_be_barred(family, name, text):
    settings = {"tools": TOOLS, "tool_choice": "required"}
    assert chat_saying(family(name), text, **settings).tool_calls == TWO_CALLS
    one = chat_saying(family(name), text, parallel_tool_calls=False, **settings)
    assert one.tool_calls == TWO_CALLS[:1]


@pytest.mark.parametrize("name", CALLING)
def test_tool_choice_none_bars_a_call(family, name):
    llm, params = family(name), SamplingParams(max_tokens=120)
    text = {"llama": LLAMA, "muse": MUSE[0]}.get(name, HERMES[0])
    reply = chat_saying(llm, text, params, tools=TOOLS, tool_choice="none")
    opening = llm.tokenizer.encode(text)[: 34 if name == "llama" else 11]
    assert not reply.tool_calls
    assert reply.token_ids[: len(opening)] != opening


def test_under_auto_only_a_strict_tool_is_held_to_its_schema(family):
    llm, text = family("hermes"), HERMES[0].replace("2", "0")
    assert '"days": 0' in chat_saying(llm, text, tools=TOOLS).tool_calls[0].arguments
    strict = [{"function": TOOLS[0]["function"] | {"strict": True}}]
    [call] = chat_saying(llm, text, tools=strict).tool_calls
    jsonschema.validate(json.loads(call.arguments), WEATHER)


@pytest.mark.parametrize("name", ["hermes", "xml"])
def test_a_schema_that_cannot_be_enforced_is_refused_only_where_it_must_be(family, name):
    tools = [{"name": "f", "parameters": {"not": {"required": ["a"]}}}]
    assert chat_saying(family(name), "Hi", tools=tools).content == "Hi"
    with pytest.raises(RequestError, match="cannot be enforced"):
        chat_saying(family(name), "Hi", tools=tools, tool_choice="required")


def test_bare_arguments_follow_references_and_quote_a_string_with_a_pattern(family):
    properties = {"a": {"$ref": "#/$defs/code"}, "b": {"$ref": "#/$defs/unit"}}
    known = {"code": {"type": "string", "pattern": "^[0-9]{2}$"}, "unit": {"enum": ["C", "F"]}}
    schema = {"properties": properties, "required": ["a", "b"], "$defs": known}
    settings = {"tools": [{"name": "f", "parameters": schema}], "tool_choice": "required"}
    reply = chat_saying(
        family("xml"), "", enable_thinking=False, parallel_tool_calls=False, **settings
    )
    jsonschema.validate(json.loads(reply.tool_calls[0].arguments), schema)


def test_definitions_that_multiply_past_the_limit_are_refused(family):
    properties = {f"p{number}": {"const": number} for number in range(1000)}
    schema = {"properties": properties, "$defs": {"long": {"description": "x" * 100_000}}}
    reply_format = ReplyFormat(family("xml").tokenizer)
    chat = ChatSettings([{"name": "f", "parameters": schema}], "required")
    with pytest.raises(RequestError, match="grammar would be longer"):
        reply_format.frame([], chat, reply_format.rules(), None)


def test_with_tools_and_a_schema_the_reply_is_one_or_the_other(family):
    params = SamplingParams(structured_outputs={"choice": ["yes", "no"]})
    assert chat_saying(family("hermes"), HERMES[0], params, tools=TOOLS).tool_calls
    assert chat_saying(family("hermes"), "nope", params, tools=TOOLS).content == "no"
    assert chat_saying(family("muse"), " to=user<|message|>nope", params).content == "no"
    with pytest.raises(RequestError, match="bare JSON"):
        chat_saying(family("llama"), "", params, tools=TOOLS)


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "string", "pattern": "a"}, '"a"', "a"),
        ({"type": "string", "pattern": "1"}, "1", "1"),
        ({"enum": ["1", "true"]}, "true", "true"),
        ({"type": "number"}, "1.5", 1.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "3", "3"),
        ({"$ref": "#/$defs/word"}, "[1]", "[1]"),
        ({"type": "array"}, "[1]", [1]),
        (None, '{"a": 1}', {"a": 1}),
    ],
)
def test_a_bare_argument_is_cast_by_its_schema(schema, raw, value):
    parameters = {"properties": {"x": schema}, "$defs": {"word": {"type": "string"}}}
    found = cast(raw, Tool("f", parameters, False), "x")
    assert (found, type(found)) == (value, type(value))


def test_a_checkpoints_own_response_template_is_followed(declared):
    text = f"[THINK]Hm[/THINK]On it.[CALL]weather{OSLO}[/CALL][CALL]now{{}}[/CALL]"
    assert parse_every_way(declared, text) == ("On it.", "Hm", TWO_CALLS)
    assert parts(chat_saying(declared, text, tools=TOOLS)) == ("On it.", "Hm", TWO_CALLS)
    broken = "a[CALL]now{][/CALL]b[CALL]now{"
    assert parse_every_way(declared, broken) == (broken, "", [])
    params = SamplingParams(structured_outputs={"regex": "a"})
    assert parts(chat_saying(declared, "[THINK]Hm[/THINK]b", params)) == ("a", "Hm", [])
    with pytest.raises(RequestError, match="no grammar for the tool calls"):
        declared.chat(HELLO, tools=TOOLS, tool_choice="required")


def test_a_damaged_response_template_is_named(tmp_path):
    folder = make_family(tmp_path, "unknown", response_template={"fields": 3})
    with pytest.raises(CheckpointError, match="response_template"):
        ReplyFormat(Tokenizer(Checkpoint.open(folder)))


def test_calls_of_an_unknown_format_stay_in_the_content_with_a_warning(family, caplog):
    assert chat_saying(family("unknown"), "f(1)", tools=TOOLS).content == "f(1)"
    assert "tool calls is unknown" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": "now"}, "should be a list"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\] is"),
        ({"tools": [{"name": 'a"b'}]}, "has the name"),
        ({"tools": [{"name": "f", "parameters": {"type": "array"}}]}, "schema of an object"),
        ({"tools": [print]}, "cannot be written as JSON"),
        ({"tools": TOOLS * 2}, "Two tools are named 'weather'"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": "now"}, "should be 'auto'"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "names none"),
    ],
)
def test_bad_tools_are_refused(settings, message):
    with pytest.raises(RequestError, match=message):
        ChatSettings(**settings)
