"""Overwrite protection: saljax replaces only files that it can identify as its own output."""

import os
import stat
from collections.abc import Callable, Iterable
from pathlib import Path

from saljax_common.errors import UsageError, format_sample_list


def check_replaceable(
    paths: Iterable[Path], is_replaceable: Callable[[Path], object], overwrite: bool = False
) -> None:
    """Checks that writing to some paths would destroy no user data.

    Args:
        paths: The output paths. Those that are missing, or are empty regular files, always pass.
        is_replaceable: Returns a true value for an existing path that saljax can regenerate.
        overwrite: Whether to skip the check.

    Raises:
        UsageError: If a path is not replaceable. The message lists such paths.
    """
    if not overwrite:
        reject_conflicts(path for path in paths if has_content(path) and not is_replaceable(path))


def reject_conflicts(conflicts: Iterable[object]) -> None:
    """Raises a `UsageError` that lists the files in `conflicts`, unless every entry is empty."""
    if names := [conflict for conflict in conflicts if conflict]:
        raise UsageError(
            f"This would replace {format_sample_list(names)}, which saljax cannot regenerate: "
            "choose another output path, or pass --overwrite (in Python, overwrite=True)."
        )


def has_content(path: Path) -> bool:
    """Returns whether `path` exists, and is not an empty regular file."""
    try:
        status = os.lstat(path)
    except OSError:
        return False
    return status.st_size > 0 or not stat.S_ISREG(status.st_mode)
