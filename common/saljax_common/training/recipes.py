"""Config resolution that tracks user-set fields, so that a run resumes after its preset changes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from saljax_common import migrations
from saljax_common.config import get_fields, override_config, read_recipe
from saljax_common.training.config import TrainingConfig

CHECKPOINT_FIELDS = ("checkpoint_every", "keep_checkpoints")
"""The fields that do not affect the trained params."""


@dataclasses.dataclass(frozen=True)
class ConfigRequest:
    """How a run's config was specified. Fields that the user did not set come from the preset.

    Attributes:
        preset: The preset's name, "" for the config class's defaults, or None in a workdir that
            did not store it.
        fields: The names of the fields that the user set.
        shipped_init: The name of the bundled model that the run starts from, if any.
    """

    preset: str | None
    fields: list[str]
    shipped_init: str | None = None


def resolve_config(
    source: TrainingConfig | str,
    changes: Mapping[str, Any],
    presets: Mapping[str, TrainingConfig],
    bundled_init: str | None,
) -> tuple[TrainingConfig, ConfigRequest]:
    """Builds the config that a command specifies.

    Args:
        source: A config, a preset's name or the path of a JSON file. The fields in which a config
            differs from its `preset` count as set by the user.
        changes: Values that override those of `source`, by field name.
        presets: The method's presets, by name.
        bundled_init: The name of the bundled model that the run starts from, if any.

    Returns:
        The config, and the request to store in the workdir.

    Raises:
        UsageError: If the preset, the file, a field or a value is invalid.
    """
    if isinstance(source, str):
        preset, file_changes = read_recipe(source, presets)
        changes = {**file_changes, **changes}
        request = ConfigRequest(preset, sorted(changes), bundled_init)
        return override_config(presets[preset], changes), request
    defaults = get_fields(presets.get(source.preset) or type(source)()).items()
    names = {name for name, value in get_fields(source).items() if (name, value) not in defaults}
    request = ConfigRequest(source.preset, sorted({*names, *changes}), bundled_init)
    return override_config(source, changes), request


def resolve_resumed_config(
    requested_config: TrainingConfig,
    request: ConfigRequest,
    presets: Mapping[str, TrainingConfig],
    stored_fields: Mapping[str, Any],
    stored_request: ConfigRequest,
) -> TrainingConfig:
    """Returns the config with which a command continues a workdir's run.

    Args:
        requested_config: The config that the command specifies with the current presets.
        request: How the command specifies it.
        presets: The method's current presets, by name.
        stored_fields: The config in the workdir.
        stored_request: How that config was specified.

    Returns:
        For the same preset, the stored config with the requested values of the fields that the user
        set; otherwise `requested_config`. The workdir rejects any config but the stored one.
    """
    stored_config = override_config(type(requested_config)(), stored_fields)
    user_fields = {*request.fields, *stored_request.fields, *CHECKPOINT_FIELDS}
    is_same_preset = request.preset == stored_request.preset
    if stored_request.preset is None:
        is_same_preset = migrations.infer_same_preset(
            stored_config, requested_config, presets, stored_fields.keys() - user_fields
        )
    if not is_same_preset:
        return requested_config
    return override_config(
        stored_config, {name: getattr(requested_config, name) for name in user_fields}
    )
