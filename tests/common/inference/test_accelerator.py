"""The branches for GPUs and TPUs, run on the CPU with `jax.default_backend` substituted."""

import operator
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import saljax
from saljax_common.inference import devices, executables
from saljax_common.inference.model import QUANTIZE_OUTPUT, Model
from saljax_common.nn import matmul, winograd


@pytest.fixture
def simulate_gpu(monkeypatch):
    def substitute_backend():
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        jax.clear_caches()

    yield substitute_backend
    jax.clear_caches()


def create_stage(batch_shapes):
    def predict_red(params, batch):
        batch_shapes.append(batch["rgb"].shape)
        return {"saliency": batch["rgb"][..., 0] * params}

    return devices.DeviceStage(predict_red, np.float32(1 / 255), ["rgb"])


def create_images(count):
    return np.random.default_rng(0).integers(0, 256, (count, 6, 8, 3), np.uint8)


@pytest.mark.parametrize(
    ("capability", "expected"),
    [
        ("7.5", "float32"),
        ("8.0", "bfloat16"),
        ("gfx906", "float32"),
        ("gfx1030", "float32"),
        ("gfx90a", "bfloat16"),
        ("", "bfloat16"),  # A TPU.
    ],
)
def test_auto_precision_follows_the_device(simulate_gpu, monkeypatch, capability, expected):
    assert devices.get_training_dtype("auto") == jnp.float32
    simulate_gpu()
    device = types.SimpleNamespace(platform="gpu", compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert devices.get_compute_dtype("auto") == devices.get_training_dtype("auto") == expected


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ({"avx2"}, "float32"),
        ({"avx_vnni"}, "float32+int8"),
        ({"avx512_vnni"}, "float32+int8"),
        ({"avx512_vnni", "avx512_bf16"}, "bfloat16+int8"),
    ],
)
def test_int8_is_selected_only_by_auto_on_a_cpu_with_vnni(
    simulate_gpu, monkeypatch, features, expected
):
    monkeypatch.setattr(devices, "get_cpu_features", lambda: frozenset(features))
    assert devices.describe_precision("auto") == expected
    assert devices.describe_precision("bfloat16") == "bfloat16"
    simulate_gpu()
    assert not devices.prefers_int8("auto")


def test_result_dtype_is_narrow_only_on_an_accelerator(simulate_gpu):
    assert devices.get_result_dtype(jnp.bfloat16) == jnp.float32
    simulate_gpu()
    assert devices.get_result_dtype(jnp.bfloat16) == jnp.bfloat16


@pytest.mark.parametrize(("image_count", "batch_size"), [(150, 64), (33, 64), (32, 1)])
def test_map_pads_to_one_accelerator_batch_size(simulate_gpu, image_count, batch_size):
    simulate_gpu()
    images, batch_shapes = create_images(image_count), []
    maps = list(Model("red", (create_stage(batch_shapes),)).map(images))
    assert set(batch_shapes) == {(batch_size, 6, 8, 3)}
    np.testing.assert_allclose(maps, images[..., 0] / 255, atol=1e-6)


def test_device_quantizes_maps_only_if_the_whole_batch_allows_it():
    stage, images = create_stage([]), create_images(2)
    states = [{"rgb": image, QUANTIZE_OUTPUT: True} for image in images]
    np.testing.assert_array_equal([state["saliency"] for state in stage(states, 2)], images[..., 0])
    states[1][QUANTIZE_OUTPUT] = False
    assert [state["saliency"].dtype for state in stage(states, 2)] == [np.float32] * 2


def test_einsum_keeps_bfloat16_only_on_an_accelerator(simulate_gpu):
    left, right = np.random.default_rng(0).random((2, 8, 8), np.float32)
    expected = matmul.einsum("ij,jk->ik", left, right, jnp.bfloat16)
    simulate_gpu()
    result = matmul.einsum("ij,jk->ik", left, right, jnp.bfloat16)
    assert (expected.dtype, result.dtype) == (jnp.float32, jnp.bfloat16)
    np.testing.assert_allclose(result.astype(jnp.float32), expected, rtol=2**-7)


def test_winograd_is_selected_only_on_a_cpu(simulate_gpu):
    assert winograd.is_faster_than_direct((4, 24, 24, 256))
    simulate_gpu()
    assert not winograd.is_faster_than_direct((4, 24, 24, 256))


def test_export_cache_is_used_only_on_a_cpu(simulate_gpu, monkeypatch):
    load_executable = mock.Mock(return_value=jax.jit(operator.neg))
    monkeypatch.setattr(executables, "_load_executable", load_executable)
    monkeypatch.setenv("SALJAX_CODE_DIGEST", "test")
    values = jnp.arange(4.0)
    expected = executables.jit_with_export_cache(operator.neg)(values)
    assert load_executable.call_count == 1
    simulate_gpu()
    np.testing.assert_array_equal(executables.jit_with_export_cache(operator.neg)(values), expected)
    assert load_executable.call_count == 1


def test_bundled_model_gives_the_cpu_maps_with_accelerator_dtypes(simulate_gpu):
    from skimage import data

    image = data.chelsea()
    expected = saljax.load(precision="float32")(image)
    simulate_gpu()
    model = saljax.load(precision="bfloat16")
    kernels = [leaf for leaf in jax.tree.leaves(model.network.stored_params) if leaf.ndim == 4]
    assert any(kernel.dtype == jnp.bfloat16 for kernel in kernels)
    assert np.abs(model(image) - expected).mean() < 0.01
