"""The objects of a map, which are its connected components: selection and bounding boxes."""

from typing import Any

import numpy as np

from saljax.matting.components import label_components
from saljax.rendering.style import LARGEST, Style, quantize_threshold
from saljax_common import imaging
from saljax_common.imaging import DownscaledImage
from saljax_common.inference.model import Model, Saliency

MAX_LABELED_PIXELS = 4_000_000
"""Boxes in a larger image are computed at this pixel count, which far exceeds any map's."""


def apply_selection(
    saliency: Saliency, image: DownscaledImage, style: Style, model: Model | None
) -> Saliency:
    """Applies `style.correction` and then `style.keep` to a map.

    Args:
        saliency: The map, float32 [h, w] in [0, 1] at any resolution; 1 is salient.
        image: The image.
        style: Supplies `correction`, `keep` and `threshold`.
        model: The model that predicted `saliency`, if known.

    Returns:
        A map in the same format.

    Raises:
        PictureError: If `style.correction` does not fit `image`.
    """
    if style.correction:
        from saljax.corrections.maps import correct_map  # Imports SciPy and JAX.

        saliency = correct_map(style.correction, image, saliency, model)
    return select_object(saliency, image.shape, style)


def select_object(saliency: Saliency, shape: tuple[int, ...], style: Style) -> Saliency:
    """Removes from a map every object except the one that `style.keep` selects.

    Args:
        saliency: The map, float32 [h, w] in [0, 1] at any resolution; 1 is salient.
        shape: The image's height and width, to which a pixel in `style.keep` refers.
        style: Supplies `keep` and `threshold`.

    Returns:
        A map in the same format: `saliency` itself if `style.keep` is None, and zeros if
        `style.keep` selects no object.
    """
    if style.keep is None:
        return saliency
    from scipy import ndimage

    uint8_map = imaging.quantize_map(saliency, saliency.shape)
    labels = label_components(uint8_map >= quantize_threshold(style.threshold))
    if style.keep == LARGEST:
        selected_label = 1 + int(np.bincount(labels.ravel(), minlength=2)[1:].argmax())
    else:
        row, column = (np.array(style.keep[::-1], int) + 0.5) * labels.shape / shape[:2]
        is_inside = row < labels.shape[0] and column < labels.shape[1]
        selected_label = labels[int(row), int(column)] if is_inside else 0
    if not selected_label or not labels.any():
        return np.zeros_like(saliency)
    # An object's soft edge is below the threshold, so each pixel is assigned to its nearest object.
    nearest_indices = ndimage.distance_transform_edt(
        labels == 0, return_distances=False, return_indices=True
    )
    return saliency * (labels[tuple(nearest_indices)] == selected_label)


def find_boxes(
    saliency: Saliency, shape: tuple[int, ...], threshold: float | None
) -> dict[str, Any]:
    """Computes the bounding box, area and mean saliency of each object in a map.

    Args:
        saliency: The map, float32 [h, w] in [0, 1] at any resolution; 1 is salient.
        shape: The image's height and width.
        threshold: The minimum map value of an object pixel. None means 0.5.

    Returns:
        The dictionary that `saljax.boxes` documents.
    """
    from scipy import ndimage

    height, width = shape[:2]
    scale = min(1.0, (MAX_LABELED_PIXELS / (height * width)) ** 0.5)
    map_height, map_width = max(1, round(scale * height)), max(1, round(scale * width))
    uint8_map = imaging.quantize_map(saliency, (map_height, map_width))
    labels = label_components(uint8_map >= quantize_threshold(threshold))
    y_scale, x_scale = height / map_height, width / map_width
    areas = np.bincount(labels.ravel())[1:].tolist()
    value_sums = np.bincount(labels.ravel(), uint8_map.ravel())[1:].tolist()
    slices = ndimage.find_objects(labels)
    objects: list[dict[str, Any]] = [
        {
            "box": [
                round(columns.start * x_scale),
                round(rows.start * y_scale),
                round(columns.stop * x_scale),
                round(rows.stop * y_scale),
            ],
            "area": round(area * y_scale * x_scale),
            "score": round(value_sum / area / 255, 4),
        }
        for (rows, columns), area, value_sum in zip(slices, areas, value_sums, strict=True)
    ]
    objects.sort(key=lambda entry: -entry["area"])
    return {"width": width, "height": height, "objects": objects}
