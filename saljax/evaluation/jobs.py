"""The resumable, shardable job that scores one run of a method on one dataset."""

import contextlib
import dataclasses
import functools
import logging
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import numpy as np

from saljax.fingerprints import hash_source_code
from saljax.scoring import result_cache
from saljax.scoring.image_scoring import score_image
from saljax.scoring.map_sources import MapSource
from saljax.scoring.metric_registry import DEFAULT_METRICS, Metric, hash_custom_metric
from saljax.scoring.result import Result, aggregate_records
from saljax_common import hashing
from saljax_common.errors import PictureError, UsageError
from saljax_common.inference.processes import create_process_executor
from saljax_common.metrics.names import uses_normalization
from saljax_common.runtime.progress import track_progress
from saljax_common.runtime.workers import ProcessExecutor, choose_process_count

_log = logging.getLogger("saljax")


@dataclasses.dataclass
class Job:
    """Scores one run of a method on one dataset.

    Attributes:
        dataset_name: The dataset's name in tables.
        method_name: The method's name in tables.
        run_name: The name of this run, which is `method_name` if the method has only one.
        map_source: The source of the run's maps.
        protocol: `standard` or `raw`.
        metrics: The requested metrics. The default metrics are computed regardless.
        cache: The result cache, which `locate_cache` sets.
        failures: The error message for each image index that failed in this process.
        has_started: Whether `score_shard` has run, so that resuming is logged at most once.
    """

    dataset_name: str
    method_name: str
    run_name: str
    map_source: MapSource
    protocol: str
    metrics: Sequence[Metric]
    cache: result_cache.ResultCache = dataclasses.field(init=False)
    failures: dict[int, str] = dataclasses.field(default_factory=dict)
    has_started: bool = False

    def __str__(self) -> str:
        run_suffix = "" if self.run_name == self.method_name else f" ({self.run_name})"
        return f"{self.method_name}{run_suffix} on {self.dataset_name}"

    def locate_cache(
        self, output_directory: Path | None, temporary_directory: Path, is_sharded: bool
    ) -> None:
        """Names the result cache by a digest of all its inputs, so that it is never stale.

        A custom metric has only an approximate digest, so its values are kept only for shards.

        Raises:
            UsageError: If `is_sharded`, but the method has no fingerprint.
        """
        source, dataset = self.map_source, self.map_source.dataset
        if output_directory and source.fingerprint:
            inputs = source.fingerprint, dataset.fingerprint, dataset.mask_encoding, self.protocol
            digest = hashing.hash_values(hash_source_code(), *inputs)
            directory = output_directory / "journal" / digest[:24]
        elif is_sharded:
            raise UsageError(
                f"Method {self.method_name} has no fingerprint, which sharding requires: "
                "evaluate it without shard."
            )
        else:
            directory = temporary_directory / uuid.uuid4().hex
        metric_directories = {}
        for metric in self.metrics:
            if metric.function and is_sharded:
                metric_directories[metric.name] = directory / hash_custom_metric(metric)
            elif metric.function:
                metric_directories[metric.name] = temporary_directory / uuid.uuid4().hex
            elif metric not in DEFAULT_METRICS:
                metric_directories[metric.name] = directory / metric.name
        self.cache = result_cache.ResultCache(directory, metric_directories, len(dataset))

    def list_pending_indices(self) -> list[int]:
        """Returns the indices of the images that have a map, lack a record and have not failed."""
        indices = np.flatnonzero(~result_cache.find_complete_images(self.cache)).tolist()
        skipped_indices = {*self.failures, *self.map_source.missing_indices}
        return [index for index in indices if index not in skipped_indices]

    def has_attempted_all_images(self) -> bool:
        """Returns whether every image has a cached record or has failed in some process."""
        return result_cache.read_failed_indices(self.cache).issuperset(self.list_pending_indices())

    def score_shard(self, executor: Executor | None, shard_index: int, shard_count: int) -> None:
        """Scores the pending images of one shard, and appends their records to the cache."""
        pending_indices = self.list_pending_indices()
        image_count = len(self.map_source.dataset) - len(self.map_source.missing_indices)
        if (done_count := image_count - len(pending_indices)) and not self.has_started:
            _log.info("%s: resuming, with %d of %d images done", self, done_count, image_count)
        self.has_started = True
        indices = [index for index in pending_indices if index % shard_count == shard_index]
        if not indices:
            return
        start_time = time.perf_counter()
        pending_metrics = tuple(
            metric
            for metric in self.metrics
            if metric.name in self.cache.metric_directories
            and np.isnan(result_cache.read_metric(self.cache, metric.name)[indices]).any()
        )
        normalize = uses_normalization(self.protocol)
        score_map = functools.partial(score_image, normalize=normalize, metrics=pending_metrics)
        image_results = self.map_source.process_maps(indices, score_map, executor)
        with contextlib.closing(image_results):
            tracked_results = track_progress(image_results, len(indices), str(self))
            result_cache.append_records(self.cache, self._skip_failures(tracked_results))
        seconds = time.perf_counter() - start_time
        throughput = len(indices) / seconds
        _log.info("%s: %d images in %.1f s, %.1f images/s", self, len(indices), seconds, throughput)

    def merge_shards(self, executor: Executor | None) -> Result:
        """Scores every image that is still pending in any shard, and aggregates the cache."""
        self.score_shard(executor, shard_index=0, shard_count=1)
        result = aggregate_records(
            self.cache,
            self.map_source.dataset,
            self.dataset_name,
            self.run_name,
            self.protocol,
            self.failures,
            self.map_source.missing_indices,
        )
        return dataclasses.replace(result, tta=self.map_source.tta)

    def _skip_failures(
        self, image_results: Iterable[tuple[int, Any]]
    ) -> Iterator[tuple[int, result_cache.ImageRecord]]:
        """Yields the successful results, and records and logs each `PictureError`."""
        for index, result in image_results:
            if isinstance(result, PictureError):
                self.failures[index] = str(result)
                result_cache.record_failure(self.cache, index)
                _log.warning("%s: skipped %s: %s", self, self.map_source.dataset.ids[index], result)
            else:
                yield index, result


def create_executor(
    jobs: Sequence[Job], shard_count: int, workers: int | None
) -> ProcessExecutor | None:
    """Creates worker processes, if this shard has enough pending images that they can score.

    Args:
        jobs: The evaluation's jobs, whose caches have been located.
        shard_count: The number of shards that share the jobs.
        workers: The requested number of workers, or None for the number of usable cores.

    Returns:
        The executor, which the caller shuts down, or None if the jobs should run on threads.
    """
    image_count = sum(
        len(job.list_pending_indices())
        for job in jobs
        if job.map_source.supports_processes() and not any(each.function for each in job.metrics)
    )
    process_count = choose_process_count(image_count // shard_count, workers)
    return create_process_executor(process_count) if process_count else None
