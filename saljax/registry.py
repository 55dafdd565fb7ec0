"""The registry of bundled models, and resolution of model names to directories."""

import os
from pathlib import Path

from saljax_common.errors import UsageError, format_suggestion
from saljax_common.runtime import files

BUNDLED_PREFIX = "shipped:"
"""The prefix that selects a bundled model, even if a directory has the same name."""
DEFAULT_MODEL = f"{BUNDLED_PREFIX}deepshallow-vit"
MODELS = {
    "deepshallow-vit": "The default: a fine-tuned DINOv2-S in the Deep-Shallow architecture.",
    "deepshallow-resnet18": "The complete Deep-Shallow (Zhang et al., 2017), on a small ResNet.",
    "bsfe": "BSFE (Yan et al., 2016): stacked autoencoders over superpixels.",
    "rbd": "Robust Background Detection (Zhu et al., 2014), which needs no weights.",
}
WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"
MATTING_DIRECTORY = WEIGHTS_DIRECTORY / "matting"


def get_bundled_name(model: str | os.PathLike[str] | None) -> str | None:
    """Returns the name of the bundled model that a model argument selects.

    Args:
        model: A key of `MODELS`, optionally after `BUNDLED_PREFIX`, or a path, or None.

    Returns:
        The key of `MODELS`, or None if `model` is not a bundled model's name.

    Raises:
        UsageError: If `model` also names a model directory or a workdir in the current directory.
    """
    if not isinstance(model, str) or model.removeprefix(BUNDLED_PREFIX) not in MODELS:
        return None
    marker_files = "weights.safetensors", "best/weights.safetensors", "run.json"
    if model in MODELS and any(Path(model, name).exists() for name in marker_files):
        raise UsageError(
            f"{model} means two models: write ./{model} for the local directory, or "
            f"{BUNDLED_PREFIX}{model} for the bundled model."
        )
    return model.removeprefix(BUNDLED_PREFIX)


def format_model_argument(directory: str) -> str:
    """Returns `directory` as a model argument, after "./" if a bundled model has that name."""
    return f"./{directory}" if directory in MODELS else directory


def locate_model(model: str | os.PathLike[str]) -> Path:
    """Resolves a model argument to a directory.

    Args:
        model: A bundled model's name, a model directory or a workdir.

    Returns:
        The bundled model's directory, or `model` as a path.

    Raises:
        UsageError: If `model` is "rbd", is ambiguous, or is not an existing local directory.
    """
    if (name := get_bundled_name(model)) == "rbd":
        raise UsageError("rbd has no weights: choose another model.")
    directory = WEIGHTS_DIRECTORY / name if name else files.to_local_path(model)
    if not directory.is_dir():
        raise UsageError(
            f"No model {str(model)!r}{format_suggestion(str(model), MODELS)} "
            f"Pass one of {', '.join(MODELS)}, a model directory or a workdir."
        )
    return directory
