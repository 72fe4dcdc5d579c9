"""A result as a picture: speed by task, beside acceptance by position."""

from io import BytesIO
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ticker import MaxNLocator, PercentFormatter

from paceline.bench.result import FORMAT, Result
from paceline.bench.summary import Measure, Summary
from paceline.text.printable import printable

_STYLE: dict[Any, bool] = {
    "text.parse_math": False,  # a dollar sign in a task's name is a dollar sign
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_BARS_HEIGHT = 0.8  # of the space that a task has
_INCHES_A_BAR = 0.24
_MOST_INCHES = 60
_LONGEST_LABEL, _LONGEST_CAPTION = 32, 130  # characters; more would crowd out the bars


def render_chart(result: Result) -> bytes:
    """The chart as a PNG."""
    summary = result.summary
    bar_count = len(summary.groups) * len(summary.overall)
    height = min(3 + _INCHES_A_BAR * bar_count, _MOST_INCHES)
    shares = summary.overall[summary.subject].acceptance_by_position
    with rc_context(_STYLE):
        figure = Figure(figsize=(11, height), layout="constrained")
        caption = (_label(line, _LONGEST_CAPTION) for line in result.caption())
        figure.suptitle("\n".join(caption), fontsize=10)
        grid = figure.add_gridspec(1, 3)
        _draw_speeds(figure.add_subplot(grid[0, :2] if shares else grid[0, :]), summary)
        if shares:
            _draw_acceptance(figure.add_subplot(grid[0, 2]), shares)
        png = BytesIO()
        figure.savefig(png, format="png", dpi=130, metadata={"Software": FORMAT})
    return png.getvalue()


def _label(name: str, longest: int = _LONGEST_LABEL) -> str:
    """Spells out what the font lacks, and cuts a long name in its middle."""
    font = get_font(findfont(FontProperties()))
    text = "".join(
        char if font.get_char_index(ord(char)) else ascii(char)[1:-1] for char in printable(name)
    )
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[1 - longest // 2 :]}"


def _draw_speeds(axes: Axes, summary: Summary) -> None:
    groups = summary.groups
    thickness = _BARS_HEIGHT / len(summary.overall)
    handles = []
    for index, name in enumerate(summary.overall):
        speeds = [figures[name].tokens_per_second or Measure(0, 0, 0) for _, figures in groups]
        bars = axes.barh(
            [row - _BARS_HEIGHT / 2 + (index + 0.5) * thickness for row in range(len(groups))],
            [speed.value for speed in speeds],
            height=thickness,
            # Rounding can leave a total a hair outside its extremes.
            xerr=[
                [abs(speed.value - speed.lowest) for speed in speeds],
                [abs(speed.highest - speed.value) for speed in speeds],
            ],
            error_kw={"linewidth": 0.8, "ecolor": "0.25"},
        )
        values = [f"{speed.value:.1f}" if speed.value else "not measured" for speed in speeds]
        axes.bar_label(bars, values, padding=4, fontsize=8)
        handles.append(bars)
    axes.set_yticks(range(len(groups)), [_label(task) for task, _ in groups])
    axes.set_ylim(len(groups) - 0.5, -0.5)
    axes.margins(x=0.1)
    axes.set_xlim(left=0)
    axes.set_xlabel("Tokens a second (line: slowest to fastest trial)")
    names = [_label(name) for name in summary.overall]
    axes.legend(handles, names, loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False)


def _draw_acceptance(axes: Axes, shares: list[float]) -> None:
    axes.bar(range(1, len(shares) + 1), shares)
    axes.set_xlim(0.4, len(shares) + 0.6)
    axes.set(xlabel="Position in the draft", ylabel="Rounds that accepted a guess", ylim=(0, 1))
    axes.xaxis.set_major_locator(MaxNLocator(nbins=8, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
