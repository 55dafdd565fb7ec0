"""Support for model directories and workdirs that older releases wrote.

Release 0.1.0 stored no request in `run.json`, and no file of that release says whether its params
derive from int8 ones. Only this module infers such facts from values.
"""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

BUNDLED_MODEL_CHECKSUMS = {
    "5ae78373c58359d32beeb4c384c773bcdb880522804ead8cc760f884b2c05190": "deepshallow-vit",
    "6dcdb4e0cf5d79ceaed4b2fc933afe2d7f7f5b10d1328a7276dc16329a772bb9": "deepshallow-resnet18",
    "d402155f8a96babea12c8a9760e6b769e6afb49b0ca8cac36a6440abcf1fc335": "bsfe",
}
"""The bundled models of release 0.1.0, whose workdirs identify their init only by checksum."""
_FORMER_DEFAULTS = {
    "stop_tolerance": 1e-3,
    "plateau_window": 100,
    "plateau_patience": 3,
    "plateau_tolerance": 0.01,
}
_INT8_ERROR_THRESHOLD = 0.24  # The mean rounding error of other params is 0.25.


def upgrade_model_description(description: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the keys that an older model directory's `config.json` lacks.

    Args:
        description: The parsed file.

    Returns:
        A copy with every current key. `from_int8` and `training_id_digests` are None if the file
        does not state them.
    """
    return {"trained_on": {}, "from_int8": None, "training_id_digests": None, **description}


def infer_from_int8(scaled_params: np.ndarray) -> bool:
    """Infers whether a tensor was fine-tuned from int8 values, for a model that does not say.

    Args:
        scaled_params: A float tensor divided by its quantization scales, in [-127, 127].

    Returns:
        Whether its values are closer to integers than uniform rounding errors would be.
    """
    errors = np.abs(scaled_params - np.rint(scaled_params))
    errors = errors[errors > 1e-4]  # Excludes pruned and frozen params.
    return bool(errors.size and errors.mean() < _INT8_ERROR_THRESHOLD)


def upgrade_run(run: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the keys that an older workdir's `run.json` lacks.

    Args:
        run: The parsed file.

    Returns:
        A copy with every current key. The request's `preset` is None if the file does not state it.
    """
    bundled_init = BUNDLED_MODEL_CHECKSUMS.get(run["init"])
    request = run.get("request") or {"preset": None, "fields": [], "shipped_init": bundled_init}
    config = {**run["config"]}
    if request["preset"] is None:
        # These fields were found by comparing values, so a former default is not a user's choice.
        fields = [
            name
            for name in request["fields"]
            if (name, config.get(name)) not in _FORMER_DEFAULTS.items()
        ]
        request = {**request, "fields": fields}
    defaults: dict[str, Any] = {"code": {}, "distillation": {}, "versions": {}}
    defaults |= {"validation_dataset": None, "mask_encoding": []}
    return {**defaults, **run, "request": request}


def upgrade_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """Adds "history" to an older checkpoint's parsed `record`, from its losses and validations."""
    if "history" in record:
        return dict(record)
    rows = {step: {"phase": phase, "loss": loss} for step, phase, loss in record["losses"]}
    for step, mae in record["validations"]:
        phase = next((name for end, name, _ in record["losses"] if end >= step), "")
        rows.setdefault(step, {"phase": phase})["validation_mae"] = mae
    return {**record, "history": [{"step": step, **rows[step]} for step in sorted(rows)]}


def split_by_permutation(
    image_count: int, fields: Mapping[str, Any]
) -> tuple[list[int], list[int]]:
    """Returns the split of a run whose config has no `split_seed`.

    Args:
        image_count: The size of the dataset.
        fields: The run's stored config, whose `seed` determined the split.

    Returns:
        The sorted training indices and the sorted validation indices.
    """
    permutation = np.random.default_rng(fields["seed"]).permutation(image_count).tolist()
    count = min(max(round(image_count * fields["validation_fraction"]), 1), image_count - 1)
    count = min(count, fields["max_validation_images"] or count)
    training_indices = permutation[count:][: fields["max_training_images"] or None]
    return sorted(training_indices), sorted(permutation[:count])


def infer_training_ids(
    fields: Mapping[str, Any],
    trained_on: Mapping[str, Any],
    directory: Path | None,
    ids: Sequence[str],
) -> set[str]:
    """Infers which images a model was trained on, if its directory does not store their ids.

    Args:
        fields: The model's stored config.
        trained_on: Its description of the training dataset.
        directory: The model directory. If it is in a workdir, that run's `split.json` is read.
        ids: The sorted ids of a dataset. It is taken for the model's dataset if splitting it gives
            the image counts in `trained_on`.

    Returns:
        The ids. They include the images that the split left unused, which the model's initial
        model may have been trained on.
    """
    training_ids: set[str] = set()
    if directory and (directory := directory.resolve()).name in ("best", "last"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            split = json.loads((directory.parent / "split.json").read_bytes())
            training_ids.update(split["training"])
    with contextlib.suppress(KeyError):  # A model that saljax did not train has no such keys.
        training_indices, validation_indices = split_by_permutation(len(ids), fields)
        counts = [trained_on["training_images"], trained_on["validation_images"]]
        has_same_counts = counts == [len(training_indices), len(validation_indices)]
        if has_same_counts and training_ids <= {ids[index] for index in training_indices}:
            training_ids = set(ids).difference(ids[index] for index in validation_indices)
    return training_ids


def add_missing_fields(
    stored_fields: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """Completes a stored config. A new field's default must reproduce the behavior before it.

    Args:
        stored_fields: The values in a workdir, by field name.
        defaults: The config class's current defaults, by field name.

    Returns:
        The stored values, and the default of each field that is newer than the file.
    """
    return {**defaults, **stored_fields}


def infer_same_preset(
    stored_config: Any, requested_config: Any, presets: Mapping[str, Any], field_names: set[str]
) -> bool:
    """Infers whether two configs derive from one preset, for a run that did not store its preset.

    Args:
        stored_config: The run's config dataclass.
        requested_config: The config of the command that resumes it.
        presets: The current presets, by name.
        field_names: The stored fields that the user did not set.

    Returns:
        Whether some preset is the nearest to both, by the number of those fields that differ.
    """

    def find_nearest_presets(config: Any) -> set[str]:
        distances = {
            name: sum(getattr(config, field) != getattr(preset, field) for field in field_names)
            for name, preset in presets.items()
        }
        return {name for name in presets if distances[name] == min(distances.values())}

    return bool(find_nearest_presets(stored_config) & find_nearest_presets(requested_config))


def repair_checkpoint_index(state_directory: Path) -> None:
    """Writes the OCDBT manifest that release 0.1.0 omitted under a path that contains `[`.

    Args:
        state_directory: The `state/` directory of an Orbax checkpoint. If it has a manifest, it is
            not modified.
    """
    if (state_directory / "manifest.ocdbt").exists():
        return
    import tensorstore

    def open_store(directory: Path) -> tensorstore.KvStore:
        base = {"driver": "file", "path": f"{directory}/"}
        return tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()

    with tensorstore.Transaction(atomic=True) as transaction:
        merged_store = open_store(state_directory).with_transaction(transaction)
        for process_store in map(open_store, state_directory.glob("ocdbt.process_*")):
            for key in process_store.list().result():
                merged_store[key] = process_store[key]


def read_hidden_manifest(directory: Path) -> set[str]:
    """Returns the digests of the evaluation outputs that an older release wrote to `directory`."""
    with contextlib.suppress(OSError, ValueError):
        return set((directory / ".saljax-written").read_text().split())
    return set()


def has_evaluation_results(directory: Path) -> bool:
    """Returns whether `directory` has an evaluation's `results.json`.

    Nothing else identifies the outputs of release 0.1.0, or a copy without the hidden manifest.
    """
    path = directory / "results.json"
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        summary = json.loads(path.read_bytes() if path.is_file() else "")
        has_keys = {"complete", "results", "comparisons"} <= set(summary)
        return has_keys and summary["format"] == 1 and "beta_squared" in summary["protocol"]
    return False
