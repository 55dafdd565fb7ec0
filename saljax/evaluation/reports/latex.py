"""Formats a paper's LaTeX table, with a row per method and a column group per dataset."""

import itertools
import math
from collections.abc import Sequence

from saljax.evaluation.reports import tables
from saljax.evaluation.reports.results import Results
from saljax.markup import escape_latex, format_latex_row
from saljax.scoring.metric_registry import Metric, resolve_metrics
from saljax.scoring.result import Result

DEFAULT_METRICS = resolve_metrics(["mae", "max_f", "s_measure", "max_e"])
# The widths of a two-column page, of a metric's column and of its padding, in characters.
_PAGE_WIDTH = 104
_MIN_COLUMN_WIDTH = 7
_COLUMN_PADDING = 2
_DECIMALS = 3
_ARROWS = {True: r"$\downarrow$", False: r"$\uparrow$", None: ""}
_RANK_TEMPLATES = {1: r"\textbf{{{}}}", 2: r"\underline{{{}}}"}


def format_latex_table(results: Results) -> str:
    """Formats table.tex, with the best values in bold and the second best underlined.

    Args:
        results: The result of each method on each dataset. The table shows `results.columns`, or
            `DEFAULT_METRICS` if that is empty.

    Returns:
        A `table*` environment that needs no LaTeX package. If the datasets exceed the page width,
        they are split into vertically stacked blocks.
    """
    metrics = results.columns or DEFAULT_METRICS
    dataset_groups = list(results.group_by_dataset().values())
    available_width = _PAGE_WIDTH - max(len(result.method) for result in results)
    dataset_width = sum(_estimate_column_width(results, metric) for metric in metrics)
    max_datasets_per_block = max(int(available_width / dataset_width), 1)
    block_count = math.ceil(len(dataset_groups) / max_datasets_per_block)
    datasets_per_block = math.ceil(len(dataset_groups) / block_count)
    lines = [
        r"\begin{table*}",
        r"\centering\footnotesize\setlength{\tabcolsep}{3pt}\renewcommand{\arraystretch}{1.15}",
        rf"\caption{{{_format_caption(results, metrics)}}}\smallskip",
        rf"\begin{{tabular}}{{l{('|' + 'c' * len(metrics)) * datasets_per_block}}}",
    ]
    for block in itertools.batched(dataset_groups, datasets_per_block):
        lines += _format_block(block, metrics, datasets_per_block)
    return "\n".join([*lines, r"\end{tabular}", r"\end{table*}", ""])


def _format_block(
    dataset_groups: Sequence[list[Result]], metrics: Sequence[Metric], datasets_per_block: int
) -> list[str]:
    """Returns the header and method rows of adjacent datasets, given the results on each one."""
    dataset_titles = [
        rf"\multicolumn{{{len(metrics)}}}{{{'c' if position == datasets_per_block else 'c|'}}}"
        f"{{{escape_latex(dataset_results[0].dataset)}}}"
        for position, dataset_results in enumerate(dataset_groups, 1)
    ]
    metric_titles = [
        escape_latex(metric.title) + _ARROWS[metric.is_lower_better] for metric in metrics
    ]
    lines = [
        r"\hline",
        format_latex_row(["", *dataset_titles]),
        format_latex_row(["Method", *metric_titles * len(dataset_groups)]),
        r"\hline",
    ]
    for method_results in zip(*dataset_groups, strict=True):
        cells = [
            _format_cell(result, metric, dataset_results)
            for result, dataset_results in zip(method_results, dataset_groups, strict=True)
            for metric in metrics
        ]
        lines.append(format_latex_row([escape_latex(method_results[0].method), *cells]))
    return [*lines, r"\hline"]


def _estimate_column_width(results: Results, metric: Metric) -> float:
    """Returns the width of a metric's column, in characters. An SD is set in a smaller font."""
    cells = (tables.format_mean_and_sd(result, metric, _DECIMALS) for result in results)
    value_width = max(len(mean) + 0.8 * len(sd) for mean, sd in cells)
    return max(_MIN_COLUMN_WIDTH, _COLUMN_PADDING + max(len(metric.title), value_width))


def _format_cell(result: Result, metric: Metric, dataset_results: Sequence[Result]) -> str:
    if result.is_absent:
        return "--"
    mean, sd = tables.format_mean_and_sd(result, metric, _DECIMALS)
    rank = tables.get_rank(result, metric, dataset_results, _DECIMALS)
    cell = _RANK_TEMPLATES.get(rank, "{}").format(mean) + (sd and rf"{{\tiny$\pm${sd}}}")
    return cell if result.complete else cell + r"\rlap{$^\dagger$}"


def _format_caption(results: Results, metrics: Sequence[Metric]) -> str:
    results_by_dataset = results.group_by_dataset()
    sizes = ", ".join(f"{name} {len(group[0].ids)}" for name, group in results_by_dataset.items())
    sentences = [*tables.format_footnotes(results, metrics), f"Images: {sizes}."]
    if len(results) > len(results_by_dataset):
        sentences.insert(0, "The best value is in bold, and the second best is underlined.")
    caption = " ".join(map(escape_latex, sentences))
    incomplete_counts = "; ".join(
        f"{result.method} on {result.dataset}, {tables.format_image_count(result)}"
        for result in results
        if result.is_partial
    )
    if incomplete_counts:
        caption += rf" $^\dagger${escape_latex(incomplete_counts)}."
    return caption
