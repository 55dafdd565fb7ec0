"""Renders the self-contained HTML report: metrics, paired tests, curves and example images."""

import base64
import io
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import NamedTuple

import jinja2
from PIL import Image

from saljax.evaluation.reports import examples, tables
from saljax.evaluation.reports.results import Results
from saljax.scoring import statistics
from saljax.scoring.result import Result
from saljax_common import imaging


class _WorstCase(NamedTuple):
    """An image with a high MAE. `thumbnail_urls` maps each thumbnail's title to its data URL."""

    image_id: str
    metrics: dict[str, float]
    thumbnail_urls: dict[str, str]


def render_report(
    results: Results,
    example_images: Sequence[Mapping[int, examples.ExampleImages]],
    intervals: Sequence[Mapping[str, statistics.Interval]],
    comparisons: Sequence[statistics.Comparison],
    plot_pngs: Mapping[str, bytes],
    grid_png: bytes,
) -> str:
    """Renders report.html.

    Args:
        results: The result of each method on each dataset.
        example_images: The output of `examples.render_examples` for each result.
        intervals: The output of `statistics.compute_intervals` for each result.
        comparisons: The paired tests on all datasets.
        plot_pngs: The PNG file of each curve plot, by name.
        grid_png: The PNG file of the qualitative figure.

    Returns:
        The page, with every image embedded as a data URL.
    """
    metrics = results.get_columns()
    tested_metrics = [metric for metric in metrics if metric.name in results[0].metric_names]
    comparisons_by_pair: dict[tuple[str, str, str], dict[str, statistics.Comparison]] = {}
    for comparison in comparisons if tested_metrics else ():
        key = comparison.dataset, comparison.method, comparison.baseline
        comparisons_by_pair.setdefault(key, {})[comparison.score] = comparison
    source = resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return template.render(
        results=results,
        intervals=intervals,
        metrics=metrics,
        tested_metrics=tested_metrics,
        comparison_rows=[
            [by_metric[metric.name] for metric in tested_metrics]
            for by_metric in comparisons_by_pair.values()
        ],
        plot_urls={name: _encode_data_url(png, "png") for name, png in plot_pngs.items()},
        grid_url=_encode_jpeg_url(Image.open(io.BytesIO(grid_png)).convert("RGB")),
        worst_cases=zip(results, map(_build_worst_cases, results, example_images), strict=True),
        tables=tables,
        resample_count=statistics.RESAMPLE_COUNT,
    )


def _build_worst_cases(
    result: Result, images_by_index: Mapping[int, examples.ExampleImages]
) -> list[_WorstCase]:
    worst_cases = []
    for index in examples.find_worst_indices(result):
        thumbnail_urls = {}
        for title, array in images_by_index[index]._asdict().items():
            if array is not None:
                thumbnail = imaging.downscale_image(array, examples.THUMBNAIL_SIZE)
                thumbnail_urls[title] = _encode_jpeg_url(Image.fromarray(thumbnail))
        metrics = dict(zip(result.metric_names, result.first_run.rows[index].tolist(), strict=True))
        worst_cases.append(_WorstCase(result.ids[index], metrics, thumbnail_urls))
    return worst_cases


def _encode_jpeg_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "jpeg", quality=85)
    return _encode_data_url(buffer.getvalue(), "jpeg")


def _encode_data_url(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
