"""What the command line does before any model is loaded."""

import dataclasses
import inspect
import subprocess
import sys

import pytest

from paceline import LLM, SamplingParams, __version__
from paceline.cli.options import ModelOptions, SamplingOptions


def test_every_argument_of_the_library_has_an_option():
    assert set(ModelOptions("model").llm_arguments()) == set(inspect.signature(LLM).parameters)
    options = set(dataclasses.asdict(SamplingOptions())) - {"json_schema", "regex"}  # short forms
    assert options == set(SamplingParams.model_fields) - {"cache_salt", "cache_prompt"}


def test_unset_options_leave_the_librarys_defaults():
    parameters = inspect.signature(LLM).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    assert ModelOptions("model").llm_arguments() == defaults | {"model": "model"}
    assert SamplingOptions().params() == SamplingParams()


def test_spec_tokens_joins_the_speculative_config():
    options = ModelOptions("model", spec_tokens=3, speculative_config='{"model": "draft"}')
    expected = {"model": "draft", "num_speculative_tokens": 3}
    assert options.llm_arguments()["speculative_config"] == expected


@pytest.mark.parametrize("command", [[], ["generate"], ["chat"]])
def test_help_does_not_import_pytorch(command):
    line = [sys.executable, "-X", "importtime", "-m", "paceline", *command, "--help"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {entry.rpartition("|")[2].strip() for entry in result.stderr.splitlines()}
    assert "Usage: paceline" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "numba", "transformers"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hi"], "is not a folder"),
        ([""], "prompt is empty"),
        (["-"], "prompt is empty"),
        (["Hi", "--temperature", "-1"], "temperature is -1.0"),
        (["Hi", "--raw", "--system", "x"], "--system needs the chat template"),
        (["Hi", "--speculative-config", "{model: 1}"], "not valid JSON"),
        (["Hi", "--json-schema", "person.json"], "$(cat FILE)"),
        (["Hi", "--speculative-config", "[]"], "should be a JSON object"),
        (["Hi", "--logit-bias", '{"cat": 1}'], "keys should be token ids"),
        (
            ["Hi", "--spec-tokens", "2", "--speculative-config", '{"num_speculative_tokens": 3}'],
            "--spec-tokens is 2",
        ),
    ],
)
def test_a_mistake_is_one_line_and_exit_status_2(paceline, arguments, message):
    result = paceline("generate", "./absent", *arguments)
    assert (result.status, result.out) == (2, "")
    [line] = result.err.splitlines()
    assert message in line


def test_the_version_is_the_packages(paceline):
    result = paceline("--version")
    assert (result.status, result.out) == (0, f"paceline {__version__}\n")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("generate model - <&-", 2, "The prompt is empty"),
        ("generate model '' 2>&-", 2, None),
        ("--version >&-", 0, None),
        ("--version >/dev/full", 2, "No space left on device"),
    ],
)
def test_a_closed_or_full_stream_gives_no_traceback(line, status, message):
    shell = ["sh", "-c", f'"$0" -m paceline {line}', sys.executable]
    result = subprocess.run(shell, capture_output=True, text=True, check=False)
    assert result.returncode == status
    assert [message in line for line in result.stderr.splitlines()] == ([True] if message else [])


def test_an_unknown_option_is_a_mistake_too(paceline):
    result = paceline("generate", "./absent", "Hi", "--max-token", "3")
    assert result.status == 2
    assert "--max-tokens" in result.err


def test_input_that_is_not_utf8_is_refused(paceline):
    result = paceline("generate", "./absent", "-", stdin=b"caf\xe9")
    assert result.status == 2
    assert "not UTF-8" in result.err
