"""Tests the bundled matting network on synthetic hair, and its training command."""

import jax
import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage
from skimage import data

import saljax
from launch.dispatch import dispatch_command
from saljax import registry
from saljax.matting import network, tiles, training
from saljax.matting.config import CONTEXT_LAYERS, MattingConfig
from saljax_common import imaging
from saljax_common.serialization import read_model
from tests.images import composite_colors, make_disc_alpha


def make_hair_sample():
    """Returns a disc with hair strands on a blurred background, and its ground-target alpha."""
    rng, layer = np.random.default_rng(0), Image.new("L", (1500, 1500))
    draw = ImageDraw.Draw(layer)
    draw.circle((750, 750), 400, 255)
    for angle, tip_radius, curvature in rng.uniform([0, 430, -0.15], [6.3, 510, 0.15], (260, 3)):
        fractions = np.linspace(0, 1, 9)
        points = (380 + (tip_radius - 380) * fractions) * np.exp(
            1j * (angle + curvature * fractions**2)
        )
        draw.line((points + 750 + 750j).view(float).tolist(), 255, 4)
    target = np.asarray(layer.reduce(3), np.float32) / 255
    background = ndimage.gaussian_filter(
        imaging.resize_image(data.rocket(), target.shape), (3, 3, 0)
    )
    return composite_colors(target, (215, 170, 90), background), target


def make_coarse_map(target):
    return np.clip(4 * ndimage.gaussian_filter(target, 4) - 1.5, 0, 1)


@pytest.mark.parametrize(("blur", "noise", "scale"), [(0, 0, 1), (1, 0, 1), (0, 8, 1), (0, 0, 4)])
def test_hair_is_recovered_from_coarse_map(blur, noise, scale):
    rgb, target = make_hair_sample()
    coarse, shape = make_coarse_map(target), (500 * scale, 500 * scale)
    rgb, target = (ndimage.gaussian_filter(array, blur, axes=(0, 1)) for array in (rgb, target))
    rgb = np.uint8(np.clip(rgb + np.random.default_rng(1).normal(0, noise, rgb.shape), 0, 255))
    rgb, target, coarse = (imaging.resize_image(array, shape) for array in (rgb, target, coarse))
    assert np.abs(saljax.refine(rgb, coarse) - target).sum() < 0.5 * np.abs(coarse - target).sum()


def test_tiny_image_keeps_its_outline():
    target = make_disc_alpha(24, 32, 0.3)
    alpha = saljax.refine(composite_colors(target), ndimage.gaussian_filter(target, 0.8))
    assert np.abs(alpha - target).max() < 0.3


def test_straight_edge_has_no_seams_between_tiles():
    target = np.clip(150 + np.arange(1500) / 40 - np.arange(300)[:, None], 0, 1).astype(np.float32)
    noise = np.random.default_rng(0).integers(0, 10, (*target.shape, 3), np.uint8)
    alpha = saljax.refine(composite_colors(target) + noise, imaging.resize_image(target, (64, 182)))
    assert np.abs((alpha - target).sum(axis=0)).max() < 0.4
    assert (alpha[:140] == 1).all() and not alpha[198:].any()


def test_only_tiles_with_an_edge_are_predicted(monkeypatch):
    stage, predicted_tiles = tiles._load_stage(), []

    def record_tiles(batch, batch_size):
        predicted_tiles.extend(batch)
        return stage(batch, batch_size)

    record_tiles.batch_size, record_tiles.stored_params = stage.batch_size, stage.stored_params
    monkeypatch.setattr(tiles, "_load_stage", lambda: record_tiles)
    target = make_disc_alpha(800, 800, 0.05, (0.1, 0.1))
    alpha = tiles.estimate_alpha(composite_colors(target), np.uint8(255 * target))
    assert len(predicted_tiles) == 1 and np.abs(alpha - target).max() < 0.5


def test_tiles_cover_every_required_pixel_with_context():
    is_required = np.zeros(1000, bool)
    is_required[[0, 300, 480, 500, 999]] = True
    offsets = [offset for offset, _ in tiles._cover_with_tiles(is_required)]
    assert offsets == [0, 284, 484, 776]


def test_params_without_context_layers_keep_their_logits_when_layers_are_added():
    bundled_params = read_model(registry.MATTING_DIRECTORY).params
    params = {name: layer for name, layer in bundled_params.items() if name not in CONTEXT_LAYERS}
    extended_params = training.restore_params(
        MattingConfig(), params, MattingConfig(context_features=True)
    )
    assert extended_params.keys() == {*params, *CONTEXT_LAYERS}
    target = make_disc_alpha(32, 32, 0.3)
    batch = {"image": composite_colors(target)[None] / np.float32(255), "coarse": target[None]}
    logits = jax.jit(network.MattingNetwork().apply)({"params": extended_params}, **batch)
    alpha = jax.jit(network.predict_alpha)(params, batch)["alpha"]
    np.testing.assert_allclose(alpha, network.logits_to_alpha(logits), atol=1e-5)


def test_train_command_trains_the_matting_network(disc_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(network, "WIDTHS", (2, 4))  # A smaller network compiles faster.
    settings = "max_training_images=3 max_validation_images=1 drawn_share=0.3 coarse_model=rbd"
    flags = [
        f"--dataset={disc_dataset}",
        f"--workdir={tmp_path / 'run'}",
        "--steps=12",
        "--batch_size=1",
    ]
    flags += [f"--set={setting}" for setting in settings.split()]
    assert dispatch_command(["train", "matting", *flags]) == 0
    stored_model = read_model(tmp_path / "run")
    assert (
        stored_model.method == "matting" and np.abs(stored_model.params["head"]["kernel"]).max() > 0
    )
    with pytest.raises(saljax.UsageError, match="matting"):
        saljax.load(tmp_path / "run")
