from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, strategies as st
from PIL import Image
from scipy import ndimage
from skimage import color, data, measure, segmentation

from benchmarks.superpixels import compute_boundary_recall, compute_undersegmentation_error
from saljax_common.errors import UsageError
from saljax_common.superpixels import (
    adjacency,
    color as color_conversion,
    fragments,
    lab_planes,
    on_border,
    region_centres,
    region_histograms,
    region_means,
    region_medians,
    regions,
    segment,
    segment_lab_planes,
    slic,
    to_lab,
)

SHAPES = st.tuples(st.integers(1, 40), st.integers(1, 40))
SEEDS = st.integers(0, 1000)
RGB = np.zeros((4, 5, 3), np.uint8)
LABELS = np.zeros((4, 5), np.int32)


def make_noise_image(shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


def label_components(labels):
    """Returns the 4-connected components of `labels`, numbered in raster order."""
    return measure.label(labels + 1, connectivity=1) - 1


@pytest.fixture(scope="module")
def image():
    return data.astronaut()[::2, ::2]


def test_lab_matches_scikit_image():
    pixel_values = np.r_[0:40, 40:256:5].astype(np.uint8)
    rgb = np.stack(np.meshgrid(*[pixel_values] * 3), -1).reshape(len(pixel_values), -1, 3)
    expected = color.rgb2lab(rgb)
    np.testing.assert_allclose(to_lab(rgb), expected, atol=1e-3)
    np.testing.assert_allclose(lab_planes(rgb).transpose(1, 2, 0), expected, atol=0.3)
    np.testing.assert_allclose(to_lab([255.0, 255.0, 255.0]), [100, 0, 0], atol=0.01)


@given(SHAPES)
def test_smoothing_matches_binomial_filter(shape):
    expected = lab_planes(make_noise_image(shape))
    for axis in (1, 2):
        expected = ndimage.convolve1d(expected, np.r_[1, 4, 6, 4, 1] / 16, axis, mode="nearest")
    np.testing.assert_allclose(
        lab_planes(make_noise_image(shape), smooth=True), expected, atol=1e-3
    )


@given(SHAPES, st.integers(1, 2000), st.sampled_from([0, 0.25, 1]), st.booleans(), SEEDS)
def test_superpixels_are_connected_and_numbered_in_raster_order(
    shape, count, min_size, smooth, seed
):
    labels = slic(make_noise_image(shape, seed), count, smooth=smooth, min_size=min_size)
    assert labels.dtype == np.int32
    np.testing.assert_array_equal(labels, label_components(labels))
    assert labels.shape == shape


@given(SHAPES, st.floats(0, 30), SEEDS)
def test_connect_merges_only_small_fragments(shape, max_merged_area, seed):
    clusters = (make_noise_image(shape, seed)[..., 0] // 100).astype(np.int32)
    labels = fragments.connect(clusters, lab_planes(make_noise_image(shape)), max_merged_area)
    components = label_components(clusters)
    assert labels.max() == 0 or np.bincount(labels.ravel()).min() > max_merged_area
    label_sets = [np.unique(labels[components == index]) for index in range(components.max() + 1)]
    assert all(len(label_set) == 1 for label_set in label_sets)
    is_large = np.bincount(components.ravel()) > max_merged_area
    large_fragment_labels = np.concatenate(label_sets)[is_large]
    assert len(set(large_fragment_labels)) == len(large_fragment_labels)


@pytest.mark.parametrize(("gray", "expected"), [(60, 0), (200, 1)])
def test_fragment_merges_into_neighbor_with_nearest_color(gray, expected):
    clusters = np.repeat(np.int32([[0, 1, 2]]), [10, 2, 10], axis=1)
    rgb = np.repeat(np.uint8([0, gray, 255])[clusters][..., None], 3, axis=2)
    assert fragments.connect(clusters, lab_planes(rgb), 3)[0, 10] == expected


def test_clusters_match_reference_k_means(image):
    planes = lab_planes(image[40:112, 80:176], smooth=True)
    y, x = np.indices(planes.shape[1:])
    points = np.stack([*planes, y * 2, x * 2], -1)
    labels = y // 12 * 8 + x // 12
    for _ in range(segment.ITERATION_COUNT):
        centers = np.array([points[labels == k].mean(0) for k in range(48)])
        distances = np.square(points[:, :, None] - centers).sum(-1)
        rows, columns = centers[:, 3:].T / 2
        # The search window is 2 grid cells high and 4 SIMD vectors wide, shifted into the image.
        dy, dx = y[..., None] - rows, x[..., None] - columns.clip(15.5, 79.5)
        distances[(dy <= -12) | (dy > 12) | (dx <= -16) | (dx > 16)] = np.inf
        labels = np.where(np.isfinite(distances).any(-1), distances.argmin(-1), -1)
    assert (segment._cluster_pixels(planes, 6, 8, 24.0) == labels + 1).mean() > 0.999


def test_uniform_image_is_segmented_into_initial_grid():
    y, x = np.indices((60, 90))
    np.testing.assert_array_equal(slic(np.zeros((60, 90, 3), np.uint8), 54), y // 10 * 9 + x // 10)


def test_superpixel_count_is_near_requested_count(image):
    for count in (50, 250, 1000):
        assert 0.8 * count < slic(image, count).max() < 1.3 * count
    assert 125 < slic(make_noise_image((200, 300)), 250).max() < 500


def assert_no_worse_than_scikit_image(pairs):
    def compute_mean_metrics(segment_image):
        results = [(segment_image(rgb, 250), mask) for rgb, mask in pairs]
        recalls = [compute_boundary_recall(labels, mask) for labels, mask in results]
        errors = [compute_undersegmentation_error(labels, mask) for labels, mask in results]
        return np.mean(recalls), np.mean(errors)

    recall, error = compute_mean_metrics(slic)
    baseline_recall, baseline_error = compute_mean_metrics(segmentation.slic)
    assert recall >= baseline_recall
    assert error <= baseline_error


def test_quality_matches_or_exceeds_scikit_image_on_composite_image(image):
    mask = ~data.horse()[:256, 100:356]
    assert_no_worse_than_scikit_image([(np.where(mask[..., None], image[::-1], image), mask)])


def test_quality_matches_or_exceeds_scikit_image_on_duts(benchmark_directory):
    dataset_directory, pairs = benchmark_directory / "DUTS-TR-3000", []
    for path in sorted(dataset_directory.glob("images/*.jpg"))[::250]:
        mask = Image.open(dataset_directory / "masks" / f"{path.stem}.png").convert("L")
        pairs.append((np.asarray(Image.open(path).convert("RGB")), np.asarray(mask) > 128))
    assert_no_worse_than_scikit_image(pairs)


@given(SHAPES, st.integers(1, 12), SEEDS)
def test_region_statistics_match_reference_loop(shape, count, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, min(count, np.prod(shape)), shape)
    rgb, values = make_noise_image(shape, seed), rng.normal(size=shape).round(1)
    results = (
        region_means(labels, rgb),
        region_means(labels, values),
        region_medians(labels, values),
        region_centres(labels),
        region_histograms(labels, rgb, 20),
    )
    assert all(len(r) == labels.max() + 1 and r.dtype == np.float32 for r in results)
    for label in range(labels.max() + 1):
        is_member = labels == label
        expected = [0] * 5
        if is_member.any():
            counts = [np.histogram(channel, 20, (0, 256))[0] for channel in rgb[is_member].T]
            expected = [
                rgb[is_member].mean(0),
                values[is_member].mean(),
                np.median(values[is_member]),
                np.argwhere(is_member).mean(0),
                np.concatenate(counts) / is_member.sum(),
            ]
        for result, value in zip(results, expected, strict=True):
            np.testing.assert_allclose(result[label], value, atol=1e-4)


@given(SHAPES, st.integers(1, 5), SEEDS)
def test_adjacency_and_border_match_reference_masks(shape, width, seed):
    labels = slic(make_noise_image(shape, seed), 20)
    is_adjacent, border_mask = adjacency(labels), np.ones(shape, bool)
    border_mask[width:-width, width:-width] = False
    assert set(np.flatnonzero(on_border(labels, width))) == set(labels[border_mask])
    for label, row in enumerate(is_adjacent):
        neighbors = set(labels[ndimage.binary_dilation(labels == label)]) - {label}
        assert set(np.flatnonzero(row)) == neighbors


def test_memory_layout_does_not_change_results_or_recompile_kernels(image):
    rgb = image[:60, :80].copy()
    read_only = rgb.copy()
    read_only.flags.writeable = False
    labels = slic(rgb, 30, smooth=True)
    for variant in (read_only, np.asfortranarray(rgb), image[:60, :80]):
        np.testing.assert_array_equal(slic(variant, np.int16(30), 10, smooth=True), labels)
        variant_labels = np.asfortranarray(labels.astype(np.uint8))
        np.testing.assert_array_equal(
            region_means(variant_labels, variant), region_means(labels, rgb)
        )
        np.testing.assert_array_equal(adjacency(variant_labels), adjacency(labels))
        np.testing.assert_array_equal(
            region_histograms(variant_labels, variant, 4), region_histograms(labels, rgb, 4)
        )
    for module in (color_conversion, fragments, regions, segment):
        for name, function in vars(module).items():
            assert len(getattr(function, "signatures", ())) <= 1, name


def test_slic_is_thread_safe(image):
    with ThreadPoolExecutor(4) as executor:
        for labels in executor.map(slic, [image] * 8, [100] * 8):
            np.testing.assert_array_equal(labels, slic(image, 100))


@pytest.mark.parametrize(
    ("function", "arguments", "expected_message"),
    [
        (slic, (RGB / 255, 4), "uint8"),
        (slic, (RGB[..., 0], 4), r"\[4, 5\]"),
        (slic, (RGB[:0], 4), "one pixel"),
        (slic, (RGB, 0), "count"),
        (slic, (RGB, 2.5), "count"),
        (slic, (RGB, 4, np.nan), "compactness"),
        (lambda: slic(RGB, 4, min_size=20), (), "min_size"),
        (segment_lab_planes, (RGB, 4), "float32"),
        (to_lab, (LABELS,), "RGB"),
        (region_means, (LABELS - 1, RGB), "from 0"),
        (region_means, (LABELS + np.int64(2**32), RGB), "from 0"),
        (region_means, (LABELS / 1, RGB), "integers"),
        (region_means, (LABELS, RGB[1:]), "height and width"),
        (region_medians, (LABELS, RGB), "one channel"),
        (region_histograms, (LABELS, RGB, 0), "bins"),
        (region_histograms, (LABELS, RGB[1:], 4), "height and width"),
        (adjacency, (np.arange(40_000).reshape(200, 200),), "at most"),
        (on_border, (LABELS, 0), "width"),
    ],
)
def test_invalid_argument_error_describes_cause(function, arguments, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        function(*arguments)
