import dataclasses
import json
import re

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict

import deepshallow_jax
import saljax
from deepshallow_jax import Dinov2, import_backbone, lora
from deepshallow_jax.pretrained import pin_revision
from saljax import training
from saljax_common.errors import UsageError
from saljax_common.serialization import read_model

PRETRAINED = "facebook/dinov2-small"
SHORT_RUN_OVERRIDES = {
    "backbone": "dinov2-small",
    "pretrained": PRETRAINED,
    "lora_rank": 2,
    "frozen_blocks": 11,
    "size": 28,
    "training_sizes": (),
    "steps": 2,
    "batch_size": 2,
    "augment": False,
    "drawn_share": 0,
}


@pytest.fixture(scope="module")
def workdir(disc_dataset, tmp_path_factory):
    try:
        huggingface_hub.hf_hub_download(PRETRAINED, "model.safetensors")
    except OSError:
        pytest.skip(f"needs {PRETRAINED} from Hugging Face")
    path = tmp_path_factory.mktemp("lora")
    saljax.train("vit-large", disc_dataset, path, **SHORT_RUN_OVERRIDES)
    return path


def test_merged_adapters_compute_the_same_features():
    rng = np.random.default_rng(0)
    plain, adapted = Dinov2(16, 4, 2), Dinov2(16, 4, 2, lora_rank=3)
    image = rng.normal(size=(1, 28, 28, 3)).astype(np.float32)
    shapes = jax.eval_shape(adapted.init, jax.random.key(0), image)["params"]
    params = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), shapes)
    backbone, adapters = lora.remove_adapters(params), lora.extract_adapters(params)
    apply_plain, apply_adapted = jax.jit(plain.apply), jax.jit(adapted.apply)

    expected = apply_adapted({"params": params}, image)
    merged = apply_plain({"params": lora.merge_adapters(backbone, adapters)}, image)
    np.testing.assert_allclose(merged, expected, atol=1e-4)

    frozen = apply_plain({"params": backbone}, image)
    assert np.abs(frozen - expected).max() > 0.01
    initial = lora.attach_adapters(backbone, lora.init_adapters(shapes, seed=0))
    np.testing.assert_allclose(apply_adapted({"params": initial}, image), frozen, atol=1e-5)


def test_model_directory_stores_adapters_and_pinned_revision(workdir):
    stored = read_model(workdir / "last")
    assert re.fullmatch(f"{PRETRAINED}@[0-9a-f]{{40}}", stored.config["pretrained"])
    assert sorted(stored.params) == ["backbone", "head", "shallow"]
    paths = flatten_dict(stored.params["backbone"])
    assert len(paths) == 12 * 4 * 2 and all(lora.is_adapter(path[1]) for path in paths)


def test_load_weights_merges_adapters_into_pretrained_backbone(workdir):
    config, params = saljax.load_weights(workdir / "last")
    pretrained = import_backbone(PRETRAINED)
    adapters = read_model(workdir / "last").params["backbone"]["block11"]
    delta = adapters["fc1_lora_a"]["kernel"] @ adapters["fc1_lora_b"]["kernel"]
    assert config.lora_rank == 0 and np.abs(delta).max() > 1e-5
    np.testing.assert_allclose(
        params["backbone"]["block11"]["fc1"]["kernel"],
        pretrained["block11"]["fc1"]["kernel"] + delta,
        atol=1e-7,
    )
    np.testing.assert_equal(params["backbone"]["block0"], pretrained["block0"])


def test_finished_run_accepts_the_unpinned_command(workdir, disc_dataset):
    checksum = read_model(workdir).checksum
    saljax.train("vit-large", disc_dataset, workdir, overwrite=True, **SHORT_RUN_OVERRIDES)
    saljax.train("vit-large", disc_dataset, workdir, **SHORT_RUN_OVERRIDES)
    assert read_model(workdir).checksum == checksum


def test_fine_tuning_continues_the_adapters(workdir, disc_dataset, tmp_path, monkeypatch):
    overrides = {
        name: SHORT_RUN_OVERRIDES[name]
        for name in ("frozen_blocks", "steps", "batch_size", "augment")
    }
    saljax.train(
        None, disc_dataset, tmp_path, init=workdir / "last", learning_rate=1e-6, **overrides
    )
    before, after = (
        read_model(path / "last").params["backbone"]["block11"]["fc1_lora_b"]["kernel"]
        for path in (workdir, tmp_path)
    )
    assert 0 < np.abs(after - before).max() < 1e-5 < np.abs(before).max()
    assert json.loads((tmp_path / "config.json").read_text())["lora_rank"] == 2

    monkeypatch.setattr(deepshallow_jax, "import_backbone", None)  # A resumed run must not call it.
    changes = {"learning_rate": 1e-6, **overrides}
    datasets = [saljax.open_dataset(disc_dataset)]
    training.train_method(None, datasets, tmp_path, workdir / "last", None, changes)


def test_pinned_local_backbone_rejects_changed_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file({"weight": np.zeros(1)}, path)
    source = pin_revision("model.safetensors")
    assert source.startswith(f"{path}@") and pin_revision(source) == source
    safetensors.numpy.save_file({"weight": np.ones(1)}, path)
    with pytest.raises(UsageError, match="has changed"):
        import_backbone(source)
    path.unlink()
    with pytest.raises(UsageError, match="does not exist"):
        import_backbone(source)


@pytest.mark.parametrize("overrides", [{"backbone": "resnet18"}, {"pretrained": ""}])
def test_lora_requires_pretrained_vit(overrides):
    with pytest.raises(UsageError, match="lora_rank"):
        dataclasses.replace(deepshallow_jax.PRESETS["vit-large"], **overrides)
