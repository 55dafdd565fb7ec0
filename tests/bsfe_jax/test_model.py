import dataclasses
import pickle
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import bsfe_jax
import saljax
from bsfe_jax.model import build_stages, panels
from saljax import registry
from saljax_common import serialization
from saljax_common.config import override_config
from saljax_common.inference.devices import DeviceStage
from tests.images import composite_colors, make_disc_alpha

NOISE = np.random.default_rng(0).integers(0, 256, (120, 160, 3), np.uint8)


@pytest.fixture(scope="module")
def model():
    return saljax.load("bsfe", precision="float32")


def make_noisy_disc_image(**options):
    return (0.9 * composite_colors(make_disc_alpha(**options)) + 0.1 * NOISE).astype(np.uint8)


# One cut cannot separate two discs from the background, so at least one region trains an FE-SAE.
TWO_DISC_IMAGE = np.hstack([make_noisy_disc_image(), make_noisy_disc_image()])


@pytest.mark.parametrize("center", [(0.45, 0.35), (0.85, 0.5)], ids=["inside", "on the border"])
def test_bundled_model_segments_disc(model, center):
    saliency = model(make_noisy_disc_image(center=center))
    assert np.abs(saliency - make_disc_alpha(center=center)).mean() < 0.05


def test_images_without_object_have_low_saliency(model):
    gradient = np.linspace((60, 110, 200), (200, 220, 250), 120)[:, None].repeat(160, axis=1)
    for rgb in (0 * NOISE, 0 * NOISE + 255, NOISE[:1, :1], NOISE // 16 + 99, NOISE, gradient):
        assert model(rgb.astype(np.uint8)).max() < 0.1


def test_blank_image_has_zero_saliency_for_any_params():
    config = override_config(bsfe_jax.PRESETS["paper"], {"side": 5, "patch": 1, "hidden": 2})
    params = jax.device_get(bsfe_jax.init_background_search(jax.random.key(0), config))
    params["softmax"]["bias"] = np.array([0, 50], np.float32)
    all_salient = saljax.Model("all salient", build_stages(config, params))
    assert all_salient(make_noisy_disc_image()).min() > 0.99
    assert all_salient(0 * NOISE + 70).max() == 0


def test_batched_maps_match_single_image_maps(model):
    images = [make_noisy_disc_image(), NOISE[:50], TWO_DISC_IMAGE]
    for rgb, saliency in zip(images, model.map(images, batch_size=3), strict=True):
        np.testing.assert_allclose(saliency, model(rgb), atol=1 / 255)


def test_accelerator_batch_sizes_give_cpu_maps(monkeypatch):
    overrides = {"side": 15, "patch": 5, "stride": 3, "hidden": 4, "superpixels": 12}
    overrides |= {"seed_threshold": 0, "split_bounds": (0, 0), "min_seeds": 1, "min_spread": 0.1}
    overrides |= {"skip_uniform": False, "fe_hidden": 4, "fe_fine_tune_epochs": 0, "context": False}
    config = override_config(bsfe_jax.PRESETS["compact"], overrides)
    params = jax.jit(bsfe_jax.init_background_search, static_argnums=1)(jax.random.key(0), config)
    small_model = saljax.Model("small", build_stages(config, params, "float32"))
    images = [make_noisy_disc_image(), NOISE[:50], TWO_DISC_IMAGE]
    batch_sizes, run_device_stage = set(), DeviceStage.__call__

    def record_batch_size(stage, states, batch_size):
        batch_sizes.add((stage.inputs[0], batch_size // jax.local_device_count()))
        return run_device_stage(stage, states, batch_size)

    expected = list(small_model.map(images, batch_size=3))
    monkeypatch.setattr(DeviceStage, "__call__", record_batch_size)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    actual = list(small_model.map(images, batch_size=3))
    assert batch_sizes == {("square", 3), ("random_seed", 64)}
    for actual_map, expected_map in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_map, expected_map, atol=1e-4)


def test_model_stages_match_estimate_foreground(model):
    state = model.compute_state(TWO_DISC_IMAGE)
    assert state["estimates"]
    expected = bsfe_jax.estimate_foreground(TWO_DISC_IMAGE, state["mask"])
    np.testing.assert_allclose(state["saliency"], expected, atol=1e-6)


def test_last_panel_is_final_saliency(model):
    state = model.compute_state(TWO_DISC_IMAGE)
    overview_row, region_row, saliency_row = panels(state)
    assert len(overview_row) == 5 and len(region_row) == len(saliency_row)
    assert region_row[0][0] == "Level 1: 2 regions"
    np.testing.assert_array_equal(saliency_row[-1][1], state["saliency"])
    assert len(panels(model.compute_state(NOISE[:1, :1]))) == 1


def test_bundled_model_mae_is_below_published_rbd_mae(model, benchmark_directory):
    dataset = saljax.open_dataset(benchmark_directory / "ECSSD")
    errors = [np.abs(model(dataset.image(i)) - dataset.mask(i)).mean() for i in range(0, 1000, 40)]
    assert np.mean(errors) < 0.174


def test_model_directory_stores_foreground_config(tmp_path):
    stored = serialization.read_model(registry.locate_model("bsfe"))
    assert "min_seeds" not in stored.config  # The bundled config predates these fields.
    assert saljax.load_weights("bsfe")[0].foreground == bsfe_jax.PRESETS["compact"].foreground
    overrides = {"superpixels": 60, "min_seeds": 300}
    modified = dataclasses.replace(stored, config=stored.config | overrides)
    serialization.write_model(tmp_path, modified)
    state = saljax.load(tmp_path, precision="float32").compute_state(TWO_DISC_IMAGE)
    assert len(state["is_seed"]) < 85 and not state["estimates"]


def test_model_survives_pickle_round_trip(model):
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model))(TWO_DISC_IMAGE), model(TWO_DISC_IMAGE)
    )


def test_names_in_docs_table_are_importable():
    page = (Path(__file__).parents[2] / "docs/bsfe.md").read_text()
    table = page[page.index("| In the paper |") :].split("\n\n")[0]
    names = re.findall(r"`([\w.]+)`", table.split("\n", 1)[1])
    code = f"import bsfe_jax as b; {', '.join(f'b.{name}' for name in names)}"
    assert len(names) > 25 and subprocess.run([sys.executable, "-c", code]).returncode == 0
