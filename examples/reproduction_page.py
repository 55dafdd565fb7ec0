"""The report `paper.md`: measured and published metrics, as tables and bar charts."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from saljax import figures
from saljax.markup import escape_markdown, format_markdown_rows
from saljax_common.runtime import manifest

NOT_RUN = "not run"
FULL_DATASET_SIZES = {
    "ECSSD": 1000,
    "DUT-OMRON": 5168,
    "SED1": 100,
    "SED2": 100,
    "PASCAL-S": 850,
    "SOD": 300,
    "HKU-IS": 4447,
    "THUR": 6232,
}
METRIC_TITLES = {"mae": "MAE", "max_f": "Max F"}

Table = Mapping[str, Mapping[str, float]]
"""Metric values by row name, then by column name. A row may omit columns."""


class Page:
    """Accumulates the contents of `paper.md`.

    Attributes:
        notes: Markdown statements about the models and the data, listed at the top.
        sections: Markdown sections with the tables and the links to figures.
    """

    def __init__(
        self, method: str, image_counts: Mapping[str, int], output_directory: Path, overwrite: bool
    ) -> None:
        """Creates an empty page.

        Args:
            method: The method's name, for the title.
            image_counts: The number of images in each of the paper's datasets; 0 if it is absent.
            output_directory: The directory for the page and its charts.
            overwrite: Whether to replace files that this script did not write, or that were edited.

        Raises:
            SystemExit: If such a file exists and `overwrite` is false.
        """
        self.notes: list[str] = []
        self.sections: list[str] = []
        self._charts: dict[str, Figure] = {}
        self._image_counts = image_counts
        self._method, self._directory, self._overwrite = method, output_directory, overwrite
        self._check_replaceable()

    def add_metric(self, metric: str, measured: Table, published: Table) -> None:
        """Adds a metric's table and bar chart.

        Args:
            metric: A key of `METRIC_TITLES`.
            measured: The measured values, by method and dataset.
            published: The paper's values. Each row goes below that method's measured row.
        """
        rows = {}
        for method, values in measured.items():
            rows[method] = values
            if method in published:
                rows[f"{method}, paper (full datasets)"] = published[method]
        headings = {name: self._format_heading(name) for name in self._image_counts}
        text = format_markdown_table(rows, headings)
        if "†" in text:
            text += "\n† Not the full dataset: these values are not comparable to published ones.\n"
        title = METRIC_TITLES[metric]
        self._charts[metric] = self._draw_bar_chart(measured, published, title)
        self.sections.append(f"## {title}\n\n{text}\n![{title}]({metric}.png)\n")

    def add_figures(self, title: str, paths: Sequence[Path]) -> None:
        """Adds a section `title` with the images at `paths`, relative to the page's directory."""
        links = "".join(f"\n![{path.stem}]({path.as_posix()})\n" for path in paths)
        self.sections.append(f"## {title}\n{links}")

    def write(self) -> None:
        """Writes the page and its charts, and prints the page."""
        title = f"# {self._method} compared with its paper\n\nUnder the standard protocol.\n"
        text = "\n".join([title, "".join(f"- {note}\n" for note in self.notes), *self.sections])
        contents = {"paper.md": text.encode()}
        for metric, chart in self._charts.items():
            for suffix, content in figures.encode_figure(chart).items():
                contents[f"{metric}.{suffix}"] = content
        self._check_replaceable()
        manifest.write_files(self._directory, contents)
        print(f"{text}\nWrote {self._directory / 'paper.md'}.")

    def _check_replaceable(self) -> None:
        chart_names = [f"{name}.{suffix}" for name in METRIC_TITLES for suffix in ("png", "pdf")]
        for path in (self._directory / name for name in ("paper.md", *chart_names)):
            if path.exists() and not (self._overwrite or manifest.is_unchanged(path)):
                raise SystemExit(
                    f"{path} already exists: choose another --output_dir, or pass --overwrite."
                )

    def _format_heading(self, dataset_name: str) -> str:
        """Returns a dataset's name and image count, with † if the published count differs."""
        count, full_count = self._image_counts[dataset_name], FULL_DATASET_SIZES[dataset_name]
        if not count:
            return f"{dataset_name} ({NOT_RUN})"
        if count == full_count:
            return f"{dataset_name} ({count:,})"
        return f"{dataset_name} ({count:,} of {full_count:,}) †"

    def _draw_bar_chart(self, measured: Table, published: Table, title: str) -> Figure:
        """Draws a group of bars for each evaluated dataset. Published values are hatched."""
        series: list[tuple[str, Mapping[str, float], dict[str, Any]]] = []
        for index, method in enumerate(name for name, values in measured.items() if values):
            series.append((method, measured[method], {"color": f"C{index}"}))
            if method in published:
                style = {"color": f"C{index}", "hatch": "///", "alpha": 0.45}
                series.append((f"{method}, paper", published[method], style))
        dataset_names = [name for name, count in self._image_counts.items() if count]
        figure = Figure((4.5 + 1.8 * len(dataset_names), 3.6), dpi=130, layout="constrained")
        axes, bar_width, handles = figure.subplots(), 0.8 / len(series), []
        for index, (_, values, style) in enumerate(series):
            centers = np.arange(len(dataset_names)) - 0.4 + (index + 0.5) * bar_width
            heights = [values.get(name, np.nan) for name in dataset_names]
            handles.append(axes.bar(centers, heights, bar_width, **style))
        headings = map(self._format_heading, dataset_names)
        tick_labels = [heading.replace(" (", "\n(").rstrip(" †") for heading in headings]
        axes.set_xticks(range(len(tick_labels)), tick_labels)
        axes.set(ylabel=f"{title} (standard protocol)", xlim=(-0.5, len(tick_labels) - 0.5))
        legend_labels = [name.replace("$", r"\$") for name, _, _ in series]
        figure.legend(handles, legend_labels, loc="outside right upper")
        return figure


def format_markdown_table(table: Table, headings: Mapping[str, str]) -> str:
    """Returns `table` as Markdown, with the columns and column titles that `headings` gives."""
    rows = [["", *headings.values()]]
    for name, values in table.items():
        cells = [f"{values[column]:.4f}" if column in values else NOT_RUN for column in headings]
        rows.append([escape_markdown(name), *cells])
    return "\n".join([*format_markdown_rows(rows, 1), ""])
