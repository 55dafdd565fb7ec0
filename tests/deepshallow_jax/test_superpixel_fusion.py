import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from skimage import data

from deepshallow_jax.superpixel_fusion import mssf, mssf_scales
from saljax_common import imaging
from saljax_common.errors import UsageError
from saljax_common.superpixels import slic


def test_mssf_is_mean_of_four_median_maps():
    rgb = data.astronaut()[::4, ::3]
    saliency = np.random.default_rng(0).random(rgb.shape[:2], np.float32)
    original, expected = saliency.copy(), []
    for count in (100, 200, 300, 400):
        labels = slic(rgb, count, 5, smooth=True, min_size=0.1)
        medians = [np.median(saliency[labels == label]) for label in range(labels.max() + 1)]
        expected.append(np.array(medians)[labels])
    np.testing.assert_allclose(mssf_scales(rgb, saliency), expected, atol=1e-6)
    np.testing.assert_allclose(mssf(rgb, saliency), np.mean(expected, axis=0), atol=1e-6)
    np.testing.assert_array_equal(saliency, original)


@pytest.mark.parametrize("shape", [(240, 320), (900, 1300)])
def test_mssf_sharpens_low_resolution_blurred_map(shape):
    y, x = np.ogrid[: shape[0], : shape[1]]
    mask = np.hypot(y - shape[0] / 2, x - shape[1] / 3) < shape[0] / 4
    rgb = np.where(mask[..., None], np.uint8([220, 40, 30]), np.uint8([40, 110, 60]))
    blurred = ndimage.gaussian_filter(imaging.resize_image(mask.astype(np.float32), (56, 56)), 1)
    refined = mssf(rgb, blurred)
    assert refined.dtype == np.float32
    assert refined.flags.writeable
    blurred_mae = np.abs(imaging.resize_image(blurred, shape) - mask).mean()
    assert np.abs(refined - mask).mean() < 0.8 * blurred_mae


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (5000, 1), (3, 2), (60, 80)])
def test_mssf_preserves_constant_map(shape):
    noise = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    for rgb in (noise, np.zeros_like(noise)):
        refined = mssf(rgb, np.full((7, 9), 0.25))
        assert refined.shape == shape
        np.testing.assert_allclose(refined, 0.25, atol=1e-6)


def test_mssf_adds_little_error_to_ground_truth_masks(benchmark_directory):
    dataset_directory, errors = benchmark_directory / "DUTS-TR-3000", []
    for path in sorted(dataset_directory.glob("images/*.jpg"))[::50]:
        mask_path = dataset_directory / "masks" / f"{path.stem}.png"
        mask = np.asarray(Image.open(mask_path).convert("L")) > 128
        errors.append(np.abs(mssf(np.asarray(Image.open(path).convert("RGB")), mask) - mask).mean())
    assert np.mean(errors) < 0.014


@pytest.mark.parametrize(
    ("saliency", "expected_message"),
    [
        (np.full((4, 4), 9), "floats"),
        (np.zeros((4, 4, 2)), r"\[4, 4, 2\]"),
        (np.zeros((0, 4)), r"\[0, 4\]"),
        (np.full((4, 4), np.nan), "nan"),
    ],
)
def test_mssf_rejects_invalid_map(saliency, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        mssf(np.zeros((4, 4, 3), np.uint8), saliency)


def test_counts_selects_scales_and_must_not_be_empty():
    rgb = data.astronaut()[::4, ::4]
    saliency = rgb[..., 0] / np.float32(255)
    scales = mssf_scales(rgb, saliency)
    np.testing.assert_allclose(mssf(rgb, saliency, [200, 400]), np.mean(scales[1::2], 0), atol=1e-6)
    with pytest.raises(UsageError, match="counts"):
        mssf(rgb, saliency, ())
