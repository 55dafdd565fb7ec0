"""What a run trains on, and how it is identified: everything that precedes the first write."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from saljax_common import migrations
from saljax_common.datasets import Dataset
from saljax_common.errors import format_sample_list
from saljax_common.runtime import hosts
from saljax_common.serialization import StoredModel
from saljax_common.training import splits, workdir as workdirs
from saljax_common.training.distillation import Teacher, open_distillation
from saljax_common.training.examples import DatasetSplit
from saljax_common.training.recipes import ConfigRequest
from saljax_common.training.task import Task

_log = logging.getLogger("saljax")


@dataclasses.dataclass(frozen=True)
class RunPlan:
    """The examples and the identity of a run.

    Attributes:
        metadata: The content of `run.json`.
        datasets: The training datasets, followed by any validation dataset.
        training: The training examples.
        validation: The validation examples.
        split_ids: The content of `split.json`.
        model: The content of the run's model directories, without the params.
    """

    metadata: workdirs.RunMetadata
    datasets: Sequence[Dataset]
    training: DatasetSplit
    validation: DatasetSplit
    split_ids: dict[str, list[str]]
    model: StoredModel


def plan_run(
    task: Task,
    dataset: Dataset | Sequence[Dataset],
    validation_dataset: Dataset | None,
    workdir: Path,
    init: StoredModel | None,
    teacher: Teacher | None,
    request: ConfigRequest | None,
) -> RunPlan:
    """Splits the images, or recovers the split of the run in `workdir`. It writes nothing.

    Args:
        task: The method-specific functions and config.
        dataset: The images and masks, in one dataset or several.
        validation_dataset: The validation split, if it is not a fraction of `dataset`.
        workdir: The run's directory, which may not exist.
        init: The initial model. The images that it was trained on are not validation images.
        teacher: The model that `task.config.teacher` names.
        request: How the config was specified.

    Raises:
        UsageError: If the datasets cannot be split, or the distillation inputs are invalid.
    """
    config, fields = task.config, workdirs.get_identity_fields(task.config)
    training = splits.DatasetUnion([dataset] if isinstance(dataset, Dataset) else dataset)
    separate = None if validation_dataset is None else splits.DatasetUnion([validation_dataset])
    validation = separate or training
    all_datasets = [*training.datasets, *(separate.datasets if separate else ())]
    for source in all_datasets:
        if source.unmasked and hosts.join_job()[0] == 0:
            skipped_ids = format_sample_list(source.unmasked)
            _log.warning("skipping %d images with no mask: %s", len(source.unmasked), skipped_ids)
    metadata = workdirs.RunMetadata(
        method=task.method,
        config=fields,
        dataset=training.compute_fingerprint(),
        init=init.checksum if init else None,
        request=request or ConfigRequest("", sorted(fields)),
        code=task.code_digests,
        validation_dataset=separate.compute_fingerprint() if separate else None,
        mask_encoding=[source.mask_encoding for source in all_datasets],
    )

    trained_digests = splits.get_trained_digests(init, training) if init else frozenset()
    stored = workdirs.read_same_run(workdir, metadata, config)
    if stored and "split_seed" not in stored.config:
        split = migrations.split_by_permutation(len(training.ids), stored.config)
    elif stored and (workdir / workdirs.SPLIT_FILE).exists():
        split = splits.read_split(workdir / workdirs.SPLIT_FILE, training, validation)
    elif separate:
        split = splits.split_by_dataset(training, separate, config)
        if seen_ids := [key for key in separate.ids if splits.hash_id(key) in trained_digests]:
            message = "the init model was trained on images with %d of validation_dataset's ids: %s"
            _log.warning(message, len(seen_ids), format_sample_list(seen_ids))
    else:
        split = splits.split_by_id(training.source_ids, config, trained_digests)
    training_indices, validation_indices = split

    distillation = open_distillation(config, training, training_indices, teacher)
    unlabeled_ids = [key for key, _ in distillation.unlabeled_images] if distillation else []
    trained_ids = [*(training.source_ids[index] for index in training_indices), *unlabeled_ids]
    trained_on = {
        "dataset": training.name,
        "training_images": len(training_indices),
        "validation_images": len(validation_indices),
        "init": init and init.trained_on,
        **({"validation_dataset": separate.name} if separate else {}),
        **({"unlabeled_images": len(unlabeled_ids)} if unlabeled_ids else {}),
        **task.description,
    }
    options = task.draw_sample, task.needs_full_resolution
    # The metrics of a dataset that the user chose are not mixed with those of synthetic samples.
    validation_config = dataclasses.replace(config, drawn_share=0) if separate else config
    return RunPlan(
        dataclasses.replace(
            metadata, distillation=dict(distillation.fingerprints) if distillation else {}
        ),
        all_datasets,
        DatasetSplit(config, training, training_indices, 0, distillation, *options),
        DatasetSplit(validation_config, validation, validation_indices, 1, None, *options),
        {
            "training": [training.ids[index] for index in training_indices],
            "validation": [validation.ids[index] for index in validation_indices],
        },
        StoredModel(
            task.method,
            fields,
            {},
            trained_on,
            from_int8=init.from_int8 if init else False,
            training_id_digests=trained_digests.union(map(splits.hash_id, trained_ids)),
        ),
    )
