import io

import numpy as np
import pytest
from hypothesis import given, strategies as st
from PIL import Image
from scipy import ndimage

from saljax.rendering.arrays import boxes, cutout, mask, overlay, refine, thumbnail
from saljax_common import imaging
from saljax_common.errors import UsageError
from tests.images import (
    GREEN,
    RED,
    composite_colors,
    make_disc_alpha,
    make_disc_image,
    make_redness_model,
)

SHAPE = (600, 800)


def make_coarse_map(alpha, shift=2):
    """Simulates a network's map of `alpha`: shifted by `shift` pixels, and at low resolution."""
    return imaging.resize_image(np.roll(alpha, shift, axis=1), (144, 144))


def composite_over_gray(rgba, gray_value):
    alpha = rgba[..., 3:] / 255
    return alpha * rgba[..., :3] + (1 - alpha) * gray_value


def test_edge_follows_image_not_map_grid():
    target = make_disc_alpha(*SHAPE)
    noise = np.random.default_rng(0).integers(0, 12, (*SHAPE, 3), np.uint8)
    coarse_error = np.abs(imaging.resize_image(make_coarse_map(target), SHAPE) - target).sum()
    assert (
        np.abs(refine(composite_colors(target) + noise, make_coarse_map(target)) - target).sum()
        < coarse_error / 5
    )


@pytest.mark.parametrize("gray_value", [0, 255])
def test_cutout_has_no_background_halo_over_black_or_white(gray_value):
    target = make_disc_alpha(*SHAPE)
    rgba = cutout(composite_colors(target), make_coarse_map(target))
    is_edge = (target > 0) & (target < 1)
    assert (
        np.abs(
            composite_over_gray(rgba, gray_value) - composite_colors(target, RED, [gray_value] * 3)
        )[is_edge].mean()
        < 6
    )
    assert np.abs(rgba[rgba[..., 3] > 32][:, :3] - np.array(RED)).max() < 30  # Straight alpha.


def test_interior_is_unchanged_and_background_is_erased():
    rgb = make_disc_image(*SHAPE) + np.random.default_rng(0).integers(0, 30, (*SHAPE, 3), np.uint8)
    rgba = cutout(rgb, make_coarse_map(make_disc_alpha(*SHAPE)))
    is_interior = make_disc_alpha(*SHAPE, radius=0.22) > 0
    np.testing.assert_array_equal(rgba[is_interior, :3], rgb[is_interior])
    assert (rgba[is_interior, 3] == 255).all()
    assert not rgba[make_disc_alpha(*SHAPE, radius=0.28) == 0].any()


def test_holes_and_thin_structures_are_preserved():
    target = make_disc_alpha(*SHAPE) - make_disc_alpha(*SHAPE, radius=0.03)
    target[268:273, 400:760] = 1
    alpha = refine(composite_colors(target), make_coarse_map(target))
    assert alpha[260:280, 270:290].max() == 0
    assert alpha[269:272, 440:750].min() > 0.9
    assert alpha[[265, 275], 440:750].max() < 0.1


def test_alpha_follows_map_without_color_contrast():
    target = make_disc_alpha(*SHAPE)
    alpha = refine(
        composite_colors(target, (255, 255, 255), (254, 254, 254)), make_coarse_map(target, shift=0)
    )
    assert np.mean((alpha > 0.5) != (target > 0.5)) < 0.002


def test_object_filling_the_image_is_fully_opaque():
    rgba = cutout(make_disc_image(), np.full((8, 8), 0.97, np.float32))
    np.testing.assert_array_equal(rgba, np.dstack([make_disc_image(), np.full((120, 160), 255)]))


def test_map_without_object_gives_transparent_full_size_cutout():
    rgba = cutout(make_disc_image(), 0.4 * make_disc_alpha(), crop=True)
    assert rgba.shape == (120, 160, 4)
    assert not rgba.any()


def test_cutout_is_idempotent():
    target = make_disc_alpha(*SHAPE)
    source_alpha = np.uint8(255 * target)
    source_alpha[200:300, 200:300] //= 3
    source = np.dstack([composite_colors(np.float32(target > 0)), source_alpha])
    rgba = cutout(source, imaging.read_downscaled(source).correct_map(make_coarse_map(target)))
    np.testing.assert_array_equal(rgba[..., 3], source_alpha)
    np.testing.assert_array_equal(rgba[source_alpha > 0], source[source_alpha > 0])
    assert not rgba[source_alpha == 0].any()


@pytest.mark.parametrize("map_scale", [0, 1])
def test_existing_cutout_keeps_regions_that_map_misses(map_scale):
    source_alpha = np.uint8(255 * make_disc_alpha(1200, 1600))
    source_alpha[500:700:20, 1000:1500] = 255  # Simulates text that the map misses.
    source = np.dstack([composite_colors(np.float32(source_alpha > 0)), source_alpha])
    saliency = imaging.read_downscaled(source).correct_map(
        map_scale * make_coarse_map(make_disc_alpha(1200, 1600))
    )
    np.testing.assert_array_equal(cutout(source, saliency)[..., 3], source_alpha)


@pytest.mark.parametrize("border", ["margin", "round"])
def test_image_with_transparent_border_is_still_matted(border):
    source_alpha = np.uint8(255 * make_disc_alpha(radius=0.49, center=(0.5, 0.4)))
    if border == "margin":
        source_alpha = np.pad(np.full((100, 120), 255, np.uint8), ((10, 10), (20, 20)))
    source = np.dstack([make_disc_image(), source_alpha])
    alpha = refine(
        source, imaging.read_downscaled(source).correct_map(make_coarse_map(make_disc_alpha(), 0))
    )
    assert np.mean((alpha > 0.5) != (make_disc_alpha() > 0.5)) < 0.01


def test_alpha_is_insensitive_to_map_resolution():
    small_map = make_coarse_map(make_disc_alpha(*SHAPE))
    small_map_alpha, full_map_alpha = (
        refine(make_disc_image(*SHAPE), saliency)
        for saliency in (small_map, imaging.quantize_map(small_map, SHAPE))
    )
    assert np.abs(small_map_alpha - full_map_alpha).mean() < 1e-4


@given(st.integers(1, 40), st.integers(1, 900), st.integers(0, 9), st.booleans())
def test_cutout_is_valid_for_any_size_and_map(height, width, seed, has_alpha):
    rng = np.random.default_rng(seed)
    source = rng.integers(0, 256, (height, width, 3 + has_alpha), np.uint8)
    rgba = cutout(source, rng.random((5, 7)))
    assert rgba.shape == (height, width, 4)
    assert not rgba[rgba[..., 3] == 0].any()
    assert not has_alpha or (rgba[..., 3] <= source[..., 3]).all()


@pytest.mark.parametrize("color", ["navy", "#000080", "000080", "0,0,128", (0, 0, 128)])
def test_background_accepts_each_color_syntax(color):
    rgb = cutout(make_disc_image(), make_disc_alpha(), background=color)
    assert rgb[0, 0].tolist() == [0, 0, 128]
    assert tuple(rgb[54, 56]) == RED


def test_threshold_selects_objects_and_binarizes_alpha():
    left, right = make_disc_alpha(), make_disc_alpha(center=(0.5, 0.8), radius=0.15)
    image, saliency = composite_colors(left + right), left + 0.4 * right
    for threshold, expected_alpha in ((0.2, left + right), (0.6, left)):
        alpha = cutout(image, saliency, threshold=threshold)[..., 3]
        assert set(np.unique(alpha)) == {0, 255}
        assert np.mean((alpha > 0) != (expected_alpha > 0.5)) < 0.005
        assert np.mean(mask(saliency, threshold) != (expected_alpha > 0.5)) < 0.005


@pytest.mark.parametrize(
    ("margin", "shape"), [(0, (40, 50)), (5, (50, 60)), ("20%", (60, 70)), (999, (120, 160))]
)
def test_crop_and_margin_set_output_shape(margin, shape):
    target = np.zeros((120, 160), np.float32)
    target[30:70, 40:90] = 1
    assert cutout(composite_colors(target), target, crop=True, margin=margin).shape[:2] == shape


def test_overlay_tints_only_the_object():
    image = make_disc_image()
    tinted = overlay(image, make_disc_alpha())
    assert tuple(tinted[0, 0]) == GREEN
    assert (tinted != image).any(axis=-1)[make_disc_alpha() > 0.5].all()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"background": "blurple"}, "opaque color"),
        ({"background": (300, 0, 0)}, "opaque color"),
        ({"background": "#ff000080"}, "opaque color"),
        ({"threshold": 128}, "between 0 and 1"),
        ({"crop": True, "margin": 0.1}, "10%"),
        ({"margin": 5}, "crop too"),
        ({"canvas": "800"}, "800x600"),
        ({"canvas": "99999x99999"}, "160 megapixels"),
        ({"canvas": "80x60", "margin": 30}, "fills the whole canvas"),
        ({"keep": "first"}, "largest"),
        ({"saliency": make_disc_image()}, r"shape \[H, W\]"),
        ({"saliency": 9 * make_disc_alpha()}, "from 0 to 1"),
    ],
)
def test_invalid_option_error_names_valid_values(options, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        cutout(make_disc_image(), **{"saliency": make_disc_alpha(), **options})


def make_two_rectangles():
    target = np.zeros((120, 160), np.float32)
    target[0:40, 0:50] = target[80:100, 120:150] = 1
    return composite_colors(target), target


def get_opaque_box(rgba):
    return Image.fromarray(rgba[..., 3]).point(lambda value: value > 127).getbbox()


@pytest.mark.parametrize(
    ("canvas", "margin", "size", "box"),
    [
        ("300x200", 20, (300, 200), (50, 20, 250, 180)),
        ((140, 300), "20%", (140, 300), (20, 110, 120, 190)),
        ("1:1", 5, (60, 60), (5, 10, 55, 50)),
        ("2:1", 0, (80, 40), (15, 0, 65, 40)),
    ],
)
def test_canvas_margin_extends_past_image_border(canvas, margin, size, box):
    rgba = cutout(*make_two_rectangles(), canvas=canvas, margin=margin, keep="largest")
    assert (rgba.shape[1::-1], get_opaque_box(rgba)) == (size, box)
    assert np.abs(rgba[size[1] // 2, size[0] // 2] - np.array([*RED, 255])).max() <= 1


@pytest.mark.parametrize(
    ("keep", "box"),
    [
        ("largest", (0, 0, 50, 40)),
        ((130, 90), (120, 80, 150, 100)),
        ("80,60", None),
        ("999,0", None),
    ],
)
def test_keep_selects_one_object(keep, box):
    image, target = make_two_rectangles()
    assert get_opaque_box(cutout(image, target[::2, ::2], keep=keep)) == box


def test_boxes_are_listed_largest_first():
    image, target = make_two_rectangles()
    assert boxes(image, 0.8 * target[::-1, ::-1]) == {
        "width": 160,
        "height": 120,
        "objects": [
            {"box": [110, 80, 160, 120], "area": 2000, "score": 0.8},
            {"box": [10, 20, 40, 40], "area": 600, "score": 0.8},
        ],
    }
    assert boxes(image, 0 * target)["objects"] == []


def test_thumbnail_is_largest_window_around_object():
    image = np.dstack([np.tile(np.arange(250, dtype=np.uint8), (50, 1))] * 3)
    for center_x, left in ((0.7, 150), (0.02, 0), (None, 100)):
        saliency = (
            make_disc_alpha(50, 250, center=(0.5, center_x)) if center_x else np.zeros((5, 5))
        )
        window = thumbnail(image, saliency)
        assert window.shape == (50, 50, 3) and int(window[0, 0, 0]) == pytest.approx(left, abs=1)
    assert thumbnail(image, make_disc_alpha(), canvas="64x32").shape == (32, 64, 3)


@pytest.mark.parametrize("options", [{}, {"canvas": "1:1", "margin": 50}])
def test_blurred_background_has_no_object_halo(options):
    stripes = np.where(np.arange(160)[:, None] % 2, (30, 200, 60), (30, 120, 60))
    rgb = cutout(
        composite_colors(make_disc_alpha(), RED, stripes),
        make_disc_alpha(),
        background="blur",
        **options,
    ).astype(int)
    is_object = ndimage.binary_dilation(rgb[..., 0] > 200, iterations=2)
    assert 0 < is_object.mean() < 0.3
    assert np.abs(rgb[~is_object] - GREEN).max() < 25


def test_background_image_covers_the_frame():
    background = np.zeros((10, 40, 3), np.uint8)
    background[:, 8:32, 2] = 200
    rgb = cutout(make_disc_image(), make_disc_alpha(), background=background)
    assert (tuple(rgb[0, 0]), tuple(rgb[54, 56])) == ((0, 0, 200), RED)


def test_file_object_is_reusable_and_default_model_predicts_missing_map(monkeypatch):
    monkeypatch.setattr("saljax.rendering.arrays._load_default_model", make_redness_model)
    file = io.BytesIO()
    Image.fromarray(make_disc_image()).save(file, "PNG")
    assert make_redness_model()(file).shape == (120, 160)
    assert np.abs(cutout(file)[..., 3] / 255 - make_disc_alpha()).mean() < 0.005
