"""Formats results as plain text, Markdown and CSV tables."""

import math
from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from saljax import markup
from saljax.scoring.metric_registry import Metric
from saljax.scoring.result import Result
from saljax_common.metrics.names import CURVE_NAMES, MATLAB_MAX_F

_COUNT_METRICS = ("hce",)


def format_metric(value: float, metric: Metric, decimals: int = 4) -> str:
    """Returns `value` with `decimals` decimal places, or one for a count; "-" if it is NaN."""
    decimals = 1 if metric.name in _COUNT_METRICS else decimals
    return "-" if math.isnan(value) else f"{value:.{decimals}f}"


def format_mean_and_sd(result: Result, metric: Metric, decimals: int = 4) -> tuple[str, str]:
    """Returns the value of `metric` in `result`, and its SD over several runs or else ""."""
    sd = result.sd.get(metric.name, math.nan)
    sd_text = "" if math.isnan(sd) else format_metric(sd, metric, decimals)
    return format_metric(result[metric.name], metric, decimals), sd_text


def get_rank(result: Result, metric: Metric, results: Sequence[Result], decimals: int = 4) -> int:
    """Ranks a result among the complete results on the same dataset.

    Args:
        result: The result to rank.
        metric: The metric to rank by.
        results: The results to compare with, including `result`. Other datasets are ignored.
        decimals: The number of printed decimal places. Equal printed values have the same rank.

    Returns:
        The dense rank, where 1 is the best; or 0 if `result` is incomplete or is the only result
        on its dataset, or if the metric's direction is unknown.
    """
    others = [other for other in results if other.dataset == result.dataset and not other.is_absent]
    if not result.complete or len(others) < 2 or metric.is_lower_better is None:
        return 0

    def get_printed_value(other: Result) -> float:
        return float(format_metric(other[metric.name], metric, decimals))

    values = {get_printed_value(other) for other in others if other.complete}
    return 1 + sorted(values, reverse=not metric.is_lower_better).index(get_printed_value(result))


def format_image_count(result: Result) -> str:
    """Returns the number of scored images in `result`, as "12", "11/12 incomplete" or "-"."""
    if result.is_partial:
        return f"{result.images}/{len(result.ids)} incomplete"
    return "-" if result.is_absent else str(result.images)


def format_footnotes(results: Sequence[Result], metrics: Sequence[Metric]) -> list[str]:
    """Formats the notes that accompany every table.

    Args:
        results: The table's results, which all have the same protocol.
        metrics: The metrics that the table shows.

    Returns:
        Unescaped lines that state the protocol, the metrics' direction, the number of runs, and
        any skipped images.
    """
    protocol = results[0].protocol
    normalization = "each map min-max normalized" if protocol == "standard" else "no normalization"
    lines = [f"Protocol: {protocol} ({normalization}). {_describe_directions(metrics)}".strip()]
    if any(metric.name == MATLAB_MAX_F for metric in metrics):
        lines.append("maxF* is the MATLAB toolboxes' max F, from mean precision and mean recall.")
    if names := dict.fromkeys(result.method for result in results if result.tta == "flip"):
        lines.append(f"With flip test-time augmentation: {', '.join(names)}.")
    if run_counts := list(_describe_run_counts(results)):
        lines.append(f"Mean ± SD over runs: {', '.join(run_counts)}.")
    if any(result.is_absent for result in results):
        lines.append("A dash means that the method has no maps of that dataset.")
    for result in results:
        if result.mask_encoding != "binary":
            lines.append(f"{result.dataset}: mask encoding {result.mask_encoding}.")
        if result.unmasked:
            lines.append(f"{result.dataset}: skipped {result.unmasked} without a mask.")
        if result.missing and result.is_partial:
            subject = f"{result.method} on {result.dataset}"
            lines.append(f"{subject}: skipped {len(result.missing)} without a map.")
    return list(map(markup.escape_unprintable, dict.fromkeys(lines)))


def format_text_table(results: Sequence[Result], metrics: Sequence[Metric]) -> str:
    """Formats an aligned plain text table, which is never truncated to the terminal's width.

    Args:
        results: The result of each row.
        metrics: The metrics to show.

    Returns:
        The table and its footnotes, without a final newline.
    """
    rows = [_format_header(metrics), *_format_rows(results, metrics, "{}")]
    rows = [list(map(markup.escape_unprintable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        padded_cells = []
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - cell_len(cell))
            is_name = index < 2
            padded_cells.append(cell + padding if is_name else padding + cell)
        lines.append("  ".join(padded_cells))
    return "\n".join([*lines, "", *format_footnotes(results, metrics)])


def format_markdown_table(results: Sequence[Result], metrics: Sequence[Metric]) -> str:
    """Formats table.md, with the best values on each dataset in bold.

    Args:
        results: The result of each row.
        metrics: The metrics to show.

    Returns:
        The table and its footnotes.
    """
    rows = [list(map(markup.escape_markdown, _format_header(metrics)))]
    for dataset, method, *cells in _format_rows(results, metrics, "**{}**"):
        rows.append([markup.escape_markdown(dataset), markup.escape_markdown(method), *cells])
    footnotes = map(markup.escape_markdown, format_footnotes(results, metrics))
    return "\n".join([*markup.format_markdown_rows(rows, 2), "", *footnotes, ""])


def format_per_image_csv(results: Sequence[Result]) -> str:
    """Returns per_image.csv: for each run of `results` and each image, its metrics or its error."""
    has_runs = any(result.runs for result in results)

    def generate_rows(result: Result, run: Result) -> Iterator[list[object]]:
        dataset, method, protocol, status = _format_csv_labels(result)
        errors = dict.fromkeys(run.missing, "no map") | run.failures
        run_cells = [markup.escape_formula(run.method)] * has_runs
        for image_id, values in zip(run.ids, run.rows, strict=True):
            error = markup.escape_formula(errors.get(image_id, ""))
            cells = ["" if error else f"{value:.8f}" for value in values.tolist()]
            names = dataset, method, markup.escape_formula(image_id)
            yield [*names, *cells, protocol, status, error, *run_cells]

    metric_names = map(markup.escape_formula, results[0].metric_names)
    header = ["dataset", "method", "image", *metric_names, "protocol", "status", "error"]
    rows = (
        row
        for result in results
        if not result.is_absent
        for run in result.runs or [result]
        for row in generate_rows(result, run)
    )
    return markup.format_csv(header + ["run"] * has_runs, rows)


def format_curves_csv(results: Sequence[Result]) -> str:
    """Returns curves.csv: the mean curves of each of `results`, with one row per threshold."""
    sd_names = CURVE_NAMES if any(result.runs for result in results) else ()

    def generate_rows(result: Result) -> Iterator[list[object]]:
        dataset, method, protocol, status = _format_csv_labels(result)
        curve_sd = result.curve_sd
        for threshold, values in enumerate(zip(*result.curves.values(), strict=True)):
            cells = [f"{value:.8f}" for value in values]
            sd_cells = [f"{curve_sd[name][threshold]:.8f}" if curve_sd else "" for name in sd_names]
            yield [dataset, method, threshold, *cells, protocol, status, *sd_cells]

    header = ["dataset", "method", "threshold", *CURVE_NAMES, "protocol", "status"]
    rows = (row for result in results if not result.is_absent for row in generate_rows(result))
    return markup.format_csv([*header, *(f"{name}_sd" for name in sd_names)], rows)


def _describe_directions(metrics: Sequence[Metric]) -> str:
    lower, higher, unknown = (
        ", ".join(metric.title for metric in metrics if metric.is_lower_better is direction)
        for direction in (True, False, None)
    )
    sentences = []
    if higher:
        sentences.append(f"Higher is better, except for {lower}." if lower else "Higher is better.")
    elif lower:
        sentences.append("Lower is better.")
    if unknown:
        sentences.append(f"Not ranked, for lack of a direction: {unknown}.")
    return " ".join(sentences)


def _describe_run_counts(results: Sequence[Result]) -> Iterator[str]:
    """Yields each averaged method's number of runs, for each dataset if the numbers differ."""
    for method in dict.fromkeys(result.method for result in results if result.runs):
        counts = {
            result.dataset: len(result.runs) or 1
            for result in results
            if result.method == method and not result.is_absent
        }
        if len(set(counts.values())) == 1:
            yield f"{method} ({max(counts.values())})"
        else:
            yield from (f"{method} on {dataset} ({count})" for dataset, count in counts.items())


def _format_header(metrics: Sequence[Metric]) -> list[str]:
    return ["Dataset", "Method", "Images", *(metric.title for metric in metrics)]


def _format_rows(
    results: Sequence[Result], metrics: Sequence[Metric], best_template: str
) -> Iterator[list[str]]:
    """Yields each result's cells. The format string `best_template` marks the best values."""
    for result in results:
        row = [result.dataset, result.method, format_image_count(result)]
        for metric in metrics:
            template = best_template if get_rank(result, metric, results) == 1 else "{}"
            row.append(
                template.format(" ± ".join(filter(None, format_mean_and_sd(result, metric))))
            )
        yield row


def _format_csv_labels(result: Result) -> tuple[str, str, str, str]:
    dataset, method = map(markup.escape_formula, (result.dataset, result.method))
    return dataset, method, result.protocol, "complete" if result.complete else "incomplete"
