import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from deepshallow_jax import PRESETS
from deepshallow_jax.augmentation import MASK_CHANNEL, PRIOR_CHANNEL, augment_example
from deepshallow_jax.optimizers import get_peak_learning_rate, make_optimizer
from saljax_common.training.record import TrainingRecord


def test_augmentation_keeps_mask_and_prior_aligned_with_image():
    example = np.zeros((40, 40, 5), np.float32)
    example[12:26, 8:20] = 1
    keys = jax.random.split(jax.random.key(0), 200)
    batch = np.asarray(jax.jit(jax.vmap(lambda key: augment_example(key, example, 32)))(keys))
    assert batch.min() >= 0 and batch.max() <= 1 + 1e-5
    examples = batch[batch[..., MASK_CHANNEL].any(axis=(1, 2))]
    assert 180 < len(examples) < 200
    masks, gray = examples[..., MASK_CHANNEL], examples[..., :3].mean(axis=-1)
    np.testing.assert_allclose(masks, examples[..., PRIOR_CHANNEL], atol=1e-4)
    foreground_means = gray.mean((1, 2), where=masks > 0)
    background_means = gray.mean((1, 2), where=masks <= 0)
    assert np.mean(foreground_means > background_means) > 0.95
    center_columns = masks.sum(1) @ np.arange(32) / masks.sum((1, 2))
    assert 0.35 < np.mean(center_columns > 16) < 0.65


def test_blur_and_prior_maximum_do_not_predict_empty_mask():
    example = np.random.default_rng(0).random((80, 80, 5), np.float32)
    example[..., MASK_CHANNEL] = 0
    example[35:45, 35:45, MASK_CHANNEL] = 1
    example[..., PRIOR_CHANNEL] = 0.1 + 0.9 * example[..., MASK_CHANNEL]
    keys = jax.random.split(jax.random.key(0), 600)
    batch = np.asarray(jax.jit(jax.vmap(lambda key: augment_example(key, example, 64)))(keys))
    is_empty = ~batch[..., MASK_CHANNEL].any(axis=(1, 2))
    sharpness = np.abs(np.diff(batch[:, 16:48, 16:48, 1])).mean(axis=(1, 2))
    is_blurred = sharpness < 0.4 * np.percentile(sharpness, 90)  # As in an upscaled corner crop.
    assert is_blurred.mean() > 0.2 and 0 < is_empty[is_blurred].mean() < 0.1
    assert batch[..., PRIOR_CHANNEL].max(axis=(1, 2)).min() > 0.99


def test_peak_learning_rate_depends_on_param_path():
    vit, paper = PRESETS["vit"], PRESETS["paper"]
    learning_rates = [
        get_peak_learning_rate(vit, ("backbone", f"block{i}", "fc1", "kernel")) for i in (5, 10, 11)
    ]
    assert learning_rates == pytest.approx([0, 4e-5, 5e-5])
    assert get_peak_learning_rate(vit, ("backbone", "positions")) == 0
    assert get_peak_learning_rate(paper, ("backbone", "stem", "scale")) == 0
    assert get_peak_learning_rate(paper, ("backbone", "stem", "conv", "kernel")) == 1e-4
    assert get_peak_learning_rate(paper, ("head", "rate6", "kernel")) == 1e-3


def test_sgd_follows_poly_decay_and_reduces_learning_rate_on_plateau():
    config = dataclasses.replace(PRESETS["paper"], steps=20, plateau_window=2, plateau_patience=3)
    optimizer, params = make_optimizer(config), {"head": {"kernel": jnp.float32(10)}}
    update, state, velocity = jax.jit(optimizer.update), optimizer.init(params), 0.0
    for step in range(10):
        updates, state = update({"head": {"kernel": 1.0}}, state, params, value=0.5)
        learning_rate = 1e-3 * (1 - step / 20) ** 0.9 * (0.1 if step >= 7 else 1)
        velocity = 0.9 * velocity - learning_rate * (1 + 5e-4 * 10)
        assert updates["head"]["kernel"] == pytest.approx(velocity, rel=1e-4)


def find_first_plateau_steps(config):
    """Replays the recorded run in small_copy.npz, with the windows scaled to its length.

    Returns:
        The step of the first learning rate reduction and the step of early stopping, each as a
        list that is empty if the rule never triggers.
    """
    history = np.load(Path(__file__).with_name("small_copy.npz"))
    step_ratio = config.steps // len(history["loss"])
    windows = {
        name: getattr(config, name) // step_ratio for name in ("plateau_window", "stop_patience")
    }
    config = dataclasses.replace(config, steps=len(history["loss"]), **windows)
    optimizer, params = make_optimizer(config), {"head": {"bias": jnp.float32(1)}}

    def compute_updates(losses):
        def run_step(state, loss):
            updates, state = optimizer.update(params, state, params, value=loss)
            return state, updates["head"]["bias"]

        return jax.lax.scan(run_step, optimizer.init(params), losses)[1]

    # A loss that always decreases never triggers a reduction, so the updates differ after one.
    decreasing_losses = np.geomspace(1, 1e-9, config.steps, dtype="f4")
    updates = jax.vmap(compute_updates)(np.stack([history["loss"], decreasing_losses]))
    reduction_steps = np.flatnonzero(np.not_equal(*updates)) + 1
    record, stop_steps = TrainingRecord(), []
    for record.step, accuracy in enumerate(history["accuracy"].tolist(), 1):
        record.update_accuracy(accuracy, config)
        if record.has_plateaued(config):
            stop_steps.append(record.step)
    return reduction_steps[:1].tolist(), stop_steps[:1]


def test_paper_plateau_rules_do_not_trigger_while_loss_decreases():
    assert find_first_plateau_steps(PRESETS["paper"]) == ([], [])
    sensitive_overrides = {"plateau_window": 100, "plateau_patience": 3, "plateau_tolerance": 0.01}
    (reduction_step,), (stop_step,) = find_first_plateau_steps(
        dataclasses.replace(PRESETS["paper"], stop_tolerance=1e-3, **sensitive_overrides)
    )
    assert reduction_step == 52 and stop_step < 300
