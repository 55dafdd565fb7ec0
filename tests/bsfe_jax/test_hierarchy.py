import dataclasses

import jax
import numpy as np
import pytest

import bsfe_jax
from bsfe_jax import PRESETS, ForegroundConfig, hierarchy
from bsfe_jax.regions import get_fe_sae_stage
from saljax_common import imaging, superpixels
from saljax_common.config import override_config
from saljax_common.errors import UsageError
from tests.bsfe_jax import reference
from tests.images import composite_colors, make_disc_alpha

RNG = np.random.default_rng(0)
NOISE = RNG.integers(0, 256, (120, 160, 3), np.uint8)
ALPHA = make_disc_alpha(radius=0.3)


def make_textured_image(alpha):
    smooth_noise = imaging.resize_image(NOISE[:9, :12], alpha.shape)
    return (0.75 * composite_colors(alpha) + 0.15 * smooth_noise + 0.1 * NOISE).astype(np.uint8)


IMAGE = make_textured_image(ALPHA)


def make_planned_state(rgb, mask):
    segments = bsfe_jax.segment(rgb)
    return {"segments": segments} | hierarchy.plan_regions(segments, mask)


def test_paper_preset_matches_reference_algorithm_1():
    labels = superpixels.slic(IMAGE, 250, 20)
    indices = np.arange(labels.max() + 1)
    # Labels 40 to 109 mix seeds and non-seeds, so that regions split down to single superpixels.
    is_seed = np.where(indices < 110, np.random.default_rng(8).random(len(indices)) < 0.5, False)
    mask = np.where(is_seed | (indices < 40), 0.75, np.where(indices < 110, 0.65, 0.1))
    expected, region_sizes = reference.run_algorithm_1(IMAGE, labels, mask)
    assert {0, 1} <= {seed_count for seed_count, _ in region_sizes}
    assert any(seed_count == size > 1 for seed_count, size in region_sizes)
    assert np.abs(expected - (1 - mask)).max() > 0.3
    actual = bsfe_jax.estimate_foreground(IMAGE, mask[labels], config=PRESETS["paper"])
    np.testing.assert_allclose(actual, expected[labels], atol=1 / 255)


def test_compact_preset_matches_reference_algorithm_1_with_deviations():
    labels = superpixels.slic(IMAGE, 250, 20)
    mask = np.where(np.arange(labels.max() + 1) % 5 < 3, 0.9, 0.2)
    expected, region_sizes = reference.run_algorithm_1(IMAGE, labels, mask, is_compact=True)
    assert len(region_sizes) > 10 and np.abs(expected - (1 - mask)).max() > 0.3
    actual = bsfe_jax.estimate_foreground(IMAGE, mask[labels], config=PRESETS["compact"])
    np.testing.assert_allclose(actual, expected[labels], atol=1 / 255)


def test_train_fe_sae_uses_configured_widths_epochs_and_learning_rates():
    seeds, key = RNG.random((9, 12), np.float32), jax.random.key(0)
    overrides = {"fe_hidden": (5, 4, 3), "fe_pretrain_epochs": 2, "fe_pretrain_rate": 0.3}
    overrides |= {"fe_fine_tune_epochs": 3, "fe_fine_tune_rate": 0.1}
    config = override_config(PRESETS["paper"], overrides)
    actual = jax.jit(lambda: bsfe_jax.train_fe_sae(key, seeds, config=config))()
    initial_stack = bsfe_jax.init(key, (12, 5, 4, 3))
    expected = reference.train_fe_sae(initial_stack, seeds, (2, 0.3), (3, 0.1))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-4), actual, expected)


def test_segmentation_and_region_plan_use_config():
    config = ForegroundConfig(superpixels=40, bins=8, seed_threshold=0.5, split_bounds=(0, 1))
    segments = bsfe_jax.segment(IMAGE, config)
    assert 30 < len(segments.histograms) < 57 and segments.histograms.shape[1] == 24
    plan = hierarchy.plan_regions(segments, [[0.6]], config=config)
    assert plan["is_seed"].all() and len(plan["regions"]) == 2 * len(plan["is_seed"]) - 2


@pytest.mark.parametrize(
    "overrides",
    [
        {"split_bounds": "0.7,0.3"},
        {"split_bounds": 0.5},
        {"min_seeds": 0},
        {"fe_units": "elu"},
        {"fe_optimizer": "adamw"},
        {"fe_hidden": 100_000},
        {"bin_blur": -1},
    ],
)
def test_invalid_config_value_error_names_field(overrides):
    with pytest.raises(UsageError, match=next(iter(overrides))):
        override_config(PRESETS["compact"], overrides)


def test_diverging_fe_sae_raises_usage_error():
    config = ForegroundConfig(superpixels=40, fe_optimizer="sgd", fe_pretrain_rate=1e3)
    config = dataclasses.replace(config, fe_hidden=(4,), fe_fine_tune_epochs=0)
    with pytest.raises(UsageError, match=r"diverged; lower fe_pretrain_rate \(1000\)"):
        bsfe_jax.estimate_foreground(IMAGE, 1 - ALPHA, False, config)


def test_padding_does_not_change_region_estimate():
    state = make_planned_state(IMAGE, 1 - ALPHA)
    histograms, is_seed = state["segments"].histograms, state["is_seed"]
    members = np.r_[np.flatnonzero(is_seed)[:45], np.flatnonzero(~is_seed)]
    region = hierarchy.Region("01", members)
    padded = get_fe_sae_stage()([state | {"regions": [region]}], 1)[0]["estimates"]["01"]

    @jax.jit
    def estimate_unpadded(key, histograms):
        stack = bsfe_jax.train_fe_sae(key, histograms[:45])
        residual = bsfe_jax.reconstruction_residual(stack, histograms)
        return bsfe_jax.residual_saliency(residual, is_seed[members])

    expected = estimate_unpadded(jax.random.key(region.seed), histograms[members])
    np.testing.assert_allclose(padded, expected, atol=1e-3)


def test_estimates_do_not_depend_on_other_images_in_batch():
    states = [make_planned_state(rgb, 1 - ALPHA) for rgb in (IMAGE, NOISE, IMAGE[::-1])]
    for state, seed_counts in zip(states, ((45, 25), (), (30, 48, 60)), strict=True):
        seeds, non_seeds = np.flatnonzero(state["is_seed"]), np.flatnonzero(~state["is_seed"])
        state["regions"] = [
            hierarchy.Region(str(n), np.r_[non_seeds, seeds[:n]]) for n in seed_counts
        ]
    for state, batched in zip(states, get_fe_sae_stage()(states, 3), strict=True):
        (unbatched,) = get_fe_sae_stage()([state], 1)
        assert set(batched["estimates"]) == {region.path for region in state["regions"]}
        jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-3), unbatched, batched)


@pytest.mark.parametrize(
    ("seed_count", "should_split"), [(26, False), (27, True), (63, True), (64, False)]
)
def test_split_bounds_are_inclusive(seed_count, should_split):
    path_graph = np.eye(180, k=1) + np.eye(180, k=-1)
    paths = [
        region.path for region in bsfe_jax.region_tree(path_graph, np.arange(180) < seed_count)
    ]
    assert paths[:2] == ["0", "1"]
    assert ("00" in paths) == should_split and "10" not in paths


def test_similar_colors_have_similar_normalized_histograms():
    images = (np.full((20, 20, 3), value, np.uint8) for value in (0, 127, 128, 200))
    black, gray_127, gray_128, gray_200 = (bsfe_jax.segment(rgb).histograms[0] for rgb in images)
    np.testing.assert_allclose(np.reshape([black, gray_127], (6, 20)).sum(axis=1), 1, atol=1e-5)
    assert 0 < np.linalg.norm(gray_127 - gray_128) < 0.6 * np.linalg.norm(gray_127 - gray_200)


def test_residual_saliency_matches_equation_3():
    saliency = bsfe_jax.residual_saliency(np.array([1.0, 3, 4]), np.array([True, True, False]))
    np.testing.assert_allclose(saliency, 1 / (1 + np.exp([12, 0, -6])), rtol=1e-5)
    for is_seed in (True, False):
        assert np.isfinite(bsfe_jax.residual_saliency(np.ones(3), np.full(3, is_seed))).all()


@pytest.mark.parametrize("center", [(0.45, 0.35), (0.95, 0.5)], ids=["inside", "on the border"])
@pytest.mark.parametrize("hierarchical", [True, False])
def test_estimate_foreground_suppresses_false_positive_and_preserves_object(center, hierarchical):
    alpha = make_disc_alpha(radius=0.3, center=center)
    false_positive = make_disc_alpha(radius=0.1, center=(0.3, 0.8))
    mask = 1 - alpha - false_positive
    saliency = bsfe_jax.estimate_foreground(make_textured_image(alpha), mask, hierarchical)
    assert saliency.dtype == np.float32 and saliency.shape == alpha.shape
    assert saliency[alpha == 1].mean() > 0.9 and saliency[alpha + false_positive == 0].mean() < 0.05
    assert saliency[false_positive == 1].mean() < 0.6


def test_estimate_foreground_accepts_border_mask():
    saliency = bsfe_jax.estimate_foreground(IMAGE, bsfe_jax.border_mask(IMAGE))
    assert saliency[ALPHA == 1].mean() > saliency[ALPHA == 0].mean() + 0.3


@pytest.mark.parametrize("shape", [(120, 160), (1, 1), (1, 900), (2, 3)])
@pytest.mark.parametrize(
    "background", [0.0, 0.6, 1.0], ids=["no seeds", "below threshold", "only seeds"]
)
def test_saliency_is_mask_complement_with_no_seeds_or_only_seeds(shape, background):
    saliency = bsfe_jax.estimate_foreground(imaging.resize_image(NOISE, shape), [[background]])
    np.testing.assert_allclose(saliency, np.full(shape, 1 - background), atol=1e-4)


def test_saliency_is_mask_complement_on_uniform_image():
    rgb = np.full_like(IMAGE, 90)
    labels = bsfe_jax.segment(rgb).labels
    expected = superpixels.region_means(labels, ALPHA)[labels]
    np.testing.assert_allclose(bsfe_jax.estimate_foreground(rgb, 1 - ALPHA), expected, atol=1e-4)


def test_segment_merges_fragments_above_max_superpixel_count(monkeypatch):
    monkeypatch.setattr(hierarchy, "COMPACTNESS", 1)
    blocks = NOISE[:34, :34].repeat(10, axis=0).repeat(10, axis=1)
    assert superpixels.slic(blocks, 250, 1).max() >= 352 > bsfe_jax.segment(blocks).labels.max()


@pytest.mark.parametrize(
    ("mask", "expected_message"),
    [(255 * ALPHA, "uint8 from 0 to 255"), (IMAGE, r"\[H, W\]"), (ALPHA * np.nan, "from 0 to 1")],
)
def test_estimate_foreground_rejects_invalid_mask(mask, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        bsfe_jax.estimate_foreground(IMAGE, mask)
