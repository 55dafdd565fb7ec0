"""Tests that matting adds no defects to an accurate map, and tests the samples that teach it."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage
from skimage import data

import saljax
from saljax_common import synthetic

BOX = 70, 60, 330, 260
BACKGROUND_COLOR = 238, 236, 230


def draw_print(image_draw):
    image_draw.rectangle(BOX, (20, 70, 150))
    font = ImageFont.load_default(34)
    for top in (62, 140, 222):
        image_draw.text((74, top), "Rolled oats, 1 kg", BACKGROUND_COLOR, font, stroke_width=1)


def draw_stripes(image_draw):
    image_draw.rectangle(BOX, (150, 30, 40))
    for top in range(75, 250, 30):
        image_draw.rectangle((BOX[0], top, BOX[2], top + 9), BACKGROUND_COLOR)


def draw_floor_lines(image_draw):
    for offset in range(-100, 500, 55):
        image_draw.line((offset, 0, offset + 60, 320), (60, 55, 50), 2)
        image_draw.line((0, offset, 400, offset - 50), (60, 55, 50), 2)
    image_draw.rectangle(BOX, (50, 50, 55))


@pytest.mark.parametrize("draw", [draw_print, draw_stripes, draw_floor_lines])
def test_print_and_background_lines_do_not_change_the_outline(draw):
    image, mask = Image.new("RGB", (400, 320), BACKGROUND_COLOR), Image.new("L", (400, 320))
    draw(ImageDraw.Draw(image))
    ImageDraw.Draw(mask).rectangle(BOX, 255)
    target = np.asarray(mask) / 255
    alpha = saljax.refine(np.asarray(image), ndimage.gaussian_filter(target, 0.8).clip(0, 1))
    is_far_from_edge = ndimage.maximum_filter(target, 9) == ndimage.minimum_filter(target, 9)
    assert np.abs(alpha - target)[is_far_from_edge].max() < 0.25


def test_product_samples_are_reproducible_and_contain_an_opaque_object():
    def sample_image(rng):
        return data.chelsea(), np.zeros((300, 451), bool)

    for seed in range(3):
        first, second = (
            synthetic.draw_product(np.random.default_rng(seed), sample_image) for _ in range(2)
        )
        np.testing.assert_array_equal(first.rgb, second.rgb)
        assert first.rgb.shape[:2] == first.alpha.shape
        assert 0.05 < np.mean(first.alpha == 255) < 0.8


def test_motion_blur_spreads_a_point_along_its_direction():
    point = np.zeros((15, 15), np.float32)
    point[7, 7] = 1
    blurred = synthetic.apply_motion_blur(point, 5, 0)
    np.testing.assert_allclose(blurred[7, 5:10], 0.2, atol=1e-6)
    np.testing.assert_allclose(
        synthetic.apply_motion_blur(point, 5, np.pi / 2), blurred.T, atol=1e-6
    )
