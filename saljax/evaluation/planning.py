"""Turns the methods and datasets of an evaluation into validated jobs, before any work starts."""

import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from saljax import loading, registry
from saljax.evaluation import naming
from saljax.evaluation.jobs import Job
from saljax.scoring import pairing
from saljax.scoring.map_sources import DirectoryMapSource, MapSource, Method, make_map_source
from saljax.scoring.metric_registry import Metric
from saljax_common import imaging
from saljax_common.datasets import Dataset
from saljax_common.errors import UsageError
from saljax_common.metrics.names import uses_normalization

Runs = Method | Sequence[Method]
"""A method, or its runs: several models or directories of maps, whose metrics are averaged."""

_log = logging.getLogger("saljax")


class JobOptions(NamedTuple):
    """Holds the arguments of `compare` that apply to every job."""

    protocol: str
    metrics: Sequence[Metric]
    missing: str
    tta: str
    batch_size: int | None
    workers: int | None


def load_runs(runs: Runs) -> list[Method]:
    """Returns a method's runs as a list, in which each name or path of a model is loaded.

    Raises:
        UsageError: If there is no run, a model cannot be loaded, or a name is ambiguous.
    """
    run_list = [*runs] if isinstance(runs, Sequence) and not isinstance(runs, str) else [runs]
    if not run_list:
        raise UsageError("A method's list of runs must not be empty.")
    return [loading.load(run) if is_model_source(run) else run for run in run_list]  # type: ignore[arg-type]


def create_jobs(
    methods: Mapping[str, Sequence[Method]], datasets: Sequence[Dataset], options: JobOptions
) -> list[Job]:
    """Creates a job for each dataset and each run of each method.

    Args:
        methods: The result of `load_runs`, by method name.
        datasets: The open datasets.
        options: The options of every job.

    Returns:
        The jobs, ordered by dataset, method and run.

    Raises:
        UsageError: If a method is invalid, or its maps are ambiguous or may not be missing.
    """
    dataset_names = naming.get_dataset_names(datasets)
    for name, dataset in zip(dataset_names, datasets, strict=True):
        if dataset.unmasked:
            _log.info("%s: skipping %d without a mask", name, len(dataset.unmasked))
    jobs_by_run = []
    for method_name, runs in methods.items():
        run_names = naming.get_method_names(runs, datasets) if len(runs) > 1 else [method_name]
        for run_name, run in zip(run_names, runs, strict=True):
            sources = _create_map_sources(run, datasets, options)
            jobs_by_run.append(
                [
                    Job(name, method_name, run_name, source, options.protocol, options.metrics)
                    for name, source in zip(dataset_names, sources, strict=True)
                ]
            )
    jobs = list(itertools.chain.from_iterable(zip(*jobs_by_run, strict=True)))
    if options.tta != "none" and all(job.map_source.tta == "none" for job in jobs):
        raise UsageError(f"tta={options.tta} needs a model: precomputed maps cannot be augmented.")
    for job in jobs:
        _log_missing_maps(job)
    return jobs


def is_model_source(method: object) -> bool:
    """Returns whether `method` is the name or the path of a model, rather than of maps.

    Raises:
        UsageError: If `method` is the name of both a bundled model and a directory.
    """
    if not isinstance(method, str | os.PathLike):
        return False
    if not registry.get_bundled_name(method):
        return loading.is_model_path(method)
    if os.path.isdir(method):
        raise UsageError(
            f"{method} means two methods: write ./{method} for the directory of maps, or "
            f"{registry.BUNDLED_PREFIX}{method} for the bundled model."
        )
    return True


def _create_map_sources(
    run: Method, datasets: Sequence[Dataset], options: JobOptions
) -> list[MapSource]:
    """Returns the source of one run's maps for each dataset, having checked any map files."""
    normalize = uses_normalization(options.protocol)
    sources = [
        make_map_source(run, dataset, options.batch_size, options.workers, options.tta, normalize)
        for dataset in datasets
    ]
    directory_sources = [source for source in sources if isinstance(source, DirectoryMapSource)]
    for source in directory_sources:
        is_named_after_other = any(
            pairing.has_dataset_name(source.directory, dataset) for dataset in datasets
        ) and not pairing.has_dataset_name(source.directory, source.dataset)
        if is_named_after_other and source.missing_indices:
            source.map_names = {}  # Any matches are ids that both datasets happen to use.
    has_maps = any(source.map_names for source in directory_sources)
    for source in directory_sources:
        if source.map_names:
            is_allowed = options.missing == "skip"
        else:  # A directory with the dataset's name, whose files match no id, is a mistake.
            is_allowed = has_maps and not pairing.has_dataset_name(source.directory, source.dataset)
        if source.missing_indices and not is_allowed:
            raise UsageError(
                pairing.describe_missing_maps(source.directory, source.dataset, source.map_names)
            )
    for first, second in itertools.combinations(directory_sources, 2):
        _check_shared_maps(first, second)
    return sources


def _log_missing_maps(job: Job) -> None:
    source = job.map_source
    if isinstance(source, DirectoryMapSource) and not source.map_names:
        _log.warning("%s: no maps in %s, so the tables show a dash", job, source.directory)
    elif source.missing_indices:
        counts = len(source.missing_indices), len(source.dataset)
        _log.warning("%s: skipping %d of %d images, which have no map", job, *counts)


def _check_shared_maps(first: DirectoryMapSource, second: DirectoryMapSource) -> None:
    """Rejects a map file that is paired with different images in two datasets.

    Many datasets number their images from 1, so the maps of one can match the ids of another.
    """
    if first.directory != second.directory or first.dataset is second.dataset:
        return
    first_indices, second_indices = (
        {name: index for index, name in source.map_names.items()} for source in (first, second)
    )
    shared_names = first_indices.keys() & second_indices.keys()
    if not (shared_names and first.dataset.has_images and second.dataset.has_images):
        return
    name = min(shared_names)
    first_image = imaging.read_rgb(first.dataset.image(first_indices[name]))
    second_image = imaging.read_rgb(second.dataset.image(second_indices[name]))
    if not np.array_equal(first_image, second_image):
        raise UsageError(
            f"{first.directory / name} matches different images in {first.dataset.name} and "
            f"{second.dataset.name}: put each dataset's maps in a subdirectory with its name."
        )
