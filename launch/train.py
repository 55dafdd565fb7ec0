"""The flags and the implementation shared by the training commands."""

import functools

from absl import flags

from saljax.registry import format_model_argument
from saljax_common.errors import UsageError
from saljax_common.runtime import hosts

from . import dataset_flags
from .arguments import parse_list_flag
from .command import Command

_CONFIG_FIELD_FLAGS = {
    "steps": "Total training steps, over all phases.",
    "batch_size": "Images per step, over all devices.",
    "checkpoint_every": "Steps between checkpoints.",
    "seed": "Seeds the initial params, the image order and the augmentation, but not the split.",
}


def make_training_command(method: str, usage: str) -> Command:
    """Returns the command `saljax train METHOD` for `method`, with the help text `usage`."""
    run_command = functools.partial(_run_command, method)
    return Command(f"train {method}", usage, _define_flags, run_command)


def _define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "config",
        None,
        "A preset, or a JSON file of overrides to one. Default: the first preset or, with --init, "
        "a short fine-tuning config.",
        values,
    )
    flags.DEFINE_multi_string(
        "dataset", [], "Directories of images and masks, or tfds:NAME. Repeatable, or A,B.", values
    )
    dataset_flags.define_dataset_flags(values)
    flags.DEFINE_multi_string(
        "validation_dataset",
        [],
        "The dataset to validate on. Default: a fraction of --dataset.",
        values,
    )
    flags.DEFINE_string("workdir", None, "The run's directory. Rerun with it to resume.", values)
    flags.DEFINE_string(
        "init", None, "The initial model: a name, a directory or WORKDIR@STEP.", values
    )
    flags.DEFINE_multi_string("set", [], "FIELD=VALUE: sets a config field. Repeatable.", values)
    for name, help_text in _CONFIG_FIELD_FLAGS.items():
        flags.DEFINE_integer(name, None, f"{help_text} Default: the config's.", flag_values=values)


def _run_command(method: str, values: flags.FlagValues, arguments: list[str]) -> int:
    if arguments:
        raise UsageError(
            f"Unexpected argument {arguments[0]!r}: pass only flags, such as --dataset=DIR."
        )
    if not dataset_flags.has_dataset(values) or not values.workdir:
        raise UsageError("--dataset=DIR and --workdir=DIR are required.")
    overrides = {}
    for assignment in values.set:
        field, separator, value = assignment.partition("=")
        if not separator:
            raise UsageError(f"--set must be FIELD=VALUE, got {assignment!r}.")
        overrides[field.strip()] = value.strip()
    overrides |= {name: values[name].value for name in _CONFIG_FIELD_FLAGS if values[name].present}

    validation_sources = parse_list_flag(values, "validation_dataset")
    if len(validation_sources) > 1:
        raise UsageError(f"--validation_dataset takes one dataset, got {len(validation_sources)}.")

    from saljax import training
    from saljax_common.datasets import open_dataset

    with hosts.synchronize_hosts():
        datasets, validation_dataset = dataset_flags.open_datasets(values), None
        if validation_sources:
            validation_dataset = open_dataset(
                validation_sources[0], mask_encoding=values.mask_encoding
            )
    training.train_method(
        values.config,
        datasets,
        values.workdir,
        values.init,
        method,
        overrides,
        values.overwrite,
        validation_dataset=validation_dataset,
    )
    workdir = format_model_argument(values.workdir)
    if method == "matting":
        print(f"Trained. Export it with: saljax export {workdir} --int8 --output_dir=DIR")
    else:
        print(f"Trained. Use it with --model={workdir}")
    return 0
