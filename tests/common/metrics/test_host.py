import hypothesis
import numpy as np
import pytest
from hypothesis import strategies
from scipy import ndimage

from saljax.evaluation import evaluate
from saljax_common import metrics
from saljax_common.errors import UsageError

EPSILON = np.spacing(1)


def compute_reference_f(predicted, mask):
    precision = (predicted & mask).sum() / max(predicted.sum(), 1)
    recall = (predicted & mask).sum() / max(mask.sum(), 1)
    return precision, recall, 1.3 * precision * recall / max(0.3 * precision + recall, EPSILON)


def compute_reference_e(predicted, mask):
    if mask.all() or not mask.any():
        return (predicted == mask).mean()
    map_bias, mask_bias = predicted - predicted.mean(), mask - mask.mean()
    alignment = 2 * map_bias * mask_bias / (map_bias**2 + mask_bias**2)
    return ((alignment + 1) ** 2 / 4).mean()


def compute_reference_weighted_f(saliency, mask):
    if not mask.any():
        return 0
    distance, nearest = ndimage.distance_transform_edt(~mask, return_indices=True)
    error = np.abs(saliency - mask)
    gaussian = np.exp(-(np.mgrid[-3:4, -3:4] ** 2).sum(0) / 50)
    blurred_error = ndimage.convolve(
        error[tuple(nearest)], gaussian / gaussian.sum(), mode="constant"
    )
    true_positives = mask.sum() - np.minimum(error, blurred_error)[mask].sum()
    false_positives = (error * (2 - 0.5 ** (distance / 5)))[~mask].sum()
    precision, recall = (
        true_positives / (true_positives + false_positives + EPSILON),
        true_positives / mask.sum(),
    )
    return 2 * precision * recall / (precision + recall + EPSILON)


def compute_reference_s(saliency, mask):
    if mask.all() or not mask.any():
        return 1 - np.abs(saliency - mask).mean()

    def compute_covariance(a, b):
        if np.ptp(a) == 0 or np.ptp(b) == 0:
            return 0
        return ((a - a.mean()) * (b - b.mean())).sum() / (a.size - 1)

    def compute_object_similarity(x):
        return x.size * 2 * x.mean() / (x.mean() ** 2 + 1 + compute_covariance(x, x) ** 0.5)

    def compute_region_similarity(x, y):
        if not x.size:
            return 0
        denominator = (x.mean() ** 2 + y.mean() ** 2) * (
            compute_covariance(x, x) + compute_covariance(y, y)
        )
        return x.size * (
            4 * x.mean() * y.mean() * compute_covariance(x, y) / denominator if denominator else 1
        )

    row, column = np.argwhere(mask).mean(0).round().astype(int) + 1
    total = compute_object_similarity(saliency[mask]) + compute_object_similarity(
        1 - saliency[~mask]
    )
    for rows in np.s_[:row, row:]:
        for columns in np.s_[:column, column:]:
            total += compute_region_similarity(saliency[rows, columns], mask[rows, columns] * 1.0)
    return max(0, total / mask.size / 2)


def compute_reference_metrics(gray_map, mask, protocol):
    saliency = gray_map / 255
    if protocol == "standard" and np.ptp(gray_map):
        saliency = (saliency - saliency.min()) / np.ptp(saliency)
    quantized = (saliency * 255).astype(int)
    precision, recall, f_curve = np.array(
        [compute_reference_f(quantized >= threshold, mask) for threshold in range(256)]
    ).T
    e_curve = np.array(
        [compute_reference_e(quantized >= threshold, mask) for threshold in range(256)]
    )
    adaptive = saliency >= min(2 * saliency.mean(), 1)
    values = [
        np.abs(saliency - mask).mean(),
        f_curve.max(),
        f_curve.mean(),
        compute_reference_f(adaptive, mask)[2],
    ]
    values += [compute_reference_weighted_f(saliency, mask), compute_reference_s(saliency, mask)]
    values += [e_curve.max(), e_curve.mean(), compute_reference_e(adaptive, mask)]
    curves = {"precision": precision, "recall": recall, "f": f_curve, "e": e_curve}
    return dict(zip(metrics.METRIC_NAMES, values, strict=True)), curves


def make_random_case(seed, shape, density):
    rng = np.random.default_rng(seed)
    mask = ndimage.binary_dilation(rng.random(shape) < density, iterations=1 + seed % 3)
    min_value, max_value = sorted(rng.integers(0, 256, 2))
    gray_map = rng.integers(min_value, max_value + 1, shape) * (
        rng.random(shape) < (0.3, 1)[seed % 2]
    )
    return gray_map.astype(np.uint8), mask


@hypothesis.given(
    strategies.integers(0, 10_000),
    strategies.tuples(strategies.integers(1, 40), strategies.integers(1, 70)),
    strategies.sampled_from([0.01, 0.03, 0.2, 0, 1]),
    strategies.sampled_from(metrics.PROTOCOLS),
)
def test_metrics_and_curves_match_the_reference_implementation(seed, shape, density, protocol):
    gray_map, mask = make_random_case(seed, shape, density)
    values, curves = compute_reference_metrics(gray_map, mask, protocol)
    assert metrics.score(gray_map, mask, protocol) == pytest.approx(values, abs=1e-6)
    for name, curve in metrics.curves(gray_map, mask, protocol).items():
        np.testing.assert_allclose(curve, curves[name], atol=1e-12)


@pytest.mark.parametrize("seed", range(8))
def test_weighted_f_matches_the_reference_at_large_distances(seed):
    gray_map, mask = make_random_case(seed, (230, 301), 1e-4 * (1 + seed**2))
    mask[: 10 + 12 * seed, -9:] = True
    expected = compute_reference_weighted_f(gray_map / 255, mask)
    assert metrics.weighted_f(gray_map, mask, "raw") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "object_slice", [np.s_[-1, 2:5], np.s_[1:4, -1], np.s_[-1, -1], np.s_[:1, :1]]
)
def test_perfect_map_scores_one_for_an_object_at_the_border(object_slice):
    mask = np.zeros((5, 6), np.uint8)
    mask[object_slice] = 1
    values = metrics.score(mask * 255, mask)
    assert values.pop("mae") == 0
    assert values.pop("mean_f") < 1 and values.pop("mean_e") < 1  # Threshold 0 selects all.
    assert list(values.values()) == pytest.approx([1] * 6)


def test_empty_mask_gives_zero_f_and_s_of_one_minus_the_mean():
    values = metrics.score(np.full((4, 4), 51, np.uint8), np.zeros((4, 4)))
    assert values["max_f"] == values["adaptive_f"] == values["weighted_f"] == 0
    assert values["s_measure"] == pytest.approx(0.8)


def test_metrics_do_not_depend_on_array_dtype_or_layout():
    gray_map, mask = make_random_case(1, (20, 30), 0.02)
    expected = metrics.score(gray_map, mask)
    for mask_variant in (
        mask * 255,
        mask * 1,
        mask * 1.0,
        mask * 0.6 + 0.2,
        np.asfortranarray(mask),
    ):
        assert metrics.score(gray_map / 255, mask_variant) == expected
    assert metrics.score(gray_map[..., None], mask[None]) == expected
    assert metrics.mae(gray_map, mask) == expected["mae"]
    assert metrics.s_measure(gray_map, mask) == expected["s_measure"]


def test_mean_scores_takes_max_f_from_the_mean_curve():
    cases = [make_random_case(seed, (20, 30), 0.02) for seed in range(4)]
    curves = [compute_reference_metrics(*case, "standard")[1] for case in cases]
    precision, recall, f_curve, e_curve = (
        np.mean([curve[name] for curve in curves], axis=0) for name in curves[0]
    )
    values = metrics.mean_scores(*zip(*cases, strict=True))
    matlab_f_curve = 1.3 * precision * recall / (0.3 * precision + recall + EPSILON)
    assert [values["max_f"], values["max_e"]] == pytest.approx([f_curve.max(), e_curve.max()])
    assert values["max_f_matlab"] == pytest.approx(matlab_f_curve.max())


@pytest.mark.parametrize(
    ("saliency", "protocol", "message"),
    [
        (np.full((3, 3), np.nan), "raw", "floats from 0 to 1"),
        (np.full((3, 3), -4.0), "raw", "sigmoid"),
        (np.zeros((2, 3, 3)), "raw", r"\[2, 3, 3\]"),
        (np.zeros((3, 3)), "matlab", "standard, raw"),
    ],
)
def test_score_rejects_invalid_map_or_protocol(saliency, protocol, message):
    with pytest.raises(UsageError, match=message):
        metrics.score(saliency, np.eye(3), protocol)


def test_metrics_match_pysodmetrics_on_sod(benchmark_directory):
    result = evaluate(benchmark_directory / "maps" / "PiCANet", benchmark_directory / "SOD")
    expected = [
        0.102085,
        0.811154,
        0.771970,
        0.790558,
        0.722342,
        0.790477,
        0.859113,
        0.796162,
        0.815679,
    ]
    assert [result[name] for name in metrics.METRIC_NAMES] == pytest.approx(expected, abs=1e-5)
    assert result["max_f_matlab"] == pytest.approx(0.8534, abs=5e-5)
