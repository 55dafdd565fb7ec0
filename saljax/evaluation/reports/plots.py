"""Plots precision-recall and F-measure curves, with one panel per dataset."""

import math

import numpy as np
from matplotlib.figure import Figure

from saljax.evaluation.reports.results import Results
from saljax.markup import escape_unprintable

AXIS_LABELS = {"precision_recall": ("Recall", "Precision"), "f_measure": ("Threshold", "F-measure")}
"""The x and y labels of each plot, by its name."""
_MAX_COLUMN_COUNT = 3

# Dimensions, in inches.
_PANEL_WIDTH = 4.6
_PANEL_HEIGHT = 3.9
_LEGEND_LINE_HEIGHT = 0.2
_LEGEND_CHARACTER_WIDTH = 0.08
_LEGEND_HANDLE_WIDTH = 0.8

# Eleven dash patterns and ten colors give 110 distinct line styles.
_DASH_PATTERNS = (
    *((), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (9, 2), (4, 1.2, 1, 1.2, 1, 1.2), (2, 2.5)),
    *((8, 1.2, 3, 1.2), (1, 1, 1, 3.5), (4, 1.2, 4, 1.2, 1, 1.2), (5, 5)),
)


def draw_curves(results: Results, plot_name: str) -> Figure:
    """Draws each method's mean curve on each dataset, in a band of ± one SD over its runs.

    Args:
        results: The result of each method on each dataset.
        plot_name: "precision_recall" or "f_measure".

    Returns:
        A figure with one panel per dataset. The shared legend is below them, so it hides no curve.
    """
    results_by_dataset = results.group_by_dataset()
    column_count = min(len(results_by_dataset), _MAX_COLUMN_COUNT)
    row_count = math.ceil(len(results_by_dataset) / column_count)
    labels = _format_legend_labels(results)
    entry_width = _LEGEND_HANDLE_WIDTH + _LEGEND_CHARACTER_WIDTH * max(map(len, labels))
    width = max(column_count * _PANEL_WIDTH, entry_width)
    legend_column_count = int(width / entry_width)
    legend_height = _LEGEND_LINE_HEIGHT * math.ceil(len(labels) / legend_column_count)
    height = row_count * _PANEL_HEIGHT + legend_height + 0.1
    figure = Figure((width, height), dpi=150)
    x_label, y_label = AXIS_LABELS[plot_name]
    row_fraction = _PANEL_HEIGHT / height
    for panel_index, (dataset_name, dataset_results) in enumerate(results_by_dataset.items()):
        row, column = divmod(panel_index, column_count)
        # Positions are explicit, because a layout engine would draw the figure twice.
        left, bottom = (column + 0.15) / column_count, 1 - (row + 0.87) * row_fraction
        bounds = left, bottom, 0.81 / column_count, 0.78 * row_fraction
        axes = figure.add_axes(bounds, xlabel=x_label, ylabel=y_label)
        for method_index, result in enumerate(dataset_results):
            if plot_name == "f_measure":
                x, y_name = np.arange(256), "f"
            else:
                x, y_name = result.curves["recall"], "precision"
            y, color = result.curves[y_name], f"C{method_index % 10}"
            dashes = _DASH_PATTERNS[method_index % len(_DASH_PATTERNS)]
            axes.plot(x, y, dashes=dashes, color=color, linewidth=1.5)
            if result.runs:
                sd = result.curve_sd[y_name]
                axes.fill_between(x, y - sd, y + sd, color=color, alpha=0.2, linewidth=0)
        axes.set_title(escape_unprintable(dataset_name), y=1, size=11, parse_math=False)
        axes.margins(0.02, 0.03)
        axes.grid(alpha=0.3)
    legend = figure.legend(
        axes.lines,
        labels,
        loc="lower center",
        ncols=legend_column_count,
        fontsize=9,
        handlelength=4,
        frameon=False,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _format_legend_labels(results: Results) -> list[str]:
    """Returns each method's name, with a note if it is a mean or is incomplete on some datasets."""
    labels = []
    for method in dict.fromkeys(result.method for result in results):
        method_results = [result for result in results if result.method == method]
        notes = ["mean ± SD"] if any(result.runs for result in method_results) else []
        if datasets := [result.dataset for result in method_results if result.is_partial]:
            notes.append(f"incomplete on {', '.join(datasets)}")
        labels.append(escape_unprintable(f"{method} ({'; '.join(notes)})" if notes else method))
    return labels
