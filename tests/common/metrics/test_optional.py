"""Tests the optional metrics against values from their reference implementations.

The references are PySODMetrics 1.6.2 (IoU, Dice, HCE, SI-MAE), MMEval 0.2.1 (the matting metrics),
and the OpenCV calls of the authors' code (Boundary IoU, mBA).
"""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies
from scipy import ndimage
from skimage import data, morphology

import saljax
from saljax_common.metrics import bitmaps, skeletons
from saljax_common.metrics.names import OPTIONAL_METRIC_NAMES

# In the order of OPTIONAL_METRIC_NAMES.
EXPECTED_BY_CASE = {
    "coins": [
        *(0.7667403, 0.8679717, 0.6827965, 0.8162431, 451),
        *(0.3314978, 34.63492, 0.1060071, 30.43615, 33.29016),
    ],
    "horse": [
        *(0.5036997, 0.6699472, 0.2301743, 0.5219846, 170),
        *(0.3380815, 44.35629, 0.1644864, 40.22179, 45.0533),
    ],
    "astronaut": [
        *(0.3273126, 0.4931959, 0.2801682, 0.4715769, 2752),
        *(0.495955, 207.3042, 0.2568123, 72.31911, 211.171),
    ],
}
# PiCANet's maps. The reference's SI-MAE is NaN for six of them.
EXPECTED_ON_SOD = {
    **{"iou": 0.6576117, "dice": 0.7481302, "boundary_iou": 0.4740248, "mba": 0.5711453},
    **{"hce": 59.896667, "sad": 15.761975, "mse": 0.0805516, "grad": 16.594594, "conn": 15.669769},
}


def make_photo_case(name):
    """Returns a map and a mask with the ragged contours, holes and specks of a real image."""
    if name == "coins":
        return data.coins(), np.uint8(ndimage.median_filter(data.coins(), 9) > 110) * 255
    if name == "horse":
        mask = np.uint8(~data.horse()) * 255
        return np.roll(mask, 7, 1) // 3 + data.camera()[:328, :400] // 2, mask
    red, _, blue = np.moveaxis(data.astronaut().repeat(2, 1), -1, 0)
    return red, np.uint8(np.clip((red - np.float32(blue) - 30) * 4, 0, 255))


@pytest.mark.parametrize("name", EXPECTED_BY_CASE)
def test_metrics_match_their_references(name):
    saliency, mask = make_photo_case(name)
    values = saljax.score(saliency, mask, scores=OPTIONAL_METRIC_NAMES, mask_encoding="soft")
    values |= saljax.score(saliency, mask > 128, scores=["si_mae"])  # Its reference thresholds.
    actual = [values[metric] for metric in OPTIONAL_METRIC_NAMES]
    assert actual == pytest.approx(EXPECTED_BY_CASE[name], rel=1e-5)


def test_metrics_match_their_references_on_sod(benchmark_directory):
    maps, dataset = benchmark_directory / "maps/PiCANet", benchmark_directory / "SOD"
    result = saljax.evaluate(maps, dataset, scores=list(EXPECTED_ON_SOD))
    actual = {name: result[name] for name in EXPECTED_ON_SOD}
    assert actual == pytest.approx(EXPECTED_ON_SOD, rel=1e-4)


@hypothesis.given(
    strategies.integers(0, 1000),
    strategies.tuples(strategies.integers(1, 30), strategies.sampled_from([1, 5, 63, 64, 65, 128])),
    strategies.sampled_from([0.05, 0.5, 0.9, 1]),
)
def test_bitmap_operations_match_scipy_and_scikit_image(seed, shape, density):
    mask = np.random.default_rng(seed).random(shape) < density
    bitmap, full = bitmaps.pack_mask(mask), bitmaps.make_full_bitmap(shape)
    dilated = ndimage.binary_dilation(mask, iterations=3)
    assert (bitmaps.dilate_bitmap(bitmap, full, (3, 2, 1, 0)) == bitmaps.pack_mask(dilated)).all()
    skeleton = bitmaps.pack_mask(morphology.skeletonize(mask))
    assert (skeletons.compute_skeleton(bitmap) == skeleton).all()
    for connects_diagonals in (False, True):
        labels, _ = ndimage.label(mask, np.ones((3, 3)) if connects_diagonals else None)
        components = bitmaps.find_components(bitmap, connects_diagonals)
        assert components.areas.tolist() == np.bincount(labels.ravel())[1:].tolist()
        boxes = [[y.start, x.start, y.stop, x.stop] for y, x in ndimage.find_objects(labels)]
        assert components.boxes.tolist() == boxes


@pytest.mark.parametrize(
    "mask", [np.tri(9, 64), np.ones((1, 1)), np.ones((70, 3)), np.zeros((4, 4))]
)
def test_perfect_map_has_no_error(mask):
    values = saljax.score(mask, mask, scores=OPTIONAL_METRIC_NAMES)
    overlap = mask.max()
    expected = [overlap, overlap, overlap, 1, 0, 0, 0, 0, 0, 0]
    assert [values[name] for name in OPTIONAL_METRIC_NAMES] == pytest.approx(expected, abs=1e-9)


def test_soft_mask_is_scored_as_it_is():
    alpha = np.tile(np.arange(256, dtype=np.uint8), (4, 1))
    metrics = ["mae", "sad", "mse", "grad", "conn"]
    soft = saljax.mean_scores([alpha], [alpha], scores=metrics, mask_encoding="soft")
    assert [soft[name] for name in metrics] == pytest.approx([0] * 5, abs=1e-6)
    binary = saljax.mean_scores([alpha], [alpha], mask_encoding="binary")
    assert binary["mae"] == pytest.approx(0.25, abs=0.01) and "sad" not in binary
    assert (soft["max_f"], soft["s_measure"]) == (binary["max_f"], binary["s_measure"])


def test_ambiguous_masks_and_unknown_metrics_are_rejected():
    mask = np.tri(8, dtype=np.uint8)
    with pytest.raises(saljax.UsageError, match="pass mask_encoding"):
        saljax.mean_scores([mask, mask], [mask * 255, mask * 60])
    assert (
        saljax.mean_scores([mask] * 2, [mask * 255, mask * 60], mask_encoding="labels")["mae"] == 0
    )
    with pytest.raises(saljax.UsageError, match="did you mean iou"):
        saljax.score(mask, mask, scores=["IoU"])


@pytest.mark.parametrize("radius", [1, 2, 13, 64, 130])
def test_erosion_matches_scipy(radius):
    mask = np.ones((300, 575), bool)
    mask[10, 20] = mask[150, 400] = False
    expected = bitmaps.pack_mask(ndimage.minimum_filter(mask, 2 * radius + 1, mode="constant"))
    assert expected.any()
    assert (bitmaps.erode_with_square(bitmaps.pack_mask(mask), radius) == expected).all()
