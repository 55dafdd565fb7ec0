"""Validation and modification of configs, which are flat, frozen dataclasses.

Fields declare their bounds with `annotated_types`, and pydantic's validator enforces them. Only
`pydantic_core` is imported: `pydantic.dataclasses` would add 0.1 s to the start of every command.
"""

import dataclasses
import functools
import json
import re
import typing
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import Interval
from pydantic_core import SchemaValidator, ValidationError, core_schema

from saljax_common.errors import UsageError, format_suggestion

Precision = Literal["auto", "float32", "bfloat16"]
PRECISIONS = typing.get_args(Precision)

PositiveInt = Annotated[int, Interval(ge=1, lt=2**31)]
NonNegativeInt = Annotated[int, Interval(ge=0, lt=2**31)]
PositiveFloat = Annotated[float, Interval(gt=0)]
NonNegativeFloat = Annotated[float, Interval(ge=0)]
Fraction = Annotated[float, Interval(ge=0, le=1)]
FractionBelowOne = Annotated[float, Interval(ge=0, lt=1)]


@dataclasses.dataclass(frozen=True)
class Config:
    """Converts each field of a subclass to its type on construction, and checks its bounds.

    A value may be typed, a NumPy scalar, or text as in `--set`. An invalid one raises `UsageError`.
    """

    def __post_init__(self) -> None:
        try:
            validator = _build_validator(type(self))  # type: ignore[arg-type]
            vars(self).update(validator.validate_python(vars(self)))
        except ValidationError as error:
            details = error.errors()[0]
            requirement = re.sub(r"^\w+ should | after validation.*", "", details["msg"])
            self._check_field(str(details["loc"][0]), False, requirement)

    def _check_field(self, name: str, is_valid: object, requirement: str) -> None:
        """Raises `UsageError` unless `is_valid`. `requirement` completes "`name` must ..."."""
        if not is_valid:
            raise UsageError(f"{name} must {requirement}, got {getattr(self, name)!r}.") from None


@functools.cache
def _build_validator(config_class: type[Config]) -> SchemaValidator:
    annotations = typing.get_type_hints(config_class, include_extras=True)
    fields = {
        field.name: core_schema.typed_dict_field(_build_schema(annotations[field.name]))
        for field in dataclasses.fields(config_class)
    }
    return SchemaValidator(core_schema.typed_dict_schema(fields, total=False))


def _build_schema(annotation: Any, **bounds: Any) -> core_schema.CoreSchema:
    """Returns a field's schema. Scalars are parsed as text, so a numeric field rejects a bool."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return _build_schema(arguments[0], **dataclasses.asdict(arguments[1]))
    if origin is Literal:
        steps = [_build_schema(type(arguments[0])), core_schema.literal_schema(list(arguments))]
        return core_schema.chain_schema(steps)
    if origin is tuple:
        items = core_schema.tuple_variable_schema(_build_schema(arguments[0]), **bounds)
        return core_schema.no_info_before_validator_function(_split_items, items)
    if annotation is str:
        text = core_schema.str_schema(strict=True)
        return core_schema.no_info_before_validator_function(_convert_path, text)
    parser: core_schema.CoreSchema
    bounded: core_schema.CoreSchema
    number = core_schema.float_schema(allow_inf_nan=False)
    if annotation is int:  # "1e3" parses only as a float, which would round a large integer.
        integer = core_schema.int_schema()
        parser = core_schema.union_schema([integer, core_schema.chain_schema([number, integer])])
        description, bounded = "an integer", core_schema.int_schema(**bounds)
    elif annotation is float:
        parser, description, bounded = number, "a finite number", core_schema.float_schema(**bounds)
    elif annotation is bool:
        parser = core_schema.literal_schema(["true", "false"])
        description, bounded = "true or false", core_schema.bool_schema()
    else:
        return core_schema.any_schema()
    parser = core_schema.custom_error_schema(
        parser, "parsing", custom_error_message=f"be {description}"
    )
    to_text = core_schema.no_info_plain_validator_function(lambda value: str(value).lower())
    return core_schema.chain_schema([to_text, parser, bounded])


def _split_items(value: Any) -> Any:
    if isinstance(value, str):
        return [item for item in value.strip("[]() ").split(",") if item.strip()]
    return value if isinstance(value, list | tuple) else [value]


def _convert_path(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def override_config[ConfigType: Config](
    config: ConfigType, changes: Mapping[str, Any]
) -> ConfigType:
    """Returns a copy of a config with some fields changed.

    Args:
        config: The config to copy.
        changes: New values by field name, typed or as text.

    Raises:
        UsageError: If a field is unknown or a value is invalid.
    """
    names = get_fields(config)
    for name in changes:
        if name not in names:
            raise UsageError(f"No config field {name!r}{format_suggestion(name, names, '{!r}')}")
    return dataclasses.replace(config, **changes)


def get_fields(config: Config) -> dict[str, Any]:
    """Returns a config's values by field name, without metadata such as the name of its preset.

    Args:
        config: Any config. Its fields with `compare=False` are metadata.
    """
    fields = dataclasses.fields(config)
    return {field.name: getattr(config, field.name) for field in fields if field.compare}


def read_recipe(name: str | Path, presets: Collection[str]) -> tuple[str, dict[str, Any]]:
    """Resolves the value of `--config` to a preset and the changes to it.

    Args:
        name: A preset's name, or the path of a JSON object of fields. Its optional key `"preset"`
            names the preset to change.
        presets: The names of the presets. The first is the default.

    Returns:
        The preset's name, and the new values by field name.

    Raises:
        UsageError: If the preset is unknown, or the file is missing or is not one JSON object.
    """
    if str(name) in presets:
        return str(name), {}
    if not Path(name).is_file():
        raise UsageError(f"{name} is neither a preset ({', '.join(presets)}) nor a JSON file.")
    try:
        changes = json.loads(Path(name).read_bytes(), object_pairs_hook=_reject_duplicate_keys)
    except ValueError as error:
        raise UsageError(f"{name} is not valid JSON: {error}.") from error
    if not isinstance(changes, dict):
        raise UsageError(f'{name} must contain one JSON object, such as {{"steps": 500}}.')
    preset = str(changes.pop("preset", "") or next(iter(presets)))
    if preset not in presets:
        raise UsageError(f"{name}: no preset {preset!r}; choose from {', '.join(presets)}.")
    return preset, changes


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = [field for field, _ in pairs]
    if repeated := [field for field in fields if fields.count(field) > 1]:
        raise ValueError(f"{repeated[0]!r} is given twice")
    return dict(pairs)
