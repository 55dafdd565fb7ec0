"""Tests of the bundled models as pure functions, and in other processes."""

import pickle

import jax
import numpy as np
import pytest
from skimage import data

import deepshallow_jax
import saljax

RGB = data.chelsea()[::2, ::2]


@pytest.mark.parametrize("name", saljax.MODELS)
def test_bundled_model_is_picklable(name):
    model = saljax.load(name)
    unpickled = pickle.loads(pickle.dumps(model))
    assert unpickled.fingerprint == model.fingerprint
    if name != "rbd":
        np.testing.assert_equal(*jax.device_get([unpickled.params, model.params]))


def test_apply_with_prior_matches_model_call():
    model = saljax.load("deepshallow-resnet18", mssf=False, precision="float32")
    maps = model.apply(model.params, RGB[None], deepshallow_jax.rbd(RGB)[None])
    assert np.abs(maps[0] - model(RGB)).mean() < 0.003


def test_bsfe_apply_returns_inverted_background_mask():
    model = saljax.load("bsfe")
    with pytest.warns(UserWarning, match="stops after its network"):
        maps = model.apply(model.params, RGB[None])
    background_mask = model.compute_state(RGB)["mask"]
    assert float(maps.mean()) == pytest.approx(1 - background_mask.mean(), abs=0.01)


def test_dataset_works_as_grain_source_in_worker_processes(disc_dataset):
    grain = pytest.importorskip("grain")
    dataset, model = saljax.open_dataset(disc_dataset), saljax.load("rbd")
    mapped = grain.MapDataset.source(dataset).map(lambda pair: (pair["id"], model(pair["image"])))
    options = grain.MultiprocessingOptions(num_workers=1)
    maps_by_id = dict(mapped[:3].to_iter_dataset().mp_prefetch(options))
    np.testing.assert_equal(maps_by_id, {dataset.ids[i]: model(dataset.image(i)) for i in range(3)})
    assert dataset[-1]["image"].shape == (*dataset[-1]["mask"].shape, 3)
