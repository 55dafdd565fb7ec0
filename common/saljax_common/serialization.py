"""Reading and writing model directories: `config.json` and `weights.safetensors`."""

import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from saljax_common import hashing, migrations
from saljax_common.errors import UsageError
from saljax_common.runtime import files

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "weights.safetensors"
ID_DIGEST_LENGTH = 8
"""The number of hexadecimal digits in the digest of a training image's id."""
_SCALE_SUFFIX = ":scale"
_ALIGNMENT_BYTES = 64
MIN_QUANTIZED_SIZE = 16_384  # Smaller tensors save little space, and cost the most accuracy.


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """Holds the content of a model directory.

    Attributes:
        method: The name of the method that runs the model, such as "deepshallow".
        config: The values of the method's config, by field name.
        params: Nested dicts of float32 arrays.
        trained_on: A description of the training dataset and of the initial model.
        checksum: The digest of the stored config and tensors. Empty unless read from a directory.
        from_int8: Whether the params were read from int8 tensors, or fine-tuned or pruned from
            such params. None if they come from a file that does not state it.
        training_id_digests: A digest of the id of each image that this model or its initial
            models were trained on. None if the file does not state them.
        directory: The model directory that it was read from, if any.
    """

    method: str
    config: dict[str, Any]
    params: dict[str, Any]
    trained_on: dict[str, Any]
    checksum: str = ""
    from_int8: bool | None = False
    training_id_digests: frozenset[str] | None = None
    directory: Path | None = None


def check_param_shapes(
    params: Mapping[str, Any], expected_params: Mapping[str, Any], source_name: str
) -> None:
    """Checks that two param trees have the same paths and shapes.

    Args:
        params: Nested dicts of arrays to check.
        expected_params: Nested dicts of arrays or of `jax.ShapeDtypeStruct`.
        source_name: The origin of `params`, with which the error message starts.

    Raises:
        UsageError: If a tensor is missing, is unexpected or has a different shape.
    """
    shapes, expected_shapes = (
        {name: tuple(array.shape) for name, array in _flatten_params(tree).items()}
        for tree in (params, expected_params)
    )
    for name in sorted(shapes.keys() | expected_shapes.keys()):
        if shapes.get(name) != expected_shapes.get(name):
            raise UsageError(
                f"{source_name} does not fit this config or network: tensor {name} is "
                f"{shapes.get(name, 'absent')}, expected {expected_shapes.get(name, 'absent')}. "
                "Use the config or network that the params were created for."
            )


def write_model(directory: Path, model: StoredModel, int8: bool = False) -> None:
    """Writes a model directory, replacing each file atomically.

    Args:
        directory: The output directory, which is created if it is missing.
        model: The model to write. Its `checksum` is ignored.
        int8: Whether to quantize large tensors to int8, with one scale for each output channel.

    Raises:
        OSError: If a file cannot be written.
    """
    description, tensors = _encode_model(model, int8)
    # The checksum is in the weights file, so that one rename replaces the params of a training run.
    metadata = {"checksum": _compute_checksum(description, tensors)}
    files.remove_stale_temporary_files(directory)
    files.write_bytes(directory / WEIGHTS_FILE, safetensors.numpy.save(tensors, metadata))
    files.write_json(directory / CONFIG_FILE, description)


def compute_model_checksum(model: StoredModel, int8: bool) -> str:
    """Returns the checksum that `write_model` would store for `model` and `int8`."""
    return _compute_checksum(*_encode_model(model, int8))


def _encode_model(model: StoredModel, int8: bool) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns the content of `config.json`, and the tensors of the weights file by name."""
    tensors = {}
    for name, array in _flatten_params(model.params).items():
        array = np.array(array, np.float32, order="C")
        if int8 and array.ndim > 1 and array.size >= MIN_QUANTIZED_SIZE:
            max_magnitude = np.abs(array).max(axis=tuple(range(array.ndim - 1)))
            scale = np.maximum(max_magnitude / 127, np.finfo(np.float32).tiny)
            tensors[name + _SCALE_SUFFIX] = scale
            array = _round_to_int8(array / scale, model.from_int8)
        tensors[name] = array
    description = {
        "format": FORMAT_VERSION,
        "method": model.method,
        "config": model.config,
        "weights": "int8" if int8 else "float32",
        "trained_on": model.trained_on,
        "from_int8": int8 or model.from_int8,
    }
    if model.training_id_digests is not None:
        description["training_id_digests"] = "".join(sorted(model.training_id_digests))
    return description, tensors


def find_model_directory(path: Path) -> Path:
    """Resolves a model directory or a workdir to a model directory.

    Args:
        path: A model directory or a workdir.

    Returns:
        `path` or `path / "best"`, whichever contains the weights file.

    Raises:
        UsageError: If both contain it, or neither does.
    """
    candidates = path / "best", path
    directories = [directory for directory in candidates if (directory / WEIGHTS_FILE).is_file()]
    if len(directories) > 1:
        raise UsageError(f"{path} contains a model, and another in best/: move one of them.")
    if not directories:
        raise UsageError(
            f"{path} has no {WEIGHTS_FILE}: pass a model directory or a workdir with best/."
        )
    return directories[0]


def read_description(directory: Path) -> dict[str, Any]:
    """Reads the `config.json` of a model directory.

    Args:
        directory: The model directory.

    Returns:
        The parsed file, with defaults for the keys that an older release did not write.

    Raises:
        UsageError: If the file is missing or corrupt, or its format is newer than `FORMAT_VERSION`.
    """
    try:
        description = json.loads((directory / CONFIG_FILE).read_bytes())
        is_newer_format = description["format"] > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _make_corruption_error(directory, f"{CONFIG_FILE}: {error}") from error
    if is_newer_format:
        raise UsageError(
            f"The model {directory} has format {description['format']}, newer than this release's "
            f"{FORMAT_VERSION}: upgrade saljax."
        )
    return migrations.upgrade_model_description(description)


def read_model(path: Path) -> StoredModel:
    """Reads a stored model and verifies its checksum.

    Args:
        path: A model directory, or a workdir, whose best model is read.

    Returns:
        The model, with any int8 tensors dequantized to float32.

    Raises:
        UsageError: If the model is missing, ambiguous, corrupt or in a newer format.
    """
    directory = find_model_directory(path)
    description = read_description(directory)
    try:
        with safetensors.safe_open(directory / WEIGHTS_FILE, "numpy") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            checksum = (file.metadata() or {}).get("checksum")
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise _make_corruption_error(directory, f"{WEIGHTS_FILE}: {error}") from error
    if checksum != _compute_checksum(description, tensors):
        cause = f"{CONFIG_FILE} or {WEIGHTS_FILE} changed after it was written"
        raise _make_corruption_error(directory, cause)
    method, config, params = description["method"], description["config"], _decode_params(tensors)
    from_int8 = description.get("weights") == "int8" or description["from_int8"]
    digests = description["training_id_digests"]
    if digests is not None:
        digests = frozenset(re.findall("." * ID_DIGEST_LENGTH, digests))
    trained_on = description["trained_on"]
    return StoredModel(method, config, params, trained_on, checksum, from_int8, digests, directory)


def _decode_params(tensors: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Dequantizes `tensors` and inverts `_flatten_params`, without the cost of importing Flax."""
    params: dict[str, Any] = {}
    for name, array in tensors.items():
        if name.endswith(_SCALE_SUFFIX):
            continue
        if array.dtype == np.int8:
            array = _dequantize_tensor(array, tensors[name + _SCALE_SUFFIX])
        *parent_keys, leaf_key = (key.replace("%2F", "/") for key in name.split("/"))
        subtree = params
        for key in parent_keys:
            subtree = subtree.setdefault(key, {})
        subtree[leaf_key] = array
    return params


def _dequantize_tensor(quantized: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Returns `quantized * scale` in float32, aligned so that JAX on a CPU does not copy it."""
    byte_count = 4 * quantized.size
    buffer = np.empty(byte_count + _ALIGNMENT_BYTES, np.uint8)
    offset = -buffer.ctypes.data % _ALIGNMENT_BYTES
    output = buffer[offset : offset + byte_count].view(np.float32).reshape(quantized.shape)
    return np.multiply(quantized, scale, out=output)


def _round_to_int8(scaled_params: np.ndarray, from_int8: bool | None) -> np.ndarray:
    """Rounds values in [-127, 127] to the nearest integer or, if `from_int8`, by error diffusion.

    Params that were fine-tuned from int8 values are still close to them, so rounding to the nearest
    integer would undo the fine-tuning. Each value's rounding error is instead carried to the next
    value of its output channel. Zeros and unchanged values are preserved.
    """
    if from_int8 is None:
        from_int8 = migrations.infer_from_int8(scaled_params)
    if not from_int8:
        return np.rint(scaled_params).astype(np.int8, order="C")
    transposed = scaled_params.T  # Makes the taps of a convolution kernel consecutive.
    sums = np.rint(np.cumsum(transposed.reshape(len(transposed), -1), axis=1, dtype=np.float64))
    rounded = np.diff(sums, axis=1, prepend=0).reshape(transposed.shape).T
    return rounded.clip(-127, 127).astype(np.int8, order="C")


def _flatten_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the leaves of `params` by slash-separated path."""
    from flax.traverse_util import flatten_dict

    return {  # The keys of Flax's WeightNorm and SpectralNorm contain slashes.
        "/".join(key.replace("/", "%2F") for key in path): array
        for path, array in flatten_dict(params).items()
    }


def _compute_checksum(description: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> str:
    shapes = {name: array.shape for name, array in tensors.items()}
    header = [description.get("method"), description.get("config"), shapes]
    buffers = [tensors[name].data for name in sorted(tensors)]
    return hashing.hash_chunks([json.dumps(header, sort_keys=True).encode(), *buffers])


def _make_corruption_error(directory: Path, cause: str) -> UsageError:
    return UsageError(f"The model {directory} is corrupt ({cause}): copy or export it again.")
