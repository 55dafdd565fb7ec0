"""The order of examples, and the disk cache of prepared examples."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import math
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from saljax_common.errors import PictureError, SaljaxError, UsageError
from saljax_common.runtime import files, hosts, workers
from saljax_common.runtime.machine import count_usable_cores
from saljax_common.runtime.parallel import MAX_PREFETCH, map_with_prefetch
from saljax_common.runtime.progress import track_progress
from saljax_common.training.config import TrainingConfig
from saljax_common.training.examples import DatasetSplit

MAX_EXAMPLES_PER_FILE = 32
MAX_FILE_BYTES = 2**26
PrepareFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


def get_batch_indices(config: TrainingConfig, step: int, example_count: int) -> np.ndarray:
    """Returns the example indices of a training step.

    Each epoch is a permutation seeded by (seed, epoch), so a resumed run needs no iterator state.

    Args:
        config: Provides the seed and the batch size.
        step: The zero-based step.
        example_count: The size of the training split.

    Returns:
        Integers [batch_size] in [0, example_count).
    """
    positions = step * config.batch_size + np.arange(config.batch_size)
    pairs = (divmod(position, example_count) for position in positions.tolist())
    return np.array(
        [_permute_epoch(config.seed, epoch, example_count)[offset] for epoch, offset in pairs]
    )


@functools.lru_cache(maxsize=4)
def _permute_epoch(seed: int, epoch: int, example_count: int) -> np.ndarray:
    return np.random.default_rng([seed, 1, epoch]).permutation(example_count)


def get_example_shape(prepare_example: PrepareFunction) -> tuple[int, ...]:
    """Returns the shape of the uint8 examples that `prepare_example` returns."""
    return prepare_example(np.zeros((64, 64, 3), np.uint8), np.zeros((64, 64), np.uint8)).shape


@dataclasses.dataclass(frozen=True, eq=False)
class ExampleStore:
    """A disk cache of examples that are decoded and prepared once, then read in batches.

    The files are read, not memory-mapped, so that memory use does not grow with the dataset.

    Attributes:
        directory: The cache directory, which all hosts share.
        splits: The sources of the examples, which are indexed consecutively.
        prepare_example: See `Task.prepare_example`.
        shape: The shape of one prepared example.
    """

    directory: Path
    splits: Sequence[DatasetSplit]
    prepare_example: PrepareFunction
    shape: tuple[int, ...]

    def write_examples(
        self, allows_processes: bool = False, check_cancellation: Callable[[], object] = tuple
    ) -> None:
        """Prepares and writes the examples that are not in the cache yet, on all cores.

        Args:
            allows_processes: Whether a large job runs in worker processes, outside the GIL.
            check_cancellation: Called after each file. It raises to cancel the remaining work.

        Raises:
            UsageError: If the examples exceed the free disk space.
            SaljaxError: If any image or mask is unreadable. The message lists all such files.
        """
        file_indices = range(math.ceil(sum(map(len, self.splits)) / self._examples_per_file))
        write_files = functools.partial(self._write_files, allows_processes, check_cancellation)
        host_index, host_count = hosts.join_job()
        if host_count > 1:
            with hosts.synchronize_hosts():
                write_files(file_indices[host_index::host_count])
        if errors := write_files(file_indices):
            error_lines = "".join(f"\n  {message}" for message in dict.fromkeys(errors))
            raise SaljaxError(f"Cannot read these files; fix or remove them:{error_lines}")

    def read_examples(self, indices: np.ndarray) -> np.ndarray:
        """Returns the examples at the integer `indices`, as uint8 [*indices.shape, *self.shape].

        Raises:
            SaljaxError: If a cache file is truncated.
        """
        examples = np.empty((indices.size, math.prod(self.shape)), np.uint8)
        for example, index in zip(examples, indices.ravel().tolist(), strict=True):
            file_index, offset = divmod(index, self._examples_per_file)
            with open(self._get_path(file_index), "rb", buffering=0) as file:
                file.seek(offset * example.size)
                if file.readinto(example.data) != example.size:
                    raise SaljaxError(f"{file.name} is truncated; delete it and run again.")
        return examples.reshape(*indices.shape, *self.shape)

    @property
    def _examples_per_file(self) -> int:
        return min(max(MAX_FILE_BYTES // math.prod(self.shape), 1), MAX_EXAMPLES_PER_FILE)

    def _get_path(self, file_index: int) -> Path:
        return self.directory / f"{file_index}.bin"

    def _write_files(
        self,
        allows_processes: bool,
        check_cancellation: Callable[[], object],
        file_indices: Sequence[int],
    ) -> list[str]:
        """Writes the files among `file_indices` that are missing. Returns the error messages."""
        missing_indices = [index for index in file_indices if not self._get_path(index).exists()]
        example_count = len(missing_indices) * self._examples_per_file
        self._check_disk_space(example_count * math.prod(self.shape))
        worker_count = workers.choose_process_count(example_count) if allows_processes else 0
        executor: ThreadPoolExecutor
        if worker_count and workers.pickle_for_worker(self):
            executor = workers.ProcessExecutor(worker_count)
        else:
            worker_count = min(count_usable_cores(), MAX_PREFETCH)
            executor = ThreadPoolExecutor(worker_count)
        results = map_with_prefetch(executor, self._write_file, missing_indices, 4 * worker_count)
        errors = []
        with executor, contextlib.closing(results):
            for file_errors in track_progress(results, len(missing_indices), "Preparing images"):
                errors += file_errors
                check_cancellation()
        return errors

    def _check_disk_space(self, required_bytes: int) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        usage = shutil.disk_usage(self.directory)
        if usage.total and required_bytes > usage.free:  # Some network mounts report no size.
            raise UsageError(
                f"The prepared examples need {required_bytes / 1e9:.1f} GB in {self.directory}, "
                f"but {usage.free / 1e9:.1f} GB is free; lower size or max_training_images, or "
                "use a workdir on another disk."
            )

    def _write_file(self, file_index: int) -> list[str]:
        """Writes one cache file, unless some of its examples fail. Returns their error messages."""
        *starts, example_count = itertools.accumulate(map(len, self.splits), initial=0)
        indices = range(file_index * self._examples_per_file, example_count)
        examples, errors = [], []
        for index in indices[: self._examples_per_file]:
            split_index = bisect.bisect(starts, index) - 1
            try:
                example = self.splits[split_index][index - starts[split_index]]
                examples.append(self.prepare_example(*example).tobytes())
            except PictureError as error:
                errors.append(str(error))
        if not errors:
            files.write_bytes(self._get_path(file_index), b"".join(examples))
        return errors
