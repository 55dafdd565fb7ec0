"""Normalizes the documented flag syntax to the form that absl parses."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from absl import flags

from saljax_common.errors import UsageError

from .flag_files import read_flag_file


def parse_arguments(values: flags.FlagValues, arguments: Sequence[str]) -> list[str]:
    """Parses a command line.

    Beyond absl's syntax, it accepts `--output-dir`, `--resume false`, `~` in values, and flag files
    in UTF-16.

    Args:
        values: The defined flags, whose values are set in place.
        arguments: The command line after the command's name.

    Returns:
        The positional arguments.

    Raises:
        UsageError: If a flag has no value, or a flag file is unreadable or includes itself.
        flags.Error: If a flag is unknown or its value is invalid.
    """
    end = arguments.index("--") if "--" in arguments else len(arguments)
    normalized = _normalize_arguments(values, list(arguments[:end]), open_flag_files=())
    return values(["saljax", *normalized, *arguments[end:]])[1:]


def parse_list_flag(values: flags.FlagValues, name: str) -> list[str]:
    """Returns the unique items of a multi-string flag, which may be repeated or comma-separated.

    Args:
        values: The parsed flags.
        name: The flag's name. A value that names an existing path, optionally after `NAME=`, is
            not split, since the path may contain a comma.

    Raises:
        UsageError: If a value is empty.
    """
    items: list[str] = []
    for value in values[name].value or ():
        is_path = os.path.exists(value) or os.path.exists(re.sub("^[^,=]*=", "", value))
        value_items = [value] if is_path else [item.strip() for item in value.split(",")]
        if not any(value_items):
            raise UsageError(f"--{name} is empty: specify a value.")
        items += filter(None, value_items)
    return list(dict.fromkeys(items))


def _normalize_arguments(
    values: flags.FlagValues, pending: list[str], open_flag_files: tuple[str, ...]
) -> Iterator[str]:
    """Consumes `pending`, expands flag files, and yields each known flag as `--name=value`."""
    while pending:
        argument = pending.pop(0)
        flag, separator, value = argument.partition("=")
        name = flag.lstrip("-").replace("-", "_")
        if not argument.startswith("-") or name not in values:
            yield argument
            continue
        next_argument = pending[0] if pending else "--"
        if not separator and values[name].boolean:
            value = pending.pop(0) if next_argument.lower() in ("true", "false") else "true"
        elif not separator:
            if next_argument.startswith("--"):
                raise UsageError(f"{flag} needs a value: write {flag}=VALUE.")
            value = pending.pop(0)
        # Shells do not expand the ~ in --flag=~/path.
        value = ",".join(map(os.path.expanduser, value.split(",")))
        if name != "flagfile":
            yield f"--{name}={value}"
        elif value in open_flag_files:
            raise UsageError(f"the flag file {value} includes itself.")
        else:
            file_arguments = list(read_flag_file(Path(value)))
            yield from _normalize_arguments(values, file_arguments, (*open_flag_files, value))
