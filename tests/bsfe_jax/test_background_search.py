import dataclasses
import subprocess
import sys

import jax
import numpy as np
import pytest

import bsfe_jax
import saljax
from bsfe_jax import PRESETS
from bsfe_jax.background_search import get_autoencoder_stack
from bsfe_jax.config import make_fine_tuning_config
from bsfe_jax.training import make_task
from saljax_common.config import override_config
from saljax_common.errors import UsageError

KEY = jax.random.key(0)
SMALL_OVERRIDES = {"side": 15, "patch": 5, "stride": 3, "hidden": (16, 8), "precision": "float32"}
IMAGE = np.random.default_rng(0).random((15, 15, 3), np.float32)


def test_paper_preset_has_published_architecture_and_schedule():
    config = PRESETS["paper"]
    task = make_task(config)
    shapes = [layer["weights"].shape for layer in jax.eval_shape(task.init, KEY).values()]
    assert shapes == [(15606, 7000), (7000, 3500), (3500, 2000), (2000, 2)]
    epochs = [phase.steps * config.batch_size / 9000 for phase in task.phases]
    assert epochs == [15, 15, 15, 60]
    assert (config.pretrain_rate, config.fine_tune_rates) == (1e-2, (1e-6, 8e-8))


def test_fine_tuning_sums_over_patches_and_lowers_learning_rate_after_first_third():
    config = override_config(PRESETS["paper"], {"steps": 21})
    phase = make_task(config).phases[-1]
    state, learning_rates = phase.optimizer.init(0.0), []
    for _ in range(phase.steps):
        update, state = phase.optimizer.update(np.float32(1), state)
        learning_rates.append(-update / (config.batch_size * config.patches))
    np.testing.assert_allclose(learning_rates, [1e-6] * 4 + [8e-8] * 8, rtol=1e-5)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("steps", [1, 2, 7, 1001])
def test_phase_steps_sum_to_configured_steps(preset, steps):
    phases = make_task(override_config(PRESETS[preset], {"steps": steps})).phases
    assert sum(phase.steps for phase in phases) == steps
    assert phases[-1].runs_validation and phases[-1].steps >= 1


def test_fine_tuning_config_preserves_architecture_and_skips_pretraining():
    config = make_fine_tuning_config(PRESETS["paper"])
    assert config.hidden == PRESETS["paper"].hidden
    assert [phase.steps for phase in make_task(config).phases] == [0, 0, 0, config.steps]


@pytest.mark.parametrize(
    "overrides",
    [{"patch": 50}, {"stride": 7}, {"hidden": ""}, {"units": "elu"}, {"fine_tune_rates": 1}],
)
def test_invalid_config_value_error_names_field(overrides):
    with pytest.raises(UsageError, match=next(iter(overrides))):
        override_config(PRESETS["paper"], overrides)


def test_paper_preset_initial_mask_is_one_half():
    config = dataclasses.replace(PRESETS["paper"], **SMALL_OVERRIDES)
    params = bsfe_jax.training.make_task(config).init(KEY)
    np.testing.assert_array_equal(bsfe_jax.background_mask(params, IMAGE, config), 0.5)


def test_background_mask_matches_encoded_equation_1_vectors():
    config = dataclasses.replace(PRESETS["paper"], **SMALL_OVERRIDES, optimizer="adamw")
    params = bsfe_jax.init_background_search(KEY, config)
    padded = np.pad(IMAGE, ((2, 2), (2, 2), (0, 0)), "reflect")
    thumbnail = jax.image.resize(IMAGE, (5, 5, 3), "linear")
    vectors = [
        np.moveaxis([padded[y : y + 5, x : x + 5], thumbnail], -1, 1).ravel()
        for y in range(1, 15, 3)
        for x in range(1, 15, 3)
    ]
    features = bsfe_jax.encode(get_autoencoder_stack(params), np.array(vectors))
    expected = jax.nn.softmax(features @ params["softmax"]["weights"])[:, 0].reshape(5, 5)
    actual = jax.jit(bsfe_jax.background_mask, static_argnums=2)(params, IMAGE, config)
    assert np.ptp(expected) > 0.01
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_compact_mask_has_finite_gradients_on_uniform_image():
    config = dataclasses.replace(PRESETS["compact"], **SMALL_OVERRIDES)
    params = jax.jit(bsfe_jax.init_background_search, static_argnums=1)(KEY, config)
    compute_grad = jax.grad(lambda image: bsfe_jax.background_mask(params, image, config).sum())
    grads = jax.jit(jax.vmap(compute_grad))(np.stack([IMAGE, 0 * IMAGE + 0.2]))
    assert np.isfinite(grads).all() and np.any(grads)


def test_short_compact_training_run_learns_to_segment_discs(disc_dataset, tmp_path):
    overrides = {"steps": 90, "batch_size": 4, "patches": 32, "hidden": (32,), "pretrain_epochs": 8}
    overrides |= {"fine_tune_rates": (0.02,), "validate_every": 90, "fe_hidden": (60,)}
    model = saljax.train(PRESETS["compact"], disc_dataset, tmp_path, **SMALL_OVERRIDES | overrides)
    dataset = saljax.open_dataset(disc_dataset)
    assert np.abs(model(dataset.image(0)) - dataset.mask(0)).mean() < dataset.mask(0).mean() / 2


def test_config_does_not_import_jax_and_model_does_not_import_training_libraries():
    code = (
        "import sys, bsfe_jax.config; assert 'jax' not in sys.modules; import bsfe_jax.model; "
        "assert not {'orbax', 'flax', 'matplotlib'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
