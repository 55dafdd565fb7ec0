import functools
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy

import saljax
from deepshallow_jax import (
    PRESETS,
    AtrousResNet,
    Dinov2,
    grow_resnet50,
    import_backbone,
    pretrained,
    registry,
)
from deepshallow_jax.config import VIT_DEPTHS
from saljax_common.errors import UsageError
from saljax_common.serialization import check_param_shapes
from tests.deepshallow_jax.make_reference import (
    RESNET_DEPTHS_AND_STRIDES,
    VIT_SIZES,
    make_input_image,
    sample_features,
)

REFERENCE = np.load(Path(__file__).with_name("reference.npz"))


@functools.cache
def load_pretrained_or_skip(name):
    try:
        huggingface_hub.hf_hub_download(name, "model.safetensors")
    except OSError:
        pytest.skip(f"needs {name} from Hugging Face")
    return import_backbone(name)


def compute_features(module, params, image):
    with jax.default_matmul_precision("highest"):
        return np.asarray(jax.jit(module.apply)({"params": params}, image))


def get_resnet101_shapes():
    variables = jax.eval_shape(AtrousResNet(101).init, jax.random.key(0), make_input_image(32))
    return variables["params"]


def make_timm_tensors(block_counts):
    """Returns constant tensors with the names and shapes of a timm bottleneck ResNet."""
    tensors = {"fc.weight": np.zeros((1000, 2048), "f2"), "fc.bias": np.zeros(1000, "f2")}

    def add_conv_norm(conv, norm, *shape):
        tensors[f"{conv}.weight"] = np.full(shape, len(tensors), "f2")
        tensors[f"{norm}.num_batches_tracked"] = np.zeros((), int)
        for name in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"{norm}.{name}"] = np.ones(shape[0], "f2")

    add_conv_norm("conv1", "bn1", 64, 3, 7, 7)
    channels = 64
    for stage, block_count in enumerate(block_counts):
        width = 64 * 2**stage
        add_conv_norm(
            *(f"layer{stage + 1}.0.downsample.{n}" for n in (0, 1)), 4 * width, channels, 1, 1
        )
        for index in range(block_count):
            shapes = (width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)
            for n, shape in enumerate(shapes, 1):
                add_conv_norm(
                    *(f"layer{stage + 1}.{index}.{kind}{n}" for kind in ("conv", "bn")), *shape
                )
            channels = 4 * width
    return tensors


@pytest.mark.parametrize("size", VIT_SIZES)
def test_dinov2_matches_pytorch(size):
    actual = compute_features(
        Dinov2(), load_pretrained_or_skip("facebook/dinov2-small"), make_input_image(size)
    )
    np.testing.assert_allclose(sample_features(actual), REFERENCE[f"dinov2-{size}"], atol=1e-3)


@pytest.mark.parametrize(("depth", "stride"), RESNET_DEPTHS_AND_STRIDES)
def test_atrous_resnet_matches_pytorch(depth, stride):
    params = load_pretrained_or_skip(f"timm/resnet{depth}.a1_in1k")
    actual = compute_features(AtrousResNet(depth, stride), params, make_input_image(100))
    assert actual.shape[1] == -(-100 // stride)
    np.testing.assert_allclose(
        sample_features(actual), REFERENCE[f"resnet{depth}-{stride}"], atol=1e-3
    )


def test_vit_base_preset_trains_from_pretrained_params(disc_dataset, tmp_path, monkeypatch):
    preset = PRESETS["vit-base"]
    params = load_pretrained_or_skip(preset.pretrained)
    backbone = registry.get_backbone(preset.backbone)(preset, np.float32)
    shapes = jax.eval_shape(backbone.init, jax.random.key(0), make_input_image(28))["params"]
    check_param_shapes(params, shapes, preset.pretrained)

    # Training uses the first four blocks, because its checkpoints of all twelve take gigabytes.
    later_blocks = {f"block{index}" for index in range(4, 12)}
    first_params = {name: value for name, value in params.items() if name not in later_blocks}
    monkeypatch.setitem(VIT_DEPTHS, preset.backbone, 4)
    monkeypatch.setattr(pretrained, "import_backbone", {preset.pretrained: first_params}.get)
    overrides = {"size": 28, "training_sizes": (), "frozen_blocks": 3, "augment": False}
    overrides |= {"shallow": "none", "drawn_share": 0}
    saljax.train("vit-base", disc_dataset, tmp_path, steps=3, batch_size=2, **overrides)
    trained_block = saljax.load_weights(tmp_path / "last")[1]["backbone"]["block3"]
    change = trained_block["fc1"]["kernel"] - params["block3"]["fc1"]["kernel"]
    assert change.shape == (768, 3072) and 0 < np.abs(change).max() < 1e-3


def test_grown_resnet101_matches_resnet50():
    params = grow_resnet50(load_pretrained_or_skip("timm/resnet50.a1_in1k"))
    actual = compute_features(AtrousResNet(101, 16), params, make_input_image(100))
    np.testing.assert_allclose(sample_features(actual), REFERENCE["resnet50-16"], atol=1e-3)


def test_timm_resnet101_directory_matches_param_shapes(tmp_path):
    tensors = make_timm_tensors((3, 4, 23, 3))
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    params = import_backbone(str(tmp_path))
    check_param_shapes(params, get_resnet101_shapes(), "resnet101")
    kernel = params["stage3_22"]["layer2"]["conv"]["kernel"]
    assert (kernel == tensors["layer3.22.conv2.weight"].flat[0]).all()
    with pytest.raises(UsageError, match="grow needs ResNet-50"):
        grow_resnet50(params)


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (
            lambda tensors: tensors.pop("layer2.0.bn1.running_var"),
            "no tensor layer2.0.bn1.running_var",
        ),
        (lambda tensors: tensors.update(extra=np.zeros(1)), "does not use: extra"),
    ],
)
def test_import_rejects_missing_or_unused_tensor(tmp_path, mutate, message):
    tensors = make_timm_tensors((1, 1))
    mutate(tensors)
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UsageError, match=message):
        import_backbone(str(tmp_path))


def test_detr_import_reads_only_resnet(tmp_path):
    tensors = make_timm_tensors((1, 1))
    detr = {f"model.backbone.conv_encoder.model.{name}": tensor for name, tensor in tensors.items()}
    safetensors.numpy.save_file(tensors, tmp_path / "timm")
    safetensors.numpy.save_file(detr | {"model.encoder.weight": np.zeros(1)}, tmp_path / "detr")
    expected, actual = (import_backbone(str(tmp_path / name)) for name in ("timm", "detr"))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_grown_detr_resnet50_has_resnet101_shapes():
    shapes = get_resnet101_shapes()
    grown_params = grow_resnet50(load_pretrained_or_skip("facebook/detr-resnet-50"))
    assert jax.tree.map(np.shape, grown_params) == jax.tree.map(lambda x: x.shape, shapes)


@pytest.mark.parametrize("name", ["timm/resnet{}.a1_in1k", "facebook/detr-resnet-{}"])
def test_failed_resnet101_download_raises_and_suggests_grow(monkeypatch, name):
    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    with pytest.raises(UsageError, match=f"pretrained={name.format(50)} and grow=true"):
        import_backbone(name.format(101))
