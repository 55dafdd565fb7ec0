"""Lists of ids, which select a subset of a dataset."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable

from saljax_common.datasets.listing import get_stem
from saljax_common.errors import UsageError, format_sample_list
from saljax_common.imaging.directories import has_image_suffix
from saljax_common.runtime import files

IdList = str | os.PathLike[str] | Iterable[str]
"""The path of a text file with one id on each line, or the ids themselves."""


def select_ids(id_list: IdList, known_ids: Collection[str]) -> set[str]:
    """Resolves the entries of an id list.

    Args:
        id_list: Each entry is an id or an image's path, optionally followed by a mask's path.
            Blank entries, and comments that start with "#", are skipped.
        known_ids: The ids of the dataset's masks.

    Returns:
        The selected ids.

    Raises:
        UsageError: If the file is unreadable, the list is empty, or an entry matches no id.
    """
    list_name, entries = "ids", id_list
    if isinstance(id_list, str | os.PathLike):
        list_name = os.fspath(id_list)
        try:
            entries = files.to_local_path(id_list).read_text("utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            raise UsageError(
                f"Cannot read the ids file {id_list} as UTF-8 text: {error}."
            ) from error
    ids, unknown_entries = set(), []
    for line_number, line in enumerate(entries, 1):  # type: ignore[arg-type]
        entry = unicodedata.normalize("NFC", str(line)).strip()
        if image_id := _find_id(entry, known_ids):
            ids.add(image_id)
        elif entry and not entry.startswith("#"):
            unknown_entries.append(f"{entry[:100]!r} (line {line_number})")
    if unknown_entries:
        raise UsageError(
            f"{list_name}: the dataset has no mask for {format_sample_list(unknown_entries)}. "
            f"List one id on each line, such as {min(known_ids)!r}."
        )
    if not ids:
        raise UsageError(f"{list_name} lists no ids.")
    return ids


def _find_id(entry: str, known_ids: Collection[str]) -> str | None:
    """Returns the id that the whole of `entry` names, or else its first field if that is a file."""
    first_field = re.split(r"[\s,;]", entry)[0].strip('"')
    for path in (entry.strip('"'), first_field if has_image_suffix(first_field) else ""):
        stems = (path, get_stem(path)) if has_image_suffix(path) else (path,)
        for parts in (stem.replace("\\", "/").split("/") for stem in stems):
            for candidate in ("/".join(parts[start:]) for start in range(len(parts))):
                if candidate in known_ids:
                    return candidate
    return None
