"""Reads flag files as people write them: with comments, quotes and line continuations."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from saljax_common.errors import UsageError

_ARGUMENT = re.compile(
    r"""\s* (?: (?P<flag>--?[^\W\d][\w-]*) (?: \s*=\s* | \s+(?!\s|--\w|\#\s) | (?=\s|$) ) )?
    (?: (?P<quote>["']) (?P<quoted>.*?) (?P=quote) (?P<ignored>\s+\#.*)? | (?P<unquoted>.*?) )
    (?= \s+--\w | $ )""",
    re.VERBOSE,
)
_COMMENT = re.compile(r"(^|\s+)#(\s|$)")
_OUTPUT_PATH_FLAG = re.compile(r"--?(output[-_](dir|file)|workdir|(log|data)[-_]dir)")


def read_flag_file(path: Path) -> Iterator[str]:
    """Yields the arguments in a flag file, without comments, line continuations and quotes.

    Args:
        path: A UTF-8 or UTF-16 text file.

    Raises:
        UsageError: If the file is unreadable, or a `#` may be either a comment or part of a path.
    """
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "save it as UTF-8")
        raise UsageError(f"cannot read the flag file {path}: {cause}.") from error
    for line_number, line in enumerate(text.splitlines(), 1):
        line = re.sub(r"^\s*(#|//).*|\s+\\\s*$", "", line).strip()
        yield from _split_line(line, f"{path}, line {line_number}")


def _split_line(line: str, location: str) -> Iterator[str]:
    """Yields the arguments before the line's comment. `location` starts an error message."""
    for match in _ARGUMENT.finditer(line):
        flag, value, has_comment = match["flag"], match["quoted"], bool(match["ignored"])
        if value is None:
            value = match["unquoted"]
            comment = _COMMENT.search(value)
            if comment and not _is_part_of_value(comment, flag, location):
                value, has_comment = value[: comment.start()], True
        if flag:
            yield f"{flag}={value}" if value or "=" in match[0].partition("#")[0] else flag
        elif value:
            yield value
        if has_comment:
            return


def _is_part_of_value(comment: re.Match[str], flag: str | None, location: str) -> bool:
    """Returns whether a `#` between spaces belongs to the unquoted value that contains it.

    It does if the value, or an item of it, is then an existing path. An output path need not exist,
    so there it is ambiguous unless more than one space precedes it.
    """
    value = comment.string
    items = re.split("[=,]", value)[len(re.findall("[=,]", value[: comment.start()])) :]
    is_aligned = comment[1] != " "
    paths = [value] if is_aligned else [value, *items]
    if any(os.path.exists(os.path.expanduser(path)) for path in paths):
        return True
    if not is_aligned and _OUTPUT_PATH_FLAG.fullmatch(flag or ""):
        raise UsageError(
            f"{location}: the # in {value!r} may start a comment or be part of the path: "
            f"put the value of {flag} in quotes."
        )
    return False
