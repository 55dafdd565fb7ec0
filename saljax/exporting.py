"""Export of a model to a standalone model directory or to ONNX."""

import os
from pathlib import Path
from typing import Any

from saljax import registry
from saljax.loading import ModelName, load
from saljax_common import serialization
from saljax_common.errors import UsageError
from saljax_common.inference.model import Model
from saljax_common.runtime import files, overwrite_guard
from saljax_common.training.workdir import RUN_FILE

FORMATS = ("saljax", "onnx")
MODEL_FILE, CUTOUT_FILE, MATTING_FILE = "model.onnx", "cutout.onnx", "matting.onnx"


def export(
    model: ModelName | Model,
    output_dir: str | os.PathLike[str],
    *,
    format: str = "saljax",
    int8: bool = False,
    overwrite: bool = False,
) -> None:
    """Writes a model as a standalone model directory, or as ONNX graphs.

    The graphs are `model.onnx` for the map, `cutout.onnx` for a cutout's alpha, and `matting.onnx`.

    Args:
        model: A bundled model's name, a model directory or a workdir. For ONNX, also a `Model`.
        output_dir: The output directory, which is created if it is missing.
        format: "saljax", or "onnx" for a model that has no prior and no postprocessing stages.
        int8: Whether a model directory stores its params in int8, at a quarter of the size.
        overwrite: Whether to replace files other than an earlier export of the same params.

    Raises:
        UsageError: If an argument is invalid, `format` cannot represent the model, the `onnx` extra
            is missing, or an output file already exists and is not replaceable.

    >>> import saljax
    >>> saljax.export("bsfe", "my_model", int8=True)
    >>> saljax.load_weights("my_model")[0] == saljax.load_weights("bsfe")[0]
    True
    """
    output_directory = files.to_local_path(output_dir)
    if format not in FORMATS:
        raise UsageError(f"format must be one of {', '.join(FORMATS)}, got {format!r}.")
    if os.path.lexists(output_directory) and not output_directory.is_dir():
        raise UsageError(f"output_dir must be a directory, but {output_directory} is a file.")
    if format == "onnx":
        if int8:
            raise UsageError("int8 applies only to model directories: ONNX is written in float32.")
        loaded_model = model if isinstance(model, Model) else load(model, precision="float32")
        return _export_onnx(loaded_model, output_directory, overwrite)
    if isinstance(model, Model):
        raise UsageError(
            'A Model can be exported only with format="onnx": otherwise pass the workdir or model '
            "directory that it was loaded from."
        )
    source_directory = serialization.find_model_directory(registry.locate_model(model))
    return _export_model_directory(source_directory, output_directory, int8, overwrite)


def _export_model_directory(source: Path, destination: Path, int8: bool, overwrite: bool) -> None:
    stored = serialization.read_model(source)
    is_replaceable = _is_earlier_export(destination, source, stored)
    paths = [destination / serialization.CONFIG_FILE, destination / serialization.WEIGHTS_FILE]
    overwrite_guard.check_replaceable(paths, lambda _: is_replaceable, overwrite)
    serialization.write_model(destination, stored, int8)


def _is_earlier_export(directory: Path, source: Path, stored: serialization.StoredModel) -> bool:
    """Returns whether `directory` holds a copy of `stored`, and is neither `source` nor a run's."""
    resolved = directory.resolve()
    is_in_workdir = resolved.name in ("best", "last") and (resolved.parent / RUN_FILE).exists()
    has_model = (directory / serialization.WEIGHTS_FILE).is_file()
    if not has_model or is_in_workdir or resolved == source.resolve():
        return False
    try:
        checksum = serialization.read_model(directory).checksum
    except UsageError:
        return False
    return checksum in (
        serialization.compute_model_checksum(stored, int8) for int8 in (False, True)
    )


def _export_onnx(model: Model, directory: Path, overwrite: bool) -> None:
    network: Any = model.network
    if model.network is not model.stages[-1] or len(network.inputs) > 1:
        raise UsageError(
            f"{model.name} needs the host for a prior, MSSF or Ncut, which ONNX cannot represent. "
            'Export the default model, or one trained with prior="none" and mssf=False.'
        )
    try:
        from saljax.matting.crop_refinement import make_refinement_model
        from saljax.onnx import graphs as onnx_graphs
    except ModuleNotFoundError as error:
        raise UsageError(f"ONNX export requires `pip install 'saljax[onnx]'` ({error}).") from error

    provenance_texts = {
        MODEL_FILE: f"saljax weights {network.hash_params()}",
        CUTOUT_FILE: f"saljax cutout weights {network.hash_params()}",
        MATTING_FILE: "saljax matting",
    }
    overwrite_guard.check_replaceable(
        [directory / name for name in provenance_texts],
        lambda path: onnx_graphs.read_provenance(path) == provenance_texts[path.name],
        overwrite,
    )
    refinement_network: Any = model.make_refinement_stages and make_refinement_model(model).network
    model_graph, cutout_graph = onnx_graphs.build_image_graphs(network, refinement_network)
    graphs = {
        MODEL_FILE: model_graph,
        CUTOUT_FILE: cutout_graph,
        MATTING_FILE: onnx_graphs.build_matting_graph(),
    }
    files.remove_stale_temporary_files(directory)
    for name, graph in graphs.items():
        graph.doc_string = provenance_texts[name]
        files.write_bytes(directory / name, graph.SerializeToString())
