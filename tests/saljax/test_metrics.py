import jax
import jax.numpy as jnp
import numpy as np
import pytest

import saljax
from saljax import metrics
from tests.common.metrics.test_host import make_random_case

METRICS = {
    "mae": metrics.mae,
    "adaptive_f": metrics.f_measure,
    "adaptive_e": metrics.e_measure,
    "s_measure": metrics.s_measure,
}
SHAPE = 24, 31


def compute_metrics(*arguments):
    return {name: float(metric(*arguments)) for name, metric in METRICS.items()}


def compute_expected_metrics(saliency, mask):
    host_metrics = saljax.score(saliency, mask, "raw")
    return pytest.approx({name: host_metrics[name] for name in METRICS}, abs=1e-5)


def make_box_mask(rows, columns, shape=SHAPE):
    mask = np.zeros(shape, bool)
    mask[rows, columns] = True
    return mask


# Centroids at rounding ties, objects that leave a quadrant empty, and constant masks.
MASKS = [
    make_box_mask(*slices)
    for slices in (np.s_[2:6, 3:7], np.s_[3:7, 2:6], np.s_[-1, -1], np.s_[0, :])
]
MASKS += [make_box_mask(*np.s_[:, :]), make_box_mask(*np.s_[:0, :0])]
MAPS = [np.full(SHAPE, value, np.uint8) for value in (0, 77, 255)]
MAPS += [np.where(MASKS[0], *values).astype(np.uint8) for values in ((255, 0), (201, 13), (0, 255))]
CASES = [(saliency, mask) for saliency in MAPS for mask in MASKS]
CASES += [make_random_case(seed, SHAPE, 0.02) for seed in range(20)]


def test_metrics_match_the_raw_protocol():
    for saliency, mask in CASES:
        assert compute_metrics(saliency / 255, mask) == compute_expected_metrics(saliency, mask)


def test_large_image_has_no_float32_error_or_int32_overflow():
    mask = make_box_mask(*np.s_[1000:2998, 1:1499], (3000, 1500))
    saliency = np.where(mask, 230, 3).astype(np.uint8)
    saliency[1999:2001] = 90
    assert compute_metrics(saliency, mask) == compute_expected_metrics(saliency, mask)


def test_mask_encodings_match_host_metrics():
    saliency, mask = CASES[-1]
    expected = saljax.mae(saliency, mask, "raw")
    encoded_masks = mask * np.uint8(200) + 20, mask * 1, mask * 2, mask * 0.6 + 0.2, mask * 255.0
    for encoded_mask in encoded_masks:
        assert float(metrics.mae(saliency, encoded_mask)) == pytest.approx(expected)


def test_padding_does_not_affect_metrics_or_gradients():
    def pad_batch(arrays, value):
        return np.pad(np.stack(arrays), ((0, 0), (3, 5), (1, 0)), constant_values=value)

    uint8_maps, masks = zip(*CASES, strict=True)
    maps = pad_batch([saliency / 255 for saliency in uint8_maps], np.nan)
    batch = maps, pad_batch(masks, True), ~np.isnan(maps)
    results = {name: jax.vmap(metric)(*batch) for name, metric in METRICS.items()}
    for index, case in enumerate(CASES):
        image_metrics = {name: float(results[name][index]) for name in METRICS}
        assert image_metrics == compute_expected_metrics(*case)
    batch[2][0] = False
    for metric in (metrics.mae, metrics.s_measure):
        values, grads = jax.jit(jax.vmap(jax.value_and_grad(metric)))(*batch)
        assert np.isfinite(values).all() and np.isfinite(grads).all()
        assert not np.asarray(grads)[~batch[2]].any()


def test_explicit_thresholds_reproduce_the_curves():
    saliency, mask = CASES[-1]
    curves, thresholds = saljax.curves(saliency, mask, "raw"), jnp.arange(256) / 255
    for name, metric in (("f", metrics.f_measure), ("e", metrics.e_measure)):
        curve = jax.vmap(metric, (None, None, None, 0))(saliency, mask, None, thresholds)
        np.testing.assert_allclose(curve, curves[name], atol=1e-5)


@pytest.mark.parametrize("metric", [metrics.mae, metrics.s_measure])
def test_gradients_match_finite_differences(metric):
    mask = MASKS[0]
    saliency = np.random.default_rng(0).uniform(0.1, 0.5, SHAPE) + 0.4 * mask
    grad = np.asarray(jax.grad(metric)(saliency, mask))
    step = 1e-3 * np.sign(grad)
    slope = (metric(saliency + step, mask) - metric(saliency - step, mask)) / 2
    assert float(slope) == pytest.approx(np.sum(grad * step), rel=0.01)


@pytest.mark.parametrize("shapes", [[(2, 4, 4)] * 2, [(4, 4), (4, 5)], [(4, 4), (4, 4), ()]])
def test_metrics_reject_invalid_shapes(shapes):
    with pytest.raises(saljax.UsageError, match=r"\[H, W\]"):
        metrics.f_measure(*map(np.zeros, shapes))


def test_tracing_host_metric_raises_error_that_suggests_jax_metrics():
    with pytest.raises(saljax.UsageError, match=r"use saljax\.metrics"):
        jax.grad(saljax.mae)(jnp.eye(4), np.eye(4))
