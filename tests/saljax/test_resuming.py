"""A run resumes with its stored config after a release changes presets or bundled models."""

import dataclasses
import json
from unittest import mock

import jax
import pytest

import bsfe_jax
import saljax
from saljax import training
from saljax_common import migrations, serialization
from saljax_common.config import get_fields
from saljax_common.training import loop
from saljax_common.training.workdir import read_run_metadata
from tests import toy


@pytest.fixture
def start_run(disc_dataset, tmp_path, monkeypatch):
    """Returns a function that starts a run, aborts it before step 1, and returns its config."""

    class RunAborted(Exception):
        pass

    def abort_run(task, *_):
        raise RunAborted(task.config)

    monkeypatch.setattr(loop, "StepRunner", mock.Mock())
    monkeypatch.setattr(loop, "_Trainer", abort_run)
    datasets = [saljax.open_dataset(disc_dataset)]

    def start_and_abort(config, init=None, **changes):
        with pytest.raises(RunAborted) as error_info:
            training.train_method(config, datasets, tmp_path, init, "bsfe", changes)
        return error_info.value.args[0]

    return start_and_abort


def change_compact_preset(monkeypatch):
    changed_preset = dataclasses.replace(bsfe_jax.PRESETS["compact"], weight_decay=0.1, patches=7)
    monkeypatch.setitem(bsfe_jax.PRESETS, "compact", changed_preset)


def downgrade_run_json(workdir, **changes):
    """Removes the keys that the first release did not store, and applies `changes`."""
    metadata = json.loads((workdir / "run.json").read_text())
    del metadata["request"], metadata["config"]["drawn_share"], metadata["config"]["teacher"]
    del metadata["config"]["split_seed"], metadata["mask_encoding"], metadata["validation_dataset"]
    (workdir / "run.json").write_text(json.dumps(metadata | changes))


@pytest.mark.parametrize("is_old_format", [False, True])
@pytest.mark.parametrize("uses_config_object", [False, True])
def test_same_command_resumes_after_preset_changes(
    start_run, tmp_path, monkeypatch, is_old_format, uses_config_object
):
    def run_command():
        if uses_config_object:
            return start_run(dataclasses.replace(bsfe_jax.PRESETS["compact"], steps=9))
        return start_run("compact", steps=9)

    original_config = run_command()
    if is_old_format:
        downgrade_run_json(tmp_path)
    change_compact_preset(monkeypatch)
    assert run_command() == original_config
    for config, changes, message in [
        ("compact", {"steps": 8}, "steps=9, not 8"),
        ("compact", {"steps": 9, "patches": 7}, "patches=128, not 7"),
        ("compact", {"steps": 9, "drawn_share": 0.5}, "drawn_share=0.0, not 0.5"),
        ("paper", {"steps": 9}, "contains a run with"),
    ]:
        with pytest.raises(saljax.UsageError, match=message):
            start_run(config, **changes)


def test_config_object_stores_its_preset_however_many_fields_differ(start_run, tmp_path):
    paper_fields = get_fields(bsfe_jax.PRESETS["paper"]) | {"side": 10, "patch": 3, "hidden": (4,)}
    start_run(dataclasses.replace(bsfe_jax.PRESETS["compact"], **paper_fields))
    request = read_run_metadata(tmp_path).request
    assert request.preset == "compact"
    assert "fe_units" in request.fields and "seed" not in request.fields


@pytest.mark.parametrize("stored_fields", [["steps"], ["steps", "stop_tolerance"]])
def test_config_object_without_stored_preset_keeps_former_defaults(
    start_run, tmp_path, stored_fields
):
    config = bsfe_jax.BsfeConfig(steps=9, side=10, patch=3, hidden=(4,))
    start_run(config)
    metadata = json.loads((tmp_path / "run.json").read_text())
    metadata["config"]["stop_tolerance"] = 1e-3
    metadata["request"] |= {"preset": None, "fields": stored_fields}
    (tmp_path / "run.json").write_text(json.dumps(metadata))
    assert start_run(config) == dataclasses.replace(config, stop_tolerance=1e-3)
    with pytest.raises(saljax.UsageError, match="stop_tolerance"):
        start_run(config, stop_tolerance=0.5)


def test_fine_tuning_inherits_from_int8(disc_dataset, tmp_path):
    task = toy.make_task(toy.Config(steps=2))
    initial_params = jax.device_get(task.init(jax.random.key(0)))
    init = serialization.StoredModel(task.method, {}, initial_params, {}, from_int8=True)
    for name, model in {"scratch": None, "fine-tuned": init}.items():
        loop.run_training(task, saljax.open_dataset(disc_dataset), tmp_path / name, model)
        assert serialization.read_model(tmp_path / name).from_int8 is (model is not None)


def test_stored_steps_override_is_not_applied_to_command_without_it(start_run):
    start_run("compact", steps=9)
    with pytest.raises(saljax.UsageError, match="steps=9, not 16000"):
        start_run("compact")


def test_fine_tuning_resumes_after_bundled_model_changes(start_run, tmp_path):
    original_config = start_run(None, init="bsfe")
    assert read_run_metadata(tmp_path).request.shipped_init == "bsfe"
    checksums = migrations.BUNDLED_MODEL_CHECKSUMS
    old_checksum = next(key for key, name in checksums.items() if name == "bsfe")
    downgrade_run_json(tmp_path, init=old_checksum)
    assert start_run(None, init="bsfe") == original_config
    metadata = json.loads((tmp_path / "run.json").read_text()) | {"init": "0"}
    (tmp_path / "run.json").write_text(json.dumps(metadata))
    with pytest.raises(saljax.UsageError, match="another init"):
        start_run(None, init="bsfe")
