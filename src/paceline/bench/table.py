"""A result as text for the terminal."""

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from paceline.bench.result import Result
from paceline.bench.summary import Figures, Measure, Summary, summarize
from paceline.text.printable import printable

_FIGURE_HEADINGS = ("Tokens/s (range)", "Speedup (range)", "Accept", "TTFT", "Same")
_POSITIONS_SHOWN = 8


def render_table(result: Result) -> Group:
    summary = result.summary
    caption = Text("\n".join(map(printable, result.caption())))
    parts: list[Text | Table] = [caption, _speed_table(summary), _legend(summary)]
    if summary.overall[summary.subject].acceptance_by_position:
        parts += [Text("\nRounds that accepted a guess, by position"), _position_table(summary)]
    return Group(*parts)


def progress_line(result: Result) -> str:
    """The speeds of the latest trial."""
    latest = result.trials[-1]
    speeds = ", ".join(
        f"{name} {_with_range(figures.tokens_per_second, 1) or 'not measured'}"
        for name, figures in summarize([latest]).overall.items()
    )
    done = f"{len(result.trials)}/{result.planned_trials}"
    return printable(f"{done} {latest.task}, tokens/s: {speeds}")


def _speed_table(summary: Summary) -> Table:
    table = _empty_table(("Task", "Engine"), _FIGURE_HEADINGS)
    for task, contenders in summary.groups:
        for row, (name, figures) in enumerate(contenders.items()):
            # Text, because Rich reads a plain string as markup.
            labels = Text("" if row else printable(task)), Text(printable(name))
            table.add_row(*labels, *_cells(figures))
        table.add_section()
    return table


def _position_table(summary: Summary) -> Table:
    depth = min(len(summary.overall[summary.subject].acceptance_by_position), _POSITIONS_SHOWN)
    table = _empty_table(("Task",), tuple(str(position + 1) for position in range(depth)))
    for task, contenders in summary.groups:
        shares = contenders[summary.subject].acceptance_by_position + [0.0] * depth
        table.add_row(Text(printable(task)), *(f"{share:.0%}" for share in shares[:depth]))
    return table


def _empty_table(labels: tuple[str, ...], figures: tuple[str, ...]) -> Table:
    table = Table(box=box.HORIZONTALS, pad_edge=False, padding=(0, 0))
    for heading in labels:
        table.add_column(heading, overflow="fold")
    for heading in figures:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _cells(figures: Figures) -> list[str]:
    return [
        _with_range(figures.tokens_per_second, 1),
        _with_range(figures.speedup, 2, unit="x"),
        f"{figures.acceptance_length:.2f}" if figures.acceptance_length else "",
        f"{figures.time_to_first_token:.3f}",
        "" if figures.identical is None else f"{figures.identical}/{figures.replies}",
    ]


def _with_range(measure: Measure | None, decimals: int, unit: str = "") -> str:
    if measure is None:
        return ""
    value = f"{measure.value:.{decimals}f}{unit}"
    if measure.lowest == measure.highest:
        return value
    return f"{value} ({measure.lowest:.{decimals - 1}f}-{measure.highest:.{decimals - 1}f})"


def _legend(summary: Summary) -> Text:
    return Text(
        "Tokens/s: after the first token, or from submission for several streams.\n"
        f"Speedup: {summary.subject} over this row.\n"
        "Accept: tokens a round. TTFT: median seconds to the first token.\n"
        f"Same: replies with the same text as {summary.subject}."
    )
