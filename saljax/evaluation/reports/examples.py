"""Selects and renders the images of the qualitative figure, and each method's worst cases."""

import contextlib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from saljax.evaluation.reports.results import Results
from saljax.markup import escape_unprintable
from saljax.scoring.map_sources import MapSource
from saljax.scoring.result import Result
from saljax_common import imaging
from saljax_common.datasets import Dataset
from saljax_common.errors import PictureError, UsageError, format_suggestion
from saljax_common.metrics.names import METRIC_NAMES

THUMBNAIL_SIZE = 180
"""The maximum height and width of a worst case's images, in pixels."""
_EXAMPLE_SIZE = 360
_DEFAULT_EXAMPLE_COUNT = 6
_MIN_EXAMPLES_PER_DATASET = 2
_WORST_CASE_COUNT = 6
_MAE_COLUMN = METRIC_NAMES.index("mae")
_PLACEHOLDER = np.full((1, 1), 200, np.uint8)

ExampleKey = tuple[str, int]
"""A dataset's name, and the index of an image in that dataset."""
GridRow = tuple[str, list[np.ndarray]]


class ExampleImages(NamedTuple):
    """Holds downscaled copies of an image, its mask and one method's map.

    Attributes:
        image: uint8 RGB [h, w, 3], or None if the image is missing or unreadable.
        mask: uint8 [h, w], in which 255 is salient, or one gray pixel if it is unreadable.
        map: Like `mask`, for the method's saliency map.
    """

    image: np.ndarray | None
    mask: np.ndarray
    map: np.ndarray


def find_examples(names: Iterable[str], datasets: Mapping[str, Dataset]) -> list[ExampleKey]:
    """Finds the images that a user has named.

    Args:
        names: Image ids or file names. The prefix `DATASET/` restricts a name to one dataset.
        datasets: The datasets to search, by name.

    Returns:
        Every matching image once, in the order of `names`.

    Raises:
        UsageError: If a name matches no image.
    """
    matches: dict[str, list[ExampleKey]] = {
        unicodedata.normalize("NFC", str(name)): [] for name in names
    }
    if not matches:
        return []
    for dataset_name, dataset in datasets.items():
        for index, image_id in enumerate(dataset.ids):
            path = unicodedata.normalize("NFC", dataset.get_image_name(index))
            aliases = {image_id, path, f"{image_id}.{path.rpartition('.')[2]}"}
            aliases |= {f"{dataset_name}/{alias}" for alias in aliases}
            for name in matches.keys() & aliases:
                matches[name].append((dataset_name, index))
    for name, keys in matches.items():
        if not keys:
            all_ids = (image_id for dataset in datasets.values() for image_id in dataset.ids)
            raise UsageError(
                f"No image {name!r} in {' or '.join(datasets)}{format_suggestion(name, all_ids)} "
                "Specify each example as ID or DATASET/ID, with an id from per_image.csv."
            )
    return list(dict.fromkeys(key for keys in matches.values() for key in keys))


def sample_by_difficulty(results: Sequence[Result], count: int) -> list[int]:
    """Draws a seeded sample of one dataset's images, stratified by the methods' mean MAE.

    Args:
        results: The results on that dataset.
        count: The number of equal strata. One image is drawn from each.

    Returns:
        At most `count` image indices, from easy to hard. Failed images are excluded.
    """
    errors = [result.rows[:, _MAE_COLUMN] for result in results if result.images]
    ranked_indices = _argsort_without_nan(np.mean(errors, axis=0)) if errors else []
    strata, rng = np.array_split(ranked_indices, count), np.random.default_rng(0)
    return [int(rng.choice(stratum)) for stratum in strata if len(stratum)]


def select_default_examples(results: Results) -> list[ExampleKey]:
    """Returns the images that `sample_by_difficulty` draws from each dataset of `results`."""
    results_by_dataset = results.group_by_dataset()
    count = max(_DEFAULT_EXAMPLE_COUNT // len(results_by_dataset), _MIN_EXAMPLES_PER_DATASET)
    return [
        (dataset_name, index)
        for dataset_name, dataset_results in results_by_dataset.items()
        for index in sample_by_difficulty(dataset_results, count)
    ]


def find_worst_indices(result: Result) -> list[int]:
    """Returns the indices of the six images with the highest MAE in the first run, worst first."""
    return _argsort_without_nan(-result.first_run.rows[:, _MAE_COLUMN])[:_WORST_CASE_COUNT]


def render_examples(
    result: Result, map_source: MapSource, example_keys: Sequence[ExampleKey]
) -> dict[int, ExampleImages]:
    """Renders one result's examples and worst cases. Maps are not cached, so they are recomputed.

    Args:
        result: One method's result on one dataset.
        map_source: The source of the maps of that result's first run.
        example_keys: The images of the qualitative figure. Those of other datasets are ignored.

    Returns:
        The downscaled images of each example and worst case, by image index.
    """

    def downscale_pair(saliency: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mask = _downscale_mask(mask)
        return imaging.resize_image(saliency, mask.shape), mask

    sizes = dict.fromkeys(find_worst_indices(result), THUMBNAIL_SIZE)
    sizes |= {index: _EXAMPLE_SIZE for name, index in example_keys if name == result.dataset}
    dataset, images_by_index = map_source.dataset, {}
    for index, pair_or_error in map_source.process_maps(sorted(sizes), downscale_pair):
        image, mask, saliency, size = None, _PLACEHOLDER, _PLACEHOLDER, sizes[index]
        with contextlib.suppress(PictureError):
            if isinstance(pair_or_error, PictureError):  # The ground truth may still be readable.
                mask = _downscale_mask(dataset.read_ground_truth(index))
            else:
                saliency, mask = pair_or_error
            image = imaging.downscale_image(imaging.read_downscaled(dataset.image(index)).rgb, size)
        images_by_index[index] = ExampleImages(
            image, imaging.downscale_image(mask, size), imaging.downscale_image(saliency, size)
        )
    return images_by_index


def build_example_grid(
    results: Results,
    example_images: Sequence[Mapping[int, ExampleImages]],
    example_keys: Sequence[ExampleKey],
) -> tuple[list[str], list[GridRow]]:
    """Arranges the qualitative figure, for `figures.draw_image_grid`.

    Args:
        results: The result of each method on each dataset.
        example_images: The output of `render_examples` for each result.
        example_keys: The image of each row.

    Returns:
        The column titles, and each row's label and uint8 arrays: the image, the ground truth and
        each method's map. The image column is omitted if no image is available.
    """
    results_by_dataset, rows = results.group_by_dataset(), []
    has_images = any(
        example.image is not None for images in example_images for example in images.values()
    )
    for dataset_name, index in example_keys:
        method_examples = [
            images[index]
            for result, images in zip(results, example_images, strict=True)
            if result.dataset == dataset_name
        ]
        image, mask, _ = method_examples[0]
        arrays = [mask, *(example.map for example in method_examples)]
        if has_images:
            arrays.insert(0, np.broadcast_to(_PLACEHOLDER, mask.shape) if image is None else image)
        image_id = results_by_dataset[dataset_name][0].ids[index]
        label = f"{dataset_name} {image_id}" if len(results_by_dataset) > 1 else image_id
        rows.append((escape_unprintable(label), arrays))
    titles = ["Image", "Ground truth"] if has_images else ["Ground truth"]
    titles += map(escape_unprintable, dict.fromkeys(result.method for result in results))
    return titles, rows or [("", [_PLACEHOLDER])]


def _downscale_mask(mask: np.ndarray) -> np.ndarray:
    return imaging.downscale_image(np.rint(mask * np.float32(255)).astype(np.uint8), _EXAMPLE_SIZE)


def _argsort_without_nan(values: np.ndarray) -> list[int]:
    """Returns the indices of the `values` that are not NaN, in ascending order of value."""
    return np.argsort(values, kind="stable")[: np.count_nonzero(~np.isnan(values))].tolist()
