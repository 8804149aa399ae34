"""A chart as a PDF file, for a paper."""

import warnings
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from thinwire.report.parts import Chart
from thinwire.report.scale import scales

# Users' text is never read as maths or TeX, and journals ask for TrueType fonts.
_STYLE: dict[str, Any] = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42, "font.size": 10}
# Matplotlib's own Times. Cutting its default font down to the letters used takes as long as all the rest.
_STYLE["font.family"] = ["STIXGeneral", "DejaVu Sans"]
_LEGEND_LINE_INCHES = 0.17


def save(chart: Chart, path: Path) -> None:
    with rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        _figure(chart).savefig(path)


def _figure(chart: Chart) -> Figure:
    columns = 2 if max((len(line.name) for line in chart.lines), default=0) <= 30 else 1
    below = 0.65 + _LEGEND_LINE_INCHES * -(-len(chart.lines) // columns)
    figure = Figure(figsize=(4.8, 2.8 + below))
    # A fixed frame: fitting it to the text would draw everything twice.
    axes = figure.add_axes((0.16, below / (2.8 + below), 0.8, 2.5 / (2.8 + below)))
    across, up = scales(chart)
    axes.set(title=chart.title, xlabel=chart.x.label, ylabel=chart.y.label)
    for scale, name, axis in ((across, "x", axes.xaxis), (up, "y", axes.yaxis)):
        axes.set(**{f"{name}scale": "log" if scale.axis.log else "linear"})
        axes.set(**{f"{name}lim": scale.limits})
        ticks = scale.ticks()
        axis.set_ticks([value for value, _ in ticks], [label for _, label in ticks])
    axes.minorticks_off()
    axes.grid(color="#e6e6e6")
    handles: list[Line2D] = []
    for line in chart.lines:
        dots = line.kind == "dots"
        dashes = "none" if dots else (0, line.dashes) if line.dashes else "solid"
        shown = across.share(line.x) > -1  # a log axis has no place for row 0
        x = line.x[shown]
        handles += axes.plot(x, line.y[shown], color=line.colour, linestyle=dashes, marker="." * dots, linewidth=1.4)
        if line.band:
            axes.fill_between(x, line.band[0][shown], line.band[1][shown], color=line.colour, alpha=0.15, linewidth=0)
        for at, value in set(line.crosses):
            axes.plot(across.inside(at), up.inside(value), "x", color=line.colour, markeredgewidth=2, clip_on=False)
    names = [line.name for line in chart.lines]
    figure.legend(handles, names, loc="lower center", ncols=columns, frameon=False, fontsize=9)
    return figure
