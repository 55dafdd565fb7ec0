"""The Python entry points for evaluation."""

import contextlib
import itertools
import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from saljax.evaluation import naming, outputs, planning
from saljax.evaluation.jobs import Job, create_executor
from saljax.evaluation.planning import Runs
from saljax.evaluation.reports.examples import find_examples
from saljax.evaluation.reports.results import Results
from saljax.scoring.map_sources import MapSource
from saljax.scoring.metric_registry import MetricFunction, resolve_metrics
from saljax.scoring.result import Result, average_runs
from saljax_common.datasets import Dataset, open_dataset
from saljax_common.errors import PictureError, UsageError
from saljax_common.inference.model import check_batch_options
from saljax_common.metrics.names import uses_normalization
from saljax_common.runtime import files, hosts

DatasetSource = str | os.PathLike[str] | Dataset | Sequence[Any]

_log = logging.getLogger("saljax")


def evaluate(
    method: Runs,
    dataset: DatasetSource,
    protocol: str = "standard",
    *,
    output_dir: str | os.PathLike[str] | None = None,
    scores: Sequence[str | MetricFunction] = (),
    examples: Sequence[str] = (),
    mask_encoding: str = "auto",
    missing: str = "error",
    tta: str = "none",
    batch_size: int | None = None,
    workers: int | None = None,
    overwrite: bool = False,
) -> Result:
    """Evaluates one method on one dataset.

    Args:
        method: A model or anything that `load` takes; a directory of maps; or a function from a
            uint8 RGB image [H, W, 3] to a map of any size, of floats in [0, 1] or uint8, in which
            high values are salient. A list of these holds several runs, which are averaged.
        dataset: Anything that `open_dataset` takes, such as a directory in any common layout.
        protocol: `standard` applies min-max normalization to each map; `raw` does not.
        output_dir: The directory to write the tables, plots and report to, and to resume from.
            By default, no output is written.
        scores: The metrics that the tables show, such as `["mae", "iou"]`: names, or functions as
            for `register_metric`. The nine default metrics are computed regardless.
        examples: The images of `examples.png`, each as `ID` or `DATASET/ID`. The default is a
            seeded sample from easy to hard.
        mask_encoding: How to read the dataset's masks, as for `open_dataset`.
        missing: `skip` scores the maps that a directory has; `error` requires one for each mask.
        tta: `flip` averages each predicted map with that of the mirror image; `none` does not.
        batch_size: The number of images in a device batch. The default depends on the model.
        workers: The number of threads for each kind of host work, or of worker processes in a
            long job. Defaults to the number of usable cores.
        overwrite: Whether to replace files in `output_dir` that saljax did not write, or that were
            edited since.

    Returns:
        A mapping such as `{"mae": 0.03, ...}`, which also holds the curves and the per-image
        metrics. Images with an unreadable file are logged and listed in its `failures`.

    Raises:
        UsageError: If an argument is invalid, a map file is missing or ambiguous, or `output_dir`
            is not writable or has a conflicting file. This is checked before any image is scored.

    >>> import saljax
    >>> saljax.evaluate("my_masks/masks", "my_masks")["mae"]
    0.0
    """
    (result,) = compare(
        [method],
        [dataset],
        protocol,
        output_dir=output_dir,
        scores=scores,
        examples=examples,
        mask_encoding=mask_encoding,
        missing=missing,
        tta=tta,
        batch_size=batch_size,
        workers=workers,
        overwrite=overwrite,
    )
    return result


def compare(
    methods: Sequence[Runs] | Mapping[str, Runs],
    datasets: Sequence[DatasetSource],
    protocol: str = "standard",
    *,
    output_dir: str | os.PathLike[str] | None = None,
    scores: Sequence[str | MetricFunction] = (),
    examples: Sequence[str] = (),
    mask_encoding: str = "auto",
    missing: str = "error",
    tta: str = "none",
    batch_size: int | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    shard: tuple[int, int] | None = None,
    across_hosts: bool = False,
) -> Results:
    """Evaluates each method on each dataset.

    Args:
        methods: The methods, each as for `evaluate`. The keys of a mapping are their names.
        datasets: The datasets, each as for `evaluate`.
        protocol: `standard` applies min-max normalization to each map; `raw` does not.
        output_dir: The directory to write the tables, plots and report to, and to resume from.
            All shards of an evaluation must use the same one.
        scores: The metrics that the tables show, as for `evaluate`.
        examples: The images of `examples.png`, each as `ID` or `DATASET/ID`.
        mask_encoding: How to read the datasets' masks, as for `open_dataset`.
        missing: `skip` scores the maps that a directory has; `error` requires one for each mask,
            unless the directory has none for that dataset.
        tta: `flip` averages each predicted map with that of the mirror image; `none` does not.
        batch_size: The number of images in a device batch. The default depends on the model.
        workers: The number of threads for each kind of host work, or of worker processes in a
            long job. Defaults to the number of usable cores.
        overwrite: Whether to replace files in `output_dir` that saljax did not write, or that were
            edited since.
        shard: `(index, count)`, to score only that shard of the images. The last shard to finish
            merges the results.
        across_hosts: Whether to use one shard per host of a `jax.distributed` job. The first host
            waits for the others, and merges the results.

    Returns:
        A list of results, ordered by dataset and then by method, which prints as a table. If a
        method lacks a dataset, that result has NaN metrics. The list is empty in a shard or on a
        host that does not merge the results.

    Raises:
        UsageError: As for `evaluate`, or if a sharded evaluation has no `output_dir` or has a
            method without a fingerprint, such as a function.
        PictureError: If a `shard` that does not merge the results could not read an image.

    >>> import saljax
    >>> methods = {"Masks": "my_masks/masks", "Red": lambda rgb: rgb[..., 0]}
    >>> [result.method for result in saljax.compare(methods, ["my_masks"], scores=["mae"])]
    ['Masks', 'Red']
    """
    uses_normalization(protocol)  # Validates `protocol`.
    _check_sequences(methods, datasets, scores, examples)
    _check_choice("missing", missing, ("error", "skip"))
    _check_choice("tta", tta, ("none", "flip"))
    check_batch_options(batch_size, workers)
    metrics = resolve_metrics(scores or ())
    options = planning.JobOptions(protocol, metrics, missing, tta, batch_size, workers)
    if across_hosts and hosts.join_job()[1] > 1:
        shard = hosts.join_job()
    if shard and output_dir is None:
        raise UsageError(f"shard={shard} requires an output_dir that all shards share.")
    output_directory = None if output_dir is None else files.to_local_path(output_dir)
    barrier = hosts.synchronize_hosts if across_hosts else contextlib.nullcontext
    shard_index, shard_count = shard or (0, 1)
    with (
        tempfile.TemporaryDirectory(prefix="saljax-") as temporary_directory,
        contextlib.ExitStack() as stack,
    ):
        with barrier():
            jobs = _open_jobs(methods, datasets, mask_encoding, options)
            datasets_by_name = {job.dataset_name: job.map_source.dataset for job in jobs}
            example_keys = find_examples(examples or (), datasets_by_name)
            if output_directory:
                outputs.check_output_directory(output_directory, overwrite)
            for job in jobs:
                job.locate_cache(output_directory, Path(temporary_directory), bool(shard))
        for dataset in datasets_by_name.values():
            dataset.log_mask_encoding()
        if executor := create_executor(jobs, shard_count, workers):
            stack.enter_context(executor)
        if shard_count > 1:
            for job in jobs:
                with barrier():
                    job.score_shard(executor, shard_index, shard_count)
        if across_hosts or shard_count == 1:
            should_merge = shard_index == 0
        else:
            should_merge = all(job.has_attempted_all_images() for job in jobs)
        with barrier():  # The other hosts must wait: JAX aborts a job when one of its hosts exits.
            merged_results, map_sources = _merge_jobs(jobs if should_merge else [], executor)
            results = Results(merged_results, metrics)
            stack.close()  # Frees the workers' memory before the report is rendered.
            if output_directory and should_merge:
                outputs.write_outputs(
                    output_directory, results, map_sources, example_keys, overwrite
                )
    if not should_merge and not across_hosts:
        _report_unmerged_shard(jobs)
    return results


def _check_sequences(methods: object, datasets: object, scores: object, examples: object) -> None:
    """Rejects a single value where `compare` expects a list, and an empty evaluation."""
    arguments = {"methods": methods, "datasets": datasets, "scores": scores, "examples": examples}
    for name, value in arguments.items():
        if isinstance(value, str | os.PathLike | Dataset) or callable(value):
            raise UsageError(f"{name} must be a list, got {value!r}.")
    if not methods or not datasets:
        raise UsageError(f"{'datasets' if methods else 'methods'} must not be empty.")


def _check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}, got {value!r}.")


def _open_jobs(
    methods: Sequence[Runs] | Mapping[str, Runs],
    dataset_sources: Sequence[DatasetSource],
    mask_encoding: str,
    options: planning.JobOptions,
) -> list[Job]:
    """Loads the models, opens the datasets, names the methods, and returns their jobs."""
    method_list = methods.values() if isinstance(methods, Mapping) else methods
    run_lists = list(map(planning.load_runs, method_list))
    needs_images = any(map(callable, itertools.chain.from_iterable(run_lists)))
    datasets = [
        open_dataset(source, needs_images, mask_encoding=mask_encoding)
        for source in dataset_sources
    ]
    if isinstance(methods, Mapping):
        names = list(map(str, methods))
    else:
        names = naming.get_method_names([runs[0] for runs in run_lists], datasets)
    return planning.create_jobs(dict(zip(names, run_lists, strict=True)), datasets, options)


def _merge_jobs(jobs: list[Job], executor: Executor | None) -> tuple[list[Result], list[MapSource]]:
    """Returns each method's result on each dataset, and the map source of its first run."""
    results, map_sources = [], []
    for (_, name), group in itertools.groupby(
        jobs, lambda job: (job.dataset_name, job.method_name)
    ):
        runs = [(job.merge_shards(executor), job.map_source) for job in group]
        results.append(average_runs(name, [result for result, _ in runs]))
        map_sources.append(min(runs, key=lambda run: run[0].is_absent)[1])
    return results, map_sources


def _report_unmerged_shard(jobs: list[Job]) -> None:
    """Logs that another run will merge this shard, or raises `PictureError` if an image failed."""
    if failure_count := sum(len(job.failures) for job in jobs):
        raise PictureError(f"this shard is incomplete: {failure_count} images could not be read.")
    _log.info("This shard is done. The last shard, or a run without --shard, merges the results.")
