"""Formats the profiles of several models as Markdown, CSV and LaTeX."""

import dataclasses
import math
from collections.abc import Iterable

from saljax import markup
from saljax.profiling.measurement import IMAGE_SHAPE, Profile

# Each column's title, field, unit and decimal places.
_COLUMNS = (
    ("Size", "size", 1, 0),
    ("Params (M)", "params", 1e6, 2),
    ("FLOPs (G)", "flops", 1e9, 2),
    ("Latency (ms)", "latency_ms", 1, 1),
    ("Throughput (images/s)", "images_per_second", 1, 1),
    ("Batch", "batch_size", 1, 0),
    ("Peak memory (MB)", "peak_memory_mb", 1, 1),
)
_HEADER = ("Model", *(title for title, *_ in _COLUMNS))


class Profiles(list[Profile]):
    """Holds the profile of each model. `str()` formats them as a Markdown table.

    Attributes:
        hardware: A description of the devices on which they were measured.
    """

    def __init__(self, profiles: Iterable[Profile], hardware: str) -> None:
        """Creates a list of `profiles`, which were measured on `hardware`."""
        super().__init__(profiles)
        self.hardware = hardware

    def __str__(self) -> str:
        return self.format_markdown().rstrip()

    def format_markdown(self) -> str:
        """Returns a Markdown table, and a note on the method."""
        rows = [[markup.escape_markdown(each.model), *_format_cells(each, "-")] for each in self]
        lines = markup.format_markdown_rows([_HEADER, *rows], 1)
        return "\n".join([*lines, "", markup.escape_markdown(self._describe_method()), ""])

    def format_latex(self) -> str:
        """Returns a `table*` environment that needs no LaTeX package."""
        rows = [[markup.escape_latex(each.model), *_format_cells(each, "--")] for each in self]
        lines = [
            r"\begin{table*}",
            r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
            rf"\caption{{{markup.escape_latex(self._describe_method())}}}\smallskip",
            rf"\begin{{tabular}}{{l|{'r' * len(_COLUMNS)}}}",
            *(r"\hline", markup.format_latex_row(_HEADER), r"\hline"),
            *map(markup.format_latex_row, rows),
            *(r"\hline", r"\end{tabular}", r"\end{table*}", ""),
        ]
        return "\n".join(lines)

    def format_csv(self) -> str:
        """Returns a CSV file with a column for each field of `Profile`, and for the hardware."""
        header = [*(field.name for field in dataclasses.fields(Profile)), "hardware"]
        rows = []
        for name, *values in map(dataclasses.astuple, self):
            cells = ("" if math.isnan(value) else f"{round(value, 3):.15g}" for value in values)
            rows.append([markup.escape_formula(name), *cells, self.hardware])
        return markup.format_csv(header, rows)

    def _describe_method(self) -> str:
        height, width = IMAGE_SHAPE
        return (
            f"Measured on {self.hardware}. Params, FLOPs (two per multiply-add) and peak memory "
            "are the network's, for one image. Latency and throughput include every stage, from a "
            f"decoded {width} × {height} image to its map."
        )


def _format_cells(profile: Profile, dash: str) -> list[str]:
    values = ((getattr(profile, field) / unit, decimals) for _, field, unit, decimals in _COLUMNS)
    return [dash if math.isnan(value) else f"{value:.{decimals}f}" for value, decimals in values]
