"""A run's two files, which replace only the files of an earlier run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from paceline.bench.chart import render_chart
from paceline.bench.errors import BenchError
from paceline.bench.result import FORMAT, Result

# Both files name the format near their start: the JSON in its first key, the PNG in its metadata.
_HEADER_BYTES = 256


class OutputFiles:
    """Checks both paths at once, so that a bad one is found before any time is spent."""

    def __init__(self, json_path: Path) -> None:
        if json_path.suffix.lower() != ".json":
            raise BenchError(
                f"--out {json_path} does not end in .json. "
                "Name the JSON file; the chart goes beside it as .png."
            )
        self.json_path = json_path.expanduser()  # a shell leaves `--out=~/run.json` as it is
        self.chart_path = self.json_path.with_suffix(".png")
        for path in (self.json_path, self.chart_path):
            with _scratch_beside(path):
                _refuse_foreign_file(path)

    def save_json(self, result: Result) -> None:
        _replace(self.json_path, result.to_json().encode() + b"\n")

    def save_chart(self, result: Result) -> None:
        _replace(self.chart_path, render_chart(result))


def _refuse_foreign_file(path: Path) -> None:
    if not path.exists():
        return
    with path.open("rb") as file:
        if FORMAT.encode() not in file.read(_HEADER_BYTES):
            raise BenchError(
                f"{path} exists and is not a benchmark result. Move it, or choose another --out."
            )


def _replace(path: Path, content: bytes) -> None:
    """Writes and then renames, so that a run stopped at any moment leaves a whole file."""
    with _scratch_beside(path) as scratch:
        scratch.write_bytes(content)
        scratch.replace(path)


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as folder:
            yield Path(folder) / path.name
    except OSError as error:
        raise BenchError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error
