import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import deepshallow_jax as ds
from deepshallow_jax.network import _resize_with_aligned_corners
from deepshallow_jax.shallow import DilatedConv
from saljax_common.errors import UsageError

KEY = jax.random.key(0)


def make_normal_array(*shape):
    """Returns NumPy values, because compiling a random initializer takes seconds."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def make_small_config(**overrides):
    ds.register_backbone("small-vit", lambda config, dtype: ds.Dinov2(16, 4, 2, 0.5, dtype))
    return ds.DeepShallowConfig(**{"backbone": "small-vit", "size": 28, **overrides})


@pytest.mark.parametrize("dilation", [1, 3, 12])
def test_dilated_conv_matches_flax_conv(dilation):
    x, reference = make_normal_array(2, 9, 7, 5), nn.Conv(2, (3, 3), kernel_dilation=dilation)
    params = {"params": {"kernel": make_normal_array(3, 3, 5, 2) / 7, "bias": make_normal_array(2)}}
    actual = jax.jit(DilatedConv(dilation).apply)(params, x)
    expected = jax.jit(reference.apply)(params, x)
    np.testing.assert_allclose(np.moveaxis(np.asarray(actual), 1, -1), expected, atol=1e-5)


def test_paper_preset_has_published_shapes_and_param_count():
    network, image = ds.DeepShallow(ds.PRESETS["paper"]), jnp.zeros((1, 224, 224, 3))
    options = {
        "mutable": True,
        "capture_intermediates": lambda module, _: module.name == "backbone",
    }
    init = functools.partial(network.init_with_output, **options)
    logits, variables = jax.eval_shape(init, KEY, image, image[..., 0])
    params, (features,) = variables["params"], variables["intermediates"]["backbone"]["__call__"]
    assert features.shape == (1, 28, 28, 2048)
    assert sum(x.size for x in jax.tree.leaves(params["backbone"])) == 42_500_160
    assert set(params["head"]) == {"rate6", "rate12", "rate18", "rate24"}
    assert params["shallow"]["hidden"]["kernel"].shape == (3, 3, 3, 64)
    assert logits["deep"].shape == logits["fused"].shape == (1, 224, 224)


@pytest.mark.parametrize("shallow", ["paper", "decoder"])
def test_logits_are_independent_of_batch_and_depend_on_prior(shallow):
    network = ds.DeepShallow(make_small_config(shallow=shallow, prior="rbd"))
    image, keys = make_normal_array(3, 32, 32, 3) % 1, jax.random.split(KEY, 3)
    shapes = jax.eval_shape(network.init, KEY, image, image[..., 0])
    params = jax.tree.map(
        lambda x: make_normal_array(*x.shape) / np.sqrt(np.prod(x.shape[:-1]), dtype="f4"), shapes
    )
    apply = functools.partial(jax.jit(lambda *args: network.apply(*args)["fused"]), params)
    batch_logits = apply(image, image[..., 0], keys)
    indices = np.array([1, 1, 1])  # Another position and other neighbors, in the same executable.
    other_logits = apply(image[indices], image[indices, ..., 0], keys[indices])
    np.testing.assert_allclose(other_logits[0], batch_logits[1], rtol=1e-3, atol=1e-4)
    assert not np.allclose(apply(image, image[..., 1], keys), batch_logits)


def test_caffe_conventions_align_corners_and_initialize_by_fan_in():
    maps = np.float32([[[0, 4], [8, 12]]])
    expected = np.add.outer([0, 4, 8], np.arange(5))
    np.testing.assert_allclose(_resize_with_aligned_corners(maps, 3, 5)[0], expected)
    deep = np.zeros((1, 2, 2), np.float32)
    init = ds.ShallowNet(xavier_mode="fan_in").init
    kernel = jax.jit(lambda key: init(key, deep, deep)["params"]["hidden"]["kernel"])(KEY)
    assert np.abs(kernel).max() == pytest.approx(np.sqrt(3 / 27), 0.01)


def trace_backbone(function, **overrides):
    """Returns the abstract logits and variables of a network whose backbone is `function`."""

    class Backbone(nn.Module):
        def __call__(self, images, keys):
            return function(images)

    ds.register_backbone("function", lambda config, dtype: Backbone())
    network = ds.DeepShallow(ds.NetworkConfig("function", size=32, **overrides))
    return jax.eval_shape(network.init_with_output, KEY, np.zeros((2, 32, 32, 3), np.float32))


@pytest.mark.parametrize("shallow", ["paper", "decoder"])
def test_backbone_may_return_a_feature_pyramid(shallow):
    logits, variables = trace_backbone(
        lambda x: {"coarse": x[:, ::16, ::16], "fine": x[:, ::4, ::4, :2]}, shallow=shallow
    )
    assert logits["fused"].shape == (2, 32, 32)
    pyramid = variables["params"]["pyramid"]
    assert [pyramid[f"lateral{index}"]["kernel"].shape[2] for index in range(2)] == [2, 3]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[..., 0], r"returned float32 \[2, 32, 32\]"),
        (lambda x: x.transpose(0, 3, 1, 2), r"returned float32 \[2, 3, 32, 32\]"),
        (lambda x: [x, None], r"returned \(float32 .*, None\)"),
        (lambda x: x @ x, r"raised \w+ at .*test_network.py:\d+"),
    ],
)
def test_invalid_backbone_error_names_it_and_the_expected_shape(function, message):
    with pytest.raises(UsageError, match=rf"'function' .* \[2, h, w, channels\].*{message}"):
        trace_backbone(function)


def test_params_are_float32_under_x64():
    with jax.enable_x64(True):
        _, variables = trace_backbone(lambda x: x, shallow="paper")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(variables)} == {"float32"}


def test_loss_is_two_class_cross_entropy_plus_soft_iou():
    logits, compute_loss = make_normal_array(6, 6, 2), jax.jit(ds.saliency_loss)
    mask = np.float32(logits[..., 0] > 0.3)
    expected = -np.mean(np.dstack([1 - mask, mask]) * special.log_softmax(logits, -1)) * 2
    assert compute_loss(logits[..., 1] - logits[..., 0], mask, 0.0) == pytest.approx(expected, 1e-6)
    for target in (mask, 0 * mask):
        assert compute_loss(60.0 * target - 30, target, 1.0) == pytest.approx(0, abs=1e-6)
    assert compute_loss(0.0 * mask, mask, 1.0) > np.log(2) + 0.5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"size": 200}, "multiple of 14"), ({"size": 2800}, "to 2048"), ({"grow": True}, "resnet101")],
)
def test_invalid_config_raises_usage_error(overrides, message):
    with pytest.raises(UsageError, match=message):
        dataclasses.replace(ds.PRESETS["vit"], **overrides)


@pytest.mark.parametrize("shallow", ["paper", "decoder"])
def test_logits_have_image_shape_and_missing_prior_raises(shallow):
    config, image = make_small_config(shallow=shallow, prior="rbd"), jnp.zeros((2, 120, 160, 3))
    init = ds.DeepShallow(config).init_with_output
    logits, variables = jax.eval_shape(init, KEY, image, image[:, ::2, ::2, 0])
    assert logits["deep"].shape == logits["fused"].shape == (2, 120, 160)
    with pytest.raises(UsageError, match="takes the prior 'rbd'"):
        ds.predict(variables["params"], {"image": image}, config)
