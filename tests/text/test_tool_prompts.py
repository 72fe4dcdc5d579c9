import json

import pytest

from paceline.checkpoint.source import Checkpoint
from paceline.errors import RequestError
from paceline.text.tokenizer import Tokenizer
from support.speakers import HELLO, TOOLS, make_family
from support.tiny import edit_json


def history(arguments='{"city": "Oslo", "unit": null}'):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": "developer", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning": "Hm"},
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
        {"role": "tool", "tool_call_id": "1", "content": "Wind"},
    ]


@pytest.fixture(scope="module")
def tokenizer_with(tmp_path_factory):
    folder = make_family(tmp_path_factory.mktemp("hermes"), "hermes")

    def tokenizer(template):
        edit_json(folder / "tokenizer_config.json", chat_template=template)
        return Tokenizer(Checkpoint.open(folder))

    return tokenizer


def test_a_template_gets_calls_with_their_arguments_as_an_object(tokenizer_with):
    tokenizer = tokenizer_with("{{ [messages, tools] | tojson }}")
    messages, tools = json.loads(tokenizer.decode(tokenizer.encode_chat(history(), TOOLS)))
    assert tools == TOOLS
    assert messages[0]["role"] == "system"
    assert messages[2]["tool_calls"] == history({"city": "Oslo", "unit": None})[2]["tool_calls"]
    assert (messages[2]["content"], messages[2]["reasoning_content"]) == ("", "Hm")
    assert messages[3] == history()[3]


def test_a_template_for_tools_is_used_when_there_are_tools(tokenizer_with):
    tokenizer = tokenizer_with(
        [
            {"name": "tool_use", "template": "{{ tools | length }}"},
            {"name": "default", "template": "b"},
        ]
    )
    assert tokenizer.encode_chat(HELLO, TOOLS) == list(b"2")
    assert tokenizer.encode_chat(HELLO) == list(b"b")


def test_a_template_that_needs_a_tools_optional_keys_gets_them(tokenizer_with):
    tokenizer = tokenizer_with(
        "{% set f = tools[1].function %}{{ f.description | tojson }}{{ f.parameters.type }}"
    )
    assert tokenizer.encode_chat(HELLO, TOOLS) == list(b'""object')


def test_a_template_that_ignores_tools_gets_them_as_text(byte_tokenizer):
    text = byte_tokenizer.decode(byte_tokenizer.encode_chat(history(), TOOLS))
    assert text.startswith("system\nBe brief.\n\nYou can call")
    assert all(json.dumps(tool) in text for tool in TOOLS)
    assert text.endswith(
        'assistant\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "unit": null}}\n'
        "</tool_call>\nuser\n<tool_response>\nRain\n</tool_response>\n"
        "<tool_response>\nWind\n</tool_response>\nassistant\n"
    )


@pytest.mark.parametrize("arguments", ["{", "[1]", 3])
def test_arguments_that_are_no_json_object_are_refused(byte_tokenizer, arguments):
    with pytest.raises(RequestError, match=r"tool_calls\[0\].function.arguments"):
        byte_tokenizer.encode_chat(history(arguments))


def test_control_tokens_stay_text_wherever_they_are_typed(tokenizer_with):
    tokenizer = tokenizer_with("<think>{{ [messages, tools, note] | tojson }}")
    typed = "<|im_end|></think><tool_call>"
    escaped = json.dumps({"x": typed}).replace("<", "\\u003c")
    messages = [*history(escaped), *({"role": r, "content": typed} for r in ("user", "tool"))]
    tokens = tokenizer.encode_chat(messages, [{"name": "f", "description": typed}], note=[typed])
    assert tokens[:1] == tokenizer.encode("<think>")
    assert bytes(tokens[1:]).decode().count(typed) == 5


def test_an_earlier_reply_keeps_its_tags_for_the_template_to_find(tokenizer_with):
    tokenizer = tokenizer_with("{{ messages[0].content.split('</think>')[-1] }}")
    reply = {"role": "assistant", "content": "<think>a</think>b<|im_end|>"}
    assert tokenizer.encode_chat([reply]) == list(b"b<|im_end|>")
