"""User-facing exceptions. Each message is one line that states the cause and the remedy."""

import difflib
from collections.abc import Iterable, Sequence

_MAX_LISTED_NAMES = 8


class SaljaxError(Exception):
    """Reports that a job failed. Commands print the message and exit with status 1."""


class UsageError(SaljaxError, ValueError):
    """Reports an invalid argument, config, dataset or model. Commands exit with status 2."""


class PictureError(SaljaxError, ValueError):
    """Reports that one image is unusable. Batch jobs log it and continue with the other images."""


def format_sample_list(names: Sequence[object]) -> str:
    """Returns the first eight `names`, separated by commas, and a count of any that are omitted."""
    listed_names = ", ".join(map(str, names[:_MAX_LISTED_NAMES]))
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{listed_names} and {omitted_count} more" if omitted_count > 0 else listed_names


def format_suggestion(name: str, valid_names: Iterable[str], template: str = "{}") -> str:
    """Formats the end of an error message about an unknown name.

    Args:
        name: The unknown name.
        valid_names: The names to suggest from, in lowercase.
        template: The format string for the suggested name.

    Returns:
        ": did you mean NAME?" if a valid name is similar to `name`, and "." otherwise.
    """
    matches = difflib.get_close_matches(name.lower(), list(valid_names), n=1, cutoff=0.65)
    return f": did you mean {template.format(matches[0])}?" if matches else "."
