"""The Python entry point for profiling."""

import logging
import math
import os
from collections.abc import Mapping, Sequence

import jax

from saljax.loading import ModelName, load
from saljax.profiling.measurement import measure_model
from saljax.profiling.tables import Profiles
from saljax_common.errors import UsageError
from saljax_common.inference.model import Model, check_batch_options
from saljax_common.runtime import files, manifest, overwrite_guard
from saljax_common.runtime.machine import count_usable_cores

_FORMATTERS = {
    "profile.md": Profiles.format_markdown,
    "profile.csv": Profiles.format_csv,
    "profile.tex": Profiles.format_latex,
}

_log = logging.getLogger("saljax")


def profile(
    models: Sequence[Model | ModelName] | Mapping[str, Model | ModelName],
    *,
    output_dir: str | os.PathLike[str] | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
    seconds: float = 2.0,
    overwrite: bool = False,
) -> Profiles:
    """Measures the params, FLOPs, latency, throughput and peak memory of some models.

    Args:
        models: Models, or anything that `load` takes. The keys of a mapping are their names.
        output_dir: The directory to write `profile.md`, `profile.csv` and `profile.tex` to. By
            default, no file is written.
        batch_size: The batch size for the throughput. The default depends on the model.
        workers: The number of threads for host work. Defaults to the number of usable cores.
        seconds: The approximate duration of each of a model's two timings.
        overwrite: Whether to replace files that saljax did not write, or that were edited since.

    Returns:
        A list of each model's measurements, which prints as a Markdown table.

    Raises:
        UsageError: If an argument is invalid, a model cannot be loaded, or an output file already
            exists and is not replaceable.

    >>> import saljax
    >>> (measurements,) = saljax.profile(["rbd"], seconds=0.1)
    >>> measurements.latency_ms > 0
    True
    """
    if not isinstance(models, Sequence | Mapping) or isinstance(models, str) or not models:
        raise UsageError(f"models must be a list of at least one model, got {models!r}.")
    if not 0 <= seconds < math.inf:
        raise UsageError(f"seconds must be finite and at least 0, got {seconds}.")
    check_batch_options(batch_size, workers)
    directory = None if output_dir is None else files.to_local_path(output_dir)
    paths = [directory / name for name in _FORMATTERS] if directory else []
    overwrite_guard.check_replaceable(paths, manifest.is_unchanged, overwrite)
    sources = models.values() if isinstance(models, Mapping) else models
    loaded_models = [source if isinstance(source, Model) else load(source) for source in sources]
    names = list(models) if isinstance(models, Mapping) else [each.name for each in loaded_models]
    profiles = Profiles([], _describe_hardware())
    for name, model in zip(names, loaded_models, strict=True):
        _log.info("Profiling %s", name)
        profiles.append(measure_model(str(name), model, batch_size, workers, seconds))
    if directory:
        overwrite_guard.check_replaceable(paths, manifest.is_unchanged, overwrite)
        texts = {name: format_text(profiles) for name, format_text in _FORMATTERS.items()}
        contents = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
        manifest.write_files(directory, contents)
    return profiles


def _describe_hardware() -> str:
    cores, devices = f"{count_usable_cores()} CPU cores", jax.local_devices()
    if devices[0].platform == "cpu":
        return cores
    return f"{len(devices)} × {devices[0].device_kind} and {cores}"
