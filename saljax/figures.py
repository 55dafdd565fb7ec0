"""Matplotlib figures of titled images and maps, and their encoding as PNG and PDF."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from saljax_common import imaging
from saljax_common.inference.model import Panel
from saljax_common.runtime import files

_GRID_DPI = 200
_GRID_FONT_POINTS = 8
_PANEL_WIDTH_INCHES = 2.4

# The dimensions of an image grid, in pixels.
_COLUMN_WIDTH = 240
_SPACING = 6
_LINE_HEIGHT = 30
_CHARACTER_WIDTH = 14


def encode_figure(figure: Figure) -> dict[str, bytes]:
    """Encodes a figure as PNG and as PDF.

    Args:
        figure: The figure. Its PDF embeds TrueType fonts, because publishers reject Type 3 fonts.

    Returns:
        The content of each file, under the keys "png" and "pdf".
    """
    png, pdf = io.BytesIO(), io.BytesIO()
    with warnings.catch_warnings(), matplotlib.rc_context({"pdf.fonttype": 42}):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(png, format="png", pil_kwargs={"compress_level": 2})
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}


def draw_image_grid(
    titles: Sequence[str], rows: Sequence[tuple[str, Sequence[np.ndarray]]]
) -> Figure:
    """Draws a paper's qualitative comparison: a grid with column titles and row labels.

    Args:
        titles: The title of each column.
        rows: Each row's label and images, as uint8 RGB [h, w, 3] or grayscale [h, w]. All images
            of a row are drawn with the aspect ratio of its first image.

    Returns:
        The figure.
    """
    row_images = [_compose_row(images, len(titles)) for _, images in rows]
    title_lines = [textwrap.wrap(title, _COLUMN_WIDTH // _CHARACTER_WIDTH) for title in titles]
    label_lines = [
        textwrap.wrap(label, len(row_image) // _CHARACTER_WIDTH)
        for (label, _), row_image in zip(rows, row_images, strict=True)
    ]
    top_margin = _LINE_HEIGHT * max(map(len, title_lines)) + 2 * _SPACING
    left_margin = _LINE_HEIGHT * max(map(len, label_lines)) + 2 * _SPACING
    height, width = top_margin + sum(map(len, row_images)), left_margin + row_images[0].shape[1]
    figure = Figure((width / _GRID_DPI, height / _GRID_DPI), dpi=_GRID_DPI)
    figure.suppressComposite = True  # Compositing the rows would take hundreds of megabytes.
    style: dict = {"size": _GRID_FONT_POINTS, "ha": "center", "va": "bottom", "parse_math": False}
    y = height - top_margin
    for column, lines in enumerate(title_lines):
        center_x = left_margin + column * (_COLUMN_WIDTH + _SPACING) + _COLUMN_WIDTH / 2
        figure.text(center_x / width, (y + _SPACING) / height, "\n".join(lines), **style)
    style |= {"rotation": 90, "rotation_mode": "anchor"}
    for lines, row_image in zip(label_lines, row_images, strict=True):
        y -= len(row_image)
        figure.figimage(row_image, left_margin, y, origin="upper")  # Much faster than subplots.
        center_y = y + (len(row_image) + _SPACING) / 2
        figure.text((left_margin - _SPACING) / width, center_y / height, "\n".join(lines), **style)
    return figure


def draw_panels(rows: Sequence[Sequence[Panel]], path: Path, software: str) -> None:
    """Writes a grid of titled panels as a PNG file.

    Args:
        rows: Each row's titles and arrays: uint8 RGB [h, w, 3], or maps [h, w] in [0, 1]. All
            panels are drawn with the aspect ratio of the first one.
        path: The output file.
        software: The text of the PNG's "Software" field, which holds the provenance metadata.

    Raises:
        OSError: If the file cannot be written.
    """
    height, width = rows[0][0][1].shape[:2]
    aspect_ratio, column_count = np.clip(height / width, 1 / 4, 2), max(map(len, rows))
    row_inches = _PANEL_WIDTH_INCHES * aspect_ratio + 0.3
    figure_size = _PANEL_WIDTH_INCHES * column_count, row_inches * len(rows)
    figure = Figure(figsize=figure_size, layout="constrained")
    axes_grid = figure.subplots(len(rows), column_count, squeeze=False)
    for row, row_axes in zip(rows, axes_grid, strict=True):
        for axes in row_axes:
            axes.set_axis_off()
        for (title, array), axes in zip(row, row_axes, strict=False):
            axes.imshow(array, cmap="gray", vmin=0, vmax=1, extent=(0, 1, 0, aspect_ratio))
            axes.set_title(title, fontsize=10, parse_math=False)
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=120, metadata={"Software": software})
    files.write_bytes(path, png.getvalue())


def _compose_row(images: Sequence[np.ndarray], column_count: int) -> np.ndarray:
    """Returns one grid row as uint8 RGBA. Very tall or wide images are centered on white."""
    shape = np.array(images[0].shape[:2])
    scale = min(_COLUMN_WIDTH / shape[1], 1.5 * _COLUMN_WIDTH / shape[0])
    height, width = np.ceil(shape * scale - 1e-6).astype(int)
    row_height, column_stride = max(height, _COLUMN_WIDTH // 2), _COLUMN_WIDTH + _SPACING
    row_image = np.full((row_height + _SPACING, column_count * column_stride, 4), 255, np.uint8)
    top = (row_height - height) // 2
    for column, image in enumerate(images):
        left = column * column_stride + (_COLUMN_WIDTH - width) // 2
        resized = np.atleast_3d(imaging.resize_image(image, (height, width)))
        row_image[top : top + height, left : left + width, :3] = resized
    return row_image
