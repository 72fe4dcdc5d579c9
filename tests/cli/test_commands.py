"""`generate` and `chat` on a real engine."""

import json
import subprocess
import sys

import pytest

from paceline import LLM, SamplingParams

ENGINE = ["--backend", "reference", "--device", "cpu"]
TWELVE_TOKENS = [*ENGINE, "--max-tokens", 12, "--ignore-eos"]
PARAMS = {"max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm(tiny_target):
    return LLM(tiny_target, draft="none", backend="reference", device="cpu")


def user(text):
    return {"role": "user", "content": text}


def test_generate_prints_what_the_library_replies(paceline, tiny_target, llm):
    result = paceline("generate", tiny_target, "Hi", "--system", "Be brief", *TWELVE_TOKENS)
    messages = [{"role": "system", "content": "Be brief"}, user("Hi")]
    [expected] = llm.chat(messages, SamplingParams(**PARAMS))
    assert (result.status, result.out) == (0, expected.text + "\n")
    assert result.err.splitlines()[-1].startswith("12 tokens (length limit), ")


def test_one_token_has_no_speed(paceline, tiny_target):
    result = paceline("generate", tiny_target, "Hi", *TWELVE_TOKENS, "--max-tokens", 1)
    assert result.err.splitlines()[-1] == "1 token (length limit)"


def test_raw_standard_input_is_the_whole_prompt(paceline, tiny_target):
    text = "café\n".encode()
    result = paceline("generate", tiny_target, "-", "--raw", "--json", *TWELVE_TOKENS, stdin=text)
    assert json.loads(result.out)["prompt_token_ids"] == list(text)


def test_sampling_options_reach_the_engine(paceline, tiny_target, llm):
    options = ["--temperature", 0.9, "--top-k", 20, "--seed", 7, "--logprobs", 2]
    options += ["--logit-bias", '{"65": 4}', "--raw", "--json", *TWELVE_TOKENS]
    reply = json.loads(paceline("generate", tiny_target, "Hi", *options).out)
    params = SamplingParams(temperature=0.9, top_k=20, seed=7, logit_bias={65: 4}, **PARAMS)
    assert reply["token_ids"] == llm.generate(["Hi"], params)[0].token_ids
    assert len(reply["logprobs"]) == 12


@pytest.mark.parametrize(
    "option",
    [
        ["--regex", r"\[1\]"],
        ["--json-schema", '{"const": [1]}'],
        ["--structured-outputs", '{"choice": ["[1]"]}'],
    ],
)
def test_the_reply_can_be_given_a_form(paceline, tiny_target, option):
    assert paceline("generate", tiny_target, "Hi", *option, *ENGINE).out == "[1]\n"


def test_two_forms_are_refused(paceline):
    result = paceline("generate", "model", "Hi", "--regex", "a", "--json-schema", "{}")
    assert (result.status, "only one" in result.err) == (2, True)


def test_stop_strings_can_be_repeated(paceline, tiny_target):
    options = ["--logit-bias", '{"65": 100}', "--stop", "AA", "--stop", "B", *TWELVE_TOKENS]
    reply = json.loads(paceline("generate", tiny_target, "Hi", "--json", *options).out)
    assert (reply["text"], reply["token_ids"], reply["finish_reason"]) == ("", [65, 65], "stop")


@pytest.mark.parametrize("option", ["--draft", "--spec-model"])
def test_a_draft_is_used_and_changes_no_token(paceline, tiny_target, tiny_draft, llm, option):
    options = [option, tiny_draft, "--spec-tokens", 3, "--json", *TWELVE_TOKENS]
    reply = json.loads(paceline("generate", tiny_target, "Hi", *options).out)
    assert reply["stats"]["drafted"] > 0
    assert reply["token_ids"] == llm.chat([user("Hi")], SamplingParams(**PARAMS))[0].token_ids


def test_chat_replies_to_each_line_in_context(paceline, tiny_target, llm):
    result = paceline("chat", tiny_target, "--json", *TWELVE_TOKENS, stdin=b"one\ntwo\n")
    first, second = map(json.loads, result.out.splitlines())
    history = [user("one"), {"role": "assistant", "content": first["text"]}, user("two")]
    assert second["token_ids"] == llm.chat(history, SamplingParams(**PARAMS))[0].token_ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--quantization", "q3"], "q4_0"),
        (["--threads", 0], "threads"),
        (["--max-model-len", 4], "max_model_len"),
        (["--draft", "./absent"], "is not a folder"),
    ],
)
def test_the_librarys_refusals_exit_with_status_2(paceline, tiny_target, options, message):
    result = paceline("generate", tiny_target, "Hi", *ENGINE, *options)
    assert (result.status, result.out) == (2, "")
    assert message in result.err.splitlines()[-1]


def test_a_closed_pipe_ends_the_command_quietly(tiny_target):
    line = [sys.executable, "-m", "paceline", "generate", tiny_target, "Hi", *TWELVE_TOKENS]
    with subprocess.Popen(
        map(str, line), stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.close()
        complaints = process.stderr.read().decode()
    assert process.returncode == 1
    assert "Error" not in complaints


def test_a_typed_line_in_another_encoding_costs_only_its_turn(paceline, tiny_target):
    result = paceline(
        "chat", tiny_target, "--json", *TWELVE_TOKENS, stdin=b"caf\xe9\ntea\n", terminal=True
    )
    assert result.status == 0
    assert (result.err.count("UTF-8"), result.out.count('"finish_reason"')) == (1, 1)
