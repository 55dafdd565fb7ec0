import importlib.util
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from skimage import data

import saljax
from launch.dispatch import dispatch_command
from saljax import registry
from saljax.matting import crop_refinement, network as matting
from saljax_common import imaging
from saljax_common.serialization import read_model
from tests.images import make_disc_alpha

requires_onnx = pytest.mark.skipif(
    not importlib.util.find_spec("jax2onnx"), reason="needs the extra `onnx`"
)
CAT_IMAGE = data.chelsea()


def run_graph(path, **inputs):
    import onnxruntime

    return onnxruntime.InferenceSession(path).run(None, inputs)[0]


def run_in_opencv(path, **inputs):
    import cv2

    network = cv2.dnn.readNetFromONNX(path)
    for name, array in inputs.items():
        network.setInput(array, name)
    return network.forward()


def run_in_openvino(path, **inputs):
    import openvino

    return openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(inputs)[0]


def make_tiles():
    images = np.stack([CAT_IMAGE[:224, :224], CAT_IMAGE[-224:, -224:]]) / np.float32(255)
    coarse = np.stack([imaging.resize_image(np.tri(5, dtype=np.float32), (224, 224))] * 2)
    return images, coarse


def make_small_model(network, scale=1.0):
    variables = network.init(jax.random.key(0), jnp.zeros((1, 16, 16, 3)))
    return saljax.from_network(network, jax.tree.map(lambda x: scale * x, variables), size=16)


@pytest.fixture(autouse=True)
def disable_openvino_telemetry(monkeypatch):
    """`import openvino` would otherwise send a usage event."""
    monkeypatch.setenv("OPENVINO_TELEMETRY_OPTOUT", "1")


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("onnx")
    assert dispatch_command(["export", "--format=onnx", f"--output_dir={directory}"]) == 0
    return directory


@requires_onnx
def test_default_model_graph_matches_jax_at_any_size(export_directory):
    import onnxruntime

    model = saljax.load(precision="float32")
    session = onnxruntime.InferenceSession(export_directory / "model.onnx")
    for shape in (CAT_IMAGE.shape, (61, 90), (1200, 700), (1, 1)):
        rgb = imaging.resize_image(CAT_IMAGE, shape)
        batch = np.stack([rgb, np.full_like(rgb, 200)]) / np.float32(255)
        (maps,) = session.run(None, {"images": batch})
        assert maps.shape == batch.shape[:3] and not maps[1].any()
        assert np.abs(maps[0] - model(rgb)).mean() < 0.002
        if shape == CAT_IMAGE.shape:
            np.testing.assert_allclose(maps, model.apply(model.params, batch), atol=1e-3)


@requires_onnx
def test_cutout_graph_matches_cutout(export_directory):
    rgb = imaging.resize_image(data.astronaut(), (700, 1000))
    expected = saljax.cutout(rgb)[..., 3] / 255
    batch = np.stack([rgb, np.full_like(rgb, 200)]) / np.float32(255)
    actual, blank = run_graph(export_directory / "cutout.onnx", images=batch)
    is_edge = (expected > 0.05) & (expected < 0.95)
    assert np.abs(actual - expected).mean() < 0.003 and not blank.any()
    assert np.abs(actual - expected)[is_edge].mean() < 0.1
    sizes = [(export_directory / f"{name}.onnx").stat().st_size for name in ("model", "cutout")]
    assert sizes[1] < 1.2 * sizes[0]


@requires_onnx
@pytest.mark.parametrize("name", ["model", "cutout", "matting"])
def test_opencv_and_openvino_match_onnx_runtime(export_directory, name):
    path, (images, coarse) = str(export_directory / f"{name}.onnx"), make_tiles()
    inputs = {"images": images, "coarse": coarse}
    if name != "matting":
        inputs = {"images": data.astronaut()[None, :400] / np.float32(255)}
    expected = run_graph(path, **inputs)
    assert np.ptp(expected) > 0.9
    for run in (run_in_opencv, run_in_openvino):
        np.testing.assert_allclose(run(path, **inputs), expected, atol=0.01, err_msg=run.__name__)


@requires_onnx
@pytest.mark.parametrize("refined_center", [(0.5, 0.32), (0.5, 0.8)], ids=["shifted", "replaced"])
def test_graph_merges_maps_like_crop_refinement(refined_center):
    from saljax.onnx import cutout

    initial = make_disc_alpha(128, 128, 0.15, (0.5, 0.3)).astype(np.float32)
    refined = make_disc_alpha(128, 128, 0.14, refined_center).astype(np.float32)
    margins, image_size = np.float32([0.1, 0.1]), np.float32([500, 500])
    actual = jax.jit(cutout.merge_maps)(initial[None], refined[None], margins, margins, image_size)
    uint8_maps = np.uint8(255 * initial), np.uint8(255 * refined)
    expected = crop_refinement.merge_maps(*uint8_maps, np.array([0.1, 0.1, 0.9, 0.9])) / 255
    np.testing.assert_allclose(actual[0], expected, atol=0.02)


@requires_onnx
def test_matting_graph_matches_jax(export_directory):
    images, coarse = make_tiles()
    tiles = {"image": images, "coarse": coarse}
    params = read_model(registry.MATTING_DIRECTORY).params
    expected = jax.jit(matting.predict_alpha)(params, tiles)["alpha"]
    actual = run_graph(export_directory / "matting.onnx", images=images, coarse=coarse)
    np.testing.assert_allclose(actual, expected, atol=2e-3)
    assert np.abs(actual - coarse).max() > 0.1


@requires_onnx
def test_common_flax_layers_are_exported(tmp_path):
    class Layers(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.max_pool(nn.GroupNorm(2)(nn.Conv(4, (3, 3))(x)), (3, 3), (2, 2), "SAME")
            x = nn.ConvTranspose(2, (3, 3), (2, 2))(jax.checkpoint(nn.relu)(x))
            return jnp.stack(jnp.unstack(x, axis=-1)[::-1])[0]

    model, images = make_small_model(Layers()), CAT_IMAGE[None, ::7, ::7] / np.float32(255)
    saljax.export(model, tmp_path, format="onnx")
    maps = run_graph(tmp_path / "model.onnx", images=images)
    np.testing.assert_allclose(maps, model.apply(model.params, images), atol=1e-4)


@requires_onnx
def test_export_replaces_only_graph_with_same_params(tmp_path):
    for _ in range(2):
        saljax.export(make_small_model(nn.Dense(1)), tmp_path, format="onnx")
    original_content = (tmp_path / "model.onnx").read_bytes()
    with pytest.raises(saljax.UsageError, match=r"would replace \S*model\.onnx,"):
        saljax.export(make_small_model(nn.Dense(1), 2.0), tmp_path, format="onnx")
    (tmp_path / "matting.onnx").write_text("a user file")
    with pytest.raises(saljax.UsageError, match=r"matting\.onnx"):
        saljax.export(make_small_model(nn.Dense(1)), tmp_path, format="onnx")
    assert (tmp_path / "model.onnx").read_bytes() == original_content


@requires_onnx
def test_unsupported_or_inaccurate_graph_is_not_written(tmp_path, monkeypatch):
    def negate_on_host(x):
        return jax.pure_callback(np.negative, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    with pytest.raises(saljax.SaljaxError, match="cannot be exported"):
        saljax.export(
            make_small_model(nn.Sequential([nn.Dense(1), negate_on_host])), tmp_path, format="onnx"
        )
    monkeypatch.setattr("onnxruntime.InferenceSession.run", lambda *_: [np.full((1, 16, 16), 2)])
    with pytest.raises(saljax.SaljaxError, match="differs from JAX's"):
        saljax.export(make_small_model(nn.Dense(1)), tmp_path, format="onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("rbd", {}, "on the host"),
        ("bsfe", {}, "needs the host"),
        ("deepshallow-resnet18", {}, "needs the host"),
        ("bsfe", {"int8": True}, "float32"),
        ("bsfe", {"format": "tflite"}, "saljax, onnx"),
    ],
)
def test_unsupported_model_or_option_is_rejected(name, options, message, tmp_path):
    with pytest.raises(saljax.UsageError, match=message):
        saljax.export(name, tmp_path, **{"format": "onnx"} | options)


def test_missing_onnx_extra_is_reported(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    for name in ("conversion", "graphs"):
        monkeypatch.delitem(sys.modules, f"saljax.onnx.{name}", raising=False)
    monkeypatch.delattr("saljax.onnx.graphs", raising=False)
    with pytest.raises(saljax.UsageError, match=r"saljax\[onnx\]"):
        saljax.export(make_small_model(nn.Dense(1)), tmp_path, format="onnx")
