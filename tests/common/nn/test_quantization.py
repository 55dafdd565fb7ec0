import flax.linen as nn
import jax
import numpy as np
import pytest
from skimage import data

import saljax
from saljax_common.inference import devices
from saljax_common.nn import modules, quantization

NETWORK = nn.Sequential(
    [nn.Conv(8, (3, 3), 2, padding=2, kernel_dilation=2, use_bias=False), nn.relu, nn.Dense(5)]
)
RNG = np.random.default_rng(0)
PARAMS = {
    "layers_0": {"kernel": RNG.normal(size=(3, 3, 4, 8)).astype(np.float32)},
    "layers_2": {"kernel": RNG.normal(size=(8, 5)).astype(np.float32), "bias": np.ones(5, "f")},
}


@jax.jit
def apply_network(params, images):
    return modules.apply_module(NETWORK, params, None, images)[0]


def test_only_selected_kernels_are_quantized():
    params = quantization.quantize_layers(["*_2"], PARAMS)
    assert params["layers_0"]["kernel"].dtype == PARAMS["layers_2"]["kernel"].dtype == np.float32
    assert params["layers_2"]["kernel"].dtype == np.int8


def test_kernel_from_an_int8_file_is_recovered_exactly():
    values = np.int8([[127, 0, -3], [-5, 0, -127], [64, 0, 1]])
    quantized, _ = quantization.quantize_kernel(values * np.float32([0.37, 0, 1e-5]))
    np.testing.assert_array_equal(quantized, values)


def test_int8_output_is_close_to_float32_and_independent_of_the_batch():
    params = quantization.quantize_layers(["*"], PARAMS)
    images = RNG.normal(size=(3, 8, 8, 4)).astype(np.float32)
    outputs, expected = apply_network(params, images), apply_network(PARAMS, images)
    assert 0 < np.linalg.norm(outputs - expected) < 0.02 * np.linalg.norm(expected)
    rescaled_outputs = apply_network(params, images * np.float32([1, 1e4, 0]).reshape(3, 1, 1, 1))
    np.testing.assert_array_equal(rescaled_outputs[0], outputs[0])
    np.testing.assert_array_equal(rescaled_outputs[2], 1)


def test_one_large_input_does_not_amplify_the_kernel_rounding_error():
    params = {"kernel": RNG.normal(size=(1024, 16)).astype(np.float32)}
    inputs = np.eye(1, 1024, dtype=np.float32)
    quantized = quantization.quantize_layers(["*"], params)
    outputs, _ = modules.apply_module(nn.Dense(16, use_bias=False), quantized, None, inputs)
    np.testing.assert_allclose(outputs[0], params["kernel"][0], atol=0.02)


def test_fine_tuned_params_are_not_rounded_to_int8(monkeypatch):
    monkeypatch.setattr(devices, "get_cpu_features", lambda: frozenset({"avx_vnni"}))
    model = saljax.load()
    params = jax.tree.map(np.array, model.params)
    params["backbone"]["block11"]["fc1"]["kernel"] += 1e-5
    for candidate, uses_int8 in ((model, True), (model.with_params(params), False)):
        leaves = jax.tree.leaves(candidate.network.get_runtime_params())
        assert any(leaf.dtype == np.int8 for leaf in leaves) == uses_int8


@pytest.mark.parametrize("name", ["deepshallow-vit", "deepshallow-resnet18"])
def test_bundled_model_in_int8_is_close_to_float32(monkeypatch, name):
    monkeypatch.setattr(devices, "get_cpu_features", lambda: frozenset({"avx_vnni"}))
    model, image = saljax.load(name, mssf=False), data.astronaut()
    expected = saljax.load(name, mssf=False, precision="float32")(image)
    assert 0 < np.abs(model(image) - expected).mean() < 0.005
    assert {leaf.dtype.name for leaf in jax.tree.leaves(model.params)} == {"float32"}
