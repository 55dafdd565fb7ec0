"""Creation of a `Model` from a bundled model's name, a directory or a Flax network."""

import dataclasses
import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import deepshallow_jax
from saljax import custom, registry
from saljax.fingerprints import hash_source_code
from saljax.methods import DEEPSHALLOW, Method, get_method, restore_for_inference
from saljax_common import hashing, imaging
from saljax_common.errors import UsageError
from saljax_common.imaging import provenance
from saljax_common.inference.model import LoadOptions, Model as Model, Stage
from saljax_common.runtime import files
from saljax_common.serialization import WEIGHTS_FILE, StoredModel, read_model

if TYPE_CHECKING:
    from saljax.custom.network import Network

ModelName = str | os.PathLike[str]


def load(
    model: ModelName = registry.DEFAULT_MODEL,
    *,
    size: int | None = None,
    mssf: bool | None = None,
    precision: str = "auto",
    network: "Network | None" = None,
) -> Model:
    """Loads a bundled model, a model directory, or a workdir's best model.

    Args:
        model: A bundled model's name, a path, or `WORKDIR@STEP` for a checkpoint that a run has
            kept. If a local model directory has a bundled model's name,
            write "./bsfe" for the directory or "shipped:bsfe" for the bundled model.
        size: The height and width of the deep network's input, in pixels. A larger size gives finer
            maps and is slower. None selects the model's setting. BSFE and RBD ignore it.
        mssf: Whether to apply multi-scale superpixel fusion last. None selects the model's setting.
        precision: "float32", "bfloat16", or "auto" for bfloat16 if the hardware supports it, and
            int8 in the large layers of an int8 model on a CPU with VNNI.
        network: The Flax module of a custom model. It keeps its dtype, regardless of `precision`.

    Returns:
        The model.

    Raises:
        UsageError: If the model is missing, ambiguous, corrupt or in a newer format, an option is
            invalid, or `network` does not match the model.

    >>> import saljax
    >>> saliency = saljax.load("rbd")("cat.jpg")
    >>> saliency.shape, saliency.dtype.name
    ((300, 451), 'float32')
    """
    return _load_model(model, LoadOptions(size, mssf, precision), network)[0]


def from_network(
    network: "Network",
    variables: Mapping[str, Any] | None = None,
    *,
    size: int,
    name: str | None = None,
) -> Model:
    """Creates a model from a Flax network that was trained outside saljax.

    Args:
        network: A Linen or NNX module that maps float32 RGB [B, size, size, 3] in [0, 1] to logits,
            as for `train`.
        variables: A Linen module's variables, as its `init` returns them. An NNX module needs none.
        size: The height and width of the network's input, in pixels.
        name: The model's name in tables. Defaults to the network's class name.

    Returns:
        The model.

    Raises:
        UsageError: If `size` is invalid, or `variables` is missing or does not match `network`.

    >>> import flax.linen as nn, jax, jax.numpy as jnp, saljax
    >>> network = nn.Conv(1, (3, 3))
    >>> variables = network.init(jax.random.key(0), jnp.zeros((1, 32, 32, 3)))
    >>> saljax.from_network(network, variables, size=32)("cat.jpg").shape
    (300, 451)
    """
    custom.config.CustomConfig(size=size)  # Validates `size`.
    if not (params := custom.network.get_initial_params(network, variables, size)):
        raise UsageError("A Linen network does not store its params: pass its variables too.")
    stages = custom.network.build_stages(network, params, size)
    model = Model(name or type(network).__name__, stages)
    digests = (
        hash_source_code(),
        custom.network.hash_network(network, params, size),
        model.network.hash_params(),
    )
    return dataclasses.replace(model, fingerprint=" ".join(digests))


def load_weights(model: ModelName = registry.DEFAULT_MODEL) -> tuple[Any, dict[str, Any]]:
    """Loads a model's config and params, for use with the modules of its method's package.

    Args:
        model: A bundled model's name, a model directory or a workdir.

    Returns:
        The method's config dataclass, and the params as nested dicts of float32 arrays.

    Raises:
        UsageError: If the model is "rbd", or is missing, ambiguous, corrupt or in a newer format.

    >>> import saljax
    >>> config, params = saljax.load_weights("deepshallow-vit")
    >>> config.backbone, sorted(params)
    ('dinov2-small', ['backbone', 'head', 'shallow'])
    """
    return restore_for_inference(read_stored_model(model))


def explain(
    image: imaging.ImageSource,
    path: str | os.PathLike[str],
    model: ModelName = registry.DEFAULT_MODEL,
    *,
    size: int | None = None,
    mssf: bool | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a PNG figure of a model's intermediate results for one image.

    Args:
        image: A path, a PIL image or an array.
        path: The output file.
        model: A bundled model's name, a model directory or a workdir.
        size: The deep network's input size, as for `load`.
        mssf: Whether to apply multi-scale superpixel fusion, as for `load`.
        overwrite: Whether to replace a file at `path` other than an unedited figure of `image`.

    Raises:
        PictureError: If `image` cannot be decoded.
        UsageError: If the model cannot be loaded, or `path` already exists and is not replaceable.

    >>> import saljax
    >>> saljax.explain("cat.jpg", "steps.png", model="rbd")
    """
    from saljax.figures import draw_panels

    path = files.to_local_path(path)
    downscaled = imaging.read_downscaled(image)
    source_digest = provenance.hash_source(downscaled.rgb.tobytes())
    provenance.check_replaceable([path], source_digest, overwrite)
    loaded_model, method = _load_model(model, LoadOptions(size, mssf, intermediates=True))
    panels = method.build_panels(loaded_model.compute_corrected_state(downscaled))
    metadata = provenance.Provenance(hashing.hash_values("explain"), True, source_digest)
    draw_panels(panels, path, metadata.text)
    provenance.sign_file(path)


def read_stored_model(model: ModelName) -> StoredModel:
    """Reads a bundled model, a model directory, a workdir's best model, or `WORKDIR@STEP`.

    Raises:
        UsageError: If `model` is "rbd", or is missing, ambiguous, corrupt or in a newer format.
    """
    if checkpoint := _parse_checkpoint(model):
        from saljax_common.training.checkpoints import read_checkpoint

        return read_checkpoint(*checkpoint)
    return read_model(registry.locate_model(model))


def is_model_path(path: ModelName) -> bool:
    """Returns whether `path` is a model directory, a workdir or `WORKDIR@STEP`."""
    marker_files = WEIGHTS_FILE, f"best/{WEIGHTS_FILE}", "run.json"
    has_marker = any(os.path.isfile(files.to_local_path(path) / name) for name in marker_files)
    return has_marker or bool(_parse_checkpoint(path))


def _parse_checkpoint(model: ModelName) -> tuple[Path, int] | None:
    """Returns the workdir and the step of `WORKDIR@STEP`, unless that is an existing path."""
    path = files.to_local_path(model)
    match = re.fullmatch(r"(.+)@([0-9]+)", str(path))
    if match and not os.path.exists(path) and os.path.isdir(match[1]):
        return Path(match[1]), int(match[2])
    return None


def _load_model(
    model: ModelName, options: LoadOptions, network: Any = None
) -> tuple[Model, Method]:
    stages: tuple[Stage, ...]
    method: Method
    bundled_name = registry.get_bundled_name(model)
    if bundled_name == "rbd" and network is None:
        method, stages, settings = DEEPSHALLOW, (deepshallow_jax.host_stages.RBD_STAGE,), ["rbd"]
        mssf, make_refinement_stages = options.mssf, None
    else:
        with ThreadPoolExecutor(1) as executor:  # Reads the params while JAX is imported.
            future = executor.submit(read_stored_model, model)
            if _parse_checkpoint(model):  # That imports JAX too, which two threads must not do.
                future.result()
            from saljax_common.inference.devices import describe_precision
        stored = future.result()
        method = get_method(stored, network)
        config, params = restore_for_inference(stored)
        config = method.apply_load_options(config, options)
        stages = method.build_stages(config, params, options)
        settings = [stored.checksum, describe_precision(options.precision), repr(config)]
        settings.append(method.hash_custom_code(config, params))
        mssf = getattr(config, "mssf", options.mssf)
        make_refinement_stages = None if mssf else method.get_refinement_builder(config, options)
    if mssf:
        stages, settings = (*stages, deepshallow_jax.host_stages.MSSF_STAGE), [*settings, "mssf"]
    name = bundled_name or files.to_local_path(model).resolve().name
    fingerprint = " ".join([hash_source_code(), *settings])
    return Model(name, stages, fingerprint, make_refinement_stages), method
