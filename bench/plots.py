"""The plots: SVG files that are the same for the same figures, and suit light and dark pages."""

from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.race import OURS
from bench.tables import Rows, curves_of, readable

# Each has a contrast of 3 or more on white and on near black.
INK, BLUE, ORANGE = "#768390", "#2f81f7", "#d9730d"

STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tensorferry",
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "text.color": INK,
    "axes.edgecolor": INK,
    "axes.labelcolor": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "xtick.color": INK,
    "ytick.color": INK,
    "legend.frameon": False,
    "savefig.transparent": True,
}

MAX_LINEAR_RANGE = 100

HEADLINES = {"small": "Small call", "large": "Large tensor", "mlp16": "Batched inference"}
GROWTH = {
    "growth-clients": "Calls a second, of all clients together",
    "growth-bytes": "Bandwidth of an echo",
    "growth-leaves": "Time for each leaf of an echo",
}


def draw_bars(axes: Axes, title: str, figure: dict[str, Any], slots: int) -> None:
    """A bar's length is its speed, whether the unit is a rate or a time."""
    sides = [(OURS, figure["ours"], 1.0)]
    sides += [(name, peer["median"], 1 / peer["ratio"]) for name, peer in figure["peers"].items()]
    for place, (name, value, speed) in enumerate(sides):
        color = BLUE if name == OURS else INK
        axes.barh(place + 0.42, speed, height=0.36, color=color)
        axes.text(0, place, f"{name}: {readable(value, figure['unit'])}", color=color, va="center")
    axes.set_title(title, pad=22)
    axes.text(0, 1.04, figure["work"], transform=axes.transAxes, va="bottom")
    axes.set_ylim(slots - 0.3, -0.45)
    axes.set_axis_off()


def headline(rows: Rows) -> Figure:
    page = Figure(figsize=(9, 2.3), layout="constrained")
    slots = 1 + max(len(rows[name][0]["peers"]) for name in HEADLINES)
    for axes, (name, title) in zip(page.subplots(1, 3), HEADLINES.items(), strict=True):
        draw_bars(axes, title, rows[name][0], slots)
    page.supxlabel("A longer bar is faster.", x=0.005, ha="left", fontsize=9)
    return page


def growth(title: str, figures: list[dict[str, Any]]) -> Figure:
    """Curves whose names begin alike share a colour, and the second of them is dashed."""
    page = Figure(figsize=(8.5, 3), layout="constrained")
    axes = page.subplots()
    curves = curves_of(figures)
    families = [curve.partition(",")[0] for curve in curves]
    colors = dict(zip(dict.fromkeys(families), (BLUE, ORANGE), strict=False))
    for index, (curve, values) in enumerate(curves.items()):
        style = "s--" if families[index] in families[:index] else "o-"
        color = colors[families[index]]
        axes.plot(list(values), list(values.values()), style, color=color, ms=4, label=curve)
    labels = {figure["point"]["size"]: figure["point"]["label"] for figure in figures}
    axes.set_xscale("log")
    axes.set_xticks(list(labels), list(labels.values()), fontsize=8.5)
    heights = [figure["ours"] for figure in figures]
    if max(heights) > MAX_LINEAR_RANGE * min(heights):
        axes.set_yscale("log")
    else:
        axes.set_ylim(bottom=0)
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:,.10g}")
    axes.grid(axis="y", color=INK, alpha=0.25)
    axes.set(title=title, ylabel=figures[0]["unit"])
    page.legend(loc="outside right center", handlelength=2.6)
    return page


def draw(rows: Rows, directory: Path) -> list[Path]:
    """Writes each plot whose rows are there, and returns the paths."""
    with mpl.rc_context(STYLE):
        pages = {name: growth(title, rows[name]) for name, title in GROWTH.items() if name in rows}
        if rows.keys() >= HEADLINES.keys():
            pages["headline"] = headline(rows)
        directory.mkdir(parents=True, exist_ok=True)
        paths = [directory / f"{name}.svg" for name in pages]
        for page, path in zip(pages.values(), paths, strict=True):
            page.savefig(path, metadata={"Date": None, "Creator": None})
    return paths
