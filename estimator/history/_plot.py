"""Draws a history, with a panel for each metric and a line for each role or set."""

from __future__ import annotations

import io
import math
import numbers
from collections.abc import Mapping
from functools import partial
from typing import Any

from .._extras import require

_MOST_PANELS = 12


def _panels(series: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    panels: dict[str, dict[str, Any]] = {}
    for name, values in series.items():
        if " " in name:
            line, title = name.split(" ", 1)  # "training loss"
        elif name.count(".") > 1:
            group, *layer, statistic = name.split(".")  # "weights.0.bias.std"
            line, title = ".".join(layer), f"{group} {statistic}"
        else:
            line = title = name
        panels.setdefault(title, {})[line] = values
    # The default loss metric repeats "loss" under the name of its class.
    return {t: p for t, p in panels.items() if t == "loss" or p != panels.get("loss")}


def _literal(text: str) -> str:
    return text.replace("$", r"\$")


def _png(drawn: Any) -> bytes:
    file = io.BytesIO()
    drawn.savefig(file, format="png")
    return file.getvalue()


def is_drawable(values: Any) -> bool:
    return bool(values) and all(isinstance(value, numbers.Real) for value in values)


def figure(series: Mapping[str, Any]) -> Any:
    drawable = {name: values for name, values in series.items() if is_drawable(values)}
    panels = dict(list(_panels(drawable).items())[:_MOST_PANELS]) or {"nothing measured yet": {}}
    by_epoch = all(len(set(each.epochs)) == len(each) for each in drawable.values())
    columns = min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    size = (4.2 * columns, 3.1 * rows)
    result = require("matplotlib.figure", "Plotting").Figure(size, layout="constrained")
    result._repr_png_ = partial(_png, result)  # or a notebook shows it only once pyplot is in use
    colours: dict[str, str] = {}
    for index, (title, lines) in enumerate(panels.items(), 1):
        axes = result.add_subplot(rows, columns, index)
        for name, values in lines.items():
            colour = colours.setdefault(name, f"C{len(colours)}")
            steps = values.epochs if by_epoch else values.batches
            axes.plot(steps, values, color=colour, marker="." if len(values) < 40 else "")
        axes.set(title=_literal(title), xlabel="epoch" if by_epoch else "batches trained")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        if lines and list(lines) != [title]:
            axes.legend(axes.lines, list(map(_literal, lines)), frameon=False, fontsize="small")
    return result
