"""Tests `train`, `export`, `explain` and `models` with a single-convolution backbone."""

import contextlib
import csv
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import deepshallow_jax
import saljax
from launch.dispatch import dispatch_command
from saljax_common.training import loop
from saljax_common.training.monitor import TrainingMonitor
from tests import toy

CONFIG = {"preset": "resnet18", "backbone": "one-layer", "pretrained": "", "size": 32, "steps": 99}


@pytest.fixture(scope="module")
def workdir(disc_dataset, tmp_path_factory):
    deepshallow_jax.register_backbone("one-layer", lambda config, dtype: toy.Backbone())
    directory = tmp_path_factory.mktemp("train")
    (directory / "custom.json").write_text(json.dumps(CONFIG))
    flags = [
        f"--config={directory / 'custom.json'}",
        f"--dataset={disc_dataset}",
        f"--workdir={directory / 'workdir'}",
    ]
    overrides = ["--steps=6", "--batch_size=3", "--set=training_sizes=32,40", "--set=augment=false"]
    assert dispatch_command(["train", "deepshallow", *flags, *overrides]) == 0
    return directory / "workdir"


def test_flags_override_config_file_which_overrides_preset(workdir):
    config = json.loads((workdir / "config.json").read_text())
    assert (config["steps"], config["size"], config["prior"]) == (6, 32, "rbd")
    assert config["training_sizes"] == [32, 40]


def test_saved_config_resumes_its_run(workdir, disc_dataset, capsys):
    flags = [
        f"--config={workdir / 'config.json'}",
        f"--dataset={disc_dataset}",
        f"--workdir={workdir}",
    ]
    assert dispatch_command(["train", "deepshallow", *flags]) == 0
    assert "resuming from step 6" in capsys.readouterr().err


def test_exported_model_predicts_same_map_as_workdir(workdir, disc_dataset, tmp_path):
    assert dispatch_command(["export", str(workdir), f"--output_dir={tmp_path}", "--int8"]) == 0
    assert json.loads((tmp_path / "config.json").read_text())["weights"] == "int8"
    image_path = disc_dataset / "images/00.png"
    np.testing.assert_allclose(
        saljax.load(tmp_path)(image_path), saljax.load(workdir)(image_path), atol=0.01
    )


def test_export_does_not_overwrite_a_workdir(workdir):
    for target in (workdir, workdir / "best"):
        assert dispatch_command(["export", str(workdir), f"--output_dir={target}", "--int8"]) == 2


def test_fine_tuning_starts_from_init_params(workdir, disc_dataset, tmp_path):
    saljax.train(
        None, disc_dataset, tmp_path, init=workdir, steps=1, augment=False, head_learning_rate=0
    )
    config, params = saljax.load_weights(tmp_path / "last")
    assert (config.backbone, config.batch_size) == ("one-layer", 8)
    np.testing.assert_equal(params, saljax.load_weights(workdir)[1])


def test_teacher_changes_params_when_training_with_synthetic_samples(
    workdir, disc_dataset, tmp_path
):
    kernels = []
    for index, overrides in enumerate([{}, {"teacher": "rbd", "teacher_weight": 1}]):
        settings = {"steps": 1, "augment": False, "drawn_share": 0.2, **overrides}
        saljax.train(None, disc_dataset, tmp_path / str(index), init=workdir, **settings)
        config, params = saljax.load_weights(tmp_path / str(index) / "last")
        kernels.append(params["backbone"]["Conv_0"]["kernel"])
    assert (config.teacher, config.drawn_share) == ("rbd", 0.2)
    assert not np.array_equal(*kernels)


CUSTOM_PARTS = """
import flax.linen as nn, jax.numpy as jnp
import deepshallow_jax, saljax

class Pyramid(nn.Module):
    @nn.compact
    def __call__(self, images, keys):
        return [images[:, ::16, ::16], nn.Dense(2)(images[:, ::8, ::8])]

deepshallow_jax.register_backbone("pyramid", lambda config, dtype: Pyramid())
saljax.register_loss("mean_mask", lambda logits, mask: mask + 0 * logits)
saljax.register_augmentation("fill", lambda key, image, mask: (image, jnp.full_like(mask, 3.5)))
"""


def test_imported_parts_train_on_several_datasets(disc_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("custom_parts.py").write_text(CUSTOM_PARTS)
    for seed, name in enumerate(["extra", "validation"], 1):
        toy.write_disc_dataset(Path(name), 2, seed)
    fields = "backbone=pyramid pretrained= size=32 shallow=none loss=mean_mask augmentation=fill"
    flags = [f"--set={field}" for field in [*fields.split(), "drawn_share=0"]]
    flags += [f"--dataset={disc_dataset}", "--validation_dataset=validation"]
    flags += ["--image_dir=extra/images", "--mask_dir=extra/masks", "--mask_encoding=soft"]
    flags += ["--import=custom_parts.py", "--steps=1", "--batch_size=2", "--workdir=run"]
    assert dispatch_command(["train", "deepshallow", *flags]) == 0
    split = json.loads(Path("run/split.json").read_text())
    assert split["training"][11:] == ["discs/11", "extra/00", "extra/01"]
    assert split["validation"] == ["00", "01"]
    assert json.loads(Path("run/run.json").read_text())["mask_encoding"] == ["soft"] * 3
    *_, last_row = csv.DictReader(Path("run/history.csv").read_text().splitlines())
    assert float(last_row["loss"]) == pytest.approx(3.5)
    assert set(saljax.load_weights("run")[1]["pyramid"]) == {"lateral0", "lateral1", "output"}


def test_train_distinguishes_a_list_of_datasets_from_a_list_of_pairs(disc_dataset, monkeypatch):
    def report_sizes(config, datasets, *_):
        raise LookupError([len(dataset) for dataset in datasets])

    monkeypatch.setattr("saljax.training.train_method", report_sizes)
    dataset = saljax.open_dataset(disc_dataset)
    path_pairs = [(dataset.image(index), dataset.get_mask_name(index)) for index in range(2)]
    dict_pairs = [dataset[index] for index in range(3)]
    for source, expected in [
        (path_pairs, [2]),
        (dict_pairs, [3]),
        ([dict_pairs, path_pairs, disc_dataset], [3, 2, 12]),
        ((str(disc_dataset), dataset), [12, 12]),
    ]:
        with pytest.raises(LookupError) as error_info:
            saljax.train("vit", source, "unused")
        assert error_info.value.args == (expected,)


def test_sigterm_saves_a_checkpoint_after_the_log_pipe_closes(disc_dataset, tmp_path, monkeypatch):
    """This is `saljax train ... 2>&1 | tee log`, when a scheduler signals the process group."""
    reader, writer = os.pipe()
    record_step = TrainingMonitor.record_step

    def terminate_process_group(*arguments):
        os.close(reader)
        signal.raise_signal(signal.SIGTERM)
        record_step(*arguments)

    def train_toy_task(*_, **__):
        loop.run_training(toy.make_task(toy.Config()), saljax.open_dataset(disc_dataset), tmp_path)

    monkeypatch.setattr(TrainingMonitor, "record_step", terminate_process_group)
    monkeypatch.setattr("saljax.training.train_method", train_toy_task)
    with open(writer, "w") as pipe, contextlib.redirect_stderr(pipe):
        flags = [f"--dataset={disc_dataset}", f"--workdir={tmp_path}"]
        assert dispatch_command(["train", "deepshallow", *flags]) == 1
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["1"]


def test_explain_final_panel_is_the_predicted_map(workdir, monkeypatch):
    panel_rows = []
    monkeypatch.setattr("saljax.figures.draw_panels", lambda rows, *_: panel_rows.extend(rows))
    monkeypatch.setattr("saljax_common.imaging.provenance.sign_file", lambda path: None)
    saljax.explain(np.full((20, 20, 3), 70, np.uint8), "unused.png", workdir, mssf=False)
    panels = dict(panel_rows[0])
    assert panels["deep"].any() and not panels["final"].any()


def test_explain_figure_adds_panels_for_mssf(workdir, disc_dataset, tmp_path):
    flags = [str(disc_dataset / "images/00.png"), f"--model={workdir}", f"--output_dir={tmp_path}"]
    sizes = []
    for mssf in ("--mssf", "--nomssf"):
        assert dispatch_command(["explain", *flags, mssf]) == 0
        with Image.open(tmp_path / "00_explain.png") as figure:
            sizes.append(figure.size)
    assert sizes[0][0] == sizes[1][0] * 5 // 4
    assert sizes[0][1] == pytest.approx(2 * sizes[1][1], abs=1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["deepshallow", "--set=lerning_rate=1"], "did you mean 'learning_rate'"),
        (["deepshallow", "--set=steps"], "FIELD=VALUE"),
        (["deepshallow", "--steps=0"], "steps must be greater than or equal to 1"),
        (["deepshallow", "--config=resnet34"], "neither a preset"),
        (["deepshallow", "--set=backbone=vgg"], "register_backbone"),
        (["deepshallow", "--set=loss=dise"], "saljax.register_loss('dise'"),
        (["deepshallow", "--validation_dataset=a,b"], "takes one dataset"),
        (["deepshallow", "--init=rbd"], "no weights"),
        (["deepshallow", "--init={workdir}", "--set=prior=none"], "does not fit this config"),
        (["bsfe", "--set=side=99999"], "side must be"),
        (["bsfe", "--set=hidden=999999,999999"], "300 million"),
        (["bsfe", "--set=patches=1e9"], "patches must be"),
        (["bsfe", "--set=micro_batches=1e9"], "micro_batches must be"),
        (["bsfe", f"--seed={2**64}"], "seed must be"),
        (["bsfe", "--set=zebra=1"], "No config field 'zebra'."),
        (["bsfe", "--init={workdir}"], "cannot start a bsfe run"),
    ],
)
def test_invalid_training_flag_is_reported_in_one_line(
    workdir, disc_dataset, tmp_path, capsys, flags, message
):
    flags = [flag.format(workdir=workdir) for flag in flags]
    flags += [f"--dataset={disc_dataset}", f"--workdir={tmp_path}"]
    assert dispatch_command(["train", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_models_command_lists_each_model_with_its_size(capsys):
    assert dispatch_command(["models"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [row[0] for row in rows] == list(saljax.MODELS)
    assert 20 < sum(float(row[1]) for row in rows) <= 45
