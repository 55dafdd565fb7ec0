"""Stored files keep their keys, and the files of earlier commits open and resume.

`format1.zip` was written by 8f3d1ed: a dataset, a workdir of four steps without its last
checkpoint, the final model, and that model's metrics. `format1_f85da25.zip` was written by
`stored_files.write_stored_files` at f85da25; its last checkpoints, logs and plots were removed.

The string literals in this file are stored keys. Renaming one breaks users' files.
"""

import contextlib
import csv
import dataclasses
import json
import re
import shutil
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors
from PIL import Image

import deepshallow_jax
import saljax
from launch.dispatch import dispatch_command
from saljax_common import serialization
from saljax_common.training import checkpoints, splits
from tests import toy
from tests.saljax import stored_files
from tests.saljax.stored_files import METRIC_NAMES, TRAIN_FUNCTIONS

RESULT_CACHE_DTYPE = np.dtype(
    [("crc32", "<u4"), ("index", "<u4"), ("metrics", "<f8", 9), ("histograms", "<u4", (2, 256))]
)
PROVENANCE_PATTERN = "saljax [0-9a-f]{32} object [0-9a-f]{32} [0-9a-f]{32}"


def enter_archive(name, directory, monkeypatch):
    deepshallow_jax.register_backbone("one-layer", lambda config, dtype: toy.Backbone())
    shutil.unpack_archive(Path(__file__).with_name(name), directory)
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture
def files_8f3d1ed(tmp_path, monkeypatch):
    return enter_archive("format1.zip", tmp_path, monkeypatch)


@pytest.fixture
def files_f85da25(tmp_path, monkeypatch):
    return enter_archive("format1_f85da25.zip", tmp_path, monkeypatch)


@pytest.fixture(scope="module")
def current_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("current")
    with contextlib.chdir(directory):
        stored_files.write_stored_files()
    return directory


def read_json(path):
    return json.loads(Path(path).read_text())


def get_key_paths(value, prefix=""):
    """Returns the path of every key in a JSON value. List indices are not part of a path."""
    if isinstance(value, list):
        return {path for item in value for path in get_key_paths(item, prefix)}
    paths = set()
    for key, item in value.items() if isinstance(value, dict) else ():
        paths |= {f"{prefix}/{key}", *get_key_paths(item, f"{prefix}/{key}")}
    return paths


def assert_same_model(actual_directory, expected_directory):
    actual, expected = (
        serialization.read_model(Path(directory))
        for directory in (actual_directory, expected_directory)
    )
    assert actual.method == expected.method
    assert actual.config.items() >= expected.config.items()
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual.params, expected.params
    )


# Files that the current code writes.


@pytest.mark.parametrize(
    "path",
    [
        *(
            f"{workdir}/{name}"
            for workdir in TRAIN_FUNCTIONS
            for name in ("run.json", "config.json", "best/config.json", "last/config.json")
        ),
        "exported/config.json",
        "scores/results.json",
        "predictions/00_boxes.json",
        "tfds/discs/1.0.0/metadata.json",
    ],
)
def test_json_file_has_every_key_of_f85da25(path, current_files, files_f85da25):
    expected = get_key_paths(read_json(files_f85da25 / path))
    assert expected
    assert expected - get_key_paths(read_json(current_files / path)) == set()


def test_run_json_keys(current_files):
    run = read_json(current_files / "custom/run.json")
    expected = {"format", "method", "config", "dataset", "init", "request", "code", "versions"}
    assert run.keys() >= expected
    assert run["method"] == "own"
    assert run["request"].keys() >= {"preset", "fields", "shipped_init"}
    assert run["request"]["preset"] == "default"
    assert run["code"].keys() == {"network", "loss", "optimiser", "starting point"}


def test_dataset_and_initial_params_digests_equal_f85da25(current_files, files_f85da25):
    actual, expected = (
        read_json(directory / "custom/run.json") for directory in (current_files, files_f85da25)
    )
    assert actual["dataset"] == expected["dataset"]
    assert actual["code"]["starting point"] == expected["code"]["starting point"]


@pytest.mark.parametrize("workdir", TRAIN_FUNCTIONS)
def test_checkpoint_keys(workdir, current_files, files_f85da25):
    actual, expected = (root / workdir / "checkpoints/2" for root in (current_files, files_f85da25))
    record = read_json(actual / "record/metadata")
    keys = {"step", "losses", "validations", "smoothed_accuracy", "anchor", "stopped"}
    assert record.keys() >= keys
    expected_losses = read_json(expected / "record/metadata")["losses"]
    assert [entry[:2] for entry in record["losses"]] == [entry[:2] for entry in expected_losses]
    actual_tree, expected_tree = (
        read_json(checkpoint / "state/_METADATA")["tree_metadata"]
        for checkpoint in (actual, expected)
    )
    assert actual_tree.keys() == expected_tree.keys()


def test_split_json_keys(current_files):
    split = read_json(current_files / "deepshallow/split.json")
    assert split == {"training": ["01", "02", "03"], "validation": ["00"]}


def test_model_directory_keys(current_files):
    description = read_json(current_files / "exported/config.json")
    assert description.keys() >= {"format", "method", "config", "weights", "trained_on"}
    assert (description["method"], description["weights"]) == ("deepshallow", "int8")
    expected = {"dataset": "discs", "training_images": 3, "validation_images": 1, "init": None}
    assert description["trained_on"].items() >= expected.items()
    with safetensors.safe_open(current_files / "exported/weights.safetensors", "numpy") as file:
        assert "checksum" in file.metadata()


def test_param_names_and_shapes_equal_f85da25(current_files, files_f85da25):
    expected = read_json(files_f85da25 / "param_shapes.json")
    assert len(expected) == 6
    for layer in ("context_down", "context_up"):  # Stored matting params may lack these layers.
        expected["matting"] |= {f"{layer}/bias": [40], f"{layer}/kernel": [10, 40]}
    assert read_json(current_files / "param_shapes.json") == expected


@pytest.mark.parametrize("workdir", TRAIN_FUNCTIONS)
def test_trained_param_names_and_shapes_equal_f85da25(workdir, current_files, files_f85da25):
    actual, expected = (
        jax.tree.map(np.shape, serialization.read_model(root / workdir / "last").params)
        for root in (current_files, files_f85da25)
    )
    assert actual == expected


def test_tfds_keys(current_files):
    metadata = read_json(current_files / "tfds/discs/1.0.0/metadata.json")
    assert metadata.keys() >= {"name", "fingerprint", "ids", "pictures", "unmasked"}
    assert metadata["pictures"] == [f"images/0{index}.png" for index in range(4)]
    features = read_json(current_files / "tfds/discs/1.0.0/features.json")
    assert features["featuresDict"]["features"].keys() == {"id", "image", "mask"}


def test_results_json_keys(current_files):
    summary = read_json(current_files / "scores/results.json")
    assert summary.keys() >= {"format", "protocol", "complete", "results", "comparisons"}
    result_keys = {"dataset", "method", "images", "complete", "failures", "unmasked", "intervals"}
    assert summary["results"][0].keys() >= {*result_keys, *METRIC_NAMES, "max_f_matlab"}
    comparison_keys = {"dataset", "method", "baseline", "score", "images"}
    comparison_keys |= {"difference", "interval", "p_value"}
    assert summary["comparisons"][0].keys() >= comparison_keys


def test_result_cache_layout(current_files):
    cached_metrics = []
    for path in current_files.glob("scores/journal/*/*.rows"):
        records = np.fromfile(path, RESULT_CACHE_DTYPE)
        assert sorted(records["index"]) == [0, 1, 2, 3]
        assert all(record["crc32"] == zlib.crc32(record.tobytes()[4:]) for record in records)
        assert (records["histograms"].sum(axis=(1, 2)) == 40 * 48).all()
        cached_metrics.append(records["metrics"].mean(axis=0))
    results = read_json(current_files / "scores/results.json")["results"]
    expected = [[result[name] for name in METRIC_NAMES] for result in results]
    np.testing.assert_allclose(sorted(map(list, cached_metrics)), sorted(expected), atol=1e-3)


def test_provenance_metadata_fields(current_files):
    directory = current_files / "predictions"
    with Image.open(directory / "00.png") as image:
        assert re.fullmatch(PROVENANCE_PATTERN, image.info["Software"])
    for name in ("00.jpg", "00.webp"):
        with Image.open(directory / name) as image:
            assert re.search(f'xmp:CreatorTool="{PROVENANCE_PATTERN}"', image.info["xmp"].decode())
    assert re.fullmatch(PROVENANCE_PATTERN, read_json(directory / "00_boxes.json")["software"])


# Files that f85da25 wrote.


@pytest.mark.parametrize("workdir", TRAIN_FUNCTIONS)
def test_f85da25_workdir_resumes_to_same_params(workdir, files_f85da25, caplog):
    shutil.move(f"{workdir}/last", "expected")
    with caplog.at_level("INFO", "saljax"):
        TRAIN_FUNCTIONS[workdir]()
    assert "resuming from step 2" in caplog.text.lower()
    assert_same_model(f"{workdir}/last", "expected")
    split = read_json(f"{workdir}/split.json")
    assert split == {"training": ["00", "01", "03"], "validation": ["02"]}
    rows = list(csv.DictReader(Path(workdir, "history.csv").read_text().splitlines()))
    assert [row["step"] for row in rows if row["loss"]] == ["1", "2", "3", "4"]
    assert [row["step"] for row in rows if row["validation_mae"]][-2:] == ["2", "4"]


def test_f85da25_workdir_preserves_users_history_file(files_f85da25):
    Path("custom/history.csv").write_text("epoch,loss\n")
    with pytest.raises(saljax.UsageError, match=r"would replace custom/history\.csv"):
        stored_files.train_custom()
    assert Path("custom/history.csv").read_text() == "epoch,loss\n"


@pytest.mark.parametrize("directory", ["deepshallow", "exported"])
def test_f85da25_model_keeps_its_validation_split_when_fine_tuned(directory, files_f85da25):
    model = serialization.read_model(Path(directory))
    dataset = splits.DatasetUnion([saljax.open_dataset("discs")])
    trained_digests = splits.get_trained_digests(model, dataset)
    config = toy.Config(validation_fraction=0.5, split_seed=3)
    assert splits.split_by_id(dataset.ids, config, trained_digests) == ([0, 1, 3], [2])


def test_f85da25_checkpoint_is_readable_as_a_model(files_f85da25):
    step_2, step_4 = (
        checkpoints.read_checkpoint(Path("custom"), 2),
        serialization.read_model(Path("custom/last")),
    )
    assert jax.tree.map(np.shape, step_2.params) == jax.tree.map(np.shape, step_4.params)
    assert not np.array_equal(*(model.params["Dense_0"]["kernel"] for model in (step_2, step_4)))


def test_f85da25_workdir_rejects_changed_config(files_f85da25):
    with pytest.raises(saljax.UsageError, match="seed"):
        stored_files.train_custom(seed=1)


def test_f85da25_exported_model_has_workdir_params(files_f85da25):
    exported, best = (
        saljax.load(directory, precision="float32")("discs/images/00.png")
        for directory in ("exported", "deepshallow")
    )
    assert np.ptp(best) > 0
    np.testing.assert_allclose(exported, best, atol=1e-5)


def test_f85da25_tfds_copy_opens_and_is_up_to_date(files_f85da25):
    copy, source = map(saljax.open_dataset, (f"tfds:{files_f85da25}/tfds/discs", "discs"))
    assert len(copy) == 4
    for index in range(4):
        np.testing.assert_equal(copy[index], source[index])
    assert dispatch_command(["tfds", "discs", "--data_dir=tfds"]) == 0
    assert [path.name for path in Path("tfds/discs").iterdir()] == ["1.0.0"]


def test_f85da25_result_cache_is_readable(files_f85da25):
    """The name of a cache directory depends on the code, so the old records are copied to it."""
    saljax.evaluate("discs/masks", "discs", output_dir="new_scores")
    (new_path,) = Path().glob("new_scores/journal/*/*.rows")
    rbd_path = max(
        Path().glob("scores/journal/*/*.rows"),
        key=lambda path: np.fromfile(path, RESULT_CACHE_DTYPE)["metrics"][:, 0].sum(),
    )
    shutil.copy(rbd_path, new_path)
    actual = saljax.evaluate("discs/masks", "discs", output_dir="new_scores")
    expected = read_json("scores/results.json")["results"][0]
    assert expected["mae"] > 0
    for name in METRIC_NAMES:
        assert actual[name] == pytest.approx(expected[name], abs=1e-9)


def test_f85da25_evaluation_outputs_are_replaced_without_overwrite(files_f85da25):
    saljax.evaluate("discs/masks", "discs", output_dir="scores")
    assert len(read_json("scores/results.json")["results"]) == 1


def test_f85da25_predictions_are_replaced_only_with_overwrite(files_f85da25):
    Image.open("discs/images/01.png").save("discs/images/00.png")
    old_contents = {path: path.read_bytes() for path in Path("predictions").iterdir()}
    command = ["predict", "discs/images/00.png", "--model=rbd", "--output_dir=predictions"]
    assert dispatch_command(command) == 2
    assert all(path.read_bytes() == content for path, content in old_contents.items())
    stored_files.run_predict("--resume", "--overwrite")
    assert set(Path("predictions").iterdir()) == old_contents.keys()
    assert all(path.read_bytes() != content for path, content in old_contents.items())


# Files that 8f3d1ed wrote.


def test_8f3d1ed_model_reproduces_its_results_json(files_8f3d1ed):
    old_summary = read_json("scores/results.json")
    saljax.evaluate(saljax.load("model", precision="float32"), "discs", output_dir="scores")
    new_summary = read_json("scores/results.json")
    assert new_summary.keys() >= old_summary.keys() and new_summary["format"] == 1
    (expected,), (actual,) = old_summary["results"], new_summary["results"]
    assert actual.keys() >= expected.keys()
    for name in ("mae", "max_f", "weighted_f", "s_measure", "mean_e", "images", "complete"):
        assert actual[name] == pytest.approx(expected[name], abs=1e-4)


def test_8f3d1ed_workdir_resumes_to_same_params(files_8f3d1ed, caplog):
    shutil.rmtree("run/last")
    fields = {"backbone": "one-layer", "pretrained": "", "size": 32, "augment": False}
    with caplog.at_level("INFO", "saljax"):
        saljax.train("resnet18", "discs", "run", steps=4, batch_size=2, **fields)
    assert "resuming from step 2" in caplog.text.lower()
    (config, actual), (expected_config, expected) = map(saljax.load_weights, ("run/last", "model"))
    assert config == expected_config
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected)


def test_fingerprint_depends_on_saljax_code_and_custom_code(files_8f3d1ed, monkeypatch):
    class EditedBackbone(toy.Backbone):
        def __call__(self, image, keys=None):
            return 2 * super().__call__(image)

    model = serialization.read_model(Path("model"))
    custom_model = dataclasses.replace(model, config=model.config | {"prior": "custom"})
    serialization.write_model(Path("custom"), custom_model)

    def get_fingerprint(gain=1, backbone=toy.Backbone):
        deepshallow_jax.register_prior("custom", lambda rgb: rgb[..., 0] / (255 * gain))
        deepshallow_jax.register_backbone("one-layer", lambda config, dtype: backbone())
        return saljax.load("custom").fingerprint

    original_fingerprint = get_fingerprint()
    assert original_fingerprint == get_fingerprint()
    edited_fingerprints = get_fingerprint(gain=2), get_fingerprint(backbone=EditedBackbone)
    assert len({original_fingerprint, *edited_fingerprints}) == 3
    monkeypatch.setattr("saljax.loading.hash_source_code", lambda: "edited")
    assert get_fingerprint() != original_fingerprint
