import dataclasses

import numpy as np
import pytest

import saljax
from deepshallow_jax.pruned_units import find_active_units
from launch.dispatch import dispatch_command
from saljax import pruning, registry
from saljax_common import serialization


def write_default_model(directory, **config_fields):
    stored = serialization.read_model(registry.locate_model(registry.DEFAULT_MODEL))
    config = stored.config | config_fields
    serialization.write_model(directory, dataclasses.replace(stored, config=config))
    return directory


def test_remaining_units_compensate_for_their_duplicates():
    rng = np.random.default_rng(0)
    units = rng.normal(size=(500, 64))
    inputs, weights = np.hstack([units, units, np.ones((500, 1))]), rng.normal(size=(129, 3))
    ((_, pruned),) = pruning.generate_pruning_steps(weights, inputs.T @ inputs, np.eye(3), 64)
    assert pruned[:-1].any(axis=1).sum() == 64
    np.testing.assert_allclose(inputs @ pruned, inputs @ weights, atol=0.1)


def test_units_without_effect_on_the_map_are_pruned_first():
    weights = np.vstack([np.tile([[9.0, 0.01], [0.01, 1.0]], (64, 1)), np.zeros(2)])
    ((_, pruned),) = pruning.generate_pruning_steps(weights, np.eye(129), np.diag([0.0, 1.0]), 1)
    assert np.flatnonzero(pruned.any(axis=1)).tolist() == list(range(1, 128, 2))


def test_distilled_model_is_pruned_without_its_teacher_and_keeps_its_maps(
    disc_dataset, tmp_path, capsys
):
    missing_paths = dict.fromkeys(("teacher", "teacher_maps", "unlabeled_images"), "missing")
    source = write_default_model(tmp_path / "run/best", **missing_paths).parent
    arguments = [str(source), f"--dataset={disc_dataset}", f"--output_dir={tmp_path / 'pruned'}"]
    assert dispatch_command(["prune", *arguments, "--batches=2", "--keep=0.75"]) == 0
    assert "block11/fc2 keeps" in capsys.readouterr().out
    saljax.export(tmp_path / "pruned", tmp_path / "int8", int8=True)

    layers = pruning.get_prunable_layers(saljax.load_weights(source)[0])
    original, pruned, quantized = (
        saljax.load(tmp_path / name, precision="float32") for name in ("run", "pruned", "int8")
    )
    original_count, pruned_count, quantized_count = (
        sum(
            len(find_active_units(model.params["backbone"][block], layer)[0])
            for block, layer in layers
        )
        for model in (original, pruned, quantized)
    )
    assert 0.6 * 6 * 1920 < pruned_count == quantized_count < original_count
    blocks = pruned.network.get_pruned_params()["backbone"]
    assert sum(len(blocks[block][layer]["kernel"]) for block, layer in layers) == pruned_count
    image = saljax.open_dataset(disc_dataset)[0]["image"]
    for model in (pruned, quantized):
        assert np.abs(model(image) - original(image)).mean() < 0.02
    assert dispatch_command(["prune", *arguments]) == 2
    assert "--overwrite" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("bsfe", {}, "must be a ViT"),
        ("deepshallow-resnet18", {}, "must be a ViT"),
        ("deepshallow-vit", {"keep": 0}, "keep must be"),
        ("deepshallow-vit", {"keep": float("nan")}, "keep must be"),
        ("deepshallow-vit", {"batches": 0}, "batches must be"),
    ],
)
def test_prune_rejects_invalid_arguments(model, options, message, disc_dataset, tmp_path):
    with pytest.raises(saljax.UsageError, match=message):
        saljax.prune(model, disc_dataset, tmp_path / "pruned", **options)
    assert not (tmp_path / "pruned").exists()


@pytest.mark.parametrize(
    ("fields", "message"), [({"lora_rank": 4}, "lora_rank=4"), ({"prior": "rbd"}, "prior must be")]
)
def test_prune_rejects_lora_and_priors(fields, message, disc_dataset, tmp_path):
    with pytest.raises(saljax.UsageError, match=message):
        saljax.prune(
            write_default_model(tmp_path / "model", **fields), disc_dataset, tmp_path / "pruned"
        )
