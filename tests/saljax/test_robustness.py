"""Tests the bundled networks on images that differ from the training dataset."""

import functools

import numpy as np
import pytest
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps
from scipy import ndimage
from skimage import data

import saljax

load = functools.cache(functools.partial(saljax.load, precision="float32"))
NETWORKS = ["deepshallow-vit", "deepshallow-resnet18"]
DEGRADATIONS = {
    "small": lambda image: ImageOps.contain(image, (64, 64), Image.Resampling.LANCZOS),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(5)),
}


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("degradation", DEGRADATIONS)
def test_degraded_image_has_same_object(name, degradation):
    image = Image.fromarray(data.camera())
    saliency = Image.fromarray(load(name)(DEGRADATIONS[degradation](image))).resize(image.size)
    assert compute_iou(np.asarray(saliency) > 0.5, load(name)(image) > 0.5) > 0.75


@pytest.mark.parametrize("name", NETWORKS)
def test_plain_background_has_empty_map(name):
    sky = np.linspace((70, 130, 220), (190, 215, 245), 300)[:, None].repeat(400, axis=1)
    for image in (sky, np.random.default_rng(0).normal(238, 3, (400, 300))):
        assert load(name)(np.uint8(image)).mean() < 0.02


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("texture", [data.brick, data.grass, data.gravel])
def test_texture_has_empty_map(name, texture):
    assert load(name)(texture()).mean() < 0.02


def draw_logo(draw):
    draw.regular_polygon((110, 150, 80), 6, fill="teal")
    font = ImageFont.truetype(font_manager.findfont("DejaVu Serif:bold"), 90)
    draw.text((210, 95), "Harbour", "maroon", font)


def draw_snowman(draw):
    for y, radius in ((215, 75), (100, 55)):
        draw.circle((320, y), radius, "white", "black", 3)
    draw.rectangle((285, 10, 355, 55), "navy")
    for x, y in ((300, 90), (340, 90), (320, 190), (320, 230)):
        draw.circle((x, y), 6, "black")


def draw_ring(draw):
    draw.circle((320, 150), 120, None, "goldenrod", 22)


def draw_handwriting(draw):
    angle = np.linspace(0, 45, 600)
    points = np.c_[
        70 + 11 * angle + 25 * np.cos(angle), 150 + 60 * np.sin(angle) * np.cos(angle / 9)
    ]
    draw.line(points.ravel().tolist(), "midnightblue", 7, "curve")


@pytest.mark.parametrize("draw_object", [draw_logo, draw_snowman, draw_ring, draw_handwriting])
def test_drawing_alpha_matches_ground_truth(draw_object):
    layer = Image.new("RGBA", (640, 300))
    draw_object(ImageDraw.Draw(layer))
    image = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer).convert("RGB")
    ground_truth = np.asarray(layer)[..., 3] > 127
    assert compute_iou(saljax.refine(image, load(NETWORKS[0])(image)) > 0.5, ground_truth) > 0.8


def test_printed_cover_includes_its_illustration():
    cover = Image.new("RGB", (300, 400), "darkgreen")
    cover.paste(Image.fromarray(data.chelsea()).resize((260, 240)), (20, 130))
    ImageDraw.Draw(cover).text((40, 30), "Whiskers", "white", font_size=56)
    image = np.asarray(ImageOps.expand(cover, 90, "white"))
    ground_truth = ndimage.binary_fill_holes(image.min(axis=-1) < 255)
    assert compute_iou(load(NETWORKS[0])(image) > 0.5, ground_truth) > 0.95


def test_reflection_is_background():
    box = Image.new("RGB", (180, 220), "orange")
    ImageDraw.Draw(box).text((25, 70), "TEA", "navy", font_size=70)
    image = Image.new("RGB", (500, 520), (40, 44, 52))
    image.paste(box, (160, 40))
    fade = ImageOps.flip(Image.linear_gradient("L")).resize(box.size).point(lambda x: x // 2)
    image.paste(ImageOps.flip(box), (160, 260), fade)
    ground_truth = np.zeros((520, 500), bool)
    ground_truth[40:260, 160:340] = True
    assert compute_iou(load(NETWORKS[0])(image) > 0.5, ground_truth) > 0.9
