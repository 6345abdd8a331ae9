"""Draws the output of `python -m keras_dml bench --json` as a bar chart, one panel a model."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Each mode's label and colour, in the order of the bars.
MODES = {
    "plugin": ("keras_dml", "#0b62b8"),
    "eager": ("keras_dml, eager", "#7db4e6"),
    "half": ("keras_dml, mixed_float16", "#3f9b8f"),
    "plain": ("plain torch-directml", "#d98e32"),
    "cuda": ("Keras on CUDA", "#6b7280"),
    "jax": ("Keras on JAX", "#9ca3af"),
    "cpu": ("Keras on the CPU", "#cbd0d8"),
}
# What a chart can show: the result's field, what divides it, and the title.
TIME = ("step_ms", 1, "Milliseconds a step; shorter is better")
MEMORY = ("peak_bytes", 2**20, "Peak MiB of the device's memory; shorter is better")


def draw(
    report: dict[str, Any], title: str | None = None, modes: list[str] | None = None, memory: bool = False
) -> Figure:
    field, unit, meaning = MEMORY if memory else TIME
    results = {(result["model"], result["mode"]): result for result in report["results"]}
    models = list(dict.fromkeys(model for model, _ in results))
    modes = [mode for mode in modes or MODES if any((model, mode) in results for model in models)]
    if not modes:
        raise ValueError("there are no results to draw")
    columns = min(3 if len(models) <= 9 else 4, len(models))
    rows = math.ceil(len(models) / columns)
    size = (max(6, 1.6 + min(2.8 * columns, 9)), 0.6 + rows * (0.5 + 0.3 * len(modes)))
    figure = Figure(figsize=size, dpi=160, layout="constrained")
    for index, model in enumerate(models):
        axes = figure.add_subplot(rows, columns, index + 1)
        bars = {mode: bar(results.get((model, mode), {}), field, unit) for mode in modes}
        draw_model(axes, model, bars, labelled=index % columns == 0)
    figure.suptitle(title or default_title(report, meaning), x=0.01, ha="left", fontsize=11)
    return figure


def default_title(report: dict[str, Any], meaning: str) -> str:
    notes = [report["adapter"], report["size"] == "small" and "small models", report["dry"] and "kernels skipped"]
    return "\n".join([meaning, ", ".join(filter(None, notes))]).strip()


def bar(result: dict[str, Any], field: str, unit: int) -> tuple[float, str]:
    """A bar's length and label. A result with no figure says why."""
    if value := (result.get(field) or 0) / unit:
        return value, f"{value:,.{1 if value < 100 else 0}f}"
    status = result.get("status", "not run")
    return 0, "not measured" if status == "ok" else status


def draw_model(axes: Axes, model: str, bars: dict[str, tuple[float, str]], labelled: bool) -> None:
    """Draw one model's panel, which has its own scale, from zero."""
    lengths, labels = zip(*bars.values(), strict=True)
    drawn = axes.barh(range(len(bars)), lengths, height=0.7, color=[MODES[mode][1] for mode in bars])
    axes.bar_label(drawn, labels, padding=3, fontsize=9)
    axes.set_title(model, loc="left", fontsize=10, fontweight="bold")
    axes.set_yticks(range(len(bars)), [MODES[mode][0] if labelled else "" for mode in bars], fontsize=9)
    axes.set(xticks=[], xlim=(0, 1.3 * max(lengths) or 1))
    axes.tick_params(length=0)
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file")
    parser.add_argument("picture", type=Path, help="the PNG file to write")
    parser.add_argument("--title")
    parser.add_argument("--modes", nargs="+", choices=MODES, help="only these, in this order")
    parser.add_argument("--memory", action="store_true", help="draw peak memory in place of time")
    options = parser.parse_args()
    try:
        report = json.loads(options.results.read_bytes())
        draw(report, options.title, options.modes, options.memory).savefig(options.picture)
    except OSError as error:
        parser.error(str(error))
    except (ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot draw {options.results} as the output of `bench --json`: {error}")


if __name__ == "__main__":
    main()
