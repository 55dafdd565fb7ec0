"""The soft labels and the unlabeled images of a distillation run."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float, UInt8

from saljax_common import imaging
from saljax_common.datasets import listing, mask_files
from saljax_common.errors import PictureError, UsageError, format_sample_list
from saljax_common.runtime import files
from saljax_common.training.config import TrainingConfig
from saljax_common.training.splits import DatasetUnion

Rgb = UInt8[np.ndarray, "h w 3"]
SoftLabel = Float[np.ndarray, "h w"]
"""A teacher's saliency map at the size of its image: in [0, 1], where 1 is salient."""
Teacher = Callable[[Rgb], SoftLabel]


@dataclasses.dataclass(frozen=True)
class Distillation:
    """What a teacher adds to the training split.

    Attributes:
        get_soft_label: Returns the soft label of an image, given its id and its pixels.
        unlabeled_images: The id and the path of each image that has no mask.
        fingerprints: Content digests of the input directories, by config field name.
    """

    get_soft_label: Callable[[str, Rgb], SoftLabel]
    unlabeled_images: Sequence[tuple[str, Path]] = ()
    fingerprints: Mapping[str, str] = dataclasses.field(default_factory=dict)


def open_distillation(
    config: TrainingConfig,
    dataset: DatasetUnion,
    training_indices: Sequence[int],
    teacher: Teacher | None,
) -> Distillation | None:
    """Lists and checks the distillation inputs that `config` names.

    Args:
        config: The run's config. Its `teacher_maps` take precedence over `teacher`.
        dataset: The labeled images.
        training_indices: The examples of `dataset` that need a soft label.
        teacher: The model that `config.teacher` names, if any.

    Returns:
        The inputs, or None if the run has neither `teacher` nor `config.teacher_maps`.

    Raises:
        UsageError: If a directory cannot be listed, an id is ambiguous, or a map is missing.
    """
    fingerprints, unlabeled_images = {}, []
    if config.unlabeled_images:
        directory = files.to_local_path(config.unlabeled_images)
        file_names = _list_images(directory, "unlabeled_images")
        unlabeled_images = [(image_id, directory / name) for image_id, name in file_names.items()]
        fingerprints["unlabeled_images"] = listing.hash_files(directory, file_names.values())
    if not config.teacher_maps:
        if teacher is None:
            return None
        return Distillation(lambda _, rgb: teacher(rgb), unlabeled_images, fingerprints)

    directory = files.to_local_path(config.teacher_maps)
    map_names = _list_images(directory, "teacher_maps")
    # A map may omit its dataset's name, unless another dataset has an image with the same id.
    id_counts = collections.Counter(dataset.source_ids)
    short_ids = {
        image_id: source_id
        for image_id, source_id in zip(dataset.ids, dataset.source_ids, strict=True)
        if image_id not in map_names and id_counts[source_id] == 1
    }
    unlabeled_ids = [image_id for image_id, _ in unlabeled_images]
    if duplicate_ids := sorted({*dataset.ids, *short_ids.values()}.intersection(unlabeled_ids)):
        raise UsageError(
            f"teacher_maps are matched by image id, but dataset {dataset.name} and "
            f"unlabeled_images={config.unlabeled_images} share {len(duplicate_ids)} ids; "
            f"rename or remove these unlabeled images: {format_sample_list(duplicate_ids)}"
        )
    map_names |= {key: map_names[short] for key, short in short_ids.items() if short in map_names}
    image_ids = [*(dataset.ids[index] for index in training_indices), *unlabeled_ids]
    if missing_ids := [image_id for image_id in image_ids if image_id not in map_names]:
        raise UsageError(
            f"teacher_maps={directory} has no map for {len(missing_ids)} of {len(image_ids)} "
            f"training images; write them with `saljax predict`: {format_sample_list(missing_ids)}"
        )
    fingerprints["teacher_maps"] = listing.hash_files(
        directory, map(map_names.__getitem__, image_ids)
    )
    read_map = functools.partial(_read_teacher_map, directory, map_names)
    return Distillation(read_map, unlabeled_images, fingerprints)


def _list_images(directory: Path, field_name: str) -> dict[str, str]:
    """Returns the relative path of each image under `directory`, by sorted image id."""
    groups = sorted(listing.group_by_stem(listing.list_image_files(directory)).items())
    if not groups:
        raise UsageError(f"{field_name}={directory} contains no images.")
    for image_id, names in groups:
        if len(names) > 1:
            raise UsageError(
                f"{field_name}={directory} has {len(names)} files with the id {image_id!r}; "
                f"keep one of {format_sample_list(names)}."
            )
    return {image_id: names[0] for image_id, names in groups}


def _read_teacher_map(
    directory: Path, map_names: Mapping[str, str], image_id: str, rgb: Rgb
) -> SoftLabel:
    path = directory / map_names[image_id]
    teacher_map, shape = mask_files.read_map(str(path)), rgb.shape[:2]
    if not mask_files.has_same_aspect_ratio(teacher_map.shape, shape):
        raise PictureError(
            f"{path}: the teacher map is {teacher_map.shape[1]} × {teacher_map.shape[0]}, which "
            f"is not the aspect ratio of the image {image_id} ({shape[1]} × {shape[0]})."
        )
    return imaging.resize_image(teacher_map, shape) / np.float32(255)
