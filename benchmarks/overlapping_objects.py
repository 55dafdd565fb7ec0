"""Composes images of two overlapping objects of one kind, with prompts that select either."""

import collections
import itertools
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage

from saljax_common.migrations import split_by_permutation
from saljax_common.training.config import TrainingConfig

SIZE = (640, 480)


class Sample(NamedTuple):
    """Holds the parts of one annotated image.

    Attributes:
        category: Its WordNet ID, or "" if its file name has none.
        cutout: Its object, in RGBA.
        background: Its largest margin without the object, in RGB.
    """

    category: str
    cutout: Image.Image
    background: Image.Image


class Composite(NamedTuple):
    """Holds an image of two overlapping objects.

    Attributes:
        rgb: The image, uint8 [h, w, 3].
        masks: The visible pixels of the rear and of the front object, bool [2, h, w].
        is_copy: Whether the objects are copies of one object.
    """

    rgb: np.ndarray
    masks: np.ndarray
    is_copy: bool


def list_validation_images(dataset_directory: Path, half: int) -> list[Path]:
    """Lists half 0 or 1 of the default validation split of DUTS-TR. No category is in both."""
    paths = sorted((dataset_directory / "images").iterdir())
    paths = [paths[index] for index in split_by_permutation(len(paths), vars(TrainingConfig()))[1]]
    keys = [zlib.crc32((_get_category(path) or path.stem).encode()) for path in paths]
    return [path for path, key in zip(paths, keys, strict=True) if key % 2 == half]


def _get_category(path: Path) -> str:
    return path.stem.split("_")[0] if path.stem.startswith("n") else ""


def read_samples(image_paths: Sequence[Path]) -> list[Sample]:
    """Returns the samples whose mask is one connected object that the image does not truncate."""
    samples = []
    for path in image_paths:
        mask = Image.open(path.parents[1] / "masks" / f"{path.stem}.png").convert("L")
        is_object, (width, height) = np.asarray(mask) > 127, mask.size
        if ndimage.label(is_object)[1] != 1:
            continue
        left, top, right, bottom = box = Image.fromarray(is_object).getbbox()
        if min(left, top, width - right, height - bottom) < 2 or is_object.sum() < 6000:
            continue
        image = Image.open(path).convert("RGB")
        margins = [(0, 0, left, height), (right, 0, width, height), (0, 0, width, top)]
        margin = max(margins, key=lambda box: min(box[2] - box[0], box[3] - box[1]))
        background = image.crop(margin)
        image.putalpha(mask)
        samples.append(Sample(_get_category(path), image.crop(box), background))
    return samples


def generate_composites(samples: Sequence[Sample], seed: int) -> Iterator[Composite]:
    """Yields pairs from one category, alternating with pairs of an object and its mirror image."""
    rng, groups = np.random.default_rng(seed), collections.defaultdict(list)
    for sample in samples:
        groups[sample.category].append(sample)
    pairs = [pair for name, group in groups.items() if name for pair in itertools.pairwise(group)]
    backgrounds = [sample.background for sample in samples if min(sample.background.size) > 110]
    for is_copy in itertools.cycle((False, True)):
        if is_copy:
            rear = samples[rng.integers(len(samples))].cutout
            cutouts = [rear, ImageOps.mirror(rear)]
        else:
            cutouts = [sample.cutout for sample in pairs[rng.integers(len(pairs))]]
        background = backgrounds[rng.integers(len(backgrounds))]
        yield Composite(*_compose_pair(cutouts, background, rng), is_copy)


def _compose_pair(
    cutouts: Sequence[Image.Image], background: Image.Image, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Moves two objects together until the second covers 5% to 25% of the first."""
    rear, front = (
        ImageOps.contain(cutout, tuple(int(rng.uniform(0.85, 1) * size) for size in (330, 380)))
        for cutout in cutouts
    )
    overlap, direction, y_shift = (
        rng.uniform(0.05, 0.25),
        rng.choice([-1, 1]),
        rng.integers(-25, 26),
    )
    for x_shift in range(150, -1, -6):
        layers = [Image.new("RGBA", SIZE) for _ in range(2)]
        for layer, cutout, sign in zip(layers, (rear, front), (-1, 1), strict=True):
            left = (SIZE[0] - cutout.width) // 2 + sign * direction * x_shift
            layer.paste(cutout, (left, (SIZE[1] - cutout.height) // 2 + sign * y_shift))
        rear_mask, front_mask = (np.asarray(layer.getchannel("A")) > 127 for layer in layers)
        if np.count_nonzero(rear_mask & front_mask) >= overlap * np.count_nonzero(rear_mask):
            break
    image = ImageOps.fit(background, SIZE)
    for layer in layers:
        image.paste(layer, mask=layer)
    return np.asarray(image), np.stack([rear_mask & ~front_mask, front_mask])


def draw_box(mask: np.ndarray, rng: np.random.Generator) -> tuple[int, ...]:
    """Returns the bounding box of `mask`, with a random margin of up to 12 pixels on each side."""
    box = Image.fromarray(mask).getbbox() + rng.integers(0, 13, 4) * [-1, -1, 1, 1]
    return tuple(np.clip(box, 0, 2 * mask.shape[::-1]).tolist())


def draw_hints(
    keep: np.ndarray | None, erase: np.ndarray | None, rng: np.random.Generator
) -> Image.Image:
    """Draws one stroke on each mask: a line from its center toward both ends of its long axis."""
    hints = Image.new("RGBA", SIZE)
    for mask, color in ((keep, "white"), (erase, "black")):
        if mask is None:
            continue
        depth = ndimage.distance_transform_edt(mask[::4, ::4])
        points = 4 * np.argwhere(depth > 0.5 * depth.max())[:, ::-1]
        axis = np.linalg.eigh(np.cov(points.T))[1][:, -1]
        sections = np.array_split(points[np.argsort(points @ axis)], 5)
        vertices = [tuple(section[rng.integers(len(section))].tolist()) for section in sections]
        ImageDraw.Draw(hints).line(vertices, color, width=12, joint="curve")
    return hints
