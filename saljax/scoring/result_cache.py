"""The on-disk cache of per-image metrics, from which a job resumes and its shards are merged.

Each run appends to a separate file, so hosts need no locks. A record has a fixed size and a
checksum. If a killed process leaves a truncated record, it is skipped and its image is rescored.
"""

import contextlib
import struct
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

_HEADER_FIELDS = [("checksum", "<u4"), ("index", "<u4")]
_RECORD_DTYPE = np.dtype([*_HEADER_FIELDS, ("scores", "<f8", 9), ("bins", "<u4", (2, 256))])
_VALUE_RECORD_DTYPE = np.dtype([*_HEADER_FIELDS, ("value", "<f8")])
_CHECKSUM_BYTES = _RECORD_DTYPE["checksum"].itemsize
_RECORDS_PER_CHUNK = 128
_FLUSH_INTERVAL_SECONDS = 0.01


class ResultCache(NamedTuple):
    """Locates the records of one method on one dataset. The directories need not exist.

    Attributes:
        directory: The directory of the nine default metrics and the histograms.
        metric_directories: The directory of each additional metric, by name. Each has its own, so
            that any selection of metrics reuses what an earlier one computed.
        image_count: The size of the dataset.
    """

    directory: Path
    metric_directories: Mapping[str, Path]
    image_count: int


class ImageRecord(NamedTuple):
    """Holds what is cached for one image.

    Attributes:
        metrics: float64 [9], in the order of `METRIC_NAMES`.
        histograms: uint32 [2, 256], for the background and the foreground.
        additional_metrics: The values of some of the cache's additional metrics, by name.
    """

    metrics: Float[np.ndarray, " 9"]
    histograms: Int[np.ndarray, "2 256"]
    additional_metrics: Mapping[str, float]


def append_records(cache: ResultCache, image_results: Iterable[tuple[int, ImageRecord]]) -> None:
    """Writes each image's records to new cache files, as the results arrive.

    Args:
        cache: The cache, whose directories are created if they are missing.
        image_results: Each image's index in the dataset, and its record.

    Raises:
        OSError: If a file cannot be written.
    """
    cache.directory.mkdir(parents=True, exist_ok=True)
    is_cached = _find_cached_images(cache)
    open_files: dict[Path, BinaryIO] = {}
    last_flush_time = 0.0
    with contextlib.ExitStack() as stack:

        def write_record(directory: Path, index: int, content: bytes) -> None:
            if directory not in open_files:
                directory.mkdir(parents=True, exist_ok=True)
                path = directory / f"{uuid.uuid4().hex}.rows"
                buffer_size = _RECORDS_PER_CHUNK * _RECORD_DTYPE.itemsize
                open_files[directory] = stack.enter_context(path.open("xb", buffer_size))
            payload = struct.pack("<I", index) + content
            open_files[directory].write(struct.pack("<I", zlib.crc32(payload)) + payload)

        for index, (metrics, histograms, additional_metrics) in image_results:
            if not is_cached[index]:
                write_record(cache.directory, index, metrics.tobytes() + histograms.tobytes())
            for name, value in additional_metrics.items():
                write_record(cache.metric_directories[name], index, struct.pack("<d", value))
            if (now := time.monotonic()) > last_flush_time + _FLUSH_INTERVAL_SECONDS:
                for file in open_files.values():
                    file.flush()
                last_flush_time = now


def read_records(cache: ResultCache) -> Iterator[np.ndarray]:
    """Reads the valid records of the default metrics in chunks, with at most one per image.

    Yields:
        Structured arrays [n] with the fields `index`, `scores` (float64 [9], in the order of
        `METRIC_NAMES`) and `bins` (uint32 [2, 256], the background and foreground histograms).
    """
    return _read_valid_records(cache.directory, _RECORD_DTYPE, cache.image_count)


def read_metric(cache: ResultCache, name: str) -> Float[np.ndarray, " images"]:
    """Returns each image's value of the additional metric `name`, or NaN if it has no record."""
    values, directory = np.full(cache.image_count, np.nan), cache.metric_directories[name]
    for records in _read_valid_records(directory, _VALUE_RECORD_DTYPE, cache.image_count):
        values[records["index"]] = records["value"]
    return values


def find_complete_images(cache: ResultCache) -> Bool[np.ndarray, " images"]:
    """Returns whether each image has a record of the default metrics and of every other metric."""
    is_complete = _find_cached_images(cache)
    for name in cache.metric_directories:
        is_complete &= ~np.isnan(read_metric(cache, name))
    return is_complete


def record_failure(cache: ResultCache, index: int) -> None:
    """Marks image `index` as failed in `cache`, whose directory must exist.

    Other shards then do not wait for that image. A later run still retries it.
    """
    (cache.directory / f"{index}.failed").touch()


def read_failed_indices(cache: ResultCache) -> set[int]:
    """Returns the image indices that any run has marked as failed in `cache`."""
    return {int(path.stem) for path in cache.directory.glob("*.failed")}


def _find_cached_images(cache: ResultCache) -> Bool[np.ndarray, " images"]:
    is_cached = np.zeros(cache.image_count, bool)
    for records in read_records(cache):
        is_cached[records["index"]] = True
    return is_cached


def _read_valid_records(directory: Path, dtype: np.dtype, image_count: int) -> Iterator[np.ndarray]:
    """Yields chunks of records, without duplicates, corrupt records and indices out of range."""
    is_seen, record_bytes = bytearray(image_count), dtype.itemsize
    for path in sorted(directory.glob("*.rows")):
        with path.open("rb") as file:
            while content := file.read(_RECORDS_PER_CHUNK * record_bytes):
                records = np.frombuffer(content, dtype, len(content) // record_bytes)
                valid_rows = []
                for row, (checksum, index) in enumerate(records[["checksum", "index"]].tolist()):
                    offset = row * record_bytes
                    payload = content[offset + _CHECKSUM_BYTES : offset + record_bytes]
                    is_valid = checksum == zlib.crc32(payload) and index < image_count
                    if is_valid and not is_seen[index]:
                        is_seen[index] = True
                        valid_rows.append(row)
                yield records[valid_rows]
                if len(content) % record_bytes:  # A further read would start inside a record.
                    break
