"""The union of the training datasets, and its division into training and validation images."""

import bisect
import itertools
import json
import logging
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from saljax_common import hashing, imaging, migrations
from saljax_common.datasets import Dataset
from saljax_common.errors import PictureError, UsageError, format_sample_list
from saljax_common.serialization import ID_DIGEST_LENGTH, StoredModel
from saljax_common.training.config import TrainingConfig

Split = tuple[list[int], list[int]]
"""The sorted indices of the training images, and those of the validation images."""

_log = logging.getLogger("saljax")


class DatasetUnion:
    """The images of one or more datasets, indexed consecutively.

    Attributes:
        datasets: The datasets, in order.
        name: Their names, joined by "+".
        source_ids: Each image's id in its own dataset.
        ids: Unique ids: `source_ids` for one dataset, and "DATASET/ID" for several.
    """

    def __init__(self, datasets: Sequence[Dataset]) -> None:
        """Creates the union of `datasets`. A repeated name gets the suffix "-2", "-3" and so on."""
        self.datasets = datasets
        self.name = "+".join(dataset.name for dataset in datasets)
        self.source_ids = [image_id for dataset in datasets for image_id in dataset.ids]
        self.ids = self.source_ids
        self._starts = [0, *itertools.accumulate(map(len, datasets[:-1]))]
        if len(datasets) > 1:
            self.ids, prefixes = [], set()
            for dataset in datasets:
                numbered_names = (f"{dataset.name}-{number}" for number in itertools.count(2))
                candidates = itertools.chain([dataset.name], numbered_names)
                prefixes.add(prefix := next(name for name in candidates if name not in prefixes))
                self.ids += [f"{prefix}/{image_id}" for image_id in dataset.ids]

    def compute_fingerprint(self) -> str:
        """Returns the fingerprint of a single dataset, or a digest of all the fingerprints."""
        fingerprints = [dataset.fingerprint for dataset in self.datasets]
        return hashing.hash_values(*fingerprints) if fingerprints[1:] else fingerprints[0]

    def image(self, index: int) -> Any:
        """Returns image `index` as `Dataset.image` does."""
        dataset, offset = self._locate_image(index)
        return dataset.image(offset)

    def mask(self, index: int) -> np.ndarray:
        """Returns mask `index` as `Dataset.mask` does."""
        dataset, offset = self._locate_image(index)
        return dataset.mask(offset)

    def _locate_image(self, index: int) -> tuple[Dataset, int]:
        dataset_index = bisect.bisect(self._starts, index) - 1
        return self.datasets[dataset_index], index - self._starts[dataset_index]


def hash_id(image_id: str) -> str:
    """Returns the digest of `image_id` in `StoredModel.training_id_digests`."""
    return hashing.hash_values(image_id)[:ID_DIGEST_LENGTH]


def split_by_id(
    ids: Sequence[str], config: TrainingConfig, trained_digests: Collection[str] = ()
) -> Split:
    """Splits images by a hash of their ids, so that adding images moves hardly any other image.

    Args:
        ids: The id of each image. Images with equal ids are in the same split.
        config: Provides `split_seed`, the validation fraction and the maximum size of each split.
        trained_digests: The `hash_id` of each image that the initial model was trained on. These
            are not validation images, unless there is no other image.

    Returns:
        Two non-empty splits.

    Raises:
        UsageError: If there are fewer than 2 distinct ids.
    """
    ordered_ids = _sort_by_hash(set(ids), config)
    id_count = len(ordered_ids)
    if id_count < 2:
        raise UsageError(
            "Training needs at least 2 images with masks, one of them for validation; "
            f"the dataset has {id_count}."
        )
    validation_count = min(round(id_count * config.validation_fraction), id_count - 1)
    if config.max_validation_images:
        max_id_count = config.max_validation_images * id_count // len(ids)
        validation_count = min(validation_count, max_id_count)
    candidates = [key for key in ordered_ids if hash_id(key) not in trained_digests]
    if not candidates:
        _log.warning(
            "the init model was trained on every image id in this dataset, so validation metrics "
            "are optimistic; pass a validation_dataset"
        )
    validation_ids = set((candidates or ordered_ids)[: max(validation_count, 1)])
    training_indices = [index for index, key in enumerate(ids) if key not in validation_ids]
    return (
        _limit_indices(training_indices, ids, config.max_training_images, config),
        [index for index, key in enumerate(ids) if key in validation_ids],
    )


def split_by_dataset(
    training: DatasetUnion, validation: DatasetUnion, config: TrainingConfig
) -> Split:
    """Selects the images of a run that has a separate validation dataset.

    Args:
        training: The training images. One with the id and the pixels of a validation image is
            left out, with a warning.
        validation: The validation images.
        config: Provides `split_seed` and the maximum size of each split.

    Returns:
        Indices in `training`, and indices in `validation`.

    Raises:
        UsageError: If every training image is in `validation`.
    """
    validation_indices = {key: index for index, key in enumerate(validation.source_ids)}
    shared_indices = {
        index
        for index, key in enumerate(training.source_ids)
        if key in validation_indices
        and _is_same_image(training, index, validation, validation_indices[key])
    }
    training_indices = [index for index in range(len(training.ids)) if index not in shared_indices]
    if not training_indices:
        raise UsageError(
            f"Every image of {training.name} is in validation_dataset {validation.name}; omit "
            "validation_dataset to validate on a fraction of the dataset."
        )
    if shared_ids := [training.ids[index] for index in sorted(shared_indices)]:
        message = "not training on %d images that are in validation_dataset: %s"
        _log.warning(message, len(shared_ids), format_sample_list(shared_ids))
    all_indices = range(len(validation.ids))
    return (
        _limit_indices(training_indices, training.source_ids, config.max_training_images, config),
        _limit_indices(all_indices, validation.source_ids, config.max_validation_images, config),
    )


def _is_same_image(
    first: DatasetUnion, first_index: int, second: DatasetUnion, second_index: int
) -> bool:
    try:
        sources = first.image(first_index), second.image(second_index)
        first_rgb, second_rgb = (imaging.read_downscaled(source).rgb for source in sources)
        return np.array_equal(first_rgb, second_rgb)
    except PictureError:  # It is reported when the examples are prepared.
        return False


def _sort_by_hash(ids: Iterable[str], config: TrainingConfig) -> list[str]:
    return sorted(ids, key=lambda image_id: hashing.hash_values(config.split_seed, image_id))


def _limit_indices(
    indices: Sequence[int], ids: Sequence[str], max_count: int, config: TrainingConfig
) -> list[int]:
    """Returns the `max_count` of `indices` whose ids have the highest hashes; 0 is unlimited."""
    ordered = sorted(indices, key=lambda index: hashing.hash_values(config.split_seed, ids[index]))
    return sorted(ordered[-max_count:])


def read_split(path: Path, training: DatasetUnion, validation: DatasetUnion) -> Split:
    """Reads the split that a run stored.

    Args:
        path: The run's `split.json`.
        training: The images that its "training" ids refer to.
        validation: The images that its "validation" ids refer to.

    Raises:
        UsageError: If the file is corrupt, or names an image that does not exist.
    """

    def find_indices(ids: Sequence[str], dataset: DatasetUnion) -> list[int]:
        indices = {image_id: index for index, image_id in enumerate(dataset.ids)}
        return [indices[image_id] for image_id in ids]

    try:
        ids = json.loads(path.read_bytes())
        return find_indices(ids["training"], training), find_indices(ids["validation"], validation)
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is corrupt ({error!r}); delete it and run again.") from error


def get_trained_digests(model: StoredModel, dataset: DatasetUnion) -> frozenset[str]:
    """Returns the `hash_id` of each image that a model is known to have been trained on.

    Args:
        model: The initial model of a run.
        dataset: The run's images. For a model that stores no ids, its split is reconstructed in
            each of these datasets that has the size of the model's.
    """
    if model.training_id_digests is not None:
        return model.training_id_digests
    return frozenset(
        hash_id(image_id)
        for source in dataset.datasets
        for image_id in migrations.infer_training_ids(
            model.config, model.trained_on, model.directory, source.ids
        )
    )
