"""How replies are shown, with a scripted model in place of the engine."""

import importlib
import json
import logging
import signal
import sys
import time

import pytest

from paceline.cli.options import ModelOptions
from paceline.errors import RequestError
from paceline.outputs import Chunk, Completion, Stats

HOSTILE = "a\x1b[2J\x1b]0;title\x07\r\x9b\u202e[bold]b[/]\n\tc"
ESCAPED = "a\\x1b[2J\\x1b]0;title\\x07\\r\\x9b\\u202e[bold]b[/]\n\tc"
STATS = Stats(2, 6, 3, 2.5, [2, 1], 0, 0.1, 41.26)


class ScriptedModel:
    """Replies with its `script`: strings are text, and functions are called in their turn."""

    def __init__(self):
        self.script, self.prompts = ["Hel", "lo"], []

    def stream(self, prompt, params):
        self.prompts.append(prompt)
        for step in self.script:
            text = step if isinstance(step, str) else step() or ""
            yield text if isinstance(text, Chunk) else Chunk(text, [1], content=text)
        text = "".join(step for step in self.script if isinstance(step, str))
        yield Chunk("", [2], Completion(text, [1] * 6, [0], "stop", None, STATS))


@pytest.fixture
def model(monkeypatch):
    scripted = ScriptedModel()
    monkeypatch.setattr(ModelOptions, "load", lambda self: scripted)
    return scripted


def press_control_c():
    signal.raise_signal(signal.SIGINT)


def contents(conversation):
    return [message["content"] for message in conversation]


def test_text_goes_to_standard_output_and_the_rest_to_standard_error(paceline, model):
    model.script.insert(0, lambda: logging.getLogger("paceline").info("Compiling kernels"))
    result = paceline("generate", "model", "Hi")
    assert (result.status, result.out) == (0, "Hello\n")
    assert result.err == "Compiling kernels\n6 tokens, 41.3 tokens/s, acceptance length 2.50\n"


def test_reasoning_goes_to_standard_error_and_stays_out_of_the_history(paceline, model):
    model.script.insert(0, lambda: Chunk("<think>Hm\x1b", [1], reasoning="Hm\x1b"))
    result = paceline("generate", "model", "Hi", terminal=True)
    assert result.out == "Hello\n"
    assert result.err.startswith("Thinking:\nHm\\x1b\n\n6 tokens")
    paceline("chat", "model", stdin=b"a\nb\n")
    assert contents(model.prompts[-1]) == ["a", "Hello", "b"]


def test_a_terminal_gets_control_characters_escaped_and_a_pipe_gets_them_intact(paceline, model):
    model.script = list(HOSTILE)
    assert paceline("generate", "model", "Hi", terminal=True).out == ESCAPED + "\n"
    assert paceline("generate", "model", "Hi").out == HOSTILE + "\n"
    as_json = paceline("generate", "model", "Hi", "--json", terminal=True)
    assert json.loads(as_json.out)["text"] == HOSTILE


def test_errors_and_progress_are_escaped_too(paceline, model):
    def fail():
        logging.getLogger("paceline").info(HOSTILE)
        raise RequestError(HOSTILE)

    model.script = [fail]
    assert (
        paceline("generate", "model", "Hi", terminal=True).err == f"{ESCAPED}\nError: {ESCAPED}\n"
    )


def test_text_that_the_output_cannot_encode_is_escaped(paceline, model):
    model.script = ["é"]
    assert paceline("generate", "model", "Hi", encoding="ascii").out == "\\xe9\n"


def test_control_c_ends_generation_quietly(paceline, model):
    model.script.insert(1, press_control_c)
    result = paceline("generate", "model", "Hi")
    assert (result.status, result.out, result.err.strip()) == (130, "Hel", "")


def test_control_c_waits_for_an_import_to_end(paceline, model, tmp_path, monkeypatch):
    source = "import signal\nsignal.raise_signal(signal.SIGINT)\nwhole = True\n"
    (tmp_path / "interrupted_module.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def import_and_wait():
        importlib.import_module("interrupted_module")
        for _ in range(1200):  # only a failure waits this long
            time.sleep(0.05)

    model.script = [import_and_wait]
    assert paceline("generate", "model", "Hi").status == 130
    assert sys.modules.pop("interrupted_module").whole


def test_a_chat_remembers_until_it_is_cleared(paceline, model):
    lines = b"one\r\n\ntwo\n/clear\nthree\n/exit\nfour\n"
    result = paceline("chat", "model", "--system", "rule", stdin=lines)
    assert (result.status, result.out) == (0, "Hello\n" * 3)
    assert [contents(prompt) for prompt in model.prompts] == [
        ["rule", "one"],
        ["rule", "one", "Hello", "two"],
        ["rule", "three"],
    ]


def test_control_c_stops_a_reply_but_not_the_chat(paceline, model):
    model.script.insert(1, press_control_c)
    result = paceline("chat", "model", stdin=b"one\ntwo\n", terminal=True)
    assert result.status == 0
    assert contents(model.prompts[1]) == ["one", "Hel", "two"]


def test_a_refused_turn_ends_a_piped_chat_but_not_a_typed_one(paceline, model):
    def refuse():
        raise RequestError("Too long.")

    model.script = [refuse]
    assert paceline("chat", "model", stdin=b"one\ntwo\n").status == 2
    typed = paceline("chat", "model", stdin=b"one\ntwo\n", terminal=True)
    assert (typed.status, typed.err.count("Too long.")) == (0, 2)
    assert contents(model.prompts[-1]) == ["two"]


def test_control_c_while_the_commands_are_built_is_quiet(paceline, monkeypatch):
    monkeypatch.setattr("typer.main.get_command", lambda app: press_control_c())
    result = paceline("--version")
    assert (result.status, result.err) == (130, "")
