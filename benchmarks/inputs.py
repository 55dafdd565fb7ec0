"""The flags and input directories that the benchmarks share."""

import argparse
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from saljax_common import imaging

SALJAX_EXECUTABLE = Path(sys.executable).with_name("saljax")


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """Returns a parser with the help text `description` and the flags --data and --peers."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="the directory of the datasets")
    parser.add_argument(
        "--peers", type=Path, help="the directory of the environments rembg/ and pysodmetrics/"
    )
    return parser


def make_symlink_directory(sources: Sequence[Path], count: int, directory: Path) -> Path:
    """Creates a directory of symlinks, named by five-digit indices.

    Args:
        sources: The link targets, which are repeated if there are fewer than `count`.
        count: The number of links.
        directory: The directory to create.

    Returns:
        `directory`.

    Raises:
        FileExistsError: If `directory` exists.
    """
    directory.mkdir(parents=True)
    for index, source in zip(range(count), itertools.cycle(sources)):
        (directory / f"{index:05}{source.suffix}").symlink_to(source.absolute())
    return directory


def write_upscaled_images(sources: Sequence[Path], shape: tuple[int, int], directory: Path) -> None:
    """Writes large JPEG files with sensor noise, which are as hard to compress as a camera's.

    Args:
        sources: The images to upscale.
        shape: The height and width of the results.
        directory: The directory to create. Each file is named by its index, as in 0.jpg.
    """
    directory.mkdir()
    for index, source in enumerate(sources):
        noise = np.random.default_rng(index).integers(-4, 5, (*shape, 1), np.int16)
        rgb = np.clip(imaging.resize_image(imaging.read_rgb(source), shape) + noise, 0, 255)
        Image.fromarray(rgb.astype(np.uint8)).save(directory / f"{index}.jpg", quality=92)
