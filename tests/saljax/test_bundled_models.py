import functools
import subprocess
import sys

import jax
import numpy as np
import pytest
from PIL import Image
from skimage import data

import saljax

load = functools.cache(functools.partial(saljax.load, precision="float32"))
MAX_ECSSD_MAE = {"deepshallow-vit": 0.021, "deepshallow-resnet18": 0.038, "bsfe": 0.2, "rbd": 0.2}


@pytest.fixture(scope="module", autouse=True)
def enable_xla_optimizations():
    """Compiles as users do, which also runs many images faster."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.mark.parametrize("name", saljax.MODELS)
def test_map_does_not_depend_on_batch(name):
    images = [data.coffee()[::2, ::2], data.chelsea(), np.full((1, 1, 3), 9, np.uint8)]
    maps = list(load(name).map(images, batch_size=4))
    assert [item.shape for item in maps] == [image.shape[:2] for image in images]
    np.testing.assert_allclose(maps[0], load(name)(images[0]), atol=1 / 255)
    assert 0 <= maps[0].min() < 0.2 and 0.7 < maps[0].max() <= 1
    assert not maps[2].any()


@pytest.mark.parametrize("name", saljax.MODELS)
def test_mae_on_ecssd_sample(name, benchmark_directory):
    dataset = saljax.open_dataset(benchmark_directory / "ECSSD")
    indices = range(0, len(dataset), 25)
    maps = load(name).map((dataset.image(index) for index in indices), batch_size=4)
    assert saljax.mean_scores(maps, map(dataset.mask, indices))["mae"] < MAX_ECSSD_MAE[name]


def test_default_model_detects_person_and_ignores_gradient():
    model = load("deepshallow-vit")
    saliency = model(data.camera())
    assert saliency[220:300, 40:140].mean() > 0.9
    assert saliency[:50, 300:].mean() < 0.02
    assert model(Image.linear_gradient("L")).max() < 0.1


def test_settings_change_fingerprint():
    settings = [{}, {"size": 224}, {"mssf": True}, {"precision": "bfloat16"}]
    models = [saljax.load(**{"precision": "float32", **item}) for item in settings]
    assert len({model.fingerprint for model in models}) == len(settings)


def test_unknown_model_name_suggests_closest_match():
    with pytest.raises(saljax.UsageError, match="did you mean deepshallow-vit"):
        saljax.load("deepshalow-vit")


def test_import_is_lazy_and_all_exports_exist():
    code = """
import sys, saljax, bsfe_jax, deepshallow_jax
assert not {"jax", "numpy", "numba"} & set(sys.modules)
import jax, warnings
from PIL import Image
pillow_and_warnings = Image.core.get_block_size(), warnings.showwarning
before = dict(jax.config.values)
for package in (saljax, bsfe_jax, deepshallow_jax):
    assert all(getattr(package, name) is not None for name in package.__all__)
assert callable(deepshallow_jax.rbd) and callable(deepshallow_jax.mssf)
assert (Image.core.get_block_size(), warnings.showwarning) == pillow_and_warnings
assert not any("PIL" in str(rule) for rule in warnings.filters)
assert all(jax.config.values[name] == value for name, value in before.items())
"""
    subprocess.run([sys.executable, "-c", code], check=True)
