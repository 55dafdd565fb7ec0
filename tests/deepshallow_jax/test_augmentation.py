import jax
import numpy as np
import pytest

from deepshallow_jax.augmentation import CLOSE_UP_PROBABILITY, MASK_CHANNEL, augment_example


def test_close_up_crops_make_the_object_touch_every_border():
    rows, columns = np.mgrid[:40, :40]
    disc = np.hypot(rows - 16, columns - 22) < 10
    example = np.repeat(disc[..., None], 4, axis=-1).astype(np.float32)
    keys = jax.random.split(jax.random.key(0), 1000)
    batch = jax.jit(jax.vmap(lambda key: augment_example(key, example, 16)))(keys)
    masks = np.asarray(batch[..., MASK_CHANNEL]) > 0.5
    borders = masks[:, 0], masks[:, -1], masks[:, :, 0], masks[:, :, -1]
    touches_all = np.all([border.any(axis=1) for border in borders], axis=0)
    assert touches_all.mean() == pytest.approx(CLOSE_UP_PROBABILITY, abs=0.025)
    assert masks[touches_all].mean(axis=(1, 2)).min() > 0.7
