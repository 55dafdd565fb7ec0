import numpy as np
import pytest

from saljax_common.synthetic import OBJECT_KINDS, draw_composite, draw_sample
from tests.images import make_disc_alpha, make_disc_image


def sample_disc_image(rng):
    return make_disc_image(), make_disc_alpha() > 0.5


@pytest.mark.parametrize("kind", OBJECT_KINDS)
def test_sample_is_determined_by_seed(kind):
    sample, same_seed_sample, other_seed_sample = (
        draw_sample(np.random.default_rng(seed), sample_disc_image, kind) for seed in (0, 0, 1)
    )
    np.testing.assert_equal(sample, same_seed_sample)
    assert not np.array_equal(sample.rgb, other_seed_sample.rgb)
    assert sample.rgb.shape == (*sample.alpha.shape, 3)
    assert (sample.alpha.max() > 200) == (kind != "empty")


@pytest.mark.parametrize("seed", range(4))
def test_distant_object_is_small_and_aligned_with_its_alpha(seed):
    def sample_image(rng):
        mask = make_disc_alpha() > 0.5
        return np.where(mask[..., None], np.uint8([255, 0, 0]), np.uint8([0, 255, 0])), mask

    rgb, alpha = draw_sample(np.random.default_rng(seed), sample_image, "distant_object")
    assert 0.002 < np.mean(alpha > 127) < 0.2
    assert np.mean((rgb[..., 0] > rgb[..., 1]) != (alpha > 127)) < 0.002


def draw_over_inverse_backgrounds(draw_function, patched_functions, monkeypatch):
    """Returns one sample's alpha, and the fraction of the background that is visible, both 0-255.

    The sample is drawn over a half black, half white background and over its inverse. Both have
    the same mean color, on which the colors of the objects depend.
    """
    samples = []
    for top_value in (0, 255):

        def draw_background(rng, shape, *_, top_value=top_value):
            background = np.full((*shape, 3), top_value, np.float32)
            background[shape[0] // 2 :] = 255 - top_value
            return background

        for name in patched_functions:
            monkeypatch.setattr(name, draw_background)
        samples.append(draw_function())
    (first_rgb, alpha), (second_rgb, second_alpha) = samples
    np.testing.assert_array_equal(alpha, second_alpha)
    return alpha.astype(int), np.abs(first_rgb.astype(int) - second_rgb).max(axis=-1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["logo", "strokes", "ring", "wheels"])
def test_line_art_alpha_equals_background_occlusion(kind, seed, monkeypatch):
    alpha, visibility = draw_over_inverse_backgrounds(
        lambda: draw_sample(np.random.default_rng(seed), sample_disc_image, kind),
        [
            "saljax_common.synthetic.backgrounds.draw_plain_background",
            "saljax_common.synthetic.backgrounds.draw_textured_background",
        ],
        monkeypatch,
    )
    np.testing.assert_allclose(alpha, 255 - visibility, atol=1)
    assert 0.002 < np.mean(alpha > 127) < 0.7


@pytest.mark.parametrize("seed", range(4))
def test_composite_alpha_equals_background_occlusion(seed, monkeypatch):
    monkeypatch.setattr("scipy.ndimage.shift", lambda alpha, *_, **__: 0 * alpha)  # No shadow.
    monkeypatch.setattr("saljax_common.synthetic.composites._add_background_lines", lambda *_: None)
    monkeypatch.setattr("saljax_common.synthetic.composites._GAMMA", 1)
    alpha, visibility = draw_over_inverse_backgrounds(
        lambda: draw_composite(np.random.default_rng(seed), sample_disc_image),
        ["saljax_common.synthetic.composites._draw_background"],
        monkeypatch,
    )
    np.testing.assert_allclose(alpha, 255 - visibility, atol=2)
    assert 0.05 < np.mean(alpha > 127) < 0.7


def test_composites_have_translucent_edges():
    alphas = [
        draw_composite(np.random.default_rng(seed), sample_disc_image)[1] for seed in range(4)
    ]
    assert max(np.mean((alpha > 20) & (alpha < 235)) for alpha in alphas) > 0.02


@pytest.mark.parametrize("mask_value", [False, True])
def test_two_pixel_source_image_gives_valid_samples(mask_value):
    call_count = 0

    def sample_image(rng):
        nonlocal call_count
        call_count += 1
        return np.zeros((1, 2, 3), np.uint8), np.full((1, 2), mask_value)

    for kind in OBJECT_KINDS:
        for seed in range(3):
            rgb, alpha = draw_sample(np.random.default_rng(seed), sample_image, kind)
            assert (rgb.dtype, alpha.dtype, rgb.shape) == (np.uint8, np.uint8, (*alpha.shape, 3))
            is_empty = kind == "empty" or (kind == "distant_object" and not mask_value)
            assert (alpha.max() > 200) != is_empty
            assert alpha.min() == 0
    assert call_count > 0
    for seed in range(4):
        rgb, alpha = draw_composite(np.random.default_rng(seed), sample_image)
        assert (rgb.dtype, alpha.dtype, rgb.shape) == (np.uint8, np.uint8, (*alpha.shape, 3))


@pytest.mark.parametrize("mask_value", [False, True])
def test_composite_of_uniform_mask_is_centered_ellipse(mask_value):
    def sample_image(rng):
        return np.zeros((30, 40, 3), np.uint8), np.full((30, 40), mask_value)

    for seed in range(2):
        _, alpha = draw_composite(np.random.default_rng(seed), sample_image)
        height, width = alpha.shape
        assert alpha[height // 2, width // 2] == 255
        assert np.mean(alpha > 127) == pytest.approx(np.pi * 0.3**2, abs=0.08)
