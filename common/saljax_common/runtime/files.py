"""Atomic file writes, and validation of local paths."""

import contextlib
import json
import os
import platform
import re
import select
import stat
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from saljax_common.errors import UsageError

_HOST_ID = f"{zlib.crc32(os.fsencode(platform.node())):08x}"
_MAX_TEMPORARY_FILE_AGE_SECONDS = 3600


def to_local_path(path: str | os.PathLike[str]) -> Path:
    """Converts a user's path argument to a `Path`.

    Args:
        path: A local path.

    Returns:
        The path, with a leading `~` expanded.

    Raises:
        UsageError: If `path` is a URL such as gs://bucket, which would become a local directory.
    """
    if re.match(r"[a-zA-Z][\w+.-]+:/", os.fspath(path)):
        raise UsageError(f"{path} is not a local path: mount it, or copy it to a local directory.")
    return Path(os.path.expanduser(path))


def make_temporary_path(directory: Path) -> Path:
    """Returns a unique hidden path in `directory`, whose name identifies this host and process."""
    return directory / f".saljax-{_HOST_ID}-{os.getpid()}-{uuid.uuid4().hex}.partial"


def write_bytes(path: Path, content: bytes) -> None:
    """Writes a file atomically, by renaming a temporary file in the same directory.

    Args:
        path: The file to create or replace. Missing parent directories are created.
        content: The file's content.

    Raises:
        OSError: If the write fails. The error names `path`, not the temporary file.
    """
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


@contextlib.contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path, and renames it to `path` as `write_bytes` does, or deletes it."""
    if not os.path.isdir(directory := path.parent):
        directory.mkdir(parents=True, exist_ok=True)
    temporary_path = make_temporary_path(directory)
    try:
        yield temporary_path
        os.replace(temporary_path, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary_path.unlink()
        if isinstance(error, OSError):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


def is_stream(path: str | os.PathLike[str]) -> bool:
    """Returns whether `path` is a pipe or a character device, which cannot be reread or renamed."""
    try:
        mode = os.stat(path).st_mode
    except (OSError, ValueError):
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISCHR(mode)


def write_to_stream(stream: IO[bytes], content: bytes) -> None:
    """Writes all of `content`, even if `stream` is unbuffered or non-blocking.

    Raises:
        OSError: If the stream's reader has exited, or its disk is full.
    """
    stream.flush()
    raw_stream, remaining = getattr(stream, "raw", stream), memoryview(content)
    while remaining:
        if (byte_count := raw_stream.write(remaining)) is None:
            select.select([], [raw_stream], [])
        remaining = remaining[byte_count:]


def write_json(path: Path, value: Any) -> None:
    """Writes `value` to `path` as indented JSON, using `write_bytes`."""
    write_bytes(path, (json.dumps(value, indent=2) + "\n").encode())


def remove_stale_temporary_files(directory: Path) -> None:
    """Deletes the temporary files of killed processes.

    Args:
        directory: The directory to clean. A temporary file in it is stale if it is an hour old, or
            if a process on this host created it and has exited.
    """
    for path in directory.glob(".saljax-*.partial"):
        pid_match = re.match(rf"\.saljax-{_HOST_ID}-(\d{{1,9}})-", path.name)
        with contextlib.suppress(OSError):
            is_expired = time.time() - path.stat().st_mtime > _MAX_TEMPORARY_FILE_AGE_SECONDS
            if is_expired or (pid_match and _has_exited(int(pid_match[1]))):
                path.unlink()


def _has_exited(pid: int) -> bool:
    try:
        if os.name == "posix":  # On Windows, `os.kill` would terminate the process.
            os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False
