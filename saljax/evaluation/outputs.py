"""Writes an evaluation's output files: results.json, tables, figures and the HTML report."""

import itertools
import json
import logging
import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from saljax.evaluation.reports import examples, latex, tables
from saljax.evaluation.reports.results import Results
from saljax.scoring import statistics
from saljax.scoring.map_sources import MapSource
from saljax.scoring.result import Result
from saljax_common import hashing, migrations
from saljax_common.errors import UsageError
from saljax_common.metrics.names import describe_protocol
from saljax_common.runtime import manifest, overwrite_guard

_TABLE_FILES = ("results.json", "per_image.csv", "curves.csv", "table.md", "table.tex")
_FIGURES = ("precision_recall", "f_measure", "examples")
_FIGURE_FILES = tuple(f"{stem}.{extension}" for stem in _FIGURES for extension in ("png", "pdf"))
_OUTPUT_FILES = (*_TABLE_FILES, "report.html", *_FIGURE_FILES)

_log = logging.getLogger("saljax")


def check_output_directory(directory: Path, overwrite: bool) -> None:
    """Creates the output directory, and checks that writing the outputs would lose nothing.

    Args:
        directory: The output directory. It need not exist.
        overwrite: Whether any existing file may be replaced.

    Raises:
        UsageError: If `directory` is not writable, or a file has the name of an output but no
            evaluation wrote it, or it has been edited since.
    """
    if not _has_outputs_without_manifest(directory):
        older_digests = migrations.read_hidden_manifest(directory)

        def is_unchanged(path: Path) -> bool:
            is_older_output = path.is_file() and hashing.hash_file(path) in older_digests
            return is_older_output or manifest.is_unchanged(path)

        paths = (directory / name for name in _OUTPUT_FILES)
        overwrite_guard.check_replaceable(paths, is_unchanged, overwrite)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise UsageError(f"Cannot write to the directory {directory}: {error.strerror}.") from error


def write_outputs(
    directory: Path,
    results: Results,
    map_sources: Sequence[MapSource],
    example_keys: Sequence[examples.ExampleKey],
    overwrite: bool,
) -> None:
    """Writes results.json, the tables, the figures and the HTML report.

    Earlier outputs that no manifest lists may have been edited, so they move to a subdirectory.

    Args:
        directory: An existing directory.
        results: The result of each method on each dataset.
        map_sources: The source of each result's maps, from which the examples are recomputed.
        example_keys: The images of `examples.png`. If empty, they are sampled by difficulty.
        overwrite: Whether any existing file may be replaced.

    Raises:
        UsageError: If a file has been edited since `check_output_directory` was called.
        OSError: If a file cannot be written.
    """
    contents = _render_outputs(results, map_sources, example_keys)
    check_output_directory(directory, overwrite)
    if not overwrite and _has_outputs_without_manifest(directory):
        _move_earlier_outputs(directory)
    manifest.write_files(directory, contents)


def _has_outputs_without_manifest(directory: Path) -> bool:
    has_manifest = (directory / manifest.MANIFEST_FILE).exists()
    if has_manifest or migrations.read_hidden_manifest(directory):
        return False
    return migrations.has_evaluation_results(directory)


def _move_earlier_outputs(directory: Path) -> None:
    candidates = (directory / f"previous-{number}" for number in itertools.count(1))
    backup_directory = next(path for path in candidates if not path.exists())
    backup_directory.mkdir()
    for name in reversed(_OUTPUT_FILES):  # results.json, which identifies the others, moves last.
        if (directory / name).exists():
            (directory / name).rename(backup_directory / name)
    _log.warning("Moved the earlier outputs to %s: they may have been edited", backup_directory)


def _render_outputs(
    results: Results, map_sources: Sequence[MapSource], example_keys: Sequence[examples.ExampleKey]
) -> dict[str, bytes]:
    """Returns the content of each output file, by name."""
    from saljax import figures  # Matplotlib is slow to import, and only this function needs it.
    from saljax.evaluation.reports import html, plots

    intervals = [statistics.compute_intervals(result) for result in results]
    comparisons = [
        comparison
        for dataset_results in results.group_by_dataset().values()
        for comparison in statistics.compute_comparisons(dataset_results)
    ]
    summary = {
        "format": 1,
        "protocol": describe_protocol(results[0].protocol),
        "complete": not any(result.is_partial for result in results),
        "results": list(map(_serialize_result, results, intervals)),
        "comparisons": [comparison._asdict() for comparison in comparisons],
    }
    example_keys = example_keys or examples.select_default_examples(results)
    example_images = [
        examples.render_examples(result, map_source, example_keys)
        for result, map_source in zip(results, map_sources, strict=True)
    ]
    plot_files = {
        name: figures.encode_figure(plots.draw_curves(results, name)) for name in plots.AXIS_LABELS
    }
    titles, rows = examples.build_example_grid(results, example_images, example_keys)
    grid_files = figures.encode_figure(figures.draw_image_grid(titles, rows))
    plot_pngs = {name: encodings["png"] for name, encodings in plot_files.items()}
    texts = {
        "results.json": json.dumps(_replace_nan(summary), indent=2) + "\n",
        "per_image.csv": tables.format_per_image_csv(results),
        "curves.csv": tables.format_curves_csv(results),
        "table.md": tables.format_markdown_table(results, results.get_columns()),
        "table.tex": latex.format_latex_table(results),
        "report.html": html.render_report(
            results, example_images, intervals, comparisons, plot_pngs, grid_files["png"]
        ),
    }
    contents = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    for stem, encodings in (plot_files | {"examples": grid_files}).items():
        contents |= {f"{stem}.{extension}": content for extension, content in encodings.items()}
    return contents


def _serialize_result(
    result: Result, intervals: Mapping[str, statistics.Interval]
) -> dict[str, Any]:
    entry = {
        "dataset": result.dataset,
        "method": result.method,
        "images": result.images,
        **result,
        "complete": result.complete,
        "failures": result.failures,
        "unmasked": result.unmasked,
        "missing": len(result.missing),
        "mask_encoding": result.mask_encoding,
        "tta": result.tta,
        "intervals": intervals,
    }
    runs = [{"run": run.method, "images": run.images, **run} for run in result.runs]
    return entry | {"sd": result.sd, "runs": runs} if runs else entry


def _replace_nan(value: Any) -> Any:
    """Recursively replaces NaN, such as a metric of zero images, with None: JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _replace_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_nan(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value
