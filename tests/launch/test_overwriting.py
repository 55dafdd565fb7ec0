"""Without --overwrite, a command replaces only files that it wrote and can regenerate."""

import json
import shutil
from pathlib import Path

import pytest

import saljax
from launch.dispatch import dispatch_command
from saljax_common.datasets import open_dataset
from saljax_common.training import loop
from tests import toy
from tests.dataset_files import write_dataset_files


@pytest.fixture(autouse=True)
def working_directory(disc_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toy.write_disc_dataset(tmp_path / "d", 3)


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_requires_overwrite(command, name, capsys):
    """Asserts that `command` replaces the file `name` only with --overwrite, and can then rerun."""
    original_files = read_all_files()
    capsys.readouterr()
    assert dispatch_command(command.split()) == 2
    assert name in capsys.readouterr().err and read_all_files() == original_files
    assert dispatch_command([*command.split(), "--overwrite"]) == 0
    assert read_all_files()[Path(name)] != original_files[Path(name)]
    assert dispatch_command(command.split()) == 0


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("predict d/images --model=rbd --output_dir=d/masks", "d/masks/01.png"),
        ("predict d/images --model=rbd --output_dir=out --format=jpg", "out/01.jpg"),
        ("predict d/images --model=rbd --output_dir=out --format=webp --resume", "out/01.webp"),
        ("explain d/images/01.png --model=rbd --output_dir=out", "out/01_explain.png"),
        ("evaluate --dataset=d --maps=d/masks --output_dir=out", "out/table.tex"),
        ("evaluate --dataset=d --maps=d/masks --output_dir=out", "out/results.json"),
        ("export bsfe --output_dir=out", "out/config.json"),
    ],
)
def test_existing_user_file_is_named_and_preserved(command, name, capsys):
    Path("out").mkdir()
    shutil.copy("d/masks/01.png", "out/user_file")
    shutil.move("out/user_file", name)
    assert_requires_overwrite(command, name, capsys)


def test_edited_table_is_treated_as_user_file(capsys):
    command = "evaluate --dataset=d --maps=d/masks --output_dir=out"
    assert dispatch_command(command.split()) == 0
    with open("out/table.tex", "a") as table:
        table.write("% The user's caption")
    assert_requires_overwrite(command, "out/table.tex", capsys)


def test_export_replaces_only_the_same_model(capsys):
    saljax.export("bsfe", "out")
    saljax.export("bsfe", "out", int8=True)
    assert_requires_overwrite(
        "export deepshallow-resnet18 --output_dir=out", "out/weights.safetensors", capsys
    )
    saljax.export("bsfe", "run/best")
    Path("run/run.json").write_text("{}")
    with pytest.raises(saljax.UsageError, match="overwrite=True"):
        saljax.export("bsfe", "run/best", int8=True)


def test_training_preserves_user_files_and_restarts_only_with_overwrite():
    def run_training(overwrite=False, **overrides):
        task = toy.make_task(toy.Config(steps=4, **overrides))
        loop.run_training(task, open_dataset("d"), Path("run"), overwrite=overwrite)
        return json.loads(Path("run/run.json").read_text())["config"]["seed"]

    user_file = write_dataset_files(Path("run/.prepared"), "notes/a.png") / "notes/a.png"
    with pytest.raises(saljax.UsageError, match=r"\.prepared/notes"):
        run_training()
    assert run_training(overwrite=True) == run_training() == 0
    with pytest.raises(saljax.UsageError, match="--overwrite"):
        run_training(seed=1)
    assert run_training(overwrite=True, seed=1) == 1
    original_mtime = Path("run/last/weights.safetensors").stat().st_mtime_ns
    run_training(overwrite=True, seed=1)
    assert (
        Path("run/last/weights.safetensors").stat().st_mtime_ns == original_mtime
        and user_file.exists()
    )


@pytest.mark.parametrize(
    "command",
    [
        "predict d/images --output_dir=gs://bucket/out",
        "predict s3://bucket/in --output_dir=out",
        "evaluate --dataset=d --maps=d/masks --output_dir=gs://bucket/out",
        "evaluate --dataset=gs://bucket/d --output_dir=out",
        "train bsfe --dataset=d --workdir=gs://bucket/run",
        "export bsfe --output_dir=gs://bucket/model",
        "explain d/images/01.png --output_dir=gs://bucket/out",
        "models --log_dir=gs://bucket/logs",
    ],
)
def test_url_is_rejected_as_a_path(command, capsys):
    assert dispatch_command(command.split()) == 2
    assert "not a local path" in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["d"]


def test_ambiguous_model_name_is_rejected(capsys):
    assert dispatch_command(["export", "bsfe", "--output_dir=deepshallow-vit"]) == 0
    assert "--model=./deepshallow-vit" in capsys.readouterr().out
    with pytest.raises(saljax.UsageError, match="means two models"):
        saljax.load("deepshallow-vit")
    for name in ("./deepshallow-vit", Path("deepshallow-vit")):
        assert saljax.load_weights(name)[0].side
    assert saljax.load_weights()[0] == saljax.load_weights("shipped:deepshallow-vit")[0]
    assert saljax.load_weights()[0].backbone == "dinov2-small"


def test_predicted_maps_next_to_images_are_not_ground_truth():
    write_dataset_files(Path("inputs"), "a.jpg b.jpg")
    for directory in ("set/masks", "inputs"):
        assert (
            dispatch_command(["predict", "inputs", "--model=rbd", f"--output_dir={directory}"]) == 0
        )
    for need_images in (True, False):
        with pytest.raises(saljax.UsageError, match="did not predict"):
            open_dataset("inputs", need_images)
    assert len(open_dataset(write_dataset_files(Path("set"), "images/a.jpg images/b.jpg"))) == 2
