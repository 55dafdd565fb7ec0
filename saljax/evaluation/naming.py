"""Derives the names of methods and datasets that tables and reports show."""

import os
from collections.abc import Sequence
from pathlib import Path

from saljax.loading import is_model_path
from saljax.registry import get_bundled_name
from saljax.scoring.map_sources import Method
from saljax.scoring.pairing import has_dataset_name
from saljax_common.datasets import Dataset
from saljax_common.errors import UsageError
from saljax_common.inference.model import Model


def parse_named_source(value: str) -> tuple[str | None, str]:
    """Parses a flag value of the form `[NAME=]MODEL` or `[NAME=]DIR`.

    Both parts may contain "=". The separator is the first "=" that is followed by an existing path
    or a bundled model's name, or else the first "=".

    Args:
        value: The flag value.

    Returns:
        The name and the source. The name is None if `value` has no "=" or is an existing path.

    Raises:
        UsageError: If the name or the source is empty.
    """
    splits = [(value[:i], value[i + 1 :]) for i, character in enumerate(value) if character == "="]
    if not splits or _is_existing_path(value):
        return None, value
    valid_splits = (
        (name, source)
        for name, source in splits
        if _is_existing_path(source) or get_bundled_name(source)
    )
    name, source = next(valid_splits, splits[0])
    if not name.strip() or not source:
        raise UsageError(f"Expected an existing path, NAME=MODEL or NAME=DIR, got {value!r}.")
    return name.strip(), source


def name_sources(
    models: Sequence[str], maps: Sequence[str], datasets: Sequence[Dataset]
) -> list[tuple[str, str]]:
    """Names the methods of a command line.

    Args:
        models: Values of the form `[NAME=]MODEL`.
        maps: Values of the form `[NAME=]DIR`.
        datasets: The evaluated datasets.

    Returns:
        The name and the source of each of `models`, and then of each of `maps`. A source without
        `NAME=` gets a unique name from its path, so a name repeats only if the user repeated it.

    Raises:
        UsageError: If a value is malformed, or a `NAME` equals another method's default name.
    """
    pairs = list(map(parse_named_source, [*models, *maps]))
    unnamed_paths = [
        get_method_path(source, datasets)
        if index >= len(models)
        else Path(get_bundled_name(source) or os.path.abspath(source)).parts
        for index, (name, source) in enumerate(pairs)
        if not name
    ]
    default_names = make_unique_names(unnamed_paths)
    if conflicts := [name for name, _ in pairs if name in default_names]:
        raise UsageError(
            f"Two methods are called {conflicts[0]!r}: choose another NAME, or write it before "
            "both to average them."
        )
    return [(name or default_names.pop(0), source) for name, source in pairs]


def get_dataset_names(datasets: Sequence[Dataset]) -> list[str]:
    """Returns the names of `datasets`, prefixed by enough parent directories to be unique."""
    return make_unique_names(
        [(*getattr(dataset, "root", Path()).parent.parts, dataset.name) for dataset in datasets]
    )


def get_method_names(methods: Sequence[Method], datasets: Sequence[Dataset]) -> list[str]:
    """Returns a unique default name for each of `methods`, which are evaluated on `datasets`."""
    return make_unique_names([get_method_path(method, datasets) for method in methods])


def get_method_path(method: Method, datasets: Sequence[Dataset]) -> tuple[str, ...]:
    """Returns the path components from which `make_unique_names` derives a method's name.

    Args:
        method: A model, a function or a directory of maps.
        datasets: The evaluated datasets. A last path component that names one of them is dropped,
            so the maps in `PiCANet/SOD` are named "PiCANet".

    Returns:
        The components of a directory's absolute path, or only the model's or function's name.
    """
    if isinstance(method, str | os.PathLike):
        path = Path(os.path.abspath(method))
        is_dataset_directory = any(has_dataset_name(path, dataset) for dataset in datasets)
        return (path.parent if is_dataset_directory else path).parts
    if isinstance(method, Model):
        return (method.name,)
    return (getattr(method, "__name__", type(method).__name__),)


def make_unique_names(paths: Sequence[tuple[str, ...]]) -> list[str]:
    """Derives a unique name from each path.

    Args:
        paths: The components of each path.

    Returns:
        The fewest trailing components that distinguish each path from the others, joined by "/".
        Duplicates of an earlier path are numbered, as in "name (2)".
    """
    names: list[str] = []
    for index, path in enumerate(paths):
        other_paths = [other for other in paths if other != path]
        depth = 1
        while depth < len(path) and any(other[-depth:] == path[-depth:] for other in other_paths):
            depth += 1
        name, duplicate_count = Path(*path[-depth:]).as_posix(), paths[:index].count(path)
        names.append(f"{name} ({duplicate_count + 1})" if duplicate_count else name)
    return names


def _is_existing_path(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path)) or is_model_path(path)
