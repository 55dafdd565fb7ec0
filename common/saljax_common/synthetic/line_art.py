"""Objects through which the background is visible: text, strokes, rings, frames and wheels.

Each `draw_` function uses its canvas only as the sample's context, and leaves its pixels unchanged.
"""

import numpy as np
from PIL import Image
from scipy.interpolate import CubicSpline

from saljax_common.synthetic.canvas import (
    TRANSPARENT,
    Canvas,
    Points,
    make_rectangle,
    make_superellipse,
)


def draw_logo(canvas: Canvas) -> Image.Image:
    """Returns a cropped RGBA title for `canvas`, often with an emblem and subtitles."""
    rng, layout = canvas.rng, canvas.sample_choice(["beside", "beside", "above", "text_only"])
    canvas = canvas.create_blank(2.0)
    left, top, alignment = 0.0, 0.1, canvas.sample_choice([0.0, 0.5])
    if layout == "beside":
        size = rng.uniform(0.3, 0.55)
        canvas.paste_image(draw_emblem(canvas), (0, 0.35 - size / 2, size, 0.35 + size / 2))
        left, alignment = size + rng.uniform(0.02, 0.1), 0.0
    elif layout == "above":
        size = rng.uniform(0.3, 0.5)
        canvas.paste_image(draw_emblem(canvas), (0, 0.5 - size, 2, 0.5))
        top, alignment = 0.53, 0.5
    color = canvas.sample_contrasting_color()
    height = rng.uniform(0.18, 0.3 if layout == "above" else 0.4)
    title = canvas.render_random_text(color, canvas.sample_choice([1, 1, 2]))
    canvas.paste_image(title, (left, top, 2, top + height), alignment)
    top += height + 0.02
    for _ in range(canvas.sample_choice([0, 1, 1, 2])):
        height = rng.uniform(0.07, 0.14 if layout == "above" else 0.22)
        if top + height < 1:
            subtitle_color = canvas.sample_choice([color, canvas.sample_contrasting_color()])
            subtitle = canvas.render_random_text(subtitle_color, int(rng.integers(1, 5)))
            canvas.paste_image(subtitle, (left, top, 2, top + height), alignment)
        top += height + 0.02
    return canvas.crop_to_content()


def draw_emblem(canvas: Canvas) -> Image.Image:
    """Returns a cropped RGBA ring, or a filled shape with optional text or inset, for `canvas`."""
    canvas = canvas.create_blank()
    if canvas.sample_bernoulli(0.15):
        return draw_ring(canvas)
    color = canvas.sample_contrasting_color()
    canvas.draw_polygon(sample_outline(canvas, 0.48), color)
    if canvas.sample_bernoulli(0.3):
        text = canvas.render_random_text(canvas.sample_contrasting_color(color))
        canvas.paste_image(text, (0.25, 0.35, 0.75, 0.65))
    elif canvas.sample_bernoulli(0.7):
        inset = sample_outline(canvas, canvas.rng.uniform(0.1, 0.24))
        canvas.draw_polygon(inset, canvas.sample_contrasting_color(color))
    return canvas.crop_to_content()


def sample_outline(canvas: Canvas, radius: float) -> Points:
    """Samples a circle, rounded square, polygon, star or blob centered at (0.5, 0.5).

    Args:
        canvas: Provides the random number generator.
        radius: The outer radius, in canvas units.

    Returns:
        The vertices [points, 2], as (x, y) in canvas units.
    """
    rng = canvas.rng
    kind = canvas.sample_choice(["circle", "circle", "square", "polygon", "star", "blob"])
    if kind == "polygon":
        return make_superellipse(0.5, radius, vertex_count=int(rng.integers(3, 9)))
    if kind == "star":
        tip_count = int(rng.integers(4, 12))
        radii = np.tile([[radius], [radius * rng.uniform(0.5, 0.85)]], (tip_count, 1))
        return make_superellipse(0.5, radii, vertex_count=2 * tip_count)
    if kind == "blob":
        knots = rng.uniform(0.6, 0.95, rng.integers(4, 9))
        spline = CubicSpline(np.linspace(0, 64, len(knots) + 1), [*knots, knots[0]], 0, "periodic")
        return make_superellipse(0.5, radius * spline(np.arange(64))[:, None])
    exponent = 2 if kind == "circle" else canvas.sample_log_uniform(3, 30)
    return make_superellipse(0.5, radius, exponent)


def draw_strokes(canvas: Canvas) -> Image.Image:
    """Returns cropped RGBA handwriting, a scribble or a branching sketch for `canvas`."""
    rng = canvas.rng
    kind = canvas.sample_choice(["handwriting", "handwriting", "scribble", "branches"])
    canvas = canvas.create_blank(2.0 if kind == "handwriting" else 1.0)
    color, width = canvas.sample_contrasting_color(), canvas.sample_log_uniform(0.005, 0.03)
    if kind == "handwriting":
        word_boundaries = np.sort([0.2, 1.8, *rng.uniform(0.5, 1.5, rng.integers(3))])
        for start, end in zip(word_boundaries[:-1], word_boundaries[1:] - 0.08, strict=True):
            knot_count = 3 + int(abs(end - start) * rng.uniform(10, 26))
            phases = np.arange(knot_count) * np.pi / 2 + rng.normal(0, 0.4, knot_count)
            heights = np.repeat(rng.choice([0.06, 0.1, 0.14, 0.28], knot_count), 4)[:knot_count]
            y = 0.55 - heights * (0.6 + np.sin(phases))
            x = np.linspace(start, end, knot_count) + rng.uniform(0, 0.08) * np.cos(phases)
            knots = np.c_[x + rng.uniform(0, 0.4) * (0.55 - y), y]
            canvas.draw_line(_interpolate_spline(knots), color, width)
        if canvas.sample_bernoulli(0.5):
            underline = np.c_[[0.2, 1, 1.8], rng.uniform(0.62, 0.8, 3)]
            canvas.draw_line(_interpolate_spline(underline), color, width)
    elif kind == "scribble":
        for _ in range(rng.integers(1, 5)):
            knots = rng.uniform(0.15, 0.85, (rng.integers(3, 7), 2))
            canvas.draw_line(_interpolate_spline(knots), color, width)
            color = canvas.sample_contrasting_color() if canvas.sample_bernoulli(0.2) else color
    else:
        nodes = [rng.uniform(0.3, 0.9, 2)]
        for _ in range(rng.integers(3, 12)):
            start, end = canvas.sample_choice(nodes[:3]), rng.uniform(0.12, 0.88, 2)
            knots = np.array([start, (start + end) / 2 + rng.normal(0, 0.03, 2), end])
            canvas.draw_line(_interpolate_spline(knots), color, 0.6 * width)
            nodes.append(end)
            radius, tip_count = rng.uniform(0.03, 0.1), canvas.sample_choice([1, 1, 5, 9, 14])
            for tip in make_superellipse(end, radius, vertex_count=tip_count):
                canvas.draw_line([end, tip], color, 0.6 * width)
    return canvas.crop_to_content()


def draw_ring(canvas: Canvas) -> Image.Image:
    """Returns a cropped RGBA ring or frame with a transparent interior for `canvas`."""
    rng, canvas = canvas.rng, canvas.create_blank()
    if canvas.sample_bernoulli(0.25):
        outline = make_rectangle(0.02, 0.02, 0.98, 0.98)
    else:
        outline = sample_outline(canvas, 0.48)
    if canvas.sample_bernoulli(0.3):
        outline = make_superellipse(0.5, 0.48)
    axis_scales = rng.permutation([1, canvas.sample_choice([1, rng.uniform(0.6, 1)])])
    outline = 0.5 + (outline - 0.5) * axis_scales
    hole_scale, color = 1 - canvas.sample_log_uniform(0.04, 0.55), canvas.sample_contrasting_color()
    for scale in np.linspace(1, hole_scale, canvas.sample_choice([1, 1, 2, 4]), endpoint=False):
        canvas.draw_polygon(0.5 + (outline - 0.5) * scale, color)
        color = canvas.sample_contrasting_color()
    canvas.draw_polygon(0.5 + (outline - 0.5) * hole_scale, TRANSPARENT)
    if canvas.sample_bernoulli(0.2):
        text_box = 0.5 + hole_scale * np.array([-0.25, -0.12, 0.25, 0.12])
        canvas.paste_image(canvas.render_random_text(color), text_box)
    return canvas.crop_to_content()


def draw_wheels(canvas: Canvas) -> Image.Image:
    """Returns a cropped RGBA spoked wheel, bicycle or lattice for `canvas`."""
    rng, kind = canvas.rng, canvas.sample_choice(["wheel", "bicycle", "lattice"])
    canvas = canvas.create_blank(1.8)
    rim_color, spoke_color, frame_color = (canvas.sample_contrasting_color() for _ in range(3))
    rim_width = canvas.sample_log_uniform(0.015, 0.07)
    spoke_width = canvas.sample_log_uniform(0.003, 0.025)
    if kind == "lattice":
        right = rng.uniform(0.4, 1.7)
        for x in np.linspace(0.1, right, rng.integers(2, 10)):
            canvas.draw_line([(x, 0.1), (x, 0.9)], spoke_color, 1.5 * spoke_width)
        for y in np.linspace(0.1, 0.9, rng.integers(2, 8)):
            canvas.draw_line([(0.1, y), (right, y)], rim_color, rim_width / 2)
        return canvas.crop_to_content()
    radius = 0.45 if kind == "wheel" else rng.uniform(0.2, 0.33)
    hubs = [(0.5, 0.5)] if kind == "wheel" else [(0.4, 0.62), (rng.uniform(1.1, 1.4), 0.62)]
    spoke_count = int(rng.integers(3, 25))
    for hub in hubs:
        for tip in make_superellipse(hub, radius, vertex_count=spoke_count):
            canvas.draw_line([hub, tip], spoke_color, spoke_width)
        canvas.draw_polygon(make_superellipse(hub, radius), None, rim_color, rim_width)
        hub_radius = canvas.sample_log_uniform(0.02, 0.08)
        canvas.draw_polygon(make_superellipse(hub, hub_radius), frame_color)
    if kind == "bicycle":
        nodes = np.array([*hubs, *rng.uniform([0.5, 0.08], [1.3, 0.6], (3, 2))])
        for _ in range(2):
            canvas.draw_line(rng.permutation(nodes), frame_color, rim_width * rng.uniform(0.4, 0.9))
    return canvas.crop_to_content()


def _interpolate_spline(knots: Points) -> Points:
    """Returns 8 points per knot on the natural cubic spline through `knots`."""
    positions = np.linspace(0, len(knots) - 1, 8 * len(knots))
    return CubicSpline(np.arange(len(knots)), knots, bc_type="natural")(positions)
