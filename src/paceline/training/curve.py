"""A picture of held-out acceptance length against training time."""

from io import BytesIO

from matplotlib.figure import Figure

from paceline.training.run_record import RunRecord


def render_curve(record: RunRecord) -> bytes:
    """The curve as a PNG."""
    figure = Figure(figsize=(6, 3.6))
    figure.subplots_adjust(left=0.13, bottom=0.14, right=0.97, top=0.95)
    axes = figure.add_subplot()
    minutes = [point.seconds / 60 for point in record.curve]
    axes.plot(minutes, [point.acceptance_length for point in record.curve], marker="o")
    axes.set(xlabel="Minutes of training", ylabel="Held-out acceptance length")
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    png = BytesIO()
    figure.savefig(png, format="png", dpi=110)
    return png.getvalue()
