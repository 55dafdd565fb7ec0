"""Lookups in the registries of backbones, priors, losses and augmentations."""

from collections.abc import Mapping

from saljax_common.errors import UsageError


def get_registered_entry[Entry](
    kind: str, name: str, entries: Mapping[str, Entry], package_name: str
) -> Entry:
    """Returns `entries[name]`, which `register_{kind}` of the package `package_name` adds.

    Raises:
        UsageError: If `name` is not registered.
    """
    if name not in entries:
        registered_names = f"choose from {', '.join(entries)}, or " if entries else ""
        raise UsageError(
            f"Unknown {kind} {name!r}: {registered_names}first call "
            f"{package_name}.register_{kind}({name!r}, ...), "
            "for a command in a file given as --import."
        )
    return entries[name]
