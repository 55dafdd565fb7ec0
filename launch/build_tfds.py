"""Build a TensorFlow Datasets copy of a dataset directory.

Usage: saljax tfds DIR [--name=NAME] [--data_dir=DIR]

Prints the tfds:NAME to pass to --dataset. TensorFlow is not required.

Example: saljax tfds data/ECSSD && saljax evaluate --dataset=tfds:ecssd --output_dir=scores
"""

from absl import flags

from saljax_common.errors import UsageError

from .command import Command, main
from .dataset_flags import define_mask_encoding_flag


def _define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("name", None, "The TFDS name. Default: the directory's name.", values)
    help_text = "The TFDS data directory. Default: TFDS_DATA_DIR, or else ~/tensorflow_datasets."
    flags.DEFINE_string("data_dir", None, help_text, values)
    define_mask_encoding_flag(values)


def _run_command(values: flags.FlagValues, arguments: list[str]) -> int:
    if len(arguments) != 1:
        raise UsageError(f"expected one directory of images and masks, got {len(arguments)}.")
    from saljax_common.datasets import import_tfds_module

    tfds = import_tfds_module()
    print(
        tfds.build_tfds(
            arguments[0], values.name, values.data_dir, values.overwrite, values.mask_encoding
        )
    )
    return 0


COMMAND = Command("tfds", __doc__, _define_flags, _run_command)

if __name__ == "__main__":
    main(COMMAND)
