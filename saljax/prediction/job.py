"""The job of `saljax predict`: predicts each input image and writes its output files."""

import contextlib
import dataclasses
import errno
import itertools
import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from saljax.prediction.inputs import find_inputs
from saljax.prediction.naming import assign_output_paths
from saljax.prediction.outputs import OutputOptions
from saljax_common import hashing, imaging
from saljax_common.errors import PictureError, UsageError
from saljax_common.imaging import DownscaledImage, provenance
from saljax_common.inference.model import Model, Saliency
from saljax_common.inference.processes import create_process_executor
from saljax_common.runtime import files, overwrite_guard, progress
from saljax_common.runtime.parallel import map_on_threads

_logger = logging.getLogger("saljax")
_FATAL_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS}
"""Write errors that would recur for every image, and therefore abort the job."""


@dataclasses.dataclass
class PredictionReport:
    """The outcome of a prediction job.

    Attributes:
        written_count: The number of images whose outputs this run wrote.
        skipped_count: The number of images whose outputs were already up to date.
        ignored_count: The number of earlier outputs that were found among the inputs, and ignored.
        empty_paths: The written or skipped images that have an output without an object.
        multi_frame_paths: The files with several frames or pages, of which this run read the first.
        failures: An error message for each failed input. Each has also been logged.
    """

    written_count: int = 0
    skipped_count: int = 0
    ignored_count: int = 0
    empty_paths: list[Path] = dataclasses.field(default_factory=list)
    multi_frame_paths: list[Path] = dataclasses.field(default_factory=list)
    failures: list[str] = dataclasses.field(default_factory=list)

    def add_failure(self, message: str) -> None:
        """Appends `message` to `failures`, and logs it as an error."""
        self.failures.append(message)
        _logger.error("%s", message)


@dataclasses.dataclass
class _ImageTask:
    """The state of one input image.

    Attributes:
        source: The image's path.
        pending_outputs: The path of each output kind that is not up to date.
        source_digest: A hash of the image file, or "" until it is computed.
        has_object: Whether every output so far contains an object.
        has_more_frames: Whether the file has frames after the first.
    """

    source: Path
    pending_outputs: dict[str, Path]
    source_digest: str = ""
    has_object: bool = True
    has_more_frames: bool = False


def predict_files(
    load_model: Callable[[], Model],
    paths: Sequence[Path],
    output_directory: Path,
    options: OutputOptions,
    *,
    excluded_file: Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    shard: tuple[int, int] = (0, 1),
    batch_size: int | None = None,
    workers: int | None = None,
) -> PredictionReport:
    """Writes the outputs of every image in `paths`, or of one shard of them.

    Args:
        load_model: Returns the model. It is slow, so it is called after `paths` are validated.
        paths: Image files, and directories to search recursively.
        output_directory: The directory to write to. It is created if necessary.
        options: The output kinds, file format and style.
        excluded_file: An image in `paths` that is not an input, such as the hints.
        resume: Whether to keep outputs that have the same input content, model and settings.
        overwrite: Whether to replace the files that `provenance.find_conflict` reports.
        shard: The zero-based shard index and the shard count.
        batch_size: The number of images per device batch. None selects it for the devices.
        workers: The number of threads for host work, or of processes if
            `Model.choose_process_count` selects them. None means the usable core count.

    Returns:
        The job's outcome. An image that fails is listed there, and does not abort the job.

    Raises:
        UsageError: If `paths` contain no image, `output_directory` is a file, or an output would
            replace a file that saljax cannot regenerate and `overwrite` is False.
        OSError: If `output_directory` is not writable or the disk is full. The outputs written
            before the error are complete.
    """
    if os.path.exists(output_directory) and not os.path.isdir(output_directory):
        raise UsageError(f"{output_directory} is a file: --output_dir must be a directory.")
    inputs = find_inputs(paths, output_directory, excluded_file)
    preloaded_image = None
    with ThreadPoolExecutor(1) as preloader:  # Loading a model occupies only one core.
        if len(inputs.images) == 1:
            preloaded_image = preloader.submit(options.preload_image, *inputs.images)
        model = load_model()
    settings_digests = {kind: options.hash_settings(kind, model) for kind in options.kinds}
    writer = _OutputWriter(
        model if options.needs_model else None, options, settings_digests, preloaded_image
    )
    suffixes = [options.get_suffix(kind) for kind in options.kinds]
    ignore_case = _probe_output_directory(output_directory)
    output_paths = assign_output_paths(inputs, output_directory, suffixes, ignore_case)
    shard_index, shard_count = shard
    tasks = [
        _ImageTask(source, dict(zip(options.kinds, targets, strict=True)))
        for source, targets in list(output_paths.items())[shard_index::shard_count]
    ]
    if resume or not overwrite:
        _check_existing_outputs(writer, tasks, resume, overwrite, workers)
    directories = {os.path.dirname(targets[0]) for targets in output_paths.values()}
    for directory in {output_directory, *map(Path, directories)}:
        files.remove_stale_temporary_files(directory)
    report = PredictionReport(ignored_count=inputs.ignored_count)
    for failure in inputs.failures:
        report.add_failure(failure)

    pending_tasks = [task for task in tasks if task.pending_outputs]
    report.skipped_count = len(tasks) - len(pending_tasks)
    finished_tasks = [task for task in tasks if not task.pending_outputs]
    process_count = (
        0 if options.needs_model else model.choose_process_count(len(pending_tasks), workers)
    )
    with contextlib.ExitStack() as stack:
        executor = (
            stack.enter_context(create_process_executor(process_count)) if process_count else None
        )
        results = model.run_pipeline(
            pending_tasks,
            writer.decode_image,
            writer.write_outputs,
            batch_size,
            workers,
            executor,
            # Every other kind starts by rounding the map, so its file is the same.
            quantize=executor is not None and "thumbnail" not in options.kinds,
        )
        stack.callback(results.close)
        for task, error in progress.track_progress(results, len(pending_tasks), "Predicting"):
            finished_tasks.append(task)  # A worker process returns an updated copy.
            if error is None:
                report.written_count += 1
            else:
                report.add_failure(str(error))
    report.empty_paths = sorted(task.source for task in finished_tasks if not task.has_object)
    report.multi_frame_paths = [task.source for task in finished_tasks if task.has_more_frames]
    return report


def _check_existing_outputs(
    writer: "_OutputWriter",
    tasks: Sequence[_ImageTask],
    resume: bool,
    overwrite: bool,
    workers: int | None,
) -> None:
    """Drops the finished outputs from `tasks`, and checks that the others may be replaced."""

    def find_conflicts(task: _ImageTask) -> list[str]:
        try:
            task.source_digest = provenance.hash_source(task.source)
        except PictureError:
            return []  # `decode_image` reports the error, so no output is written.
        if resume:
            writer.drop_finished_outputs(task)
        targets = () if overwrite else task.pending_outputs.values()
        return [provenance.find_conflict(target, task.source_digest) for target in targets]

    tasks = [task for task in tasks if any(map(os.path.lexists, task.pending_outputs.values()))]
    if tasks:
        conflicts = map_on_threads(find_conflicts, tasks, workers)
        conflicts_by_task = progress.track_progress(conflicts, len(tasks), "Checking")
        overwrite_guard.reject_conflicts(itertools.chain.from_iterable(conflicts_by_task))


@dataclasses.dataclass(frozen=True, eq=False)
class _OutputWriter:
    """The per-image steps of a job, which run on the pipeline's workers.

    Attributes:
        model: The model if `options.needs_model`, and otherwise None.
        options: The output options.
        settings_digests: `options.hash_settings` of each output kind.
        preloaded_image: The decoded image, in a job that has only one.
    """

    model: Model | None
    options: OutputOptions
    settings_digests: dict[str, str]
    preloaded_image: Future[DownscaledImage] | None

    def drop_finished_outputs(self, task: _ImageTask) -> None:
        """Removes the up-to-date outputs from `task`, including those that the user has edited."""
        for kind, target in list(task.pending_outputs.items()):
            metadata = provenance.read_provenance(target)
            expected_digest = hashing.hash_values(task.source_digest, self.settings_digests[kind])
            if metadata and metadata.digest == expected_digest and _is_intact(target):
                task.has_object &= metadata.has_object
                del task.pending_outputs[kind]

    def decode_image(self, task: _ImageTask) -> DownscaledImage:
        """Returns the decoded image of `task`, and records its digest and multi-frame flag."""
        future = self.preloaded_image
        image = future.result() if future else imaging.read_downscaled(task.source)
        task.source_digest = task.source_digest or provenance.hash_source(task.source)
        task.has_more_frames = image.has_more_frames
        return image

    def write_outputs(self, task: _ImageTask, image: DownscaledImage, saliency: Saliency) -> None:
        """Writes the pending outputs of `task`, from its `image` and its map `saliency`.

        Raises:
            PictureError: If the failure affects only this image.
            OSError: If the file system is full or read-only.
        """
        for kind, target in task.pending_outputs.items():
            try:
                content, has_object = self.options.encode_output(
                    kind,
                    image,
                    saliency,
                    self.model,
                    task.source_digest,
                    self.settings_digests[kind],
                )
                files.write_bytes(target, content)
            except PictureError as error:
                cause = str(error).removeprefix(f"{task.source}: ")
                raise PictureError(f"{task.source}: {cause}") from error
            except OSError as error:
                if error.errno in _FATAL_ERRNOS:
                    raise
                cause = (error.strerror or str(error)).lower()
                raise PictureError(f"{task.source}: cannot write {target}: {cause}.") from error
            task.has_object &= has_object


def _is_intact(path: Path) -> bool:
    """Returns whether the output at `path` is unmodified, or is modified but not corrupt."""
    if provenance.is_unmodified(path):
        return True
    with contextlib.suppress(PictureError):
        if path.suffix != ".json":
            imaging.read_downscaled(path)
        return not provenance.is_truncated(path)
    return False


def _probe_output_directory(directory: Path) -> bool:
    """Creates `directory`, and returns whether its file system is case-insensitive.

    Raises:
        OSError: If `directory` is not writable, so that the job fails before any prediction.
    """
    probe_path = files.make_temporary_path(directory)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        probe_path.touch()
        return probe_path.with_name(probe_path.name.upper()).exists()
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(directory)) from error
    finally:
        if os.path.exists(probe_path):
            probe_path.unlink()
