import csv
import dataclasses
import json
import logging
import shutil
import threading

import filelock
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from saljax_common.config import get_fields
from saljax_common.datasets import open_dataset
from saljax_common.errors import SaljaxError, UsageError
from saljax_common.serialization import read_model
from saljax_common.training import loop, plan
from saljax_common.training.checkpoints import CheckpointStore, read_checkpoint
from saljax_common.training.writer import OutputWriter
from tests import toy


def train_toy_model(dataset_directory, workdir, init=None, **changes):
    """Trains the toy task with the config `changes`, and returns the flattened last params."""
    task = toy.make_task(toy.Config(**changes))
    loop.run_training(task, open_dataset(dataset_directory), workdir, init)
    return flatten_dict(read_model(workdir / "last").params)


def list_checkpoint_steps(workdir):
    return sorted(int(path.name) for path in (workdir / "checkpoints").iterdir())


def read_record(workdir):
    step = list_checkpoint_steps(workdir)[-1]
    return json.loads((workdir / f"checkpoints/{step}/record/metadata").read_text())


def read_history(workdir):
    return list(csv.DictReader((workdir / "history.csv").read_text().splitlines()))


def read_files(directory):
    paths = [path for path in directory.rglob("*") if ".prepared" not in path.parts]
    return {path: path.read_bytes() for path in paths if path.is_file()}


def make_nan_task(phase_index):
    task = toy.make_task(toy.Config(seed=1))
    phases, loss = list(task.phases), task.phases[phase_index].loss
    phases[phase_index] = dataclasses.replace(
        phases[phase_index], loss=lambda *args: {"loss": loss(*args)["loss"] * np.nan}
    )
    return dataclasses.replace(task, phases=phases)


@pytest.fixture(scope="module")
def finished_workdir(disc_dataset, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("workdir")
    train_toy_model(disc_dataset, workdir)
    return workdir


@pytest.fixture(scope="module")
def expected_params(finished_workdir):
    return flatten_dict(read_model(finished_workdir / "last").params)


def test_training_reduces_mae_and_writes_workdir_files(finished_workdir):
    workdir = finished_workdir
    validations = read_record(workdir)["validations"]
    assert [step for step, _ in validations] == [4, 8, 12]
    assert validations[-1][1] < validations[0][1]
    assert list_checkpoint_steps(workdir) == [9, 12]
    split = json.loads((workdir / "split.json").read_text())
    assert sorted(split["training"] + split["validation"]) == [f"{i:02}" for i in range(12)]
    assert json.loads((workdir / "config.json").read_text()) == get_fields(toy.Config())
    assert json.loads((workdir / "run.json").read_text())["versions"]["jax"]
    events = next((workdir / "tensorboard").iterdir()).read_bytes()
    for name in (b"maps", b"mae", b"adaptive_f", b"s_measure"):
        assert b"validation/" + name in events
    assert (workdir / "curves.png").stat().st_size
    assert not (workdir / ".prepared").exists()


def test_history_has_every_metric_by_step(finished_workdir):
    rows, record = read_history(finished_workdir), read_record(finished_workdir)
    validation_columns = ["validation_adaptive_f", "validation_mae", "validation_s_measure"]
    assert list(rows[0]) == ["step", "phase", "loss", "accuracy", *validation_columns]
    assert [[int(row["step"]), row["phase"], float(row["loss"])] for row in rows] == record[
        "losses"
    ]
    validated_rows = [row for row in rows if row["validation_s_measure"]]
    validations = [[int(row["step"]), float(row["validation_mae"])] for row in validated_rows]
    assert validations == record["validations"]


def test_kept_checkpoint_is_readable_as_a_model(finished_workdir, tmp_path):
    workdir = shutil.copytree(finished_workdir, tmp_path / "run[1]")
    last_model = read_model(workdir / "last")
    assert read_checkpoint(workdir, 12).checksum == last_model.checksum
    assert read_checkpoint(workdir, 9).checksum != last_model.checksum
    with pytest.raises(UsageError, match="no checkpoint of step 6; the kept steps are 12, 9"):
        read_checkpoint(workdir, 6)
    with pytest.raises(UsageError, match="only a workdir has steps"):
        read_checkpoint(workdir / "best", 12)


def test_overwrite_deletes_nothing_until_a_step_succeeds(disc_dataset, finished_workdir, tmp_path):
    workdir = shutil.copytree(finished_workdir, tmp_path / "run")
    original_files = read_files(workdir)
    corrupt_directory = shutil.copytree(disc_dataset, tmp_path / "corrupt")
    (corrupt_directory / "images/03.png").write_bytes(b"")
    for directory, message in {corrupt_directory: "03.png", disc_dataset: "not finite"}.items():
        with pytest.raises(SaljaxError, match=message):
            loop.run_training(make_nan_task(0), open_dataset(directory), workdir, overwrite=True)
        assert read_files(workdir) == original_files


def test_init_keeps_trained_images_out_of_validation(
    disc_dataset, finished_workdir, tmp_path, caplog
):
    task = toy.make_task(toy.Config(seed=5, split_seed=7, validation_fraction=0.5))
    init = read_model(finished_workdir)
    run_plan = plan.plan_run(task, open_dataset(disc_dataset), None, tmp_path, init, None, None)
    assert run_plan.split_ids == json.loads((finished_workdir / "split.json").read_text())
    other_dataset = open_dataset(toy.write_disc_dataset(tmp_path / "other", 2, seed=1))
    plan.plan_run(task, other_dataset, open_dataset(disc_dataset), tmp_path, init, None, None)
    assert "trained on images with 9 of validation_dataset's ids" in caplog.text


@pytest.mark.parametrize(("precision", "is_highest"), [("float32", True), ("auto", False)])
def test_float32_precision_disables_tf32_and_x64_is_ignored(
    disc_dataset, tmp_path, precision, is_highest
):
    task, traced_programs = toy.make_task(toy.Config(steps=1, precision=precision)), []
    *_, phase = task.phases

    def trace_loss(*args):
        traced_programs.append(str(jax.make_jaxpr(phase.loss)(*args)))
        raise UsageError("Traced.")

    task = dataclasses.replace(task, phases=[dataclasses.replace(phase, loss=trace_loss)])
    jax.config.update("jax_enable_x64", True)
    try:
        with pytest.raises(UsageError, match="Traced"):
            loop.run_training(task, open_dataset(disc_dataset), tmp_path)
    finally:
        jax.config.update("jax_enable_x64", False)
    (program,) = traced_programs
    assert ("HIGHEST" in program) == is_highest
    assert "f32" in program and "f64" not in program


@pytest.mark.parametrize("interrupted_step", [3, 6, 9])
def test_resuming_is_exact_in_any_phase(
    disc_dataset, finished_workdir, expected_params, tmp_path, monkeypatch, caplog, interrupted_step
):
    original_save = CheckpointStore.save

    def save_or_interrupt(self, record, state):
        if record.step == interrupted_step:
            raise KeyboardInterrupt
        original_save(self, record, state)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CheckpointStore, "save", save_or_interrupt)
        train_toy_model(disc_dataset, tmp_path, checkpoint_every=1)
    with caplog.at_level(logging.INFO, "saljax"):
        np.testing.assert_equal(train_toy_model(disc_dataset, tmp_path), expected_params)
    assert f"resuming from step {interrupted_step - 1}" in caplog.text
    assert read_record(tmp_path)["validations"] == read_record(finished_workdir)["validations"]
    assert read_model(tmp_path).checksum == read_model(finished_workdir).checksum
    assert read_history(tmp_path) == read_history(finished_workdir)


@pytest.mark.parametrize(("max_interval", "report_count"), [(0.0, 12), (np.inf, 2)])
def test_max_report_interval_triggers_reports(
    disc_dataset, tmp_path, monkeypatch, max_interval, report_count
):
    monkeypatch.setattr(loop, "REPORT_COUNT", 1)
    monkeypatch.setattr(loop, "MAX_REPORT_INTERVAL_SECONDS", max_interval)
    train_toy_model(disc_dataset, tmp_path)
    assert len(read_record(tmp_path)["losses"]) == report_count


def test_padded_micro_batches_give_same_params(disc_dataset, expected_params, tmp_path):
    for name, array in train_toy_model(disc_dataset, tmp_path, micro_batches=3).items():
        np.testing.assert_allclose(array, expected_params[name], atol=1e-5)


def test_finished_run_is_not_rewritten(disc_dataset, finished_workdir):
    original_mtime = (finished_workdir / "last/weights.safetensors").stat().st_mtime_ns
    train_toy_model(disc_dataset, finished_workdir)
    assert (finished_workdir / "last/weights.safetensors").stat().st_mtime_ns == original_mtime


def test_workdir_rejects_different_or_concurrent_run(disc_dataset, finished_workdir, tmp_path):
    with pytest.raises(UsageError, match="seed=0, not 1"):
        train_toy_model(disc_dataset, finished_workdir, seed=1)
    with pytest.raises(UsageError, match="another dataset"):
        train_toy_model(toy.write_disc_dataset(tmp_path / "discs", seed=1), finished_workdir)
    with pytest.raises(UsageError, match="another mask_encoding"):
        dataset = open_dataset(disc_dataset, mask_encoding="inverted")
        loop.run_training(toy.make_task(toy.Config()), dataset, finished_workdir)
    with pytest.raises(UsageError, match="another init"):
        train_toy_model(disc_dataset, finished_workdir, read_model(finished_workdir))
    with filelock.FileLock(finished_workdir / ".lock"), pytest.raises(UsageError, match="in use"):
        train_toy_model(disc_dataset, finished_workdir)
    with pytest.raises(UsageError, match=r"would replace .*config\.json"):
        train_toy_model(disc_dataset, finished_workdir / "best")


def test_non_finite_loss_preserves_checkpoints(disc_dataset, tmp_path):
    task = make_nan_task(1)
    with pytest.raises(SaljaxError, match="step 4: the loss is not finite"):
        loop.run_training(task, open_dataset(disc_dataset), tmp_path)
    assert list_checkpoint_steps(tmp_path) == [3]
    assert np.isfinite(read_model(tmp_path / "last").params["layer"]["kernel"]).all()


def test_early_stopping_persists_after_resume(disc_dataset, tmp_path):
    changes = {"steps": 100, "stop_patience": 35, "stop_tolerance": 0.3, "checkpoint_every": 50}
    for _ in range(2):
        train_toy_model(disc_dataset, tmp_path, learning_rate=0.0, **changes)
        assert list_checkpoint_steps(tmp_path)[-1] == 40
        assert read_record(tmp_path)["stopped"]


def test_error_lists_all_unreadable_files_before_training(disc_dataset, tmp_path, caplog):
    dataset_directory = shutil.copytree(disc_dataset, tmp_path / "dataset")
    (dataset_directory / "images/03.png").write_bytes(b"")
    mask_path = dataset_directory / "masks/07.png"
    mask_path.write_bytes(mask_path.read_bytes()[:50])
    (dataset_directory / "masks/09.png").unlink()
    with pytest.raises(SaljaxError) as error_info:
        train_toy_model(dataset_directory, tmp_path / "run")
    assert "03.png" in str(error_info.value)
    assert "07.png" in str(error_info.value)
    assert "no mask: 09" in caplog.text
    for path in [*dataset_directory.glob("*/03.png"), *dataset_directory.glob("*/07.png")]:
        path.unlink()
    train_toy_model(dataset_directory, tmp_path / "run")
    assert list_checkpoint_steps(tmp_path / "run")[-1] == 12


def test_each_image_is_prepared_once(disc_dataset, tmp_path):
    calls = []
    task = toy.make_task(toy.Config(), on_prepare=lambda: calls.append(1))
    loop.run_training(task, open_dataset(disc_dataset), tmp_path)
    assert len(calls) == 12 + 1  # One extra call determines the example shape.


def test_corrupt_checkpoint_error_names_its_step(
    disc_dataset, finished_workdir, expected_params, tmp_path
):
    workdir = shutil.copytree(finished_workdir, tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints/12/state")
    with pytest.raises(SaljaxError, match="12 is corrupt"):
        train_toy_model(disc_dataset, workdir)
    shutil.rmtree(workdir / "checkpoints/12")
    np.testing.assert_equal(train_toy_model(disc_dataset, workdir), expected_params)


def test_workdir_with_glob_characters_resumes(
    disc_dataset, finished_workdir, expected_params, tmp_path
):
    workdir = shutil.copytree(finished_workdir, tmp_path / "lr[1e-4] *?#%20")
    shutil.rmtree(workdir / "checkpoints/12")
    (workdir / "checkpoints/9/state/manifest.ocdbt").unlink()  # Absent in 0.1.0 at such paths.
    for _ in range(2):
        np.testing.assert_equal(train_toy_model(disc_dataset, workdir), expected_params)


def test_permission_error_is_not_reported_as_corruption(
    disc_dataset, finished_workdir, monkeypatch
):
    def raise_permission_error(*_, **__):
        raise PermissionError("Permission denied")

    monkeypatch.setattr("orbax.checkpoint.CheckpointManager.restore", raise_permission_error)
    with pytest.raises(SaljaxError, match=r"Cannot restore .*Permission denied.*unchanged"):
        train_toy_model(disc_dataset, finished_workdir)


def test_step_over_memory_limit_is_rejected(disc_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("saljax_common.training.step.get_memory_limit", lambda: 10)
    with pytest.raises(UsageError, match="GB of memory, but the limit is"):
        train_toy_model(disc_dataset, tmp_path)
    assert not (tmp_path / "run.json").exists()  # A smaller batch needs no --overwrite.


def test_accelerator_loop_synchronizes_less_often_and_equals_cpu_loop(
    disc_dataset, finished_workdir, expected_params, tmp_path, monkeypatch
):
    monkeypatch.setattr(loop, "has_accelerator", lambda: True)
    monkeypatch.setattr("saljax_common.training.step.has_accelerator", lambda: True)
    # The host's memory limit does not apply to a step on an accelerator.
    monkeypatch.setattr("saljax_common.training.step.get_memory_limit", lambda: 10)
    np.testing.assert_equal(train_toy_model(disc_dataset, tmp_path), expected_params)
    actual, expected = read_record(tmp_path), read_record(finished_workdir)
    losses, cpu_losses = actual.pop("losses"), [loss for _, _, loss in expected.pop("losses")]
    del actual["history"], expected["history"]
    assert actual == expected
    # The host waits at checkpoints (every 3 steps), validations (4) and the sync interval (10).
    report_steps = [3, 4, 6, 8, 9, 10, 12]
    assert [step for step, _, _ in losses] == report_steps
    mean_losses = [np.mean(chunk) for chunk in np.split(np.array(cpu_losses), report_steps[:-1])]
    np.testing.assert_allclose([loss for _, _, loss in losses], mean_losses, rtol=1e-6)
    shutil.rmtree(tmp_path / "checkpoints/12")  # The other one was written in the background too.
    np.testing.assert_equal(train_toy_model(disc_dataset, tmp_path), expected_params)


def test_background_write_does_not_run_after_a_failed_write():
    writer, is_released, writes = OutputWriter(True), threading.Event(), []

    def fail_write():
        is_released.wait()
        raise OSError("Disk full.")

    writer.submit(fail_write)
    writer.submit(lambda: writes.append("checkpoint"))
    is_released.set()
    with pytest.raises(OSError, match="Disk full"):
        writer.wait()
    writer.close()
    assert not writes
