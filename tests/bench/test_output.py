import json
from pathlib import Path

import pytest
from matplotlib.image import imread
from rich.console import Console

from paceline.bench.errors import BenchError
from paceline.bench.output import OutputFiles
from paceline.bench.table import render_table


def save(path, result):
    files = OutputFiles(path)
    files.save_json(result)
    files.save_chart(result)
    return files


def shown(result):
    console = Console(width=80, color_system=None)
    with console.capture() as capture:
        console.print(render_table(result))
    return capture.get()


def test_a_run_replaces_an_earlier_run_and_leaves_nothing_else(tmp_path, make_result):
    path = tmp_path / "new" / "run.json"
    save(path, make_result("first"))
    files = save(path, make_result("second"))
    assert list(json.loads(path.read_text())["tasks"]) == ["second"]
    assert imread(files.chart_path).std() > 0
    assert sorted(file.name for file in path.parent.iterdir()) == ["run.json", "run.png"]


@pytest.mark.parametrize("name", ["run.json", "run.png"])
def test_other_files_are_never_replaced(tmp_path, name):
    (tmp_path / name).write_text('{"precious": true}')
    with pytest.raises(BenchError, match=f"{name} exists and is not a benchmark result"):
        OutputFiles(tmp_path / "run.json")
    assert (tmp_path / name).read_text() == '{"precious": true}'


@pytest.mark.parametrize(
    ("name", "message"),
    [("run.png", "end in .json"), ("file/run.json", "Cannot write"), ("dir.json", "Cannot write")],
)
def test_a_bad_path_is_refused_before_the_run(tmp_path, name, message):
    (tmp_path / "file").touch()
    (tmp_path / "dir.json").mkdir()
    with pytest.raises(BenchError, match=message):
        OutputFiles(tmp_path / name)


def test_the_table_gives_the_figures_and_their_setting(make_result):
    text = shown(make_result())
    rows = [line.split() for line in text.splitlines()]
    assert ["chat", "speculative", "20.0", "2.50", "0.250"] in rows
    assert ["peer", "5.0", "4.00x", "0.500", "1/1"] in rows
    assert ["chat", "100%", "50%"] in rows
    for fact in ("Some CPU", "threads: 2", "q8_0", "draft: lookup", "after 1 of 2 trials"):
        assert fact in text


@pytest.mark.parametrize("decode_tokens", [0, 10])
def test_names_stay_text(tmp_path, make_result, decode_tokens):
    result = make_result("[/b]\x1b[2J", peer=r"_$\no$", decode_tokens=decode_tokens)
    assert r"[/b]\x1b[2J" in shown(result)
    assert r"_$\no$" in shown(result)
    assert imread(save(tmp_path / "run.json", result).chart_path).std() > 0


@pytest.mark.filterwarnings("error")
def test_any_name_can_be_drawn(tmp_path, make_result):
    """Matplotlib warns of a glyph that it lacks, and of labels that leave the bars no room."""
    name = r"café 日本語 $\no$ " * 20
    result = make_result(name, peer=name, model=name)
    assert imread(save(tmp_path / "run.json", result).chart_path).std() > 0


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert OutputFiles(Path("~/run.json")).chart_path == tmp_path / "run.png"
