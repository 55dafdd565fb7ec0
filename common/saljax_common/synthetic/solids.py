"""Opaque objects whose whole interior is foreground: cartoons, covers and products.

Each public function uses its canvas only as the sample's context, and leaves its pixels unchanged.
"""

import itertools
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageChops, ImageOps

from saljax_common.synthetic import line_art
from saljax_common.synthetic.canvas import (
    PIXELS_PER_UNIT,
    Canvas,
    Color,
    Points,
    make_rectangle,
    make_superellipse,
)

_DrawFunction = Callable[[Canvas], Image.Image]


class _CartoonRenderer:
    """Draws body parts in one random style. An outlined part may have the background's color."""

    def __init__(self, canvas: Canvas, is_outline_only: bool = False) -> None:
        self.canvas = canvas
        dark_color = tuple(canvas.rng.integers(0, 40, 3).tolist())
        has_dark_lines = max(canvas.background_color) > 110 and canvas.sample_bernoulli(0.85)
        self._line_color = dark_color if has_dark_lines else canvas.sample_contrasting_color()
        self._line_width = canvas.sample_log_uniform(0.003, 0.016)
        self._is_outlined = is_outline_only or canvas.sample_bernoulli(0.85)
        blank_probabilities = [1.0] if is_outline_only else [0.0, 0.5, 0.8, 1.0]
        self._blank_probability = canvas.sample_choice(blank_probabilities) * self._is_outlined

    def sample_fill_color(self) -> Color:
        """Returns the background color, white, or a contrasting color."""
        canvas, background_color = self.canvas, self.canvas.background_color
        if canvas.sample_bernoulli(self._blank_probability):
            return canvas.sample_choice([background_color, background_color, (255, 255, 255)])
        return canvas.sample_contrasting_color()

    def draw_part(self, points: Points, fill: Color) -> None:
        """Draws the polygon `points` in `fill`, with the style's outline."""
        outline = self._line_color if self._is_outlined else None
        self.canvas.draw_polygon(points, fill, outline, self._line_width)

    def draw_limb(self, start: np.ndarray, end: np.ndarray, width: float, fill: Color) -> None:
        """Draws a quadrilateral in `fill` that is `width` wide at `start`, and tapers to `end`."""
        start_offset = (end - start)[::-1] * [1, -1] / np.linalg.norm(end - start) * width / 2
        end_offset = self.canvas.rng.uniform(0.6, 1) * start_offset
        corners = [start - start_offset, start + start_offset, end + end_offset, end - end_offset]
        self.draw_part(np.array(corners), fill)

    def draw_appendage(self, center: np.ndarray, radius: float) -> None:
        """Draws an ear, a foot or a tail: an ellipse on the circle of `center` and `radius`."""
        rng = self.canvas.rng
        radii, angle = radius * rng.uniform([0.15, 0.12], [0.9, 0.35]), rng.uniform(0, 2 * np.pi)
        rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        ellipse = make_superellipse((0.8 * radius + 0.7 * radii[0], 0), radii)
        self.draw_part(center + ellipse @ rotation, self.sample_fill_color())

    def draw_face(self, center: np.ndarray, radius: float) -> None:
        """Draws eyes and a mouth inside the circle of `center` and `radius`."""
        rng = self.canvas.rng
        eye_offset, eye_radii = radius * rng.uniform(0.3, 0.5), radius * rng.uniform(0.07, 0.18, 2)
        for sign in (-1, 1):
            eye = make_superellipse(center + np.array([sign * eye_offset, 0]), eye_radii)
            self.canvas.draw_polygon(eye, self._line_color)
        mouth = make_superellipse(center, radius * rng.uniform(0.4, 0.65))[24:41]
        self.canvas.draw_line(mouth, self._line_color, self._line_width)

    def draw_head(self, center: np.ndarray, radius: float, fill: Color) -> None:
        """Draws a head of `center` and `radius` in `fill`, with optional ears and hair."""
        canvas = self.canvas
        if canvas.sample_bernoulli(0.35):
            vertex_count = canvas.sample_choice([3, 64])
            ear_radii = radius * canvas.rng.uniform([0.2, 0.3], [0.5, 0.7])
            for x_offset in (-0.7, 0.7):
                ear_center = center + radius * np.array([x_offset, -0.8])
                self.draw_part(make_superellipse(ear_center, ear_radii, 2, vertex_count), fill)
        self.draw_part(make_superellipse(center, radius, canvas.sample_choice([2, 2, 2, 6])), fill)
        if canvas.sample_bernoulli(0.5):
            hair = np.roll(make_superellipse(center, 1.06 * radius), 13, axis=0)[:27]
            self.draw_part(hair, canvas.sample_contrasting_color())
        self.draw_face(center, radius)


def draw_cartoon(canvas: Canvas) -> Image.Image:
    """Returns a cropped RGBA cartoon of a person, an animal or stacked shapes for `canvas`."""
    renderer = _CartoonRenderer(canvas.create_blank(1.4))
    canvas.sample_choice([_draw_person, _draw_person, _draw_animal, _draw_stacked_shapes])(renderer)
    return renderer.canvas.crop_to_content()


def draw_outline_cartoon(canvas: Canvas) -> Image.Image:
    """Returns a cropped RGBA cartoon for `canvas`, filled with white or the background's color."""
    renderer = _CartoonRenderer(canvas.create_blank(1.4), is_outline_only=True)
    canvas.sample_choice([_draw_person, _draw_animal, *[_draw_stacked_shapes] * 3])(renderer)
    return renderer.canvas.crop_to_content()


def _draw_person(renderer: _CartoonRenderer) -> None:
    canvas, rng = renderer.canvas, renderer.canvas.rng
    skin_color, shirt_color, leg_color = (renderer.sample_fill_color() for _ in range(3))
    shoe_color = canvas.sample_contrasting_color()
    head_radius, half_width = rng.uniform(0.08, 0.17), rng.uniform(0.07, 0.16)
    neck_y, hip_y = 0.06 + 1.9 * head_radius, rng.uniform(0.56, 0.7)
    for sign in (-1, 1):
        hip = np.array([0.7 + sign * half_width / 2, hip_y - 0.04])
        foot = np.array([0.7 + sign * half_width * rng.uniform(0.55, 1.5), rng.uniform(0.88, 0.93)])
        renderer.draw_limb(hip, foot, 0.9 * half_width, leg_color)
        shoe = make_superellipse(foot, (0.6 * half_width, rng.uniform(0.02, 0.04)))
        renderer.draw_part(shoe, shoe_color)
        shoulder = np.array([0.7 + sign * 0.8 * half_width, neck_y + 0.05])
        angle = rng.uniform(0.3, 2.2)
        hand = shoulder + rng.uniform(0.18, 0.3) * np.array([sign * np.sin(angle), np.cos(angle)])
        renderer.draw_limb(shoulder, hand, rng.uniform(0.04, 0.08), shirt_color)
        renderer.draw_part(make_superellipse(hand, rng.uniform(0.025, 0.04)), skin_color)
    center, radii = (0.7, (neck_y + hip_y) / 2), (1.05 * half_width, 0.53 * (hip_y - neck_y))
    torso = make_superellipse(center, radii, canvas.sample_log_uniform(2.5, 20))
    dress_flare = canvas.sample_choice([0, 0, 2])
    torso[:, 0] += (torso[:, 0] - 0.7) * (torso[:, 1] - neck_y) * dress_flare
    renderer.draw_part(torso, shirt_color)
    renderer.draw_head(np.array([0.7, 0.06 + head_radius]), head_radius, skin_color)


def _draw_animal(renderer: _CartoonRenderer) -> None:
    canvas, rng, color = renderer.canvas, renderer.canvas.rng, renderer.sample_fill_color()
    center, radii = np.array([0.7, 0.52]), rng.uniform([0.2, 0.12], [0.36, 0.24])
    for x in np.linspace(-0.6, 0.6, rng.choice([2, 4])) * radii[0]:
        foot = np.array([0.7 + 1.2 * x, 0.52 + radii[1] + rng.uniform(0.1, 0.2)])
        renderer.draw_limb(center + np.array([x, 0]), foot, rng.uniform(0.04, 0.09), color)
    tail_tip = center + np.array([radii[0] + 0.2, rng.uniform(-0.3, 0)])
    renderer.draw_limb(center, tail_tip, 0.06, color)
    renderer.draw_part(make_superellipse(center, radii, canvas.sample_log_uniform(2, 4)), color)
    for _ in range(rng.integers(4)):
        spot_center = center + rng.uniform(-0.5, 0.5, 2) * radii
        spot = make_superellipse(spot_center, rng.uniform(0.02, 0.05, 2))
        canvas.draw_polygon(spot, canvas.sample_contrasting_color())
    renderer.draw_head(center - radii * [0.9, rng.uniform(0.2, 1)], rng.uniform(0.1, 0.18), color)


def _draw_stacked_shapes(renderer: _CartoonRenderer) -> None:
    canvas, rng = renderer.canvas, renderer.canvas.rng
    center, radius = np.array([0.7, 0.62]), rng.uniform(0.15, 0.23)
    is_round = canvas.sample_bernoulli(0.5)
    for index in range(rng.integers(1, 4)):
        if index:
            angle = rng.normal(0, 0.8)
            center = center + 1.1 * radius * np.array([np.sin(angle), -np.cos(angle)])
            radius *= rng.uniform(0.6, 0.85)
        for _ in range(canvas.sample_choice([0, 1, 2, 3, 4])):
            renderer.draw_appendage(center, radius)
        outline = line_art.sample_outline(canvas, radius) - 0.5 + center
        outline = make_superellipse(center, radius) if is_round else outline
        renderer.draw_part(outline, renderer.sample_fill_color())
        if canvas.sample_bernoulli(0.5):
            spot = make_superellipse(center + np.array([0, radius / 4]), 0.12 * radius)
            canvas.draw_polygon(spot, canvas.sample_contrasting_color())
    renderer.draw_face(center, 0.8 * radius)


def draw_cover(canvas: Canvas) -> Image.Image:
    """Returns a cropped RGBA book, box or poster, with a title and an image, for `canvas`."""
    rng, canvas = canvas.rng, canvas.create_blank(1.7)
    width, top = canvas.sample_log_uniform(0.55, 1.4), 0.1
    if is_off_white := canvas.sample_bernoulli(0.15):
        color = tuple(rng.integers(235, 256, 3).tolist())
    else:
        color = canvas.sample_contrasting_color()
    has_outline = is_off_white or canvas.sample_bernoulli(0.15)
    outline = canvas.sample_contrasting_color() if has_outline else None
    front_face = make_rectangle(0.01, top, width, 0.99)
    if canvas.sample_bernoulli(0.35):
        extrusion = rng.uniform([0.04, -0.09], [0.22, -0.02])
        for edge, brightness in ((front_face[:2], 0.85), (front_face[1:3], 0.6)):
            fill = tuple(int(value * brightness) for value in color)
            canvas.draw_polygon(np.vstack([edge, edge[::-1] + extrusion]), fill, outline, 0.004)
    canvas.draw_polygon(front_face, color, outline, 0.004)
    margin = canvas.sample_choice([0, 1, 1]) * rng.uniform(0.01, 0.1)
    title_height = rng.uniform(0.12, 0.3)
    if canvas.sample_bernoulli(0.7):
        title_top, image_top = top, top + title_height
        image_bottom = 0.99 - (margin + canvas.sample_choice([0, 0.1]))
    else:
        image_top = top + margin
        title_top = image_bottom = 0.99 - title_height
    image_left, image_right = 0.01 + margin, width - margin
    if canvas.sample_bernoulli(0.8):
        pixel_width = round((image_right - image_left) * PIXELS_PER_UNIT)
        pixel_height = round((image_bottom - image_top) * PIXELS_PER_UNIT)
        rgb, _ = canvas.sample_image(rng)
        image = ImageOps.fit(Image.fromarray(rgb), (pixel_width, pixel_height)).convert("RGBA")
    else:
        image = canvas.sample_choice([draw_cartoon, line_art.draw_emblem, _sample_cutout])(canvas)
    canvas.paste_image(image, (image_left, image_top, image_right, image_bottom))
    title_color = canvas.sample_contrasting_color(color)
    title = canvas.render_random_text(title_color, canvas.sample_choice([1, 1, 2]))
    text_top, text_bottom = title_top + 0.2 * title_height, title_top + 0.8 * title_height
    canvas.paste_image(title, (0.1 * width, text_top, 0.9 * width, text_bottom))
    return canvas.crop_to_content()


def draw_object_grid(canvas: Canvas) -> Image.Image:
    """Returns a cropped RGBA regular or jittered grid of up to 20 small objects for `canvas`."""
    rng = canvas.rng
    row_count, column_count = int(rng.integers(1, 5)), int(rng.integers(2, 6))
    canvas, cell_size = canvas.create_blank(column_count / max(row_count, 2)), 1 / max(row_count, 2)
    candidates: list[_DrawFunction] = [_sample_cutout] * 2
    candidates += [_draw_shaded_object] * 3
    candidates += [draw_cartoon, line_art.draw_emblem, line_art.draw_ring]
    draw_functions = [canvas.sample_choice(candidates) for _ in range(2)]
    image_count = min(row_count * column_count, 6)
    images = [canvas.sample_choice(draw_functions)(canvas) for _ in range(image_count)]
    is_jittered, size_fraction = canvas.sample_bernoulli(0.5), rng.uniform(0.5, 0.9)
    for index, (row, column) in enumerate(np.ndindex(row_count, column_count)):
        if is_jittered and index > 1 and canvas.sample_bernoulli(0.3):
            continue
        size = cell_size * (rng.uniform(0.45, 0.95) if is_jittered else size_fraction)
        jitter = (cell_size - size) * is_jittered * rng.random(2)
        top_left = cell_size * np.array([column, row]) + jitter
        canvas.paste_image(canvas.sample_choice(images), (*top_left, *(top_left + size)))
    return canvas.crop_to_content()


def draw_single_object(canvas: Canvas) -> Image.Image:
    """Returns one cropped RGBA object for `canvas`, in the style of a product image."""
    candidates: list[_DrawFunction] = [_sample_cutout, _sample_cutout, _draw_shaded_object]
    candidates += [_draw_container, _draw_printed_panel, line_art.draw_emblem]
    return canvas.sample_choice(candidates)(canvas)


def draw_page_content(canvas: Canvas) -> Image.Image:
    """Returns the cropped RGBA subject of a screenshot for `canvas`: a panel or an object."""
    return canvas.sample_choice([_draw_printed_panel, draw_cover, _sample_cutout])(canvas)


def _draw_printed_panel(canvas: Canvas) -> Image.Image:
    """Draws a package or dialog whose text, often in the background's color, reaches its edges."""
    rng, canvas = canvas.rng, canvas.create_blank(1.5)
    width, color = canvas.sample_log_uniform(0.45, 1.45), canvas.sample_contrasting_color()
    radii, exponent = (width / 2, 0.5), canvas.sample_choice([12, 30, 1000, 1000])
    canvas.draw_polygon(make_superellipse(radii, radii, exponent), color)
    alpha = canvas.image.getchannel("A")
    top, margin = rng.uniform(0, 0.1), canvas.sample_choice([0, 0.02, 0.08])
    while (bottom := top + canvas.sample_log_uniform(0.04, 0.3)) < 1:
        text_colors = [canvas.background_color, canvas.sample_contrasting_color(color)]
        text = canvas.render_random_text(canvas.sample_choice(text_colors), int(rng.integers(1, 4)))
        canvas.paste_image(text, (margin, top, width - margin, bottom))
        top = bottom + canvas.sample_log_uniform(0.01, 0.2)
    canvas.image.putalpha(alpha)
    return canvas.crop_to_content()


def _sample_cutout(canvas: Canvas) -> Image.Image:
    """Returns a dataset image's object, or a shaded object if its mask is almost empty."""
    rgb, mask = canvas.sample_image(canvas.rng)
    if mask.mean() < 0.02:
        return _draw_shaded_object(canvas)
    image = Image.fromarray(np.dstack([rgb, mask * np.uint8(255)]))
    return image.crop(image.getbbox())


def _draw_container(canvas: Canvas) -> Image.Image:
    """Draws a bottle, jar or can: stacked sections of different colors, some with text."""
    rng, canvas = canvas.rng, canvas.create_blank()
    boundaries = np.cumsum([0, *rng.dirichlet(np.full(rng.integers(2, 5), 3.0))]) * 0.96 + 0.02
    body_radius = rng.uniform(0.13, 0.45)
    for index, (top, bottom) in enumerate(itertools.pairwise(boundaries)):
        radius = body_radius * (canvas.sample_choice([1, 1, 0.9]) if index else rng.uniform(0.3, 1))
        color, half_height = canvas.sample_contrasting_color(), (bottom - top) / 2
        center, exponent = np.array([0.5, top + half_height]), canvas.sample_log_uniform(5, 40)
        section = make_superellipse(center, (radius, half_height + 0.01), exponent)
        canvas.draw_polygon(section, color)
        if index and canvas.sample_bernoulli(0.7):
            extent = np.array([radius * rng.uniform(0.6, 1), 0.5 * half_height])
            text = canvas.render_random_text(canvas.sample_contrasting_color(color))
            canvas.paste_image(text, (*(center - extent), *(center + extent)))
    return canvas.crop_to_content()


def _draw_shaded_object(canvas: Canvas) -> Image.Image:
    """Draws a radially shaded shape, or a mug or bag with an open handle."""
    rng, canvas = canvas.rng, canvas.create_blank()
    color = canvas.sample_contrasting_color()
    if canvas.sample_bernoulli(0.5):
        radii = rng.uniform([0.18, 0.22], [0.28, 0.32])
        handle_center = 0.5 + radii * canvas.sample_choice([(1, 0), (-1, 0), (0, -1)])
        handle = make_superellipse(handle_center, rng.uniform(0.11, 0.16))
        canvas.draw_polygon(handle, None, color, rng.uniform(0.025, 0.06))
        canvas.draw_polygon(make_superellipse(0.5, radii, canvas.sample_log_uniform(3, 30)), color)
    else:
        canvas.draw_polygon(line_art.sample_outline(canvas, 0.45), color)
    image = canvas.crop_to_content()
    y, x = np.ogrid[0:1:32j, 0:1:32j]
    distance = np.hypot(y - rng.uniform(0.2, 0.5), x - rng.uniform(0.2, 0.8))
    shading = Image.fromarray((255 * (1 - rng.uniform(0, 0.8) * distance)).astype(np.uint8))
    shading = shading.resize(image.size, Image.Resampling.BILINEAR).convert("RGBA")
    return ImageChops.multiply(image, shading)
