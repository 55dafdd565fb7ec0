"""Strict import of pretrained backbones: DINOv2, timm's ResNets and the ResNet inside DETR."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from deepshallow_jax.resnet import BLOCK_COUNTS
from saljax_common import hashing
from saljax_common.errors import UsageError

Tensors = dict[str, np.ndarray]
TensorGetter = Callable[[str], np.ndarray]

_WEIGHTS_FILE = "model.safetensors"
_IGNORED_TENSORS = re.compile(r"fc\.(weight|bias)|.*\.num_batches_tracked|embeddings\.mask_token")
_DETR_PREFIX = "model.backbone.conv_encoder.model."
_VIT_LAYERS = {
    "norm1": "norm1",
    "out": "attention.output.dense",
    "norm2": "norm2",
    "fc1": "mlp.fc1",
    "fc2": "mlp.fc2",
}


def import_backbone(source: str) -> dict[str, Any]:
    """Reads a pretrained backbone, downloading it on first use.

    Args:
        source: A Hugging Face name, a safetensors file, or a directory that contains
            model.safetensors. It may end with `@REVISION`, as `pin_revision` returns it. From a
            DETR, which was trained on COCO, only the ResNet is imported.

    Returns:
        The params of `Dinov2` or `AtrousResNet`, as float32 NumPy arrays.

    Raises:
        UsageError: If the file cannot be downloaded or read, or a tensor is missing or unused.
    """
    tensors = _read_tensors(source)
    detr_names = [name for name in tensors if name.startswith(_DETR_PREFIX)]
    tensors = {name.removeprefix(_DETR_PREFIX): tensors[name] for name in detr_names or tensors}
    unused_names = {name for name in tensors if not _IGNORED_TENSORS.fullmatch(name)}

    def get_tensor(name: str) -> np.ndarray:
        if name not in tensors:
            raise UsageError(f"{source} has no tensor {name}: use DINOv2, DETR or a timm ResNet.")
        unused_names.discard(name)
        return tensors[name].astype(np.float32)

    convert = _convert_dinov2 if "embeddings.cls_token" in tensors else _convert_resnet
    params = convert(tensors, get_tensor)
    if unused_names:
        raise UsageError(
            f"{source} has a tensor that this backbone does not use: {min(unused_names)}."
        )
    return params


def grow_resnet50(params: dict[str, Any]) -> dict[str, Any]:
    """Extends ResNet-50's params to ResNet-101's, without changing the network's output.

    Each added block of stage 3 is a copy of an existing one, with its last layer set to zero.

    Args:
        params: The params of a ResNet-50, as `import_backbone` returns them.

    Returns:
        The params of `AtrousResNet(101)`.

    Raises:
        UsageError: If `params` are not those of a ResNet-50.
    """
    grown_params, block_count = dict(params), BLOCK_COUNTS[50][2]
    if f"stage3_{block_count - 1}" not in params or f"stage3_{block_count}" in params:
        raise UsageError(
            "grow needs ResNet-50's params: set pretrained to facebook/detr-resnet-50 or "
            "timm/resnet50.a1_in1k."
        )
    for index in range(block_count, BLOCK_COUNTS[101][2]):
        block = flatten_dict(params[f"stage3_{1 + index % (block_count - 1)}"], sep="/")
        for path in ("layer3/conv/kernel", "layer3/bias"):
            block[path] = np.zeros_like(block[path])
        grown_params[f"stage3_{index}"] = unflatten_dict(block, sep="/")
    return grown_params


def pin_revision(source: str) -> str:
    """Returns `source` with a revision that identifies the backbone's current contents.

    Args:
        source: A Hugging Face name or a local path, with or without `@REVISION`.

    Returns:
        `NAME@COMMIT` for a Hugging Face name, and `ABSOLUTE_PATH@DIGEST` for a local path.

    Raises:
        UsageError: If the backbone cannot be downloaded or read.
    """
    name, _ = _split_revision(source)
    path = _locate_file(source)
    if Path(name).exists():
        return f"{Path(name).absolute()}@{_compute_file_revision(path)}"
    return f"{name}@{path.parent.name}"  # The Hugging Face cache stores snapshots/COMMIT/FILE.


def _split_revision(source: str) -> tuple[str, str | None]:
    match = None if Path(source).exists() else re.fullmatch("(.+)@([^@/]+)", source)
    return (match[1], match[2]) if match else (source, None)


def _compute_file_revision(path: Path) -> str:
    try:
        return hashing.hash_file(path)[:16]
    except OSError as error:
        raise UsageError(f"Cannot read the backbone {path}: {error}.") from error


def _locate_file(source: str) -> Path:
    """Returns the local safetensors file of `source`, which is downloaded on first use."""
    name, revision = _split_revision(source)
    if Path(name).exists():
        path = Path(name) / _WEIGHTS_FILE if Path(name).is_dir() else Path(name)
        if revision and (actual_revision := _compute_file_revision(path)) != revision:
            raise UsageError(
                f"The backbone {path} has changed: its digest is {actual_revision}, expected "
                f"{revision}. Restore the file that the model was trained with."
            )
        return path
    if Path(name).is_absolute():
        raise UsageError(f"The backbone pretrained={name} does not exist.")

    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(name, _WEIGHTS_FILE, revision=revision))
    except Exception as error:  # Its HTTP and storage clients share no narrower base class.
        resnet50_name = re.sub(r"(resnet-?)101", r"\g<1>50", name)
        hint = ""
        if resnet50_name != name:
            hint = f" To grow it from ResNet-50, set pretrained={resnet50_name} and grow=true."
        raise UsageError(
            f"Cannot download {source} from Hugging Face ({type(error).__name__}): check the "
            "connection, or set HF_HOME to a cache that contains it. For training, pretrained may "
            f"also be a directory that contains {_WEIGHTS_FILE}.{hint}"
        ) from error


def _read_tensors(source: str) -> Tensors:
    path = _locate_file(source)
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"Cannot read the backbone {path}: {error}.") from error


def _convert_dinov2(tensors: Tensors, get_tensor: TensorGetter) -> dict[str, Any]:
    """Converts the tensors of a `transformers.Dinov2Model` to the params of `Dinov2`."""

    def convert_layer(name: str) -> Tensors:
        weight, bias = get_tensor(f"{name}.weight"), get_tensor(f"{name}.bias")
        return {"kernel" if weight.ndim > 1 else "scale": weight.T, "bias": bias}

    patch_kernel = get_tensor("embeddings.patch_embeddings.projection.weight")
    positions = get_tensor("embeddings.position_embeddings")[0]
    grid_size = round((len(positions) - 1) ** 0.5)
    params = {
        "embedding": {
            "kernel": patch_kernel.transpose(2, 3, 1, 0).reshape(-1, len(patch_kernel)),
            "bias": get_tensor("embeddings.patch_embeddings.projection.bias"),
        },
        "class_token": get_tensor("embeddings.cls_token")[0, 0] + positions[0],
        "positions": positions[1:].reshape(grid_size, grid_size, -1),
        "norm": convert_layer("layernorm"),
    }
    for index in {name.split(".")[2] for name in tensors if name.startswith("encoder.layer.")}:
        prefix = f"encoder.layer.{index}"
        qkv = [
            convert_layer(f"{prefix}.attention.attention.{name}")
            for name in ("query", "key", "value")
        ]
        params[f"block{index}"] = {
            "qkv": {key: np.concatenate([layer[key] for layer in qkv], axis=-1) for key in qkv[0]},
            **{name: convert_layer(f"{prefix}.{suffix}") for name, suffix in _VIT_LAYERS.items()},
            **{f"scale{n}": get_tensor(f"{prefix}.layer_scale{n}.lambda1") for n in (1, 2)},
        }
    return params


def _convert_resnet(tensors: Tensors, get_tensor: TensorGetter) -> dict[str, Any]:
    """Converts a timm ResNet's tensors to the params of `AtrousResNet`, folding batch norm."""

    def convert_conv_norm(conv: str, norm: str) -> dict[str, Any]:
        kernel = get_tensor(f"{conv}.weight").transpose(2, 3, 1, 0)
        scale = get_tensor(f"{norm}.weight") / np.sqrt(get_tensor(f"{norm}.running_var") + 1e-5)
        bias = get_tensor(f"{norm}.bias") - get_tensor(f"{norm}.running_mean") * scale
        return {"conv": {"kernel": kernel}, "scale": scale, "bias": bias}

    params = {"stem": convert_conv_norm("conv1", "bn1")}
    for name in tensors:
        if match := re.fullmatch(r"(layer(\d)\.(\d+))\.(?:conv(\d)|downsample\.0)\.weight", name):
            block, stage, index, n = match.groups()
            conv, norm = (f"conv{n}", f"bn{n}") if n else ("downsample.0", "downsample.1")
            layers = params.setdefault(f"stage{stage}_{index}", {})
            layers[f"layer{n}" if n else "shortcut"] = convert_conv_norm(
                f"{block}.{conv}", f"{block}.{norm}"
            )
    return params
