import dataclasses
import shutil
import threading

import numpy as np
import pytest
from PIL import Image

from saljax.evaluation import compare, evaluate, outputs
from saljax_common import metrics
from saljax_common.datasets import open_dataset
from saljax_common.errors import UsageError
from saljax_common.inference.model import HostStage, Model
from tests.dataset_files import IMAGE, MASK, make_orientation_exif, save_array, write_dataset_files

RECORD_BYTES = 2128


@pytest.fixture(autouse=True)
def disable_report(monkeypatch):
    """Skips the report, which is slow to render and reruns the model on its worst cases."""
    monkeypatch.setattr(outputs, "write_outputs", lambda *arguments: None)


def predict_redness(rgb):
    return rgb[..., 0] / np.float32(255)


class RecordingModel:
    """Wraps a model that records each image's pixel sum, and is interrupted after `stop_after`."""

    def __init__(self, fingerprint="red", stop_after=None):
        self.image_sums = []

        def predict_map(state):
            if len(self.image_sums) == stop_after:
                raise KeyboardInterrupt
            self.image_sums.append(state["rgb"].sum())
            return {"saliency": predict_redness(state["rgb"])}

        self.model = Model("red", (HostStage(predict_map),), fingerprint)


def test_model_function_and_array_metrics_agree(disc_dataset):
    images, masks = (
        [np.asarray(Image.open(path)) for path in sorted((disc_dataset / subdirectory).iterdir())]
        for subdirectory in ("images", "masks")
    )
    thread_ids = set()

    def predict_and_record_thread(rgb):
        thread_ids.add(threading.get_ident())
        return predict_redness(rgb)

    result = evaluate(predict_and_record_thread, disc_dataset)
    assert thread_ids == {threading.get_ident()}
    assert result == evaluate(RecordingModel().model, disc_dataset)
    assert result == metrics.mean_scores(map(predict_redness, images), masks)
    expected_metrics = metrics.score(predict_redness(images[3]), masks[3])
    assert list(result.rows[3]) == list(expected_metrics.values())
    assert result.contributions.mean(axis=0) == pytest.approx(
        [result[name] for name in metrics.METRIC_NAMES]
    )
    assert f"on discs (12 images, standard): mae {result['mae']:.4f}" in str(result)
    assert evaluate(predict_redness, disc_dataset, "raw")["mae"] != result["mae"]


def test_interrupted_job_resumes_with_different_shard_count(disc_dataset, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        evaluate(RecordingModel(stop_after=9).model, disc_dataset, output_dir=tmp_path, workers=1)
    (path,) = tmp_path.glob("journal/*/*")
    cached_count = path.stat().st_size // RECORD_BYTES
    assert 0 < cached_count <= 9
    recorder = RecordingModel()
    for index in (2, 0, 1):
        merged_results = compare(
            [recorder.model], [disc_dataset], output_dir=tmp_path, shard=(index, 3)
        )
        assert bool(merged_results) == (len(recorder.image_sums) == 12 - cached_count)
    assert merged_results[0] == evaluate(recorder.model, disc_dataset, output_dir=tmp_path)
    assert len(recorder.image_sums) == len(set(recorder.image_sums)) == 12 - cached_count
    assert merged_results[0] == evaluate(predict_redness, disc_dataset)


def test_corrupt_records_are_rescored_and_duplicates_count_once(disc_dataset, tmp_path):
    expected = evaluate(RecordingModel().model, disc_dataset, output_dir=tmp_path)
    (path,) = tmp_path.glob("journal/*/*")
    content = bytearray(path.read_bytes()[:-100])
    content[20] ^= 1
    path.write_bytes(content)
    shutil.copy(path, path.with_stem("copy"))
    recorder = RecordingModel()
    assert evaluate(recorder.model, disc_dataset, output_dir=tmp_path) == expected
    assert len(recorder.image_sums) == 2


@pytest.mark.parametrize("change", ["params", "protocol", "mask", "image", "no fingerprint"])
def test_result_cache_is_not_reused_after_input_change(disc_dataset, tmp_path, change):
    dataset = shutil.copytree(disc_dataset, tmp_path / "dataset")
    fingerprint = "" if change == "no fingerprint" else "red"
    evaluate(RecordingModel(fingerprint).model, dataset, output_dir=tmp_path)
    if change in ("mask", "image"):
        directory = dataset / ("masks" if change == "mask" else "images")
        shutil.copy(directory / "00.png", directory / "01.png")
    recorder = RecordingModel("other" if change == "params" else fingerprint)
    protocol = "raw" if change == "protocol" else "standard"
    evaluate(recorder.model, dataset, protocol, output_dir=tmp_path)
    assert len(recorder.image_sums) == 12


def test_modified_map_file_is_rescored(tmp_path):
    dataset = write_dataset_files(tmp_path / "dataset", "gt/a.png")
    maps = write_dataset_files(tmp_path / "maps", "a.png")
    assert evaluate(maps, dataset, output_dir=tmp_path)["mae"] == 0
    save_array(maps / "a.png", ~MASK)
    assert evaluate(maps, dataset, output_dir=tmp_path)["mae"] == 1


def test_maps_are_resized_and_rotated_to_match_masks(tmp_path):
    dataset = write_dataset_files(tmp_path / "dataset", "img/a.jpg img/b.jpg gt/a.png gt/b.png")
    save_array(dataset / "img/c.jpg", IMAGE, exif=make_orientation_exif(6))
    save_array(dataset / "gt/c.png", np.rot90(MASK, -1))
    save_array(tmp_path / "maps/a.jpg", np.kron(MASK, np.full((3, 3), 255, np.uint8)))
    save_array(tmp_path / "maps/b.png", Image.fromarray(MASK).resize((96, 96)))
    save_array(tmp_path / "maps/c.png", MASK)
    assert evaluate(tmp_path / "maps", dataset).rows[:, 0].max() < 0.02


@pytest.mark.parametrize("method", [predict_redness, RecordingModel().model])
def test_unreadable_files_are_listed_and_other_images_scored(
    disc_dataset, tmp_path, caplog, method
):
    dataset = shutil.copytree(disc_dataset, tmp_path / "dataset")
    (dataset / "images/03.png").write_text("broken")
    (dataset / "masks/05.png").write_bytes(b"")
    result = evaluate(method, dataset)
    assert (result.images, result.complete, list(result.failures)) == (10, False, ["03", "05"])
    expected_errors = np.delete(evaluate(method, disc_dataset).rows[:, 0], [3, 5])
    assert result["mae"] == pytest.approx(expected_errors.mean())
    assert "INCOMPLETE: 10 of 12" in str(result) and "masks/05.png" in caplog.text


def test_pairing_is_checked_before_any_prediction(disc_dataset, tmp_path):
    recorder = RecordingModel()
    with pytest.raises(UsageError, match="no map for 11 of 12"):
        compare([recorder.model, write_dataset_files(tmp_path, "00.png")], [disc_dataset])
    assert not recorder.image_sums


def test_duplicate_method_names_are_made_unique(disc_dataset, tmp_path):
    maps = [
        shutil.copytree(disc_dataset / "masks", tmp_path / run / "out" / "discs") for run in "ab"
    ]
    model = RecordingModel().model
    results = compare([*maps, model, dataclasses.replace(model, fingerprint="2")], [disc_dataset])
    assert [result.method for result in results] == ["a/out", "b/out", "red", "red (2)"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"methods": "maps"}, "methods must be a list, got 'maps'"),
        ({"datasets": "ECSSD"}, "datasets must be a list, got 'ECSSD'"),
        ({"scores": "mae"}, "scores must be a list, got 'mae'"),
        ({"examples": "03"}, "examples must be a list, got '03'"),
        ({"methods": []}, "methods must not be empty"),
        ({"datasets": []}, "datasets must not be empty"),
        ({"shard": (0, 2)}, "requires an output_dir"),
    ],
)
def test_compare_names_invalid_argument(disc_dataset, arguments, message):
    valid_arguments = {"methods": [predict_redness], "datasets": [disc_dataset]}
    with pytest.raises(UsageError, match=message):
        compare(**valid_arguments | arguments)


def test_result_uses_name_of_dataset_object(disc_dataset):
    dataset = open_dataset(disc_dataset)
    dataset.name = "THUR"
    assert evaluate(predict_redness, dataset).dataset == "THUR"
