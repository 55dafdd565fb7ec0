import jax
import numpy as np
import pytest
from scipy import ndimage

from saljax_common.datasets import open_dataset
from saljax_common.training.config import TrainingConfig
from saljax_common.training.degradation import degrade_image
from saljax_common.training.distillation import Distillation
from saljax_common.training.examples import DatasetSplit


def test_synthetic_samples_fill_their_fraction_and_read_only_their_split(disc_dataset, monkeypatch):
    dataset, read_indices = open_dataset(disc_dataset), set()
    get_image = dataset.image
    monkeypatch.setattr(dataset, "image", lambda index: read_indices.add(index) or get_image(index))
    config = TrainingConfig(drawn_share=0.9)
    split, other_split = (DatasetSplit(config, dataset, [3, 5], split_id) for split_id in (0, 1))
    assert len(split) == 20
    np.testing.assert_array_equal(split[1][1], dataset.mask(5) * 255)
    read_indices.clear()
    samples = [split[index] for index in range(2, 20)]
    assert read_indices and read_indices <= {3, 5}
    np.testing.assert_equal(samples[0], split[2])
    assert not np.array_equal(samples[0][0], other_split[2][0])


def test_soft_labels_are_blended_into_masks_but_not_synthetic_alpha(disc_dataset):
    config = TrainingConfig(drawn_share=0.5, teacher_weight=0.25)
    dataset = open_dataset(disc_dataset)
    distillation = Distillation(lambda _, rgb: np.full(rgb.shape[:2], 0.8, np.float32))
    split = DatasetSplit(config, dataset, [0], 0, distillation)
    np.testing.assert_array_equal(split[0][1], np.where(dataset.mask(0), 242, 51))
    np.testing.assert_equal(split[1], DatasetSplit(config, dataset, [0], 0)[1])


def test_soft_mask_is_the_target_and_large_images_can_keep_their_size():
    alpha = np.tile(np.arange(256, dtype=np.uint8), (4, 8))
    dataset = open_dataset([(np.dstack([alpha] * 3), alpha)], mask_encoding="soft")
    split = DatasetSplit(TrainingConfig(), dataset, [0], 0, is_full_resolution=True)
    np.testing.assert_equal(split[0], (np.dstack([alpha] * 3), alpha))


def test_degradation_preserves_geometry_and_skips_about_half_of_the_images():
    rgb = np.full((132, 132, 3), 0.2, np.float32)
    rgb[30:70, 60:110] = 0.8
    keys = jax.random.split(jax.random.key(0), 100)
    batch = np.asarray(jax.jit(jax.vmap(degrade_image, (0, None)))(keys, rgb))
    assert batch.min() >= 0 and batch.max() <= 1
    assert 0.4 < np.mean(np.abs(batch - rgb).max(axis=(1, 2, 3)) < 1e-4) < 0.7
    gray = batch.mean(axis=-1)
    contrast = gray[:, 35:65, 65:105].mean(axis=(1, 2)) - gray[:, 90:].mean(axis=(1, 2))
    assert contrast.min() > 0.02
    foreground = (gray - np.median(gray, axis=(1, 2), keepdims=True)).mean(axis=0)
    assert ndimage.center_of_mass(foreground) == pytest.approx((49.5, 84.5), abs=0.5)
