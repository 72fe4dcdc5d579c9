"""Bad requests get OpenAI's error, naming the cause, and never a 500."""

import codecs
import gzip
import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.server import body, schemas
from support.servers import MODEL, RAW_COMPLETIONS, wait_until

pytestmark = RAW_COMPLETIONS

HELLO = [{"role": "user", "content": "Hello"}]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
GOOD = {
    CHAT: {"messages": HELLO, "max_tokens": 2},
    TEXT: {"prompt": "Once", "max_tokens": 2},
    "/tokenize": {"prompt": "Once"},
    "/detokenize": {"tokens": [1]},
}
JSON_MODE = {"type": "json_object"}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (CHAT, {"messages": None}, "messages is missing"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "king", "content": "x"}]}, "role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text"),
        (CHAT, {"messages": HELLO * (schemas.MAX_MESSAGES + 1)}, str(schemas.MAX_MESSAGES)),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"temperature": "1"}, "temperature"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (CHAT, {"n": 0}, "n is 0"),
        (CHAT, {"n": schemas.MAX_CHOICES + 1}, str(schemas.MAX_CHOICES)),
        (CHAT, {"stop": ["a"] * 257}, "256"),
        (CHAT, {"stop": 3}, "stop is 3"),
        (CHAT, {"logit_bias": {"the": 1}}, "token ids"),
        (CHAT, {"logit_bias": {"9999": 1}}, "9999"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 65}, "64"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        (CHAT, {"response_format": {"type": "yaml"}}, "json_object"),
        (CHAT, {"response_format": JSON_MODE, "structured_outputs": {"regex": "a"}}, "Give one"),
        (CHAT, {"structured_outputs": {"regex": "("}}, "regex"),
        (CHAT, {"structured_outputs": {"json": {"title": "x" * 1_000_001}}}, "1,000,000"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (CHAT, {"tool_choice": {"type": "allowed_tools"}}, "allowed_tools is missing"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools[0]"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        (CHAT, {"reasoning_effort": "high"}, "no effect"),
        (CHAT, {"modalities": ["text", "audio"]}, 'set it to ["text"]'),
        (CHAT, {"functions": [{"name": "f"}]}, "Use tools"),
        (CHAT, {"temprature": 1}, "Did you mean temperature?"),
        (CHAT, {"metadata": nested(body.MAX_NESTING)}, "nested"),
        (TEXT, {"prompt": ""}, "empty"),
        (TEXT, {"prompt": [1, "a"]}, "token ids"),
        (TEXT, {"prompt": [-1]}, "-1"),
        (TEXT, {"prompt": ["a"] * 129, "n": 2}, "258"),
        (TEXT, {"best_of": 3}, "best_of"),
        (TEXT, {"suffix": "end"}, "suffix"),
        (TEXT, {"prompt": "a" * 999, "n": 17, "echo": True, "logprobs": 64}, "1048576"),
        ("/tokenize", {"prompt": [1]}, "prompt"),
        ("/detokenize", {"tokens": [288]}, "287"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named(with_draft, path, fields, words):
    error = error_of(with_draft.http.post(path, json=GOOD[path] | fields))
    assert words in error["message"]
    assert error["type"] == "invalid_request_error"


def test_fields_that_cannot_change_the_answer_are_let_through(with_draft):
    extras = {"user": "u", "typical_p": 1.0, "best_of": 1, "stop": None, "never_heard_of": None}
    extras |= {"metadata": nested(body.MAX_NESTING - 1), "tools": [], "reasoning_effort": "none"}
    bare, dressed = (with_draft.http.post(CHAT, json=GOOD[CHAT] | e).json() for e in ({}, extras))
    assert dressed["choices"][0]["message"] == bare["choices"][0]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_the_client_raises_its_own_errors_with_their_field_and_code(with_draft, stream):
    create = with_draft.client.completions.create
    for prompt in ([1] * 1024, "a" * 10**6):
        with pytest.raises(openai.BadRequestError, match="context length is 1024") as caught:
            create(model=MODEL, prompt=prompt, stream=stream)
        assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "prompt")
    with pytest.raises(openai.BadRequestError) as caught:
        create(model=MODEL, prompt="a", top_p=2, stream=stream)
    assert caught.value.param == "top_p"


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"[]", b"\xff", b'{"prompt": NaN}', rb'{"prompt": "\ud800"}', b"[" * 10**5],
    ids=lambda content: repr(content[:12]),
)
def test_a_body_should_be_a_json_object(with_draft, content):
    assert "The body" in error_of(with_draft.http.post(TEXT, content=content))["message"]


def test_a_byte_order_mark_is_skipped_and_compression_is_refused_by_name(with_draft):
    content = json.dumps(GOOD[TEXT]).encode()
    assert with_draft.http.post(TEXT, content=codecs.BOM_UTF8 + content).is_success
    packed = {"content": gzip.compress(content), "headers": {"Content-Encoding": "gzip"}}
    assert "compressed" in error_of(with_draft.http.post(TEXT, **packed), 415)["message"]


def test_an_error_that_quotes_the_request_holds_no_escape_code(with_draft):
    fields = GOOD[TEXT] | {"structured_outputs": {"regex": "(\x1b[31m"}}
    message = error_of(with_draft.http.post(TEXT, json=fields))["message"]
    assert message.isprintable()
    assert r"\x1b[31m" in message


def test_a_body_past_a_limit_is_refused_whether_or_not_it_states_its_size(with_draft, monkeypatch):
    content = json.dumps(GOOD[TEXT]).encode()
    monkeypatch.setattr(body, "MAX_BODY_BYTES", len(content))
    assert with_draft.http.post(TEXT, content=content).is_success
    error_of(with_draft.http.post(TEXT, content=content + b" "), 413)
    error_of(with_draft.http.post(TEXT, content=iter([content, b" "])), 413)
    monkeypatch.setattr(body, "MAX_SEPARATORS", 4)
    error_of(with_draft.http.post(TEXT, json={"prompt": [1, 2, 3, 4]}), 413)


def test_a_wrong_path_or_method_says_where_the_api_is(with_draft):
    assert "/v1" in error_of(with_draft.http.post("/chat/completions"), 404)["message"]
    error_of(with_draft.http.get(CHAT), 405)


def test_a_bug_while_preparing_is_a_500_that_quotes_nothing(with_draft, monkeypatch, caplog):
    monkeypatch.setattr(with_draft.llm.tokenizer, "encode", lambda prompt: {}[prompt])
    error = error_of(with_draft.http.post(TEXT, json=GOOD[TEXT]), 500)
    assert error["type"] == "server_error"
    wait_until(lambda: "KeyError" in caplog.text)
    assert "Once" not in error["message"] + caplog.text


ANY_JSON = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 3, 10**30, 0.5, 1e308, "", "a", "auto", "é\0"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "json", "function", "role", "5"]), inner)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize(
    ("path", "fields"), [(CHAT, schemas.ChatFields), (TEXT, schemas.CompletionFields)]
)
@settings(max_examples=8)
@given(value=ANY_JSON)
def test_no_value_in_any_field_makes_the_server_fail(with_draft, path, fields, value):
    for name in fields.model_fields.keys() - {"max_tokens", "max_completion_tokens"}:
        response = with_draft.http.post(path, json=GOOD[path] | {name: value})
        assert response.status_code in (200, 400, 404), (name, response.text)
