"""Tests the kinds of methods and metrics: runs, missing maps, names, TTA and custom metrics."""

import functools
import shutil
from pathlib import Path

import numpy as np
import pytest

import saljax
from deepshallow_jax.inputs import prepare_inputs
from saljax.evaluation import compare, evaluate, outputs
from saljax.scoring import metric_registry
from saljax_common.errors import UsageError
from saljax_common.inference.devices import DeviceStage
from saljax_common.inference.model import HostStage, Model
from tests.dataset_files import MASK, save_array, write_dataset_files

pytestmark = pytest.mark.usefixtures("isolate_test")


@pytest.fixture
def isolate_test(monkeypatch, tmp_path):
    """Skips the report, restores the metric registry, and creates the datasets A and B."""
    monkeypatch.setattr(outputs, "write_outputs", lambda *arguments: None)
    monkeypatch.setattr(metric_registry, "_METRICS", {**metric_registry._METRICS})
    monkeypatch.chdir(tmp_path)
    write_dataset_files(tmp_path, "A/gt/1.png A/gt/2.png B/gt/2.png B/gt/3.png")


def make_constant_method(value):
    return lambda rgb: np.full((2, 2), value)


def test_runs_are_averaged_with_sample_sd(disc_dataset):
    runs = [make_constant_method(value) for value in (0.0, 0.2, 1.0)]
    singles = compare(runs, [disc_dataset], "raw", scores=["iou"])
    (result,) = compare({"Ours": runs}, [disc_dataset], "raw", scores=["iou"])
    assert (result.method, result.images, list(result.runs)) == ("Ours", 12, singles)
    for name in ("mae", "max_f", "iou"):
        values = [single[name] for single in singles]
        assert result[name] == pytest.approx(np.mean(values))
        assert result.sd[name] == pytest.approx(np.std(values, ddof=1))
    np.testing.assert_allclose(result.curves["f"], np.mean([run.curves["f"] for run in singles], 0))
    assert f"mae {result['mae']:.4f} ± {result.sd['mae']:.4f}" in str(result)
    assert singles[0].sd == {}


@pytest.mark.parametrize("source", ["rival", "rival/A"])
def test_method_without_maps_of_a_dataset_gets_a_dash(source, caplog):
    write_dataset_files(Path("rival/A"), "1.png 2.png")  # The id 2 is also one of B's.
    results = compare([source], ["A", "B"], scores=["mae"], missing="skip")
    assert [(result.is_absent, result.images) for result in results] == [(False, 2), (True, 0)]
    assert str(results).splitlines()[2].split() == ["B", "rival", "-", "-"]
    assert "rival on B: no maps" in caplog.text


def test_repeated_name_may_cover_different_datasets():
    write_dataset_files(Path(), "x/A/1.png x/A/2.png y/B/2.png y/B/3.png")
    results = compare({"rival": ["x", "y"]}, ["A", "B"])
    assert [(result.complete, result["mae"], result.sd) for result in results] == [
        (True, 0, {})
    ] * 2


@pytest.mark.parametrize(
    ("files", "missing", "message"),
    [
        ("A/1.png A/2.png B/2.png", "error", "no map for 1 of 2 masks: 3. .* --missing=skip"),
        ("A/1.png A/2.png B/other.png", "skip", "B: no map for 2 of 2"),
        ("C/1.png", "skip", "A: no map for 2 of 2"),
    ],
)
def test_misnamed_or_partial_maps_are_an_error(files, missing, message):
    with pytest.raises(UsageError, match=message):
        compare([write_dataset_files(Path("rival"), files)], ["A", "B"], missing=missing)


def test_skip_scores_existing_maps_and_is_not_ranked():
    save_array(Path("rival/2.png"), ~MASK)
    results = compare(["rival"], ["A"], missing="skip", output_dir="out")
    (result,) = results
    assert (result["mae"], result.images, result.missing, result.failures) == (1, 1, ["1"], {})
    assert "1/2 incomplete" in str(results) and "skipped 1 without a map" in str(results)
    save_array(Path("rival/1.png"))
    assert evaluate("rival", "A", missing="skip", output_dir="out")["mae"] == 0.5


def test_model_name_is_loaded_unless_it_is_also_a_directory(disc_dataset):
    assert evaluate("rbd", disc_dataset) == evaluate(saljax.load("rbd"), disc_dataset)
    shutil.copytree(disc_dataset / "masks", "rbd")
    with pytest.raises(UsageError, match="rbd means two methods"):
        evaluate("rbd", disc_dataset)
    assert evaluate("./rbd", disc_dataset)["mae"] == 0
    Path("rbd/run.json").write_text("{}")  # A workdir is a model, although it contains plots.
    with pytest.raises(UsageError, match=r"has no weights\.safetensors"):
        evaluate("./rbd", disc_dataset)


def test_flip_averages_the_maps_of_image_and_mirror_image(disc_dataset):
    ramp = np.linspace(0, 1 / 255, 48, dtype=np.float32)
    stage = DeviceStage(
        lambda ramp, batch: {"saliency": batch["image"][..., 0] * ramp}, ramp, ["image"]
    )
    model = Model("ramp", (HostStage(functools.partial(prepare_inputs, 48, None)), stage), "ramp")

    def predict_map(rgb):
        return prepare_inputs(48, None, {"rgb": rgb})["image"][..., 0] * ramp

    expected = evaluate(
        lambda rgb: (predict_map(rgb) + predict_map(rgb[:, ::-1])[:, ::-1]) / 2, disc_dataset
    )
    assert evaluate(model, disc_dataset, output_dir="out") != expected
    methods = [model, predict_map, disc_dataset / "masks"]
    results = compare(methods, [disc_dataset], tta="flip", output_dir="out")
    assert results[0] == results[1] == expected
    assert [result.tta for result in results] == ["flip", "flip", "none"]
    with pytest.raises(UsageError, match="needs a model"):
        evaluate(disc_dataset / "masks", disc_dataset, tta="flip")


def test_additional_metrics_are_computed_on_request_and_cached(caplog):
    caplog.set_level("INFO", "saljax")
    maps = write_dataset_files(Path("maps"), "1.png")
    save_array(maps / "2.png", np.roll(MASK, 8, 1))

    def evaluate_maps(*scores):
        caplog.clear()
        return evaluate(maps, "A", scores=scores, output_dir="out"), "2 of 2" in caplog.text

    assert "iou" not in evaluate_maps()[0]
    result, was_cached = evaluate_maps("iou", "dice")
    assert (result["iou"], result["dice"], was_cached) == (pytest.approx(2 / 3), 0.75, False)
    result, was_cached = evaluate_maps("dice", "mae")
    assert (result["dice"], was_cached, "iou" in result) == (0.75, True, False)


def test_custom_metric_gets_normalized_map_and_is_never_stale():
    for name in ("1.png", "2.png"):
        save_array(Path("maps", name), np.uint8(MASK * 51 + 51).repeat(2, 0).repeat(2, 1))
    scale = 1

    def compute_peak(saliency, mask):
        assert (saliency.dtype, mask.dtype, saliency.shape) == (np.float32, bool, mask.shape)
        return scale * saliency.max()

    assert evaluate("maps", "A", "raw", scores=[compute_peak])["compute_peak"] == pytest.approx(0.4)
    saljax.register_metric("peak", compute_peak)
    for scale in (1, 2):
        assert evaluate("maps", "A", scores=["peak"], output_dir="out")["peak"] == scale
        for index in range(2):
            results = compare(["maps"], ["A"], scores=["peak"], output_dir="out", shard=(index, 2))
        assert results[0]["peak"] == scale


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda saliency, mask: saliency - mask, r"returned shape \[24, 32\]"),
        (lambda saliency, mask: None, "returned None"),
        (lambda saliency, mask: np.nan, "returned nan"),
        (lambda saliency: 0, "raised TypeError"),
    ],
)
def test_invalid_custom_metric_is_named_with_expected_shapes(function, message):
    saljax.register_metric("mine", function)
    with pytest.raises(UsageError, match=rf"mine \(<lambda>\) must map .*\[H, W\].* {message}"):
        evaluate("A/gt", "A", scores=["mine"])


def test_custom_metric_cannot_take_another_name():
    for name in ("mae", "iou", "method"):
        with pytest.raises(UsageError, match=f"cannot be called '{name}'"):
            saljax.register_metric(name, max)
    with pytest.raises(UsageError, match="Two metrics are called '<lambda>'"):
        evaluate("A/gt", "A", scores=[lambda *_: 0, lambda *_: 1])


def test_faint_16_bit_map_is_normalized_only_by_the_standard_protocol():
    for name in ("1.png", "2.png"):
        save_array(Path("maps", name), np.uint16(MASK) * 100)
    assert evaluate("maps", "A")["mae"] == 0
    assert evaluate("maps", "A", "raw")["mae"] == pytest.approx(MASK.mean())
