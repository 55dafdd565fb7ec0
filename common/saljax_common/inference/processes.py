"""Starts the worker processes that decode and encode images for a model."""

import functools
import logging
import sys
from pathlib import Path

from PIL import Image, ImageFile

from saljax_common import hashing
from saljax_common.errors import SaljaxError
from saljax_common.runtime.workers import PROJECT_PACKAGES, ProcessExecutor

_log = logging.getLogger("saljax")


def create_process_executor(process_count: int) -> ProcessExecutor:
    """Creates worker processes that have this process's source code and Pillow settings.

    Args:
        process_count: The number of worker processes.

    Returns:
        The executor, which the caller shuts down. If saljax's source files have changed since this
        process hashed them, it runs its calls on threads.
    """
    _log.debug("Using %d worker processes", process_count)
    directories = {
        Path(directory)
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in PROJECT_PACKAGES
        for directory in vars(module).get("__path__", ())
    }
    digests = {directory: hashing.hash_source_directory(directory) for directory in directories}
    pillow_settings = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    initializer = functools.partial(_initialize_worker, digests, *pillow_settings)
    return ProcessExecutor(process_count, initializer)


def _initialize_worker(
    digests: dict[Path, str], max_pixels: int | None, load_truncated: bool
) -> None:
    if any(hashing.hash_source_directory(path) != digest for path, digest in digests.items()):
        raise SaljaxError("saljax's source files have changed since it was imported.")
    Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = max_pixels, load_truncated
