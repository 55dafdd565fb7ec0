"""Replaces the encoding of figures, which takes most of a small evaluation's time."""

import io

from PIL import Image

from saljax import figures


def skip_figure_encoding(monkeypatch):
    """Makes every figure's files hold one pixel."""
    png = io.BytesIO()
    Image.new("L", (1, 1)).save(png, "png")
    contents = dict.fromkeys(("png", "pdf"), png.getvalue())
    monkeypatch.setattr(figures, "encode_figure", lambda figure: contents)
