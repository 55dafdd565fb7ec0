import json

import numpy as np
import pytest

from saljax_common.errors import UsageError
from saljax_common.serialization import StoredModel, check_param_shapes, read_model, write_model

KERNEL = np.random.default_rng(0).normal(size=(300, 64)).astype("f4") * np.arange(64, dtype="f4")
PARAMS = {"layer": {"kernel": KERNEL, "bias": KERNEL[0]}, "gain": np.float32(2)}


@pytest.fixture
def model_directory(tmp_path):
    write_model(tmp_path / "model", StoredModel("toy", {"size": 3}, PARAMS, {"dataset": "discs"}))
    return tmp_path / "model"


def update_description(model_directory, **changes):
    path = model_directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_float32_round_trip_is_exact(model_directory):
    model = read_model(model_directory)
    np.testing.assert_equal(model.params, PARAMS)
    assert (model.method, model.config) == ("toy", {"size": 3})
    assert model.trained_on == {"dataset": "discs"}


def test_int8_error_is_within_half_a_quantization_step(model_directory, tmp_path):
    write_model(tmp_path / "int8", read_model(model_directory), int8=True)
    layer = read_model(tmp_path / "int8").params["layer"]
    assert layer["kernel"].dtype == np.float32
    assert (np.abs(layer["kernel"] - KERNEL) <= np.abs(KERNEL).max(0) / 253.9).all()
    np.testing.assert_equal(layer["bias"], KERNEL[0])
    int8_size = (tmp_path / "int8/weights.safetensors").stat().st_size
    assert int8_size < 0.3 * (model_directory / "weights.safetensors").stat().st_size


@pytest.mark.parametrize("from_int8", [True, None])
@pytest.mark.parametrize("step_fraction", [0.05, 0.2])
def test_int8_preserves_small_updates_to_dequantized_params(
    model_directory, tmp_path, step_fraction, from_int8
):
    write_model(tmp_path / "initial", read_model(model_directory), int8=True)
    initial_kernel = read_model(tmp_path / "initial").params["layer"]["kernel"][:, 1:]
    max_magnitude = np.abs(initial_kernel).max(axis=0)
    change = step_fraction * max_magnitude / 127 * (np.abs(initial_kernel) < max_magnitude)
    for fraction in (0, 1):
        model = StoredModel(
            "toy", {}, {"kernel": initial_kernel + fraction * change}, {}, from_int8=from_int8
        )
        write_model(tmp_path / "fine_tuned", model, int8=True)
        stored_change = read_model(tmp_path / "fine_tuned").params["kernel"] - initial_kernel
        assert stored_change.sum() / change.sum() == pytest.approx(fraction, abs=0.05)


def test_from_int8_is_stored_and_survives_a_float32_copy(model_directory, tmp_path):
    assert read_model(model_directory).from_int8 is False
    write_model(tmp_path / "int8", read_model(model_directory), int8=True)
    write_model(tmp_path / "float32", read_model(tmp_path / "int8"))
    assert read_model(tmp_path / "float32").from_int8 is True


@pytest.mark.parametrize(("int8", "expected"), [(False, None), (True, True)])
def test_read_model_handles_missing_from_int8_key(model_directory, int8, expected):
    write_model(model_directory, read_model(model_directory), int8)
    description = json.loads((model_directory / "config.json").read_text())
    del description["from_int8"]
    (model_directory / "config.json").write_text(json.dumps(description))
    assert read_model(model_directory).from_int8 is expected


def test_int8_rounds_pruned_params_to_nearest_and_preserves_zeros(tmp_path):
    pruned = KERNEL * (np.arange(len(KERNEL)) % 2)[:, None]
    write_model(tmp_path, StoredModel("toy", {}, {"kernel": pruned}, {}), int8=True)
    error = np.abs(read_model(tmp_path).params["kernel"] - pruned)
    assert (error <= np.abs(pruned).max(0) / 253.9).all() and not error[::2].any()


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: data[:-9], lambda data: b"", lambda data: data[:-1] + bytes([data[-1] ^ 1])],
)
def test_read_model_rejects_corrupt_weights_file(model_directory, corrupt):
    path = model_directory / "weights.safetensors"
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(UsageError, match="/model is corrupt"):
        read_model(model_directory)


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format": "one"}', '{"format": 1}'])
def test_read_model_rejects_corrupt_config_file(model_directory, text):
    (model_directory / "config.json").write_text(text)
    with pytest.raises(UsageError, match="/model is corrupt"):
        read_model(model_directory)


def test_read_model_rejects_edited_config(model_directory):
    update_description(model_directory, config={"size": 4})
    with pytest.raises(UsageError, match="changed after it was written"):
        read_model(model_directory)


def test_read_model_rejects_newer_format(model_directory):
    update_description(model_directory, format=2)
    with pytest.raises(UsageError, match="/model has format 2"):
        read_model(model_directory)


def test_check_param_shapes_reports_missing_tensor():
    with pytest.raises(UsageError, match="tensor gain is absent"):
        check_param_shapes({"layer": PARAMS["layer"]}, PARAMS, "The model")
