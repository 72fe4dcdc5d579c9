"""Runs the README's examples as they are written, on the smallest real model."""

import re
import shlex
from pathlib import Path

import pytest

import paceline
from paceline import LLM
from paceline.cli.main import main

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", README, re.MULTILINE | re.DOTALL)


def generate_commands():
    """The words after `paceline generate`."""
    for line in "".join(blocks("sh")).replace("\\\n", " ").splitlines():
        for command in line.split("&&"):
            words = shlex.split(command, comments=True)
            if words[:2] == ["paceline", "generate"]:
                yield words[2:]


def test_the_generate_commands_print_a_reply(smollm, capsys):
    commands = list(generate_commands())
    assert commands
    for _model, *rest in commands:
        with pytest.raises(SystemExit) as ended:
            main(["generate", smollm, *rest, "--max-tokens", "16", "--threads", "1"])
        printed = capsys.readouterr()
        assert ended.value.code == 0, printed.err
        assert re.search(r"\w\w", printed.out)
        assert "tokens/s" in printed.err


def test_the_python_examples_print_a_reply(smollm, capsys, monkeypatch):
    def small_llm(_model, *arguments, **options):
        return LLM(smollm, *arguments, **options | {"threads": 1, "max_model_len": 256})

    monkeypatch.setattr(paceline, "LLM", small_llm)
    examples = [block for block in blocks("python") if "OpenAI" not in block]  # no server runs
    assert examples
    names = {}
    for example in examples:
        exec(compile(example, "README.md", "exec"), names)
        assert re.search(r"\w\w", capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
