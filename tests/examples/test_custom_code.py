import functools
import math

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import saljax
from examples import own_loss_term, own_parts, own_pmap, own_unet


def test_custom_backbone_and_prior_train_reload_and_evaluate(disc_dataset, tmp_path):
    result = own_parts.main(str(disc_dataset), str(tmp_path))
    assert result.images == 12
    assert result["mae"] < 0.05


def test_public_modules_train_under_pmap_and_grad():
    losses = own_pmap.main()
    assert len(losses) == 2
    for first_loss, last_loss in losses.values():
        assert math.isfinite(first_loss) and last_loss < 0.9 * first_loss


def test_unet_trains_evaluates_and_exports(disc_dataset, tmp_path, monkeypatch):
    pytest.importorskip("jax2onnx")
    monkeypatch.setattr(own_unet, "UNet", functools.partial(own_unet.UNet, (16, 8)))
    monkeypatch.setattr(saljax, "train", functools.partial(saljax.train, augment=False))
    result = own_unet.main(str(disc_dataset), str(disc_dataset), str(tmp_path), size=16, steps=80)
    assert result["max_f"] > 0.8

    import onnxruntime

    model = saljax.load(tmp_path, network=own_unet.UNet())
    images = saljax.open_dataset(disc_dataset)[0]["image"][None] / np.float32(255)
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    (maps,) = session.run(None, {"images": images})
    np.testing.assert_allclose(maps, model.apply(model.params, images), atol=1e-4)


def test_saliency_loss_term_reduces_mae_to_target(disc_dataset):
    params = {"kernel": np.float32([[8], [0], [0]]), "bias": np.float32([-4])}
    model = saljax.from_network(nn.Dense(1), {"params": params}, size=16)
    dataset = saljax.open_dataset(disc_dataset)
    image, target = jnp.asarray(dataset[0]["image"] / 255), dataset[1]["mask"]
    tinted_image = own_loss_term.optimize_tint(model, image, target)
    initial_mae = saljax.metrics.mae(model(image), target)
    assert saljax.metrics.mae(model(tinted_image), target) < initial_mae / 2
