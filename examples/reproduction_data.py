"""Discovery of the papers' datasets, and of baseline methods' precomputed maps."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

import saljax
from saljax.evaluation import parse_named_source

TRAINING_DATASETS = ("MSRA10K", "DUTS-TR")  # The papers' training dataset, then its substitute.
_DATASET_ALIASES = {"DUT-OMRON": ("omron",), "SED1": ("1obj",), "SED2": ("2obj",)}


def prepare_data_directory(flags: argparse.Namespace) -> Path:
    """Returns the directory that contains the datasets.

    Args:
        flags: With `--tiny` and no `--data`, a few synthetic images are written under
            `--output_dir`, as the datasets MSRA10K and ECSSD.

    Raises:
        SystemExit: If `--data` is not a directory, or neither it nor `--tiny` is given.
    """
    if flags.data:
        if not flags.data.is_dir():
            raise SystemExit(f"--data={flags.data} is not a directory.")
        return flags.data
    if not flags.tiny:
        raise SystemExit("Pass --data=DIR, or --tiny to run on synthetic images.")
    rng = np.random.default_rng(0)
    y, x = np.mgrid[:48, :64]
    data_directory = flags.output_dir / "made-up data"
    for name, image_count in (("MSRA10K", 10), ("ECSSD", 4)):
        for index in range(image_count):
            mask = np.hypot(y - rng.integers(18, 30), x - rng.integers(20, 44)) < 12
            image = np.where(mask[..., None], (200, 60, 40), (40, 90, 120))
            image += rng.integers(30, size=image.shape)
            for subdirectory, array in (("images", image), ("masks", mask * 255)):
                path = data_directory / name / subdirectory / f"{index}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(array.astype(np.uint8)).save(path)
    return data_directory


def _find_dataset_directories(directory: Path, names: Sequence[str]) -> dict[str, Path]:
    """Returns each dataset's subdirectory, if present, such as `THUR15000` or `pascal_s`."""
    subdirectories = [path for path in directory.iterdir() if path.is_dir()]
    paths = {}
    for name in names:
        prefixes = (normalize_name(name), *_DATASET_ALIASES.get(name, ()))
        matches = [
            path for path in subdirectories if normalize_name(path.name).startswith(prefixes)
        ]
        matches = [path for path in matches if normalize_name(path.name) in prefixes] or matches
        if len(matches) > 1:
            raise SystemExit(
                f"Several directories match the dataset {name}: {', '.join(map(str, matches))}. "
                "Rename all but one."
            )
        if matches:
            paths[name] = matches[0]
    return paths


def open_datasets(directory: Path, names: Sequence[str]) -> dict[str, saljax.Dataset]:
    """Returns, by name, the datasets in `names` that have a subdirectory in `directory`.

    Raises:
        SystemExit: If several subdirectories match one name.
    """
    paths = _find_dataset_directories(directory, names)
    datasets = {name: saljax.open_dataset(path) for name, path in paths.items()}
    for name, dataset in datasets.items():
        dataset.name = name
    return datasets


def find_maps(flag_value: str, dataset_names: Sequence[str]) -> tuple[str, dict[str, Path]]:
    """Locates a baseline method's precomputed maps.

    Args:
        flag_value: A value of `--maps`: `NAME=DIR` or `DIR`.
        dataset_names: The paper's test datasets.

    Returns:
        The method's name, and the directory to pass to `saljax.compare` for each dataset that it
        has maps of.

    Raises:
        SystemExit: If `DIR` is not a directory, or several of its subdirectories match a dataset.
    """
    method_name, source = parse_named_source(flag_value)
    directory = Path(source).expanduser().absolute()
    if not directory.is_dir():
        raise SystemExit(f"--maps: {source} is not a directory.")
    for name in dataset_names:
        if normalize_name(name) == normalize_name(directory.name):
            return method_name or directory.parent.name, {name: directory}
    paths = _find_dataset_directories(directory, dataset_names)
    directories = {name: directory if path.name == name else path for name, path in paths.items()}
    return method_name or directory.name, directories or dict.fromkeys(dataset_names, directory)


def open_training_dataset(directory: Path) -> saljax.Dataset:
    """Returns MSRA10K, on which both papers train, from `directory`; otherwise DUTS-TR.

    Raises:
        SystemExit: If neither is present.
    """
    for name in TRAINING_DATASETS:
        if datasets := open_datasets(directory, [name]):
            return datasets[name]
    raise SystemExit(f"Training needs {' or '.join(TRAINING_DATASETS)} in {directory}.")


def normalize_name(name: str) -> str:
    """Returns `name` in lowercase, with only its letters and digits."""
    return re.sub("[^a-z0-9]", "", name.lower())
