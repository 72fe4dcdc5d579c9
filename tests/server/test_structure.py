"""Tools, reasoning and structured output through the official client, with a draft and without."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest

from support.engines import load
from support.servers import MODEL, reciting
from support.speakers import HELLO, TOOLS, make_family
from support.tiny import edit_json, read_json

WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>'
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
OSLO = ("weather", {"city": "Oslo", "days": 2})
NAMED_NOW = {"type": "function", "function": {"name": "now"}}


class Verdict(pydantic.BaseModel):
    good: bool
    colour: Literal["red", "green"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two of a family that thinks and calls tools. Its template shows earlier turns of both."""
    folder = make_family(tmp_path_factory.mktemp("hermes"), "hermes")
    history = (
        "{% for m in messages %}{{ m.reasoning_content }}{% for call in m.tool_calls or [] %}"
        "{{ call.function.arguments.city }}{% endfor %}{% endfor %}"
    )
    config = folder / "tokenizer_config.json"
    edit_json(config, chat_template=history + read_json(config)["chat_template"])
    return load(folder), load(folder)


@pytest.fixture
def ask(serve, models):
    """The one message that a model keen on the text gives: whole or streamed, drafted or not."""

    def summary(choice):
        message = choice.message
        calls = message.tool_calls or []
        assert len({call.id for call in calls}) == len(calls)
        reasoning = getattr(message, "reasoning", "")
        assert reasoning == getattr(message, "reasoning_content", "")
        called = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        return reasoning.strip(), (message.content or "").strip(), called, choice.finish_reason

    def answer(text, thinks=False, **fields):
        fields = {"model": MODEL, "messages": HELLO, "max_tokens": 200} | fields
        opening = {"enable_thinking": True} if thinks else {}
        prompt = models[0].requests.encode_chat(HELLO, fields.get("tools"), **opening)
        summaries = []
        for llm, width in zip(models, (0, 5), strict=True):
            completions = serve(reciting(llm, text, len(prompt), width)).client.chat.completions
            [whole] = completions.create(**fields).choices
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in completions.create(**fields, stream=True):
                state.handle_chunk(chunk)
            summaries += map(summary, [whole, *state.current_completion_snapshot.choices])
        assert whole.stats["accepted"] > 0
        assert summaries[1:] == summaries[:1] * 3
        return summaries[0]

    return answer


def test_reasoning_and_calls_are_parsed(ask):
    reply = ask(f"<think>\nHmm.\n</think>\n\nLooking.\n{WEATHER}\n{NOW}", tools=TOOLS)
    assert reply == ("Hmm.", "Looking.", [OSLO, ("now", {})], "tool_calls")


def test_parallel_calls_can_be_turned_off(ask):
    _, _, calls, _ = ask(f"{WEATHER}\n{NOW}", tools=TOOLS, parallel_tool_calls=False)
    assert calls == [OSLO]


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("none", set()),
        (NAMED_NOW, {"now"}),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED_NOW]}},
            {"now"},
        ),
    ],
)
def test_tool_choice_overrules_the_model(ask, choice, names):
    _, _, calls, _ = ask(WEATHER, tools=TOOLS, tool_choice=choice)
    assert {name for name, _ in calls} == names


def test_a_required_call_comes_though_the_model_would_rather_talk(ask):
    _, content, calls, reason = ask("No.", tools=TOOLS[1:], tool_choice="required")
    assert (content, calls[0], reason) == ("", ("now", {}), "tool_calls")


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "low"},
        {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}},
    ],
)
def test_a_schema_begins_where_the_reasoning_ends(ask, fields):
    text = 'Hmm.\n</think>\n\n{"a": 1}'
    reply = ask(text, thinks=True, response_format={"type": "json_object"}, **fields)
    assert reply == ("Hmm.", '{"a": 1}', [], "stop")


@pytest.mark.parametrize("spelling", ["reasoning", "reasoning_content"])
def test_a_reply_can_be_sent_back_as_history(serve, models, spelling):
    served = serve(reciting(models[0], WEATHER, len(models[0].requests.encode_chat(HELLO, TOOLS))))
    reply = served.client.chat.completions.create(model=MODEL, messages=HELLO, tools=TOOLS)
    message = reply.choices[0].message
    assert message.content is None
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sunny"}
    messages = [*HELLO, message.model_dump() | {spelling: "Pondered"}, result]
    tokens = served.http.post("/tokenize", json={"messages": messages, "tools": TOOLS}).json()
    prompt = served.llm.tokenizer.decode(tokens["tokens"])
    assert all(word in prompt for word in ("Pondered", "Oslo", "Sunny"))


@pytest.mark.parametrize("thought", ["", "<think>\nHmm.\n</think>"])
def test_usage_counts_the_reasoning_with_its_markers(serve, models, thought):
    llm = models[0]
    served = serve(reciting(llm, thought + "Yes.", len(llm.requests.encode_chat(HELLO))))
    usage = served.client.chat.completions.create(model=MODEL, messages=HELLO).usage
    assert usage.completion_tokens_details.reasoning_tokens == len(llm.tokenizer.encode(thought))


def test_the_clients_helpers_run_a_whole_tool_loop(serve, plain):
    create = serve(plain).client.chat.completions
    fields = {"model": MODEL, "tools": [openai.pydantic_function_tool(Verdict)]}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Judge."}]},
        {"role": "user", "content": "Grass", "name": "a_user"},
    ]
    settings = {"tool_choice": "required", "parallel_tool_calls": False}
    with create.stream(messages=messages, **fields, **settings) as stream:
        [done] = (e for e in stream if e.type == "tool_calls.function.arguments.done")
        message = stream.get_final_completion().choices[0].message
    [call] = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Verdict)
    assert done.parsed_arguments == call.function.parsed_arguments
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "Noted"}]
    assert create.parse(messages=messages, **fields, **settings).choices[0].message.tool_calls


def test_the_clients_parse_helper_gets_its_model(both):
    fields = {"model": MODEL, "messages": HELLO, "response_format": Verdict, "max_tokens": 200}
    without, drafted = (each.client.chat.completions.parse(**fields).choices[0] for each in both)
    assert isinstance(drafted.message.parsed, Verdict)
    assert drafted.message.content == without.message.content
    assert drafted.stats["rounds"] < without.stats["rounds"]


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": "[a-f]{4}-[0-9]{3}"}, "[a-f]{4}-[0-9]{3}"),
        ({"choice": ["certainly", "never"]}, "certainly|never"),
        ({"grammar": 'start: "(" /[xy]{3}/ ")"'}, r"\([xy]{3}\)"),
        ({"json": {"enum": ["a", "b"]}}, '"[ab]"'),
    ],
)
def test_structured_outputs_hold_in_both_endpoints(both, structure, pattern):
    fields = {"structured_outputs": structure, "temperature": 1.0, "seed": 3, "max_tokens": 40}
    replies = []
    for served in both:
        chat = served.http.post("/v1/chat/completions", json=fields | {"messages": HELLO}).json()
        raw = served.http.post("/v1/completions", json=fields | {"prompt": "Once"}).json()
        replies.append([chat["choices"][0]["message"]["content"], raw["choices"][0]["text"]])
    assert replies[0] == replies[1]
    assert all(re.fullmatch(pattern, text) for text in replies[0])
